"""ROC, precision-recall, FROC and calibration curves."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mucosa.metrics.classification import (
    CALIBRATION_BIN_COUNT,
    assign_calibration_bins,
    get_confidence_outcomes,
    get_scored_truth,
)
from mucosa.metrics.matching import IGNORED, TRUE_POSITIVE
from mucosa.metrics.results_table import ResultsTable
from mucosa.structures.findings import Classes

type Line = tuple[NDArray[Any], NDArray[Any]]


@dataclass(frozen=True)
class Chart:
    title: str
    x: str
    y: str
    lines: dict[str, Line]
    diagonal: bool = False
    dots: bool = False
    joined: bool = True
    x_range: tuple[float, float] | None = (0, 1)  # None fits the data
    y_range: tuple[float, float] | None = (0, 1)
    marker: tuple[float, str] | None = None  # the x and the label of a vertical line


def compute_curves(results: ResultsTable, classes: Classes) -> dict[str, Chart]:
    """Return the charts that are defined for `results`, by file name."""
    precision_lines, froc_lines, class_roc_lines = {}, {}, {}
    if results.is_classification:
        tasks = {
            name: (results["has_class"][:, index], results["probabilities"][:, index])
            for index, name in enumerate(classes.names)
        }
        if classes.normal:
            if len(tasks) > 2:
                class_roc_lines = _compute_roc_lines(tasks)
            tasks = {"lesion": (classes.is_lesion[results["truth"]], results["score"])}
        for name, (truth, scores) in tasks.items():
            if truth.any():
                precision_lines[name] = _compute_precision_recall(truth, scores, truth.sum())
        confidences, outcomes = get_confidence_outcomes(results, classes)
    else:
        tasks = {
            "frames with a lesion": ((results.sum_per_frame("lesion") > 0) | results["has_crowd"], results["score"])
        }
        states = results["box_states_all"][:, 0]
        is_scored, lesion_count = states != IGNORED, len(results["lesion_score"])
        if lesion_count and is_scored.any():
            precision_lines["boxes at IoU 0.5"] = _compute_precision_recall(
                states[is_scored] == TRUE_POSITIVE, results["box_score"][is_scored], lesion_count
            )
            froc_lines["lesions"] = _compute_froc(results)
        confidences, outcomes = (results[name][~results["box_in_crowd"]] for name in ("box_score", "box_points"))
    reliability_lines = {"bins": _compute_reliability(confidences, outcomes)} if len(outcomes) else {}
    charts = {
        "roc": Chart("ROC", "1 - specificity", "Sensitivity", _compute_roc_lines(tasks), diagonal=True),
        "roc_by_class": Chart("ROC of each class", "1 - specificity", "Sensitivity", class_roc_lines, diagonal=True),
        "precision_recall": Chart("Precision and recall", "Recall", "Precision", precision_lines),
        "froc": Chart("FROC", "False alarms per frame", "Lesion sensitivity", froc_lines, x_range=None),
        "calibration": Chart(
            "Calibration", "Predicted probability", "Observed frequency", reliability_lines, diagonal=True, dots=True
        ),
    }
    return {name: chart for name, chart in charts.items() if chart.lines}


def _count_reaching(scores: NDArray[Any], thresholds: NDArray[Any]) -> NDArray[np.intp]:
    return len(scores) - np.searchsorted(np.sort(scores), thresholds)


def _compute_roc_lines(tasks: dict[str, tuple[NDArray[np.bool_], NDArray[Any]]]) -> dict[str, Line]:
    """Return a line for each (truth, scores) of `tasks` that has both positives and negatives."""
    from sklearn.metrics import roc_curve

    return {
        name: roc_curve(truth, scores)[:2] for name, (truth, scores) in tasks.items() if 0 < truth.sum() < len(truth)
    }


def _compute_precision_recall(is_true_positive: NDArray[np.bool_], scores: NDArray[Any], positive_count: int) -> Line:
    thresholds = np.unique(scores)[::-1]
    true_positives = _count_reaching(scores[is_true_positive], thresholds)
    return true_positives / positive_count, true_positives / _count_reaching(scores, thresholds)


def _compute_froc(results: ResultsTable) -> Line:
    thresholds = np.concatenate([[np.inf], np.unique(results["box_score"])[::-1]])
    return (
        _count_reaching(results["box_score"][results.is_false_positive_box], thresholds) / len(results),
        _count_reaching(results["lesion_score"], thresholds) / len(results["lesion_score"]),
    )


def _compute_reliability(confidences: NDArray[Any], outcomes: NDArray[np.bool_]) -> Line:
    bins = assign_calibration_bins(confidences)
    counts, confidence_sums, outcome_sums = (
        np.bincount(bins, weights, CALIBRATION_BIN_COUNT) for weights in (None, confidences, outcomes)
    )
    occupied = counts > 0
    return confidence_sums[occupied] / counts[occupied], outcome_sums[occupied] / counts[occupied]


def compute_confusion_matrix(results: ResultsTable, classes: Classes) -> NDArray[np.intp]:
    """Count frames by true class (rows) and predicted class. A prediction of any of a frame's labels is diagonal."""
    class_count = len(classes.names)
    truth = get_scored_truth(results)
    return np.bincount(truth * class_count + results["predicted"], minlength=class_count**2).reshape(class_count, -1)
