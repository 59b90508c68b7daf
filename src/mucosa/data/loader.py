"""From the paths that a user names to a validated FrameSet."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from mucosa.data.centres import find_source_origins, qualify_video_names
from mucosa.data.classes import (
    apply_value_names,
    collect_frame_classes,
    collect_lesion_classes,
    names_zero_as_lesion,
    resolve_frame_labels,
)
from mucosa.data.dataset import Frame, FrameSet, LayoutChoice, ProblemCollector
from mucosa.data.duplicates import report_duplicates
from mucosa.data.grouping import find_groups
from mucosa.data.io.file_index import DirectoryListing
from mucosa.data.label_options import LabelOptions, unify_spellings
from mucosa.data.layouts.context import SourceTree
from mucosa.data.layouts.selection import FALLBACK_LAYOUT, read_tree
from mucosa.data.measurement_cache import load_copy_labels
from mucosa.data.sources import scan_directories
from mucosa.data.validation import validate_frames
from mucosa.errors import InputError
from mucosa.structures.findings import Task


def load_dataset(paths: Sequence[Path], label_options: LabelOptions, *, include_unlabelled: bool = False) -> FrameSet:
    """Read, validate and group the labelled frames.

    Args:
        include_unlabelled: Include the unlabelled frames, and look for insets. The result is then for inspection only:
            its perceptual hashes lack keypoints if all frames belong to one video.
    """
    problems = ProblemCollector()
    frames, layouts = _read_frames(paths, label_options, problems, include_unlabelled)
    frames, layouts = _reject_single_class(frames, layouts, label_options, problems)
    file_labels = {label for frame in frames if frame.label for label in (frame.label, *frame.other_labels)}
    frames = _unify_origins(label_options.assign_groups(frames, problems), problems)
    frames = resolve_frame_labels(frames, label_options, problems)
    task = _infer_task(frames, problems)

    selected_frames = [frame for frame in frames if include_unlabelled or frame.labelled]
    # Altered copies within one video change no group and are not reported, so the search for them can be skipped.
    is_single_video = _is_single_video(selected_frames)
    statistics = validate_frames(
        selected_frames,
        problems,
        detect_insets=include_unlabelled,
        zero_is_lesion=names_zero_as_lesion(frames, label_options),
        keypoints=not (include_unlabelled and is_single_video),
    )
    statistics = [apply_value_names(entry, label_options) for entry in statistics]
    file_labels |= {name for entry in statistics for name in (*entry.values, *(name for name, _ in entry.lesions))}
    label_options.report_unmatched_rows(file_labels, problems)
    class_ids: dict[str, int] = {}
    if task == "localise":
        classes, class_ids = collect_lesion_classes(statistics, label_options, problems)
    else:
        classes = collect_frame_classes(frames, label_options)
    if not statistics:
        return FrameSet(tuple(frames), task, classes, problems.get_problems(), layouts=layouts)

    perceptual_hashes = [entry.frame.perceptual_hash for entry in statistics]
    copy_labels = load_copy_labels(perceptual_hashes, use_keypoints=not is_single_video)
    groups, group_unit = find_groups(
        [entry.frame for entry in statistics], np.array([entry.appearance for entry in statistics]), copy_labels
    )
    frames = [
        replace(
            entry.frame,
            group=group,
            lesions=tuple(fraction for name, fraction in entry.lesions if name in class_ids),
            lesion_classes=tuple(class_ids[name] for name, _ in entry.lesions if name in class_ids),
        )
        for entry, group in zip(statistics, groups.tolist(), strict=True)
    ]
    report_duplicates(frames, copy_labels, class_ids, problems)
    return FrameSet(tuple(frames), task, classes, problems.get_problems(), class_ids, group_unit, layouts)


def _read_frames(
    paths: Sequence[Path], options: LabelOptions, problems: ProblemCollector, decode_unlabelled_videos: bool
) -> tuple[list[Frame], tuple[LayoutChoice, ...]]:
    trees = scan_directories(paths)
    image_directories = _resolve_directories(options.image_directories, list(trees.values()), "--images")
    mask_directories = _resolve_directories(options.mask_directories, list(trees.values()), "--masks")
    frames_by_location: dict[tuple[Path, int | None], Frame] = {}
    layouts = []
    for origin, tree in zip(find_source_origins(trees, options.centres), trees.values(), strict=True):
        if len(trees) == 1:
            tree = _add_outside_directories(tree, [*image_directories, *mask_directories])
        source = SourceTree(
            tree,
            [directory for directory in image_directories if len(trees) == 1 or directory.is_relative_to(tree.root)],
            [directory for directory in mask_directories if len(trees) == 1 or directory.is_relative_to(tree.root)],
            keeps_unpaired_masks=options.layout == FALLBACK_LAYOUT,
        )
        result = read_tree(source, options, decode_unlabelled_videos=decode_unlabelled_videos)
        layouts.append(LayoutChoice(origin.name, result.name, result.context.reason))
        prefix = f"{origin.name}/" if len(trees) > 1 else ""
        problems.extend(result.context.problems.get_problems(), prefix)
        for frame in result.frames:
            # Annotation files of one directory, such as `train.json` and `test.json`, each list all its images.
            frame = origin.apply(frame, prefix)
            earlier = frames_by_location.setdefault((frame.path, frame.index), frame)
            if earlier is not frame and frame.labelled:
                if earlier.labelled:
                    message = "{n} frames are labelled by several of the paths. Let each frame belong to one."
                    problems.add("several_labels", message, f"{earlier.id} and {frame.id}", fatal=True)
                frames_by_location[frame.path, frame.index] = frame
    return qualify_video_names(list(frames_by_location.values())), tuple(layouts)


def _resolve_directories(directories: Sequence[Path], trees: Sequence[DirectoryListing], option: str) -> list[Path]:
    """Resolve each of `directories` against every DATA path or, if none contains it, the working directory."""
    resolved = []
    for directory in directories:
        candidates = [tree.root / directory for tree in trees if (tree.root / directory).is_dir()] or [directory]
        candidates = [Path(os.path.abspath(candidate)) for candidate in candidates]  # noqa: PTH100 - as in `scan`
        if not candidates[0].is_dir():
            raise InputError(f"{option} {directory} is not a directory.\nGive its path from here, or from DATA.")
        if len(trees) > 1 and not any(candidates[0].is_relative_to(tree.root) for tree in trees):
            raise InputError(f"{option} {directory} is in none of the DATA paths.\nName a directory inside one.")
        resolved += candidates
    return resolved


def _add_outside_directories(tree: DirectoryListing, directories: Sequence[Path]) -> DirectoryListing:
    outside = [directory for directory in directories if not directory.is_relative_to(tree.root)]
    files = [file for directory in outside for file in DirectoryListing.scan(directory).files]
    return replace(tree, files=tuple(dict.fromkeys([*tree.files, *files]))) if files else tree


def _reject_single_class(
    frames: list[Frame], layouts: tuple[LayoutChoice, ...], options: LabelOptions, problems: ProblemCollector
) -> tuple[list[Frame], tuple[LayoutChoice, ...]]:
    """Remove the labels if they all come from one directory name that no option declares to be a class."""
    sources = {layout.source for layout in layouts if layout.name == FALLBACK_LAYOUT}
    has_annotations = any(frame.annotation for frame in frames)
    labels = set(unify_spellings(frame.label for frame in frames).values()) - {None}
    if not sources or options.layout or len(labels) != 1:
        return frames, layouts
    label = str(labels.pop())
    if options.is_normal(label) and not has_annotations:
        return frames, layouts
    message = "One directory name is not a classification task. To score frames of one class, pass --layout folders."
    problems.add("single_class", message, label)
    reason = f"it has only one directory that may be a class, {label}"
    return (
        [replace(frame, label=None) if frame.source in sources else frame for frame in frames],
        tuple(LayoutChoice(layout.source, None, reason) if layout.source in sources else layout for layout in layouts),
    )


def _unify_origins(frames: list[Frame], problems: ProblemCollector) -> list[Frame]:
    """Merge the names of centres, patients, videos and folds that differ only in how they were typed."""
    centres, patients, videos, folds = (
        unify_spellings(getattr(frame, field) for frame in frames) for field in ("centre", "patient", "video", "fold")
    )
    if any(name != spelling for names in (centres, patients, videos, folds) for name, spelling in names.items()):
        frames = [
            replace(
                frame,
                centre=centres[frame.centre],
                patient=patients[frame.patient],
                video=videos[frame.video],
                fold=folds[frame.fold],
            )
            for frame in frames
        ]
    _report_unnamed_patients(frames, problems)
    return frames


def _report_unnamed_patients(frames: Sequence[Frame], problems: ProblemCollector) -> None:
    """Report frames without a patient in a centre that names some. In a directory that names some, it is fatal."""
    directories_by_centre = defaultdict(set)
    for frame in frames:
        if frame.patient and frame.labelled:
            directories_by_centre[frame.centre].add(frame.id.rpartition("/")[0])
    for frame in frames:
        if frame.centre in directories_by_centre and frame.labelled and not (frame.patient or frame.video):
            if frame.id.rpartition("/")[0] in directories_by_centre[frame.centre]:
                message = (
                    "{n} frames have no patient, though others in their directory do, so a patient may span folds. "
                    "Name the patient of every frame, in the table or with --groups."
                )
                problems.add("no_group", message, frame.id, fatal=True)
            else:
                message = "{n} frames lie in directories without patients, and are grouped by their appearance."
                problems.add("no_group", message, frame.id)


def _is_single_video(frames: Sequence[Frame]) -> bool:
    return all(frame.video and (frame.centre, frame.video) == (frames[0].centre, frames[0].video) for frame in frames)


def _infer_task(frames: list[Frame], problems: ProblemCollector) -> Task | None:
    classified = next((frame for frame in frames if frame.label), None)
    annotated = next((frame for frame in frames if frame.annotation), None)
    if classified and annotated:
        message = "Some frames have a class and others masks or boxes. Use them separately, or choose with --layout."
        problems.add("mixed_tasks", message, f"{classified.id} and {annotated.id}", fatal=True)
    if annotated:
        return "localise"
    return "classify" if classified else None
