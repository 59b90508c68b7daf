"""Fitting calibration and operating points to out-of-fold predictions."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_expit, log_softmax

from mucosa.artifacts.model_metadata import Calibration
from mucosa.inference.postprocessing import MemberPrediction, clipped_logit
from mucosa.metrics.matching import match_box_centres
from mucosa.metrics.results_table import ResultsTable
from mucosa.structures.findings import Boxes, Classes

_MIN_OUTCOME_COUNT = 10  # of correct and of incorrect predictions; with fewer, a fit is noise
_SLOPE_BOUNDS, _BIAS_BOUNDS = (0.05, 10), (-10, 10)


def fit_temperature(predictions: Sequence[MemberPrediction], truth: NDArray[np.intp]) -> Calibration:
    """Temperature scaling (Guo et al., 2017). `truth` holds class indices."""
    from scipy.optimize import minimize_scalar

    logits = np.array([prediction.logits for prediction in predictions], float)
    if len(logits) < 2 * _MIN_OUTCOME_COUNT or np.sum(logits.argmax(axis=1) != truth) < _MIN_OUTCOME_COUNT:
        return Calibration()
    rows = np.arange(len(truth))
    fit = minimize_scalar(lambda slope: -log_softmax(slope * logits, axis=1)[rows, truth].mean(), bounds=_SLOPE_BOUNDS)
    return Calibration(slope=float(fit.x))


def fit_platt_scaling(predictions: Sequence[MemberPrediction], truths: Sequence[Boxes]) -> Calibration:
    """Platt scaling, so that a region's score is the probability that its centre lies in a lesion."""
    from scipy.optimize import minimize

    pairs = [
        (prediction.boxes, truth) for prediction, truth in zip(predictions, truths, strict=True) if prediction.boxes
    ]
    is_hit = np.array([hit for boxes, truth in pairs for hit in match_box_centres(truth, boxes).any(axis=1)], bool)
    if min(is_hit.sum(), (~is_hit).sum()) < _MIN_OUTCOME_COUNT:
        return Calibration()
    logits, signs = clipped_logit(np.concatenate([boxes.scores for boxes, _ in pairs])), np.where(is_hit, 1, -1)
    fit = minimize(
        lambda parameters: -log_expit(signs * (parameters[0] * logits + parameters[1])).mean(),
        [1, 0],
        bounds=[_SLOPE_BOUNDS, _BIAS_BOUNDS],
    )
    return Calibration(slope=float(fit.x[0]), bias=float(fit.x[1]))


def compute_operating_points(results: ResultsTable, classes: Classes) -> tuple[tuple[float, float], ...]:
    """Return (sensitivity, the highest threshold that reaches it), in steps of 0.001 of sensitivity."""
    if not results.is_classification:
        scores = results["lesion_score"]
    elif classes.normal:
        scores = results["score"][classes.is_lesion[results["truth"]]]
    else:
        return ()
    descending = np.sort(scores[scores >= 0])[::-1].tolist()
    counts = np.unique(np.ceil(np.arange(1, 1001) * len(scores) / 1000).clip(max=len(descending))).astype(int)
    return tuple((count / len(scores), descending[count - 1]) for count in counts.tolist() if count)
