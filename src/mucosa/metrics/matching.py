"""Matching one frame's predicted boxes to its lesions."""

from __future__ import annotations

from bisect import bisect_right

import numpy as np
from numpy.typing import NDArray

from mucosa.structures.boxes import compute_box_areas, compute_box_intersections
from mucosa.structures.findings import Boxes

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
# The square root of a box's area in pixels: COCO's ranges, and EndoCV2021's. The names are stored in column names.
AREA_RANGES = {
    "all": (0, 1e5),
    "small": (0, 32),
    "medium": (32, 96),
    "large": (96, 1e5),
    "endocv_small": (0, 100),
    "endocv_medium": (100, 200),
    "endocv_large": (200, 1e5),
}
TRUE_POSITIVE, FALSE_POSITIVE, IGNORED = 1, 0, -1

_MIN_AREAS, _MAX_AREAS = np.array(list(AREA_RANGES.values())).T ** 2
_MAX_BOXES_PER_CLASS = 100
_MIN_CROWD_COVERAGE = 0.5

# A cell is one (area range, IoU threshold). A set of cells is an integer with one byte for each, so that one bitwise
# operation matches a box in all of them. On a frame's few boxes, that is much faster than NumPy's overhead per call.
_CELL_RANGES, _CELL_THRESHOLDS = np.indices((len(AREA_RANGES), len(IOU_THRESHOLDS)))
_CELL_COUNT = _CELL_RANGES.size
_IOU_THRESHOLD_LIST = IOU_THRESHOLDS.tolist()
_CELLS_BY_THRESHOLD_COUNT = [
    int.from_bytes(np.less(_CELL_THRESHOLDS, count).tobytes(), "little") for count in range(len(IOU_THRESHOLDS) + 1)
]
_CELLS_BY_AREA_RANGE = [
    (low**2, high**2, int.from_bytes(np.equal(_CELL_RANGES, index).tobytes(), "little"))
    for index, (low, high) in enumerate(AREA_RANGES.values())
]
_ALL_CELLS = _CELLS_BY_THRESHOLD_COUNT[-1]


def rank_boxes(boxes: Boxes) -> Boxes:
    """Sort by descending score, and keep as many per class as COCO scores. Ties go by position, not by input order."""
    boxes = boxes[np.lexsort((boxes.labels, *boxes.xyxy.T, -boxes.scores))]
    if len(boxes) <= _MAX_BOXES_PER_CLASS:
        return boxes
    kept = [np.flatnonzero(boxes.labels == label)[:_MAX_BOXES_PER_CLASS] for label in np.unique(boxes.labels)]
    return boxes[np.sort(np.concatenate(kept))]


def assign_area_ranges(xyxy: NDArray[np.float32]) -> NDArray[np.bool_]:
    """Return whether each box lies in each of `AREA_RANGES`, (boxes, ranges)."""
    areas = compute_box_areas(xyxy)[:, None]
    return (areas >= _MIN_AREAS) & (areas <= _MAX_AREAS)


def match_coco_boxes(truth: Boxes, boxes: Boxes, crowds: Boxes | None = None) -> NDArray[np.int8]:
    """Run COCO's greedy matching at every area range and IoU threshold. Returns states, (boxes, ranges, thresholds).

    Args:
        boxes: As `rank_boxes` returns them.
        crowds: `iscrowd` regions. Any number of boxes may match one, and are then ignored.
    """
    targets = [*zip(truth.xyxy.tolist(), truth.labels.tolist(), strict=True)]
    counted_cells = [_get_area_cells(*box) for box, _ in targets]
    available_cells = [_ALL_CELLS] * len(targets)
    crowd_coverages = _compute_crowd_coverage(crowds, boxes).tolist() if crowds else None
    states = bytearray()
    for index, (box, label) in enumerate(zip(boxes.xyxy.tolist(), boxes.labels.tolist(), strict=True)):
        candidates = _find_candidates(box, label, targets)
        # A lesion within the area range is preferred to any other target; among equals, the last wins.
        hits = 0
        for iou, target in candidates:
            cells = _get_iou_cells(iou) & available_cells[target] & counted_cells[target] & ~hits
            available_cells[target] ^= cells
            hits |= cells
        if crowd_coverages:
            candidates = sorted([*candidates, (max(crowd_coverages[index]), len(targets))], reverse=True)
        matched = hits
        for iou, target in candidates:
            cells = _get_iou_cells(iou) & ~matched
            if target < len(targets):
                cells &= available_cells[target]
                available_cells[target] ^= cells
            matched |= cells
        ignored = (matched | _ALL_CELLS ^ _get_area_cells(*box)) ^ hits
        states += (hits | ignored * (IGNORED % 256)).to_bytes(_CELL_COUNT, "little")
    return np.frombuffer(states, np.int8).reshape(len(boxes), len(AREA_RANGES), len(IOU_THRESHOLDS))


def _find_candidates(box: list[float], label: int, targets: list[tuple[list[float], int]]) -> list[tuple[float, int]]:
    """Return (IoU, index) for the `targets` of class `label` that overlap `box`, in descending order."""
    x0, y0, x1, y1 = box
    candidates = []
    for index, ((a0, b0, a1, b1), target_label) in enumerate(targets):
        if a0 < x1 and a1 > x0 and b0 < y1 and b1 > y0 and target_label == label:
            intersection = (min(a1, x1) - max(a0, x0)) * (min(b1, y1) - max(b0, y0))
            union = (x1 - x0) * (y1 - y0) + (a1 - a0) * (b1 - b0) - intersection
            candidates.append((intersection / max(union, 1e-12), index))
    return sorted(candidates, reverse=True)


def _get_iou_cells(iou: float) -> int:
    return _CELLS_BY_THRESHOLD_COUNT[bisect_right(_IOU_THRESHOLD_LIST, iou)]


def _get_area_cells(x0: float, y0: float, x1: float, y1: float) -> int:
    area, cells = (x1 - x0) * (y1 - y0), 0
    for min_area, max_area, range_cells in _CELLS_BY_AREA_RANGE:
        if min_area <= area <= max_area:
            cells |= range_cells
    return cells


def match_crowds(crowds: Boxes, boxes: Boxes) -> NDArray[np.bool_]:
    """Return whether at least half of each box lies in a crowd region of its class."""
    return np.asarray((_compute_crowd_coverage(crowds, boxes) >= _MIN_CROWD_COVERAGE).any(axis=1))


def _compute_crowd_coverage(crowds: Boxes, boxes: Boxes) -> NDArray[np.float64]:
    areas = np.maximum(compute_box_areas(boxes.xyxy), 1e-12)[:, None]
    coverage = compute_box_intersections(boxes.xyxy, crowds.xyxy) / areas
    return np.where(boxes.labels[:, None] == crowds.labels, coverage, 0)


def match_box_centres(truth: Boxes, boxes: Boxes) -> NDArray[np.bool_]:
    """Return whether each box's centre lies in the box of each lesion of its class, (boxes, lesions)."""
    centres = ((boxes.xyxy[:, :2] + boxes.xyxy[:, 2:]) / 2)[:, None]
    inside = ((centres >= truth.xyxy[:, :2]) & (centres <= truth.xyxy[:, 2:])).all(axis=2)
    return inside & (boxes.labels[:, None] == truth.labels)
