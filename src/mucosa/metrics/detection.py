"""The metrics of detection and segmentation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mucosa.metrics.matching import AREA_RANGES, FALSE_POSITIVE, IOU_THRESHOLDS, TRUE_POSITIVE
from mucosa.metrics.pranet import PRANET_COLUMNS
from mucosa.metrics.results_table import ResultsTable
from mucosa.metrics.segmentation import MASK_METRIC_NAMES
from mucosa.metrics.weighted import Metric, SampleWeights, macro_average, weighted_mean, weighted_ratio
from mucosa.structures.findings import Classes

_RECALL_THRESHOLDS = np.linspace(0, 1, 101)
_MAX_BOXES_SUMMED_BY_BOX = 300
_ALL_IOUS, _IOU_50 = range(len(IOU_THRESHOLDS)), range(1)  # indices into IOU_THRESHOLDS


def build_metrics(results: ResultsTable, classes: Classes) -> dict[str, Metric]:
    mask_metrics = {name: weighted_mean(results.get_frame_metric(name)) for name in MASK_METRIC_NAMES}
    lesion_counts = results.sum_per_frame("lesion")
    labels = np.unique(results["lesion_label"]).tolist()
    ap = {name: _build_mean_average_precision(results, labels, name, _ALL_IOUS) for name in AREA_RANGES}
    hit_counts = results.sum_per_frame("box", results["box_reported"] & results["box_points"])
    return {
        "dice": mask_metrics["dice"],
        "dice_lesion_frames": weighted_mean(results["dice"], lesion_counts > 0),
        "empty_frame_specificity": weighted_mean(~results["marked"], (lesion_counts == 0) & ~results["has_crowd"]),
        **mask_metrics,
        "precision_predicted_frames": weighted_mean(results.get_frame_metric("precision_predicted_frames")),
        "map": ap["all"],
        "ap50": _build_mean_average_precision(results, labels, "all", _IOU_50),
        **{f"ap_{name}": ap[name] for name in ("small", "medium", "large")},
        "lesion_sensitivity": weighted_ratio(results.sum_per_frame("lesion", results["lesion_found"]), lesion_counts),
        "false_alarms_per_frame": weighted_mean(results.false_alarm_counts),
        "detection_precision": weighted_ratio(hit_counts, hit_counts + results.false_alarm_counts),
        "endocv_segmentation": macro_average([mask_metrics[name] for name in ("dice", "f2", "precision", "recall")]),
        "endocv_detection": macro_average(
            [ap[name] for name in ("all", "endocv_small", "endocv_medium", "endocv_large")]
        ),
    }


def build_pranet_metrics(results: ResultsTable) -> dict[str, Metric]:
    """Return nothing for results that were scored without PraNet's protocol."""
    return {
        name: weighted_mean(results[column]) for name, column in PRANET_COLUMNS.items() if column in results.columns
    }


def build_class_metrics(results: ResultsTable, classes: Classes, class_index: int) -> dict[str, Metric]:
    label = class_index + 1
    is_of_class = results["lesion_label"] == label
    return {
        "dice_lesion_frames": weighted_mean(results["class_dice"][:, class_index]),
        "map": _build_mean_average_precision(results, [label], "all", _ALL_IOUS),
        "ap50": _build_mean_average_precision(results, [label], "all", _IOU_50),
        "lesion_sensitivity": weighted_ratio(
            results.sum_per_frame("lesion", is_of_class & results["lesion_found"]),
            results.sum_per_frame("lesion", is_of_class),
        ),
    }


def _build_mean_average_precision(
    results: ResultsTable, labels: Sequence[int], area_range: str, iou_indices: Sequence[int]
) -> Metric:
    """COCO's average precision, averaged over classes and IoU thresholds."""
    # COCO orders tied scores by image id. The digest of the pixels does so independently of names and file order.
    order = np.lexsort((results["identity"][results["box_frame"]], -results["box_score"]))
    metrics = []
    for label in labels:
        is_counted = (results["lesion_label"] == label) & results[f"lesion_size_{area_range}"]
        if is_counted.any():
            lesion_counts = results.sum_per_frame("lesion", is_counted)
            rows = order[results["box_label"][order] == label]
            frames, states = results["box_frame"][rows], results[f"box_states_{area_range}"][rows]
            metrics += [_build_average_precision(frames, states[:, index], lesion_counts) for index in iou_indices]
    average = macro_average(metrics)
    # Weights count draws, and running sums of integers are several times as fast as those of floats.
    return lambda weights: average(weights.astype(np.int32))


def _build_average_precision(frames: NDArray[np.intp], states: NDArray[np.int8], lesion_counts: NDArray[Any]) -> Metric:
    """The mean interpolated precision at 101 recalls. `frames` and `states` describe boxes by descending score."""
    true_positive_frames = frames[states == TRUE_POSITIVE]
    preceding_counts = np.cumsum(states == FALSE_POSITIVE)[states == TRUE_POSITIVE]
    false_positive_frames = frames[states == FALSE_POSITIVE][: preceding_counts.max(initial=0)]
    sum_precisions = _sum_by_box if len(true_positive_frames) <= _MAX_BOXES_SUMMED_BY_BOX else _sum_by_threshold
    lesion_counts = lesion_counts.astype(np.int32)

    def compute_average_precision(weights: SampleWeights) -> NDArray[np.float64]:
        lesion_totals = np.einsum("ij,j", weights, lesion_counts)
        true_positives = weights.take(true_positive_frames, axis=1).cumsum(axis=1, dtype=np.int32)
        false_positives = np.cumulative_sum(
            weights.take(false_positive_frames, axis=1), axis=1, dtype=np.int32, include_initial=True
        )
        precisions = true_positives / np.maximum(true_positives + false_positives.take(preceding_counts, axis=1), 1)
        totals = sum_precisions(precisions, true_positives, np.maximum(lesion_totals, 1)[:, None])
        return np.where(lesion_totals > 0, totals / len(_RECALL_THRESHOLDS), np.nan)

    return compute_average_precision


def _sum_by_box(precisions: NDArray[Any], true_positives: NDArray[Any], lesion_totals: NDArray[Any]) -> NDArray[Any]:
    """Sum the interpolated precisions, each times the number of recall thresholds that its box is first to reach."""
    interpolated = np.maximum.accumulate(precisions[:, ::-1], axis=1)[:, ::-1]
    recalls = true_positives / lesion_totals
    nearest = (100 * recalls + 0.5).astype(np.intp)
    reached_counts = nearest + (_RECALL_THRESHOLDS.take(nearest) <= recalls)
    return np.vecdot(interpolated, np.diff(reached_counts, axis=1, prepend=0))


def _sum_by_threshold(
    precisions: NDArray[Any], true_positives: NDArray[Any], lesion_totals: NDArray[Any]
) -> NDArray[Any]:
    """Equals `_sum_by_box`, with one pass over the boxes, which is faster where they far outnumber the thresholds."""
    min_counts = _count_required_hits(lesion_totals).astype(np.int32)
    starts = np.array([row.searchsorted(counts) for row, counts in zip(true_positives, min_counts, strict=True)])
    row_count, box_count = precisions.shape
    flat_starts = np.minimum(starts, box_count - 1) + box_count * np.arange(row_count)[:, None]
    maxima = np.maximum.reduceat(precisions.ravel(), flat_starts.ravel()).reshape(starts.shape)
    return np.vecdot(np.maximum.accumulate(maxima[:, ::-1], axis=1)[:, ::-1], starts < box_count)


def _count_required_hits(lesion_totals: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the fewest hits whose recall, rounded as COCO rounds it, reaches each recall threshold."""
    nearest = np.rint(lesion_totals * _RECALL_THRESHOLDS)
    return np.where(nearest / lesion_totals >= _RECALL_THRESHOLDS, nearest, nearest + 1)
