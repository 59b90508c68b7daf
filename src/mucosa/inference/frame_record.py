"""The compact result of one video frame, which the journal stores and the tracker reads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import cv2
import numpy as np
from numpy.typing import NDArray

from mucosa.inference.motion import Motion
from mucosa.inference.postprocessing import MemberPrediction
from mucosa.structures.boxes import compute_box_iou
from mucosa.structures.findings import Boxes, Findings, Mask

# Values are rounded on entry, so that a record tracks identically before and after a round trip through the journal.
BOX_DECIMALS = 2
SCORE_DECIMALS = 6


@dataclass(frozen=True, slots=True)
class Detection:
    """One box of a frame, with its mask."""

    xyxy: NDArray[np.float64]
    score: float
    label: int
    reported: bool
    mask: NDArray[np.uint8] | None = None  # 0 or 255, at any resolution, covering the box
    track_id: int = 0  # 0 before tracking, and for an unreported box
    detector_score: float | None = None  # the score before tracking; 0 for a box that tracking added

    def rasterize_mask(self, frame_size: tuple[int, int]) -> tuple[tuple[slice, slice], NDArray[np.bool_]] | None:
        """Return the box's rows and columns in the frame and the mask at that size, or None without a mask."""
        rows, columns = _get_box_slices(self.xyxy, frame_size)
        size = (columns.stop - columns.start, rows.stop - rows.start)
        if self.mask is None or min(size) < 1:
            return None
        return (rows, columns), cv2.resize(self.mask, size, interpolation=cv2.INTER_LINEAR) >= 128


@dataclass(frozen=True, slots=True)
class FrameRecord:
    index: int
    time_s: float
    period_s: float  # the interval since the previous frame
    size: tuple[int, int]  # height, width
    detections: tuple[Detection, ...] | None = None  # from a localiser
    probabilities: NDArray[np.float32] | None = None  # from a classifier
    disagreement: float | None = None
    motion: Motion = field(default_factory=Motion)
    thumbnails: Mapping[int, str] = field(default_factory=dict)  # data URIs by track id, which is 0 for a classifier

    def to_findings(self, *, with_mask: bool = True) -> Findings:
        if self.detections is None:
            return Findings(self.probabilities, disagreement=self.disagreement)
        boxes = Boxes.from_arrays(
            [detection.xyxy for detection in self.detections],
            [detection.score for detection in self.detections],
            [detection.label for detection in self.detections],
            [detection.reported for detection in self.detections],
            [detection.track_id for detection in self.detections],
        )
        return Findings(boxes=boxes, mask=self._paint_mask() if with_mask else None, disagreement=self.disagreement)

    def _paint_mask(self) -> Mask:
        mask = np.zeros(self.size, np.uint8)
        for detection in sorted(self.detections or (), key=lambda detection: detection.score):
            if detection.reported and (raster := detection.rasterize_mask(self.size)):
                window, foreground = raster
                mask[window][foreground] = detection.label
        return mask


def extract_detections(
    findings: Findings, members: Sequence[MemberPrediction], min_mask_score: float
) -> tuple[Detection, ...] | None:
    """Split `findings` into detections. Return None for a classifier.

    Args:
        members: The predictions that `findings` was fused from. They supply the masks of unreported boxes.
        min_mask_score: The lowest score at which the tracker may report a box, which then needs a mask.
    """
    if findings.boxes is None:
        return None
    boxes, detections = findings.boxes, []
    for index, xyxy in enumerate(boxes.xyxy.astype(float).round(BOX_DECIMALS)):
        score, label = round(float(boxes.scores[index]), SCORE_DECIMALS), int(boxes.labels[index])
        foreground = np.zeros((), bool)
        if boxes.reported[index] and findings.mask is not None:
            foreground = findings.mask[_get_box_slices(xyxy, findings.mask.shape)] == label
        if not foreground.any() and score >= min_mask_score:
            foreground = _find_member_mask(boxes.xyxy[index], members)
        mask = foreground.view(np.uint8) * np.uint8(255) if foreground.any() else None
        detections.append(Detection(xyxy, score, label, bool(boxes.reported[index]), mask))
    return tuple(detections)


def _find_member_mask(xyxy: NDArray[np.float32], members: Sequence[MemberPrediction]) -> NDArray[np.bool_]:
    """Return the mask of the member's box that overlaps `xyxy` most."""
    member_boxes = np.concatenate([member.boxes.xyxy for member in members if member.boxes is not None])
    patches = [patch for member in members for patch in member.patches]
    return patches[int(compute_box_iou(xyxy[None], member_boxes).argmax())] >= 128


def _get_box_slices(xyxy: NDArray[np.float64], frame_size: Sequence[int]) -> tuple[slice, slice]:
    height, width = frame_size
    x0, y0, x1, y1 = xyxy.round().clip(0, (width, height, width, height)).astype(int).tolist()
    return slice(y0, y1), slice(x0, x1)
