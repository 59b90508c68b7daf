"""The metrics of frame classification."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mucosa.metrics.results_table import ResultsTable
from mucosa.metrics.weighted import (
    Metric,
    SampleWeights,
    macro_average,
    undefined_metric,
    weighted_mean,
    weighted_ratio,
)
from mucosa.structures.findings import Classes

CALIBRATION_BIN_COUNT = 10
ALL_CLASS_METRICS = ("macro_f1", "kappa", "mcc")  # they do not merge the lesion classes


def build_metrics(results: ResultsTable, classes: Classes) -> dict[str, Metric]:
    """Lesion against normal where a class is normal, and otherwise macro averages over the classes."""
    if classes.normal:
        truth, predicted = classes.is_lesion[results["truth"]], classes.is_lesion[results["predicted"]]
        is_correct = truth == predicted
        per_class = [_build_binary_metrics(truth, predicted, results["score"])]
        recalls = [per_class[0]["sensitivity"], per_class[0]["specificity"]]
    else:
        is_correct = results.is_correct_class
        class_indices = np.union1d(np.nonzero(results["has_class"])[1], results["predicted"]).tolist()
        per_class = [build_class_metrics(results, classes, index) for index in class_indices]
        recalls = [metrics["sensitivity"] for metrics in per_class]
    averages = {name: macro_average([metrics[name] for metrics in per_class]) for name in per_class[0]}
    calibration_error = build_calibration_error(*get_confidence_outcomes(results, classes))
    return {
        "accuracy": weighted_mean(is_correct),
        "balanced_accuracy": macro_average(recalls),
        **{name: averages[name] for name in ("sensitivity", "specificity", "f1")},
        "auroc": averages["auroc"] if has_probabilities(results) else undefined_metric,
        "ece": calibration_error if has_probabilities(results) else undefined_metric,
        **_build_agreement_metrics(results, len(classes.names)),
    }


def get_scored_truth(results: ResultsTable) -> NDArray[np.intp]:
    """Return each frame's class. Of several labels, it is the one that was predicted, if any."""
    return np.where(results.is_correct_class, results["predicted"], results["truth"])


def _build_agreement_metrics(results: ResultsTable, class_count: int) -> dict[str, Metric]:
    """Macro F1, Cohen's kappa and Matthews' correlation (Gorodkin, 2004), over all classes."""
    is_true, is_predicted = (
        (indices[:, None] == np.arange(class_count)).astype(float)
        for indices in (get_scored_truth(results), results["predicted"])
    )
    is_hit = is_true * is_predicted

    def compute_macro_f1(weights: SampleWeights) -> NDArray[np.float64]:
        scores = 2 * (weights @ is_hit) / (weights @ is_true + weights @ is_predicted)
        return np.nansum(scores, axis=1) / np.isfinite(scores).sum(axis=1)

    def compute_agreement(weights: SampleWeights, *, is_kappa: bool) -> NDArray[np.float64]:
        true_counts, predicted_counts = weights @ is_true, weights @ is_predicted
        total, chance = true_counts.sum(axis=1), np.vecdot(true_counts, predicted_counts)
        excess = total * (weights @ is_hit.sum(axis=1)) - chance
        if is_kappa:
            return excess / (total**2 - chance)
        true_spread, predicted_spread = (
            total**2 - np.vecdot(counts, counts) for counts in (true_counts, predicted_counts)
        )
        # A constant prediction scores 0. With one true class, the correlation is undefined.
        return excess / np.sqrt(true_spread * np.maximum(predicted_spread, 1))

    return {
        "macro_f1": compute_macro_f1,
        "kappa": partial(compute_agreement, is_kappa=True),
        "mcc": partial(compute_agreement, is_kappa=False),
    }


def build_class_metrics(results: ResultsTable, classes: Classes, class_index: int) -> dict[str, Metric]:
    truth, predicted = results["has_class"][:, class_index], results["predicted"] == class_index
    # One class is predicted per frame, so predicting another of a frame's labels is not a false negative.
    is_excused = truth & ~predicted & results.is_correct_class
    metrics = _build_binary_metrics(truth, predicted, results["probabilities"][:, class_index], ~is_excused)
    if not has_probabilities(results):
        metrics["auroc"] = undefined_metric
    if classes.normal:
        metrics["called_lesion"] = weighted_mean(classes.is_lesion[results["predicted"]], truth)
    return metrics


def has_probabilities(results: ResultsTable) -> bool:
    """Return False for predicted classes without scores, which have no ranking and no calibration."""
    return bool(((results["probabilities"] > 0) & (results["probabilities"] < 1)).any())


def get_confidence_outcomes(results: ResultsTable, classes: Classes) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """Return each frame's predicted probability, and whether the event that it refers to occurred."""
    if classes.normal:
        return results["score"], classes.is_lesion[results["truth"]]
    return results["score"], results.is_correct_class


def _build_binary_metrics(
    truth: NDArray[np.bool_], predicted: NDArray[np.bool_], scores: NDArray[Any], where: NDArray[np.bool_] | bool = True
) -> dict[str, Metric]:
    positives = truth & where
    return {
        "sensitivity": weighted_mean(predicted, positives),
        "specificity": weighted_mean(~predicted, ~truth),
        "precision": weighted_mean(truth, predicted),
        "f1": weighted_ratio(2 * (truth & predicted), positives.astype(int) + predicted),
        "auroc": build_auroc(truth, scores),
    }


def build_auroc(truth: NDArray[np.bool_], scores: NDArray[Any]) -> Metric:
    """The probability that a positive outscores a negative, with ties counting half."""
    positives, negatives = np.flatnonzero(truth), np.flatnonzero(~truth)
    negatives = negatives[np.argsort(scores[negatives])]
    left_ranks, right_ranks = (
        np.searchsorted(scores[negatives], scores[positives], side) for side in ("left", "right")
    )

    def compute_auroc(weights: SampleWeights) -> NDArray[np.float64]:
        negative_totals = np.cumulative_sum(weights.take(negatives, axis=1), axis=1, include_initial=True)
        positive_weights = weights.take(positives, axis=1)
        outscored = (negative_totals.take(left_ranks, axis=1) + negative_totals.take(right_ranks, axis=1)) / 2
        return np.vecdot(positive_weights, outscored) / positive_weights.sum(axis=1) / negative_totals[:, -1]

    return compute_auroc


def assign_calibration_bins(confidences: NDArray[Any]) -> NDArray[np.intp]:
    return np.searchsorted(np.linspace(0, 1, CALIBRATION_BIN_COUNT + 1)[1:-1], confidences)


def build_calibration_error(confidences: NDArray[Any], outcomes: NDArray[np.bool_]) -> Metric:
    """The mean difference between predicted probability and observed frequency, over bins of equal width."""
    in_bin = assign_calibration_bins(confidences)[:, None] == np.arange(CALIBRATION_BIN_COUNT)
    residuals = in_bin * (confidences - outcomes)[:, None]
    return lambda weights: np.abs(weights @ residuals).sum(axis=1) / weights.sum(axis=1)
