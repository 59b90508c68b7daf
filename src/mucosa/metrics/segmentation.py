"""Metrics of one predicted mask against its label, by EndoCV2021's rules."""

from __future__ import annotations

import math
from typing import NamedTuple

import cv2
import numpy as np

from mucosa.structures.findings import Mask

_BOUNDARY_TOLERANCE = 0.008  # of the diagonal, as in DAVIS (Perazzi et al., 2016)


class MaskMetrics(NamedTuple):
    """Each field is a key of `metrics.json` and a column of `cases.csv` and `cases.safetensors`."""

    dice: float
    jaccard: float
    f2: float
    precision: float
    recall: float
    accuracy: float
    boundary_f1: float


MASK_METRIC_NAMES = MaskMetrics._fields


def compute_mask_metrics(truth: Mask, predicted: Mask) -> MaskMetrics:
    """A pixel is a true positive only if its class is correct, and 0 / 0 counts as 1."""
    predicted_count, true_count = int(np.count_nonzero(predicted)), int(np.count_nonzero(truth))
    is_correct = truth == predicted
    true_positives = int(np.count_nonzero(is_correct & (truth > 0)))
    return MaskMetrics(
        dice=_divide(2 * true_positives, predicted_count + true_count),
        jaccard=_divide(true_positives, predicted_count + true_count - true_positives),
        f2=_divide(5 * true_positives, predicted_count + 4 * true_count),
        precision=_divide(true_positives, predicted_count),
        recall=_divide(true_positives, true_count),
        accuracy=float(np.count_nonzero(is_correct) / truth.size),
        boundary_f1=(
            _compute_boundary_f1(truth, predicted)
            if predicted_count and true_count
            else float(predicted_count == true_count)
        ),
    )


def _divide(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else 1.0


def _compute_boundary_f1(truth: Mask, predicted: Mask) -> float:
    """Return the F1 of boundary pixels, which match within `_BOUNDARY_TOLERANCE`."""
    tolerance = math.ceil(_BOUNDARY_TOLERANCE * math.hypot(*truth.shape))
    x, y, width, height = cv2.boundingRect(truth | predicted)
    boundaries = []
    for mask in (truth, predicted):
        foreground = np.pad(mask[y : y + height, x : x + width] > 0, 1).view(np.uint8)
        boundaries.append(foreground > cv2.erode(foreground, cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))))
    recall, precision = (
        float(np.mean(cv2.distanceTransform((~other).view(np.uint8), cv2.DIST_L2, 5)[boundary] <= tolerance))
        for boundary, other in (boundaries, boundaries[::-1])
    )
    return 2 * precision * recall / (precision + recall) if precision + recall else 0.0
