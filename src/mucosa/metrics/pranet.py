"""The six metrics of PraNet's tables (Fan et al., 2020), for one probability map, as PySODMetrics defines them."""

from __future__ import annotations

from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from mucosa.structures.findings import Mask

_EPSILON = float(np.spacing(1))
_LEVELS = np.arange(256)
_KERNEL_RADIUS, _KERNEL_SIGMA = 3, 5
_HALF_WEIGHT_DISTANCE = 5  # pixels
_MAX_WEIGHTED_DISTANCE = 100  # pixels; beyond it, the weight of a false positive is within 1e-6 of its limit


class PranetMetrics(NamedTuple):
    """Each field is a key of `pranet` in `metrics.json`."""

    mean_dice: float
    mean_iou: float
    weighted_f: float
    s_measure: float
    e_measure: float
    mae: float


PRANET_COLUMNS = {name: f"pranet_{name}" for name in PranetMetrics._fields}  # in cases.csv and cases.safetensors


def compute_pranet_metrics(truth: Mask, probability_map: NDArray[np.uint8]) -> PranetMetrics:
    """Score a map of 0 to 255, stretched to its own range, against a mask of the same shape.

    All but the weighted F-measure follow from histograms, so the pixels are visited only a few times.
    """
    is_lesion = (truth > 0).view(np.uint8)
    low, high = int(probability_map.min()) / 255, int(probability_map.max()) / 255
    probabilities = _LEVELS / 255  # of each level
    if high > low:
        probabilities = ((probabilities - low) / (high - low)).clip(0, 1)
    quadrants = _count_quadrant_levels(is_lesion, probability_map)
    background, lesion = quadrants.sum(axis=0)
    lesion_area, area = lesion.sum(), truth.size

    stretched_levels = (probabilities * 255).astype(np.intp)
    true_positives, false_positives = (
        np.bincount(stretched_levels, counts, 256)[::-1].cumsum() for counts in (lesion, background)
    )
    total_areas = true_positives + false_positives + lesion_area
    return PranetMetrics(
        mean_dice=float(np.mean(2 * true_positives / np.maximum(total_areas, 1))),
        mean_iou=float(np.mean(true_positives / np.maximum(total_areas - true_positives, 1))),
        weighted_f=_compute_weighted_f(is_lesion, probability_map, probabilities, background @ probabilities),
        s_measure=_compute_s_measure(quadrants, probabilities),
        e_measure=_compute_e_measure(true_positives, false_positives, lesion_area, area),
        mae=float((background @ probabilities + lesion @ (1 - probabilities)) / area),
    )


def _count_quadrant_levels(is_lesion: Mask, probability_map: NDArray[np.uint8]) -> NDArray[np.float64]:
    """Count pixels by (quadrant around the lesions' centroid, background or lesion, level)."""
    moments = cv2.moments(is_lesion, binaryImage=True)
    row, column = (round(moments[name] / max(moments["m00"], 1)) + 1 for name in ("m01", "m10"))
    codes = is_lesion.astype(np.uint16) << 8 | probability_map
    quadrants = codes[:row, :column], codes[:row, column:], codes[row:, :column], codes[row:, column:]
    return np.array([np.bincount(quadrant.ravel(), minlength=512) for quadrant in quadrants], float).reshape(4, 2, 256)


def _compute_e_measure(
    true_positives: NDArray[np.float64], false_positives: NDArray[np.float64], lesion_area: float, area: int
) -> float:
    """The enhanced alignment (Fan et al., 2018), averaged over the thresholds. Its divisor is `area` - 1."""
    predicted_areas = true_positives + false_positives
    if lesion_area in (0, area):
        totals = predicted_areas if lesion_area else area - predicted_areas
    else:
        false_negatives = lesion_area - true_positives
        cells = {(1, 1): true_positives, (1, 0): false_positives, (0, 1): false_negatives}
        cells[0, 0] = area - predicted_areas - false_negatives
        totals = np.zeros(len(true_positives))
        for (predicted, actual), counts in cells.items():
            predicted_offset, actual_offset = predicted - predicted_areas / area, actual - lesion_area / area
            alignment = 2 * predicted_offset * actual_offset / (predicted_offset**2 + actual_offset**2 + _EPSILON)
            totals += counts * (alignment + 1) ** 2 / 4
    return float(totals.mean() / max(area - 1, 1))


def _compute_s_measure(quadrants: NDArray[np.float64], probabilities: NDArray[np.float64]) -> float:
    """The structure measure (Fan et al., 2017), with equal weights for its object and region terms."""
    background, lesion = quadrants.sum(axis=0)
    area = quadrants.sum()
    if not (background.any() and lesion.any()):
        return float((lesion @ probabilities + background @ (1 - probabilities)) / area)
    total = 0.0
    for counts, values in ((lesion, probabilities), (background, 1 - probabilities)):
        mean = counts @ values / counts.sum()
        deviation = np.sqrt(counts @ (values - mean) ** 2 / max(counts.sum() - 1, 1))
        total += counts.sum() * 2 * mean / (mean**2 + 1 + deviation)
    total += sum(counts.sum() * _compute_similarity(counts, probabilities) for counts in quadrants if counts.any())
    return max(0.0, float(total / area / 2))


def _compute_similarity(counts: NDArray[np.float64], probabilities: NDArray[np.float64]) -> float:
    """The structural similarity of one quadrant, from its counts by (background or lesion, level)."""
    fractions = counts / counts.sum()
    level_fractions = counts.sum(axis=0) / counts.sum()
    predicted_mean, true_mean = level_fractions @ probabilities, counts[1].sum() / counts.sum()
    offsets = probabilities - predicted_mean
    covariance = (np.array([0, 1]) - true_mean) @ fractions @ offsets
    variance_sum = level_fractions @ offsets**2 + true_mean * (1 - true_mean)
    denominator = (predicted_mean**2 + true_mean**2) * variance_sum
    return float(4 * predicted_mean * true_mean * covariance / denominator) if denominator else 1.0


def _compute_weighted_f(
    is_lesion: Mask, probability_map: NDArray[np.uint8], probabilities: NDArray[np.float64], background_error: float
) -> float:
    """The weighted F-measure (Margolin et al., 2014). `background_error` sums the probabilities outside the lesions."""
    from scipy.ndimage import distance_transform_edt

    x, y, width, height = cv2.boundingRect(is_lesion)
    if not width:
        return 0.0

    def crop_with_margin(margin: int) -> tuple[NDArray[np.bool_], NDArray[np.float64]]:
        window = np.s_[max(y - margin, 0) : y + height + margin, max(x - margin, 0) : x + width + margin]
        return is_lesion[window] == 0, probabilities.take(probability_map[window])

    # A background pixel takes the error of its nearest lesion pixel, and only those that the kernel reaches matter.
    is_background, predicted = crop_with_margin(_KERNEL_RADIUS)
    errors = 1 - predicted
    nearest = distance_transform_edt(is_background, return_distances=False, return_indices=True)
    smoothed = cv2.GaussianBlur(
        errors[tuple(nearest)], (2 * _KERNEL_RADIUS + 1,) * 2, _KERNEL_SIGMA, borderType=cv2.BORDER_CONSTANT
    )
    true_positives = 1 - np.minimum(errors, smoothed)[~is_background]

    is_background, predicted = crop_with_margin(_MAX_WEIGHTED_DISTANCE)
    distances = cv2.distanceTransform(is_background.view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
    is_false_positive = is_background & (predicted > 0)
    discount = predicted[is_false_positive] @ np.exp2(-distances[is_false_positive] / _HALF_WEIGHT_DISTANCE)
    precision = true_positives.sum() / (true_positives.sum() + 2 * background_error - discount + _EPSILON)
    recall = true_positives.mean()
    return float(2 * precision * recall / (precision + recall + _EPSILON))
