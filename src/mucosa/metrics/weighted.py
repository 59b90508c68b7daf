"""Metrics as functions of frame weights, so that one formula gives both the value and its bootstrap distribution."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

type SampleWeights = NDArray[np.float64]  # (resamples, frames): how often each resample draws each frame
type Metric = Callable[[SampleWeights], NDArray[np.float64]]  # one value per resample; NaN where undefined


def weighted_ratio(numerators: ArrayLike, denominators: ArrayLike) -> Metric:
    """The weighted sum of `numerators` over that of `denominators`, each with one value per frame."""
    numerator_array, denominator_array = np.asarray(numerators, float), np.asarray(denominators, float)
    return lambda weights: (weights @ numerator_array) / (weights @ denominator_array)


def weighted_mean(values: NDArray[Any], where: ArrayLike = True) -> Metric:
    """The mean of `values` over the frames in which `where` is true and the value is not NaN."""
    included = ~np.isnan(values.astype(float)) & np.asarray(where)
    return weighted_ratio(np.where(included, values, 0), included)


def macro_average(metrics: Sequence[Metric]) -> Metric:
    """The mean of those `metrics` that are defined."""

    def compute_average(weights: SampleWeights) -> NDArray[np.float64]:
        values = np.array([metric(weights) for metric in metrics]).reshape(len(metrics), len(weights))
        return np.nansum(values, axis=0) / np.isfinite(values).sum(axis=0)

    return compute_average


def undefined_metric(weights: SampleWeights) -> NDArray[np.float64]:
    return np.full(len(weights), np.nan)
