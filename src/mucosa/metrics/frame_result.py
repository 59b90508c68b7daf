"""One frame's findings matched to its ground truth, in a form compact enough to keep for every frame."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from mucosa.data.dataset import Frame
from mucosa.errors import InputError
from mucosa.metrics.matching import match_box_centres, match_coco_boxes, match_crowds, rank_boxes
from mucosa.metrics.pranet import PranetMetrics, compute_pranet_metrics
from mucosa.metrics.segmentation import MaskMetrics, compute_mask_metrics
from mucosa.structures.findings import Boxes, Classes, Findings, Mask
from mucosa.structures.masks import find_contours


@dataclass(frozen=True, slots=True)
class FrameResult:
    frame: Frame
    findings: Findings  # without the mask and the probability map
    score: float
    fold: str | None = None

    # Classification.
    predicted: str | None = None

    # Localisation.
    truth: Boxes | None = None
    states: NDArray[np.int8] | None = None  # see `match_coco_boxes`
    centre_matches: NDArray[np.bool_] | None = None  # see `match_box_centres`
    in_crowd: NDArray[np.bool_] | None = None  # per box: neither a hit nor a false alarm. None without crowd regions
    mask_metrics: MaskMetrics | None = None
    pranet_metrics: PranetMetrics | None = None
    class_dice: tuple[float, ...] = ()  # NaN for a class that the frame lacks
    contours: tuple[NDArray[np.int32], ...] = ()  # of the predicted mask


def score_frame(
    frame: Frame,
    truth: Findings,
    findings: Findings,
    classes: Classes,
    threshold: float,
    fold: str | None = None,
    crowds: Boxes | None = None,
) -> FrameResult:
    """Match `findings` to `truth`. What they mark inside `crowds`, COCO's `iscrowd` regions, is not an error."""
    score = findings.score(classes)
    if findings.probabilities is not None:
        heat = None if findings.heat is None else findings.heat.astype(np.float16)
        return FrameResult(frame, replace(findings, heat=heat), score, fold, findings.label(classes, threshold))  # type: ignore[arg-type]
    assert truth.boxes is not None and findings.boxes is not None
    boxes = rank_boxes(findings.boxes)
    centre_matches = match_box_centres(truth.boxes, boxes)
    result = FrameResult(
        frame,
        replace(findings, boxes=boxes, mask=None, probability_map=None),
        score,
        fold,
        truth=truth.boxes,
        states=match_coco_boxes(truth.boxes, boxes, crowds),
        centre_matches=centre_matches,
        in_crowd=match_crowds(crowds, boxes) & ~centre_matches.any(axis=1) if crowds else None,
        contours=() if findings.mask is None else tuple(find_contours(findings.mask)),
    )
    if truth.mask is None or findings.mask is None:
        return result
    mask = _erase_crowds(findings.mask, truth.mask, crowds) if crowds else findings.mask
    class_dice = []
    if len(classes.names) > 1:
        class_dice = [np.nan] * len(classes.names)
        for label in np.unique(truth.boxes.labels):
            class_masks = (truth.mask == label).view(np.uint8), (mask == label).view(np.uint8)
            class_dice[label - 1] = compute_mask_metrics(*class_masks).dice
    return replace(result, mask_metrics=compute_mask_metrics(truth.mask, mask), class_dice=tuple(class_dice))


def add_pranet_metrics(result: FrameResult, truth: Findings, findings: Findings) -> FrameResult:
    """Score the probability map of `findings` or, if it has none, its mask as a map of 0 and 255."""
    probability_map = findings.probability_map
    if probability_map is None and findings.mask is not None:
        probability_map = (findings.mask > 0) * np.uint8(255)
    if truth.mask is None or probability_map is None:
        raise InputError(
            f"--protocol pranet scores masks, and the {'label' if truth.mask is None else 'prediction'} of "
            f"{result.frame.id} has none.\nOmit --protocol, or give masks and probability maps."
        )
    return replace(result, pranet_metrics=compute_pranet_metrics(truth.mask, probability_map))


def _erase_crowds(predicted: Mask, truth: Mask, crowds: Boxes) -> Mask:
    erased = predicted.copy()
    for (x0, y0, x1, y1), label in zip(crowds.xyxy.round().astype(int), crowds.labels, strict=True):
        window = np.s_[y0:y1, x0:x1]
        erased[window][(predicted[window] == label) & (truth[window] == 0)] = 0
    return erased
