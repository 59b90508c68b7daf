"""Checking every frame and annotation, and collecting the statistics that later steps need."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from mucosa.data.dataset import Annotation, Frame, ProblemCollector, serialize_shapes
from mucosa.data.ground_truth import compute_shape_box, rasterize_shapes
from mucosa.data.measurement import FrameMeasurement, MeasurementOptions
from mucosa.data.measurement_cache import load_measurements
from mucosa.errors import InputError
from mucosa.utils.hashing import compute_digest
from mucosa.utils.progress import iterate_with_progress


@dataclass(frozen=True, slots=True)
class FrameStatistics:
    frame: Frame
    appearance: NDArray[np.float32]
    lesions: tuple[tuple[str, float], ...] = ()  # each one's name in its file, and its box area as a fraction
    values: tuple[str, ...] = ()  # every value in the mask but 0
    border_fraction: float = 0  # the fraction of the mask's outermost pixels that are not 0


type _ProblemReporter = Callable[[str, str], None]  # takes the kind and the detail

_MESSAGES = {
    "unreadable_file": "{n} files cannot be read. Replace or remove them.",
    "size_mismatch": "{n} masks or annotations differ in size from their images. Export them at the images' size.",
    "bad_annotation": "{n} annotations are empty, malformed or outside their frame. Correct or delete them.",
    "inset": "{n} frames show an inset: a second image or a scope-position panel.",
    "blank_frame": "{n} frames are blank. Check that they were exported whole.",
}
_NON_FATAL_KINDS = ("inset", "blank_frame")


def validate_frames(
    frames: Sequence[Frame],
    problems: ProblemCollector,
    *,
    detect_insets: bool,
    zero_is_lesion: bool,
    keypoints: bool = True,
) -> list[FrameStatistics]:
    """Return the statistics of every frame that can be read, and add what is wrong with any to `problems`.

    Args:
        detect_insets: Also detect insets.
        zero_is_lesion: A mask's value 0 may be a lesion, since the label map names it.
        keypoints: Include the keypoints in each perceptual hash.
    """
    statistics = []
    options = MeasurementOptions(detect_insets=detect_insets, zero_is_lesion=zero_is_lesion, detect_keypoints=keypoints)
    outcomes = load_measurements(frames, options)
    for frame, outcome in zip(frames, iterate_with_progress(outcomes, "Checking frames", len(frames)), strict=True):

        def report_problem(kind: str, detail: str, frame: Frame = frame) -> None:
            problems.add(kind, _MESSAGES[kind], detail, fatal=frame.labelled and kind not in _NON_FATAL_KINDS)

        if isinstance(outcome, InputError):
            report_problem("unreadable_file", str(outcome))
        else:
            statistics.append(_validate_frame(frame, outcome, report_problem))
    return statistics


def _validate_frame(frame: Frame, measurement: FrameMeasurement, report_problem: _ProblemReporter) -> FrameStatistics:
    if measurement.is_blank:
        report_problem("blank_frame", frame.id)
    if measurement.has_inset:
        report_problem("inset", frame.id)
    frame = replace(
        frame, size=measurement.size, digest=measurement.digest, perceptual_hash=measurement.perceptual_hash
    )
    appearance = np.frombuffer(measurement.appearance, np.float32)
    annotation, mask = frame.annotation, measurement.mask
    if annotation is None:
        return FrameStatistics(frame, appearance)
    if isinstance(mask, str):
        report_problem("unreadable_file", mask)
        return FrameStatistics(frame, appearance)
    if annotation.mask and mask:
        if mask.size != frame.size:
            report_problem("size_mismatch", _describe_mismatch("/".join(annotation.mask.parts[-2:]), mask.size, frame))
        frame = replace(frame, annotation_digest=mask.digest)
        return FrameStatistics(frame, appearance, mask.lesions, mask.values, mask.border_fraction)
    if annotation.size and annotation.size != frame.size:
        report_problem("size_mismatch", _describe_mismatch("its annotation", annotation.size, frame))
        return FrameStatistics(frame, appearance)
    lesions = _validate_shapes(frame, annotation, report_problem)
    frame = replace(frame, annotation_digest=compute_digest(serialize_shapes(annotation.shapes).encode()))
    return FrameStatistics(frame, appearance, lesions)


def _describe_mismatch(name: str, size: tuple[int, int], frame: Frame) -> str:
    return f"{name} is {size[1]}x{size[0]}, but {frame.id} is {frame.size[1]}x{frame.size[0]}"


def _validate_shapes(
    frame: Frame, annotation: Annotation, report_problem: _ProblemReporter
) -> tuple[tuple[str, float], ...]:
    """Return the label and the box area fraction of each valid shape that is not a crowd region."""
    lesions = []
    for shape in annotation.shapes:
        try:
            if shape.rle:
                rasterize_shapes([shape], [1], frame.size)
            x0, y0, x1, y1 = compute_shape_box(shape, frame.size).tolist()
            if not (x0 < x1 and y0 < y1):
                raise InputError(f"the box {list(shape.box)} has no area inside the frame")
        except InputError as error:
            report_problem("bad_annotation", f"{frame.id}: {error}")
            continue
        if not shape.is_crowd:
            lesions.append((shape.label, (x1 - x0) * (y1 - y0) / frame.size[0] / frame.size[1]))
    return tuple(lesions)
