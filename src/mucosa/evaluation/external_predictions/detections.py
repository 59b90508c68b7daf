"""Turning lists of scored boxes and outlines, from any file format, into findings."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from mucosa.data.dataset import LESION, Frame, FrameSet, Shape
from mucosa.data.ground_truth import compute_shape_box, rasterize_shapes
from mucosa.errors import InputError, ResultWarning
from mucosa.evaluation.external_predictions.pairing import (
    Assignment,
    ExternalPredictions,
    ReadOptions,
    merge_lesion_classes,
)
from mucosa.structures.findings import Boxes, Classes, Findings
from mucosa.utils import limits
from mucosa.utils.text import normalize_name

SIGNIFICANCE_LEVEL = 0.001  # of the evidence that settles between two readings of a file
_MAX_OVERHANG = 0.1  # of the frame's side, by which a box may extend beyond the frame
_MAX_OVERHANGING_FRACTION = 0.2


@dataclass(frozen=True, slots=True)
class Detection:
    shape: Shape  # its label is the category id
    score: float | None
    reported: bool | None = None  # as `mucosa predict` saved it
    track_id: int | None = None


def build_predictions(
    assignment: Assignment[list[Detection]],
    category_names: Mapping[str, str],
    data: FrameSet,
    options: ReadOptions,
    source: Path,
) -> ExternalPredictions:
    """Check the detections, map their categories to classes, and apply the threshold."""
    by_frame = assignment.by_frame
    detections = [detection for frame_detections in by_frame.values() for detection in frame_detections]
    _check_scores(detections, source)
    _check_coordinates(by_frame, data, source)
    categories = {detection.shape.label for detection in detections}
    data, labels, class_warnings = _map_categories(categories, category_names, data, options, source)
    has_outlines = any(detection.shape.polygons or detection.shape.rle for detection in detections)
    has_tracks = any(detection.track_id for detection in detections)
    # Saved scores are rounded, so the saved flags are the exact record of the saved operating point.
    uses_saved_flags = options.requested_threshold in (None, options.saved_threshold) and all(
        detection.reported is not None for detection in detections
    )

    def is_reported(detection: Detection) -> bool:
        return bool(detection.reported) if uses_saved_flags else _get_score(detection) >= options.threshold

    def load_findings(frame: Frame) -> Findings:
        kept = [detection for detection in by_frame[frame.id] if labels[detection.shape.label]]
        kept.sort(key=lambda detection: (_get_score(detection), labels[detection.shape.label]))
        reported = [detection.shape for detection in kept if is_reported(detection)]
        try:
            xyxy = [compute_shape_box(detection.shape, frame.size) for detection in kept]
            mask = None
            if has_outlines:
                mask = rasterize_shapes(reported, [labels[shape.label] for shape in reported], frame.size)
        except InputError as error:
            raise InputError(
                f"In {source}, for {frame.id}, {error}.\nSave the predictions at the frames' size."
            ) from error
        track_ids = [detection.track_id or 0 for detection in kept] if has_tracks else None
        box_labels = [labels[detection.shape.label] for detection in kept]
        boxes = Boxes.from_arrays(
            xyxy, list(map(_get_score, kept)), box_labels, list(map(is_reported, kept)), track_ids
        )
        return Findings(boxes=boxes, mask=mask)

    threshold = options.threshold
    if uses_saved_flags and options.saved_threshold is None:
        threshold = _infer_threshold(detections, threshold)
    return ExternalPredictions(
        data,
        {frame.id: partial(load_findings, frame) for frame in data.frames if frame.id in by_frame},
        threshold,
        all(detection.score is not None for detection in detections),
        assignment.warnings + class_warnings,
        labels,
    )


def _get_score(detection: Detection) -> float:
    return 1.0 if detection.score is None else detection.score


def _infer_threshold(detections: Sequence[Detection], default: float) -> float:
    """Return `default` if it explains the saved flags, and otherwise the lowest reported score."""
    if all(detection.reported == (_get_score(detection) >= default) for detection in detections):
        return default
    return min((_get_score(detection) for detection in detections if detection.reported), default=1.0)


def _check_scores(detections: Sequence[Detection], source: Path) -> None:
    scores = [detection.score for detection in detections if detection.score is not None]
    if 0 < len(scores) < len(detections):
        raise InputError(
            f"In {source}, {len(detections) - len(scores):,} of {len(detections):,} boxes have no score.\n"
            "Give every box a score."
        )
    if invalid := [score for score in scores if not 0 <= score <= 1]:
        raise InputError(f"{source} has a box with score {invalid[0]:g}.\nSave scores as probabilities, from 0 to 1.")


def _check_coordinates(by_frame: Mapping[str, list[Detection]], data: FrameSet, source: Path) -> None:
    """Reject boxes that are evidently in another convention, or in the pixels of resized frames."""
    rows = [
        (*detection.shape.box, *((1, 1) if detection.shape.relative else frame.size[::-1]))
        for frame in data.frames
        for detection in by_frame.get(frame.id, ())
        if detection.shape.box
    ]
    if not rows:
        return
    starts, ends, extents = np.split(np.array(rows, float), 3, axis=1)
    is_outside = ((starts < -_MAX_OVERHANG * extents) | (ends > (1 + _MAX_OVERHANG) * extents)).any(axis=1)
    if (ends < starts).any():
        cause = "a box has a negative width or height"
    elif is_outside.sum() > max(1, _MAX_OVERHANGING_FRACTION * len(rows)):
        cause = f"{is_outside.sum():,} of {len(rows):,} boxes extend far beyond their frames"
    elif extents.min() > 1 and ends.max() <= 2:
        cause = "every box is at most two pixels in size"
    else:
        return
    raise InputError(
        f"In {source}, {cause}.\nCOCO's bbox is [left, top, width, height] in the original frame's pixels, and a YOLO "
        "line is `class x_centre y_centre width height confidence` in fractions of the frame."
    )


def _map_categories(
    categories: set[str], category_names: Mapping[str, str], data: FrameSet, options: ReadOptions, source: Path
) -> tuple[FrameSet, dict[str, int], list[ResultWarning]]:
    """Return the data with the classes to score, and the class id of each of `categories`, or 0 to ignore it."""
    class_ids = {normalize_name(name): class_id for class_id, name in enumerate(data.classes.names, 1)}
    class_ids |= {normalize_name(value): class_id for value, class_id in data.class_ids.items()}

    def find_class_id(name: str) -> int | None:
        if normalize_name(name) in class_ids:
            return class_ids[normalize_name(name)]
        renamed = options.labels.rename(name)
        return 0 if renamed is None else class_ids.get(normalize_name(renamed))

    names = {category: category_names.get(category, category) for category in sorted(categories)}
    labels = {category: class_id for category, name in names.items() if (class_id := find_class_id(name)) is not None}
    unknown = [category for category in names if category not in labels]
    if not unknown:
        return data, labels, []
    unknown_names = list(dict.fromkeys(names[category] for category in unknown))
    # If the tool knows every labelled class, its other classes are findings that the labels deny.
    if (
        data.classes.names not in ((), (LESION,))
        and set(map(find_class_id, category_names.values())) >= set(data.class_ids.values())
        and category_names.keys() >= set(unknown)
        and len(data.classes.names) + len(unknown_names) <= limits.MAX_CLASSES
    ):
        classes = Classes((*data.classes.names, *unknown_names))
        labels |= {category: classes.names.index(names[category]) + 1 for category in unknown}
        message = f"No labelled lesion is of class {', '.join(unknown_names)}, so such predictions are false alarms."
        return replace(data, classes=classes), labels, [ResultWarning(message, "unlabelled_classes")]
    if len(data.classes.names) > 1 and len(categories) > 1:
        raise InputError(
            f"{source} has the categories {', '.join(unknown_names[:10])}, but the labels have "
            f"{', '.join(data.classes.names)}.\nName them in COCO's `categories` or in a classes.txt beside YOLO "
            "files, or rename them with --label-map."
        )
    data, warnings = merge_lesion_classes(data)
    if len(categories) > 1:
        message = (
            f"The labels have one lesion class, so the predicted {', '.join([*names.values()][:10])} count as one."
        )
        warnings.append(ResultWarning(message, "merged_classes"))
    return data, labels | dict.fromkeys(unknown, 1), warnings


def get_label_categories(data: FrameSet) -> dict[str, str]:
    """Return the name of each category id in COCO or YOLO labels. An id whose name varies by file is omitted."""
    names: dict[str, set[str]] = defaultdict(set)
    for categories in dict.fromkeys(frame.annotation.categories for frame in data.frames if frame.annotation):
        for category, name in categories:
            names[category].add(name)
    return {
        category: min(options) for category, options in names.items() if len(set(map(normalize_name, options))) == 1
    }


def fill_absent_frames(assignment: Assignment[list[Detection]], data: FrameSet) -> Assignment[list[Detection]]:
    """Give no detections to the frames that a format omits when nothing is found.

    A whole split or centre whose lesions all lack an entry, which is improbable at the rate of entries elsewhere, was
    not predicted on. Its frames stay missing.
    """
    partitions: dict[tuple[str | None, str | None, bool], list[Frame]] = defaultdict(list)
    for frame in data.frames:
        partitions[frame.centre, frame.fold, frame.withheld].append(frame)
    by_frame = dict(assignment.by_frame)
    present = {key for key, frames in partitions.items() if any(frame.id in by_frame for frame in frames)}
    is_absent = [frame.id not in by_frame for key in present for frame in partitions[key] if frame.lesions]
    absence_rate = (sum(is_absent) + 1) / (len(is_absent) + 2) if present else 1
    for key, frames in partitions.items():
        if key in present or absence_rate ** sum(bool(frame.lesions) for frame in frames) > SIGNIFICANCE_LEVEL:
            by_frame |= {frame.id: [] for frame in frames if frame.id not in by_frame}
    return replace(assignment, by_frame=by_frame)
