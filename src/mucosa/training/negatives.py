"""`--negatives`: images and videos that are known to hold no lesion. They belong to no centre or fold."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mucosa.data.dataset import Annotation, Frame, FrameSet, Problem, ProblemCollector
from mucosa.data.io.video import decode_video, read_duration_s
from mucosa.data.label_options import LabelOptions
from mucosa.data.loader import load_dataset
from mucosa.data.provenance import TrainingProvenance
from mucosa.data.sources import list_sources
from mucosa.data.validation import validate_frames
from mucosa.errors import InputError
from mucosa.reports.visualization import write_image
from mucosa.utils.progress import iterate_with_progress, log_message
from mucosa.utils.text import normalize_name

MAX_NEGATIVE_COUNT = 5000  # an hour on a CPU draws about this many, so more would never be seen
_MIN_INTERVAL_S = 0.5  # between the frames that are taken from a video


@dataclass(frozen=True)
class NegativeSources:
    images: Sequence[Frame]
    videos: Sequence[Frame]  # one entry per file


def find_negative_sources(paths: Sequence[Path], data: FrameSet, label_options: LabelOptions) -> NegativeSources:
    """List the files below `paths`, or raise if labels beside them mark a lesion."""
    if data.task == "classify" and not data.classes.normal:
        raise InputError("--negatives needs a class that means no lesion.\nName it with --normal.")
    images, videos = list_sources(paths)
    labelled = load_dataset(paths, LabelOptions(label_options.normal, label_options.renames))
    # A directory such as `patient1` reads as a class too, so only known labels count, or those beside a normal one.
    lesion_labels = {normalize_name(name) for name in data.classes.names if name not in data.classes.normal}
    if labelled.classes.normal:
        lesion_labels |= {
            normalize_name(name) for name in labelled.classes.names if name not in labelled.classes.normal
        }
    if lesion_ids := [
        frame.id for frame in labelled.frames if frame.lesions or normalize_name(frame.label or "") in lesion_labels
    ]:
        problem = Problem(
            "lesions", f"--negatives holds {len(lesion_ids):,} frames with lesion labels.", tuple(lesion_ids)
        )
        raise InputError(f"{problem.describe()}\nPass them as DATA, or take them out.")
    if labelled.task == "localise" or any(problem.kind == "unreadable_labels" for problem in labelled.problems):
        labelled.validate_and_select_labelled()  # annotations that cannot be read may mark lesions
    # The loader's frames name their patients and videos.
    named_frames = {frame.path: frame for frame in labelled.frames if frame.index is None}
    return NegativeSources(*([named_frames.get(frame.path, frame) for frame in group] for group in (images, videos)))


def load_negatives(sources: NegativeSources, data: FrameSet, cache_directory: Path) -> list[Frame]:
    """Return the negative frames, labelled as normal, without copies or relatives of any frame in `data`."""
    frames = [*sources.images, *_extract_video_frames(sources.videos, cache_directory)]
    if len(frames) > MAX_NEGATIVE_COUNT:
        log_message(f"Note: of {len(frames):,} negative frames, {MAX_NEGATIVE_COUNT:,} evenly spaced ones are used.")
        frames = [frames[index] for index in np.linspace(0, len(frames) - 1, MAX_NEGATIVE_COUNT).astype(int)]
    label, annotation = (data.classes.normal[0], None) if data.task == "classify" else (None, Annotation())
    frames = [replace(frame, label=label, annotation=annotation) for frame in frames]
    problems = ProblemCollector()
    frames = [entry.frame for entry in validate_frames(frames, problems, detect_insets=False, zero_is_lesion=False)]
    FrameSet(tuple(frames), data.task, data.classes, problems.get_problems()).validate_and_select_labelled()

    is_unrelated, _ = TrainingProvenance().with_labelled(data.frames).find_unseen_frames(frames)
    if related_ids := tuple(frame.id for frame, is_kept in zip(frames, is_unrelated, strict=True) if not is_kept):
        message = f"{len(related_ids):,} negative frames are copies or relatives of frames in DATA, and are left out."
        description = Problem("related_negatives", message, related_ids).describe(20)
        if not is_unrelated.any():
            raise InputError(f"{description}\nGive --negatives from other patients.")
        log_message(f"Note: {description}")
    return [frame for frame, is_kept in zip(frames, is_unrelated, strict=True) if is_kept]


def _extract_video_frames(videos: Sequence[Frame], directory: Path) -> Iterator[Frame]:
    """Write evenly spaced frames as images, so that each video is decoded only once."""
    interval_s = max(_MIN_INTERVAL_S, sum(read_duration_s(video.path) or 0 for video in videos) / MAX_NEGATIVE_COUNT)
    for video_index, video in enumerate(videos):
        next_time_s = 0.0
        for decoded in iterate_with_progress(decode_video(video.path), f"Reading {video.id}", None):
            if decoded.time_s >= next_time_s:
                next_time_s = decoded.time_s + interval_s
                path = directory / "negatives" / f"{video_index}-{decoded.index}.jpg"
                if not path.is_file():
                    write_image(path, decoded.pixels(), 95)
                yield replace(video, id=f"{video.id}#{decoded.index}", path=path, video=video.video or video.id)
