"""Decoding a member's raw outputs into a compact form to which any calibration and threshold can still be applied."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special

from mucosa.artifacts.model_metadata import Calibration, OutputType
from mucosa.data.preprocessing import CropTransform
from mucosa.structures.findings import Boxes, Findings
from mucosa.structures.masks import find_regions

type RawOutputs = Mapping[str, NDArray[Any]]
type Window = tuple[slice, slice]  # rows, columns

MIN_PEAK_PROBABILITY = 0.05  # of a candidate region
_GRID_SIZE = 256  # the side, in pixels, at which the regions of a map are extracted
_MIN_REGION_AREA = 24  # in pixels of that grid
_MAX_REGIONS = 20
_HEAT_SIZE = 32
_PATCH_THRESHOLD = 128


@dataclass(frozen=True, slots=True)
class MemberPrediction:
    """One member's uncalibrated prediction for a frame of `size` (height, width)."""

    size: tuple[int, int]
    logits: NDArray[np.float32] | None = None
    heat: NDArray[np.float32] | None = None
    boxes: Boxes | None = None
    patches: tuple[NDArray[np.uint8], ...] = ()  # each box's mask at any resolution; foreground from 128 up
    probability_map: NDArray[np.uint8] | None = None  # see `compute_probability_map`

    def to_findings(self, calibration: Calibration, threshold: float) -> Findings:
        """Calibrate the scores, and report the regions whose score reaches `threshold`."""
        if self.logits is not None:
            return Findings(probabilities=special.softmax(calibration.slope * self.logits), heat=self.heat)
        boxes = self.calibrate_boxes(calibration, threshold)
        mask = np.zeros(self.size, np.uint8)
        for index in np.argsort(boxes.scores).tolist():
            if boxes.reported[index]:
                window, foreground = self.rasterize_region(index)
                mask[window][foreground] = boxes.labels[index]
        return Findings(boxes=boxes, mask=mask)

    def calibrate_boxes(self, calibration: Calibration, threshold: float) -> Boxes:
        assert self.boxes is not None
        logits = calibration.slope * clipped_logit(self.boxes.scores) + calibration.bias
        scores = special.expit(logits).astype(np.float32)
        return replace(self.boxes, scores=scores, reported=scores >= threshold)

    def rasterize_region(self, index: int) -> tuple[Window, NDArray[np.bool_]]:
        """Return the window of box `index` in the frame, and its mask there, which has at least one pixel."""
        assert self.boxes is not None
        x0, y0, x1, y1 = self.boxes.xyxy[index].round().astype(int).tolist()
        x0, y0 = min(x0, self.size[1] - 1), min(y0, self.size[0] - 1)
        x1, y1 = max(x1, x0 + 1), max(y1, y0 + 1)
        patch = cv2.resize(self.patches[index], (x1 - x0, y1 - y0), interpolation=cv2.INTER_LINEAR)
        foreground = patch >= _PATCH_THRESHOLD
        if not foreground.any():
            foreground.flat[patch.argmax()] = True
        return (slice(y0, y1), slice(x0, x1)), foreground


class _Region(NamedTuple):
    score: float
    box: NDArray[np.int32]
    label: int
    patch: NDArray[np.uint8]


def clipped_logit(probabilities: ArrayLike) -> NDArray[np.float64]:
    """Return the logit, kept finite at probabilities of 0 and 1."""
    return np.asarray(special.logit(np.clip(np.asarray(probabilities, float), 1e-6, 1 - 1e-6)))


def postprocess_outputs(raw: RawOutputs, transform: CropTransform, output_type: OutputType) -> MemberPrediction:
    """Decode one member's outputs for one frame, into the frame's own pixels.

    Args:
        raw: For `output_type="logits"`, `logits` (classes,) and optionally `heat` (h, w). For `"map"`, `map`
            (channels, h, w) at any resolution, whose first channel is the logit of any lesion and whose others select
            its class. For `"instances"`, `boxes`, `scores`, `labels` and `masks`.
        transform: Maps the frame to the network's input.
    """
    if output_type == "logits":
        heat = _map_heat_to_frame(raw["heat"], transform) if "heat" in raw else None
        return MemberPrediction(transform.frame_size, raw["logits"], heat)
    if output_type == "map":
        boxes, patches = _extract_regions(np.asarray(raw["map"], np.float32))
        return _map_boxes_to_frame(boxes, patches, (_GRID_SIZE, _GRID_SIZE), transform)
    boxes = Boxes.from_arrays(raw["boxes"], raw["scores"], raw["labels"])
    patches = [(mask * 255).round().astype(np.uint8) for mask in raw["masks"]]
    return _map_boxes_to_frame(boxes, patches, transform.input_size, transform)


def compute_probability_map(
    raw: RawOutputs, transform: CropTransform, prediction: MemberPrediction
) -> NDArray[np.uint8]:
    """Return the uncalibrated probability of any lesion in each pixel of the frame, from 0 to 255.

    It is 0 outside the network's crop. For instances, it is the highest product of a box's score and its soft mask.
    """
    probability_map = np.zeros(transform.frame_size, np.uint8)
    if "map" in raw:
        x0, y0, x1, y1 = transform.box
        logits = cv2.resize(np.asarray(raw["map"][0], np.float32), (x1 - x0, y1 - y0), interpolation=cv2.INTER_LINEAR)
        probability_map[y0:y1, x0:x1] = np.rint(255 * special.expit(logits))
        return probability_map
    assert prediction.boxes is not None
    for index, score in enumerate(prediction.boxes.scores.tolist()):
        window, foreground = prediction.rasterize_region(index)
        patch = cv2.resize(prediction.patches[index], foreground.shape[::-1], interpolation=cv2.INTER_LINEAR)
        probability_map[window] = np.maximum(probability_map[window], np.rint(score * patch))
    return probability_map


def _map_boxes_to_frame(
    boxes: Boxes, patches: list[NDArray[np.uint8]], source_size: tuple[int, int], transform: CropTransform
) -> MemberPrediction:
    x0, y0, x1, y1 = transform.box
    xyxy = boxes.xyxy * np.tile([(x1 - x0) / source_size[1], (y1 - y0) / source_size[0]], 2) + (x0, y0, x0, y0)
    xyxy = xyxy.clip((x0, y0, x0, y0), (x1, y1, x1, y1)).astype(np.float32)
    return MemberPrediction(transform.frame_size, boxes=replace(boxes, xyxy=xyxy), patches=tuple(patches))


def _extract_regions(logits: NDArray[np.float32]) -> tuple[Boxes, list[NDArray[np.uint8]]]:
    """Return the regions above probability 0.5, and weaker peaks thresholded at half their maximum.

    A region's score is the sigmoid of its mean logit: a mean of probabilities saturates, and calibrates badly.
    """
    if special.expit(logits[0].max()) < MIN_PEAK_PROBABILITY:
        return Boxes.from_arrays([]), []
    grid_logits = cv2.resize(logits[0], (_GRID_SIZE, _GRID_SIZE), interpolation=cv2.INTER_LINEAR)
    probabilities = special.expit(grid_logits)
    component_ids, component_boxes, component_areas = find_regions(probabilities >= MIN_PEAK_PROBABILITY)
    regions = []
    for component in np.flatnonzero(component_areas >= _MIN_REGION_AREA):
        left, top, right, bottom = component_boxes[component]
        crop = probabilities[top:bottom, left:right] * (component_ids[top:bottom, left:right] == component + 1)
        is_confident = np.count_nonzero(crop >= 0.5) >= _MIN_REGION_AREA
        threshold = 0.5 if is_confident else min(float(crop.max()), 0.5) / 2
        region_ids, region_boxes, region_areas = find_regions(crop >= threshold)
        for index in np.flatnonzero(region_areas >= _MIN_REGION_AREA):
            x0, y0, x1, y1 = region_boxes[index]
            ids = region_ids[y0:y1, x0:x1]
            foreground = ids == index + 1
            patch = np.minimum(crop[y0:y1, x0:x1] * (_PATCH_THRESHOLD / threshold), 255) * (foreground | (ids == 0))
            box = region_boxes[index] + (left, top, left, top)
            score = float(special.expit(grid_logits[box[1] : box[3], box[0] : box[2]][foreground].mean()))
            regions.append(_Region(score, box, _classify_region(logits, box, foreground), patch.astype(np.uint8)))
    regions = sorted(regions, key=lambda region: -region.score)[:_MAX_REGIONS]
    boxes = Boxes.from_arrays(
        [region.box for region in regions], [region.score for region in regions], [region.label for region in regions]
    )
    return boxes, [region.patch for region in regions]


def _classify_region(logits: NDArray[np.float32], box: NDArray[np.int32], foreground: NDArray[np.bool_]) -> int:
    if len(logits) == 1:
        return 1
    rows, columns = np.nonzero(foreground)
    height, width = logits.shape[1:]
    class_logits = logits[1:, (rows + box[1]) * height // _GRID_SIZE, (columns + box[0]) * width // _GRID_SIZE]
    return 1 + int(class_logits.mean(axis=1).argmax())


def _map_heat_to_frame(heat: NDArray[np.float32], transform: CropTransform) -> NDArray[np.float32]:
    """Paste the crop's heat map into a low-resolution map of the whole frame."""
    scale = _HEAT_SIZE / np.tile(transform.frame_size[::-1], 2)
    x0, y0, x1, y1 = (np.array(transform.box) * scale).round().astype(int).tolist()
    frame_heat = np.zeros((_HEAT_SIZE, _HEAT_SIZE), np.float32)
    if x0 < x1 and y0 < y1:
        frame_heat[y0:y1, x0:x1] = cv2.resize(heat, (x1 - x0, y1 - y0), interpolation=cv2.INTER_LINEAR)
    return frame_heat
