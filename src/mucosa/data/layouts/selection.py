"""Selection of the layout that explains a tree, and accounting for every file that it does not explain."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import combinations
from pathlib import Path

from mucosa.data.dataset import Annotation, Frame
from mucosa.data.io.file_index import ANNOTATION_SUFFIXES, TABLE_SUFFIXES, UNSUPPORTED_SUFFIXES
from mucosa.data.io.masks import read_mask
from mucosa.data.io.tables import parse_tables
from mucosa.data.label_options import LabelOptions
from mucosa.data.layouts import LAYOUTS, origins
from mucosa.data.layouts.context import LayoutContext, SourceTree
from mucosa.data.layouts.directory_origins import apply_directory_origins
from mucosa.data.layouts.table_centres import apply_table_centres
from mucosa.data.naming import is_negative_name, split_words
from mucosa.errors import InputError
from mucosa.utils.text import natural_sort_key

FALLBACK_LAYOUT = "folders"  # it fits almost any tree, so it applies only if nothing else may hold labels
_MASK_LAYOUTS = ("masks", "polypgen")
_SAMPLE_LINE_COUNT = 50
_SAMPLE_MASK_COUNT = 30
_MAX_EMPTY_MASK_FRACTION = 0.1  # of the frames with a box, for the masks to replace the boxes


@dataclass
class LayoutResult:
    name: str | None  # several are joined by ` + `
    frames: list[Frame]
    context: LayoutContext

    @cached_property
    def labelled_ids(self) -> set[str]:
        return {frame.id for frame in self.frames if frame.labelled}


def read_tree(source: SourceTree, options: LabelOptions, *, decode_unlabelled_videos: bool) -> LayoutResult:
    """Return all frames of `source`, labelled or not, with their origins. Problems are in the result's context."""
    result = _select_layout(source, options)
    context = result.context
    frames = _add_unlabelled_frames(result.frames, context, decode_unlabelled_videos)
    frames = _apply_negative_directories(frames, context)
    frames = origins.apply_file_tables(frames, context)
    frames = origins.apply_dicom_patients(frames, context)
    frames = apply_table_centres(frames, context)
    frames = apply_directory_origins(frames)
    frames = origins.apply_group_tables(frames, context)
    frames = origins.apply_split_lists(frames, context)
    frames = origins.apply_file_name_splits(frames)
    frames = origins.remove_lesion_placeholders(frames, context)
    result = LayoutResult(result.name, frames, context)
    _report_unused_images(result)
    _report_unused_annotation_files(result)
    for error in source.errors.values():
        context.problems.add("unreadable_labels", "{n} files that may hold labels cannot be read.", error, fatal=True)
    return result


def _run_layout(name: str, source: SourceTree, options: LabelOptions) -> LayoutResult:
    context = LayoutContext(source, options)
    return LayoutResult(name, LAYOUTS[name].read(context), context)


def _select_layout(source: SourceTree, options: LabelOptions) -> LayoutResult:
    if options.layout is not None:
        if options.layout not in LAYOUTS:
            raise InputError(f"There is no layout {options.layout!r}.\nChoose --layout from {', '.join(LAYOUTS)}.")
        result = _run_layout(options.layout, source, options)
        if not (result.frames or result.context.problems.get_problems() or source.errors):
            raise InputError(
                f"--layout {options.layout} expects {LAYOUTS[options.layout].expected}, but {source.listing.root} has "
                "none.\nOmit --layout to detect the layout."
            )
        return result

    named_file = source.listing.annotation_file
    names = [name for name in LAYOUTS if name != FALLBACK_LAYOUT]
    results = [_run_layout(name, source, options) for name in names if LAYOUTS[name].reads_named_file or not named_file]
    if named_file and not any(result.labelled_ids for result in results):
        # The named file may hold only the origins or the class names of masks.
        results += [_run_layout(name, source, options) for name in _MASK_LAYOUTS]
    if candidates := [result for result in results if result.labelled_ids]:
        result = _combine_results(_remove_redundant_results(candidates, source), source)
        for other in results:  # a malformed annotation file must not make its frames unlabelled or negative
            if not other.labelled_ids:
                result.context.problems.extend(
                    problem for problem in other.context.problems.get_problems() if problem.fatal
                )
        return result
    for result in results:
        if result.context.problems.get_problems():
            return result
    if source.errors:
        return LayoutResult(None, [], LayoutContext(source, options, reason="its label files cannot be read"))
    if named_file:
        raise InputError(f"{named_file} holds no labels that can be read.\n{_describe_expected_content(named_file)}")
    result = _run_layout(FALLBACK_LAYOUT, source, options)
    if not result.frames:
        result.name, result.context.reason = None, "it has no annotation file, mask or class directory"
    return result


def _describe_expected_content(path: Path) -> str:
    names_by_suffix = {".json": ("coco", "labelme", "labelstudio"), ".xml": ("voc", "cvat")}
    default_names = ("table",) if path.suffix.lower() in TABLE_SUFFIXES else ("yolo", "boxes")
    names = names_by_suffix.get(path.suffix.lower(), default_names)
    return f"Expected {', or '.join(LAYOUTS[name].expected for name in names)}."


def _remove_redundant_results(results: list[LayoutResult], source: SourceTree) -> list[LayoutResult]:
    """Remove each layout whose frames are all labelled by one that it yields to, or by the masks of --masks."""

    def is_superseded(result: LayoutResult, other: LayoutResult) -> bool:
        if other.name == "table" and result.name in _MASK_LAYOUTS:
            return any(frame.annotation and frame.annotation.mask for frame in other.frames)
        if other.name == "polypgen" and result.name in LAYOUTS and "polypgen" in LAYOUTS[result.name].yields_to:
            return True
        # CVAT writes empty masks for frames that have only boxes.
        if result.name == "masks" and _get_empty_mask_fraction(result, other) == 1:
            return result.labelled_ids <= other.labelled_ids
        if other.name == "masks" and _get_empty_mask_fraction(other, result) > _MAX_EMPTY_MASK_FRACTION:
            return False
        if other.name == "masks" and result.name == "coco":  # outlines may differ from the masks, but boxes follow them
            has_boxes_only = not any(frame.annotation and frame.annotation.outlined for frame in result.frames)
            return has_boxes_only and result.labelled_ids <= other.labelled_ids
        return other.name in LAYOUTS[result.name or ""].yields_to and result.labelled_ids <= other.labelled_ids

    selected = [
        result
        for result in results
        if any(
            file.is_relative_to(directory)
            for directory in source.mask_directories
            for file in result.context.used_files
        )
    ]
    results = selected or results
    remaining = [
        result
        for result in results
        if not any(is_superseded(result, other) for other in results if other is not result)
    ]
    for result in results:
        if remaining and LAYOUTS[result.name or ""].is_derived_from_masks:
            remaining[0].context.used_files |= result.context.used_files
    return remaining


def _get_empty_mask_fraction(masks: LayoutResult, shapes: LayoutResult) -> float:
    """Return the fraction of empty masks in a sample of the frames in which `shapes` has a lesion."""
    lesion_ids = {frame.id for frame in shapes.frames if frame.annotation and frame.annotation.shapes}
    paths = [frame.annotation.mask for frame in masks.frames if frame.annotation and frame.id in lesion_ids]
    are_empty = []
    for path in filter(None, paths[:: 1 + len(paths) // _SAMPLE_MASK_COUNT]):
        with suppress(InputError):  # reported when the frames are validated
            are_empty.append(not read_mask(path)[0].any())
    return sum(are_empty) / max(len(are_empty), 1)


def _combine_results(results: list[LayoutResult], source: SourceTree) -> LayoutResult:
    """Merge layouts that label different frames. Two that label the same frame are ambiguous."""
    for first, second in combinations(results, 2):
        if shared_ids := first.labelled_ids & second.labelled_ids:
            evidence = "; ".join(f"{result.name}: {result.context.reason}" for result in results)
            raise InputError(
                f"{source.listing.root} has labels in several layouts for {min(shared_ids)} ({evidence}).\n"
                f"Choose one with {' or '.join(f'--layout {result.name}' for result in results)}."
            )
    if len(results) == 1:
        return results[0]
    context = results[0].context
    for result in results[1:]:
        context.used_files |= result.context.used_files
        context.problems.extend(result.context.problems.get_problems())
        context.reason += f"; {result.context.reason}"
    frames = sorted((frame for result in results for frame in result.frames), key=lambda frame: frame.labelled)
    unique_frames = {frame.id: frame for frame in frames}
    return LayoutResult(" + ".join(str(result.name) for result in results), list(unique_frames.values()), context)


def _add_unlabelled_frames(frames: list[Frame], context: LayoutContext, decode_videos: bool) -> list[Frame]:
    frames_by_id = {frame.id: frame for frame in frames}
    used_paths = {frame.path for frame in frames}
    for image in context.source.frame_images:
        if image not in used_paths and image not in context.used_files:
            frame = context.make_frame(image)
            frames_by_id[frame.id] = frame
    for video in context.tree.videos:
        if video not in context.used_files:
            is_decoded = decode_videos or video in used_paths
            for frame in context.list_video_frames(video) if is_decoded else [context.make_frame(video)]:
                frames_by_id.setdefault(frame.id, frame)
    return sorted(frames_by_id.values(), key=lambda frame: natural_sort_key(frame.id))


def _apply_negative_directories(frames: list[Frame], context: LayoutContext) -> list[Frame]:
    """Make negatives of the images in a directory such as `normal`, which lies beside annotated frames."""
    if all(frame.labelled for frame in frames) or not any(frame.annotation for frame in frames):
        return frames
    directories = {frame.id.rpartition("/")[0] for frame in frames if frame.labelled}
    annotated_names = {split_words(part) for directory in directories for part in directory.split("/")}
    # SUN has `sundatabase_negative_part3` beside `sundatabase_positive_part1`.
    twin_names = {
        tuple("negative" if word == "positive" else word for word in words if not word.isdigit())
        for words in annotated_names
        if "positive" in words
    }

    @cache
    def is_negative(name: str) -> bool:
        is_twin = tuple(word for word in split_words(name) if not word.isdigit()) in twin_names
        is_named = is_twin or is_negative_name(name) or context.options.is_normal(name)
        return is_named and split_words(name) not in annotated_names

    videos = set(context.tree.videos)
    return [
        replace(frame, annotation=Annotation())
        if not frame.labelled and frame.path not in videos and any(map(is_negative, frame.id.split("/")[:-1]))
        else frame
        for frame in frames
    ]


def _report_unused_images(result: LayoutResult) -> None:
    context, source = result.context, result.context.source
    frame_paths = {frame.path for frame in result.frames}
    # Masks of unlabelled frames may be their labels, and under class directories they show that the names are not.
    is_chosen = context.options.layout is not None or bool(source.mask_directories or source.listing.annotation_file)
    has_unlabelled_frames = not result.frames or not all(frame.labelled for frame in result.frames)
    may_hold_labels = not is_chosen and (has_unlabelled_frames or result.name == FALLBACK_LAYOUT)
    has_no_annotations = result.name in (None, FALLBACK_LAYOUT)
    unexplained, previews, selected = (
        set(source.masks.unexplained),
        set(source.masks.previews),
        set(source.selected_images),
    )
    for image in context.tree.images:
        if image in frame_paths or image in context.used_files:
            continue
        name = context.tree.get_relative_name(image)
        if image not in selected:
            context.problems.add("excluded_image", "{n} images are outside --images, and are not used.", name)
        elif may_hold_labels and image not in previews and (image in unexplained or has_no_annotations):
            message = (
                "{n} images look like masks, but their names do not show that they are the lesion masks of the frames. "
                "Select the directories with --images DIR and --masks DIR, or choose a --layout."
            )
            context.problems.add("ambiguous_layout", message, name, fatal=True)
        else:
            message = "{n} auxiliary images, such as other masks and previews, are not used. --masks DIR selects masks."
            context.problems.add("auxiliary_image", message, name)
    for path, kind in context.tree.dicom_kinds.items():
        if kind == "other":
            message = "{n} DICOM files hold no image or video, and are not used."
            context.problems.add("unused_file", message, context.tree.get_relative_name(path))


def _report_unused_annotation_files(result: LayoutResult) -> None:
    context, source = result.context, result.context.source
    files = context.tree.get_annotation_files(ANNOTATION_SUFFIXES | UNSUPPORTED_SUFFIXES)
    files = [file for file in files if file not in context.used_files and file not in source.errors]
    matches = source.matcher.match_files(files) if files else {}
    is_fallback = result.name == FALLBACK_LAYOUT and context.options.layout is None
    for file in files:
        name = context.tree.get_relative_name(file)
        names_images = file in matches or any(map(source.frame_index.find, _sample_words(file, source)))
        if names_images and is_fallback and not _holds_scores(file, source):
            message = (
                "{n} files describe the images in a format that is not recognised, so the directory names may not be "
                f"the classes. --layout table expects {LAYOUTS['table'].expected}; --layout folders uses the names."
            )
            context.problems.add("ambiguous_layout", message, name, fatal=True)
        elif result.name is None and file.suffix.lower() in TABLE_SUFFIXES:
            context.problems.add(
                "unread_table", f"{{n}} tables give no labels. Expected {LAYOUTS['table'].expected}.", name
            )
        elif file.suffix.lower() in UNSUPPORTED_SUFFIXES:
            message = "{n} files have a format that cannot be read, and are not used. Convert them to PNG, MP4 or CSV."
            context.problems.add("unsupported_file", message, name)
        elif names_images or file.suffix.lower() not in (".txt", ".yaml", ".yml"):
            context.problems.add("unused_file", "{n} annotation files or tables are not used.", name)


def _sample_words(path: Path, source: SourceTree) -> Iterator[str]:
    """Yield the words at the start of a file that can be names of images."""
    if path.suffix.lower() in TABLE_SUFFIXES:
        words = [cell for sheet in source.read_sheets(path) for row in sheet.grid[:_SAMPLE_LINE_COUNT] for cell in row]
    else:
        words = []
        with source.record_errors(path), path.open(encoding="utf-8", errors="replace") as stream:
            words = re.split(r"""["'<>,;:\s]+""", stream.read(16384))
    # A short word of prose, such as `a`, may equal a stem by accident.
    return (word for word in words if not word.isdigit() and re.search(r"[0-9]|\.\w", word))


def _holds_scores(path: Path, source: SourceTree) -> bool:
    """Return whether `path` is a model's output, which says nothing against class directories."""
    if path.suffix.lower() not in TABLE_SUFFIXES:
        return False
    tables = parse_tables(
        path, source.read_sheets(path), lambda roles: "file" in roles and bool(roles.keys() & {"score", "prediction"})
    )
    return next(tables, None) is not None
