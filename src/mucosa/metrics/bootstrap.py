"""95 % confidence intervals, by a seeded bootstrap over groups of related frames."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import batched
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr, ndtri, stdtr, stdtrit

from mucosa.metrics.weighted import Metric


class Estimate(TypedDict):
    value: float
    low: float | None  # None where the groups are too few for an interval
    high: float | None


type Estimates = dict[str, Estimate | None]

# With fewer, even a difference of one sign in every group has a two-sided p-value above 0.05.
MIN_PAIRED_GROUPS = 6

_TAIL_PROBABILITY = 0.025
_MIN_GROUPS_FOR_BOOTSTRAP_ALONE = 30
_WEIGHTS_PER_BATCH = 500_000  # fits the processor's cache
_MAX_JACKKNIFE_BLOCKS = 100
_MAX_ENUMERATED_GROUPS = 10
_TOLERANCE = 1e-12
_SIGNED_METRICS = ("kappa", "mcc")


@dataclass(frozen=True)
class BootstrapResult:
    """Metrics under every weighting that their intervals need. Each array has one row per metric.

    The weightings depend only on the groups, so two results on the same groups are paired column by column.
    """

    names: tuple[str, ...]
    group_count: int
    values: NDArray[np.float64]
    resamples: NDArray[np.float64]
    jackknife: NDArray[np.float64]
    effective_group_counts: NDArray[np.intp]  # the groups in which each metric is defined
    half_samples: NDArray[np.float64] | None = None  # on subsets that include each group with probability 0.5

    def to_estimates(self) -> Estimates:
        return {name: self._estimate(row) for row, name in enumerate(self.names)}

    def _estimate(self, row: int) -> Estimate | None:
        value, jackknife = float(self.values[row]), self.jackknife[row]
        if not np.isfinite(value):
            return None
        if not np.isfinite(jackknife).all():  # the metric is defined in a single group
            return {"value": value, "low": None, "high": None}
        resamples = self.resamples[row][np.isfinite(self.resamples[row])]
        effective_group_count = int(self.effective_group_counts[row])
        if np.ptp(resamples) < _TOLERANCE:
            # This many equal groups still allow this rate of groups with any other value (Clopper and Pearson, 1934).
            rate = 1 - _TAIL_PROBABILITY ** (1 / effective_group_count)
            return {"value": value, "low": value - rate * abs(value), "high": value + rate * abs(1 - value)}
        low, high = _compute_interval(value, resamples, jackknife, self.group_count, effective_group_count)
        # Nearly all metrics are fractions.
        min_value = -1 if self.names[row] in _SIGNED_METRICS else 0
        return {"value": value, "low": max(low, min_value), "high": min(high, 1) if resamples.max() <= 1 else high}


def estimate_intervals(metrics: Mapping[str, Metric], groups: NDArray[Any]) -> Estimates:
    """Return each metric's value and interval. `groups` has one entry per frame."""
    return run_bootstrap(metrics, groups).to_estimates()


def estimate_paired_differences(a: BootstrapResult, b: BootstrapResult) -> Estimates:
    """Return `b` minus `a`, for results of `run_bootstrap(..., paired=True)` on the same groups.

    Each interval also covers the interval of half-samples (Hartigan, 1969), which inverts the sign-flip test. It thus
    excludes zero only if enough groups agree, and it is absent for a metric with fewer than `MIN_PAIRED_GROUPS`.
    """
    assert a.half_samples is not None and b.half_samples is not None
    estimates: Estimates = dict.fromkeys(a.names)
    for row, name in enumerate(a.names):
        value = float(b.values[row] - a.values[row])
        if not np.isfinite(value):
            continue
        half_samples = b.half_samples[row] - a.half_samples[row]
        defined = np.sort(half_samples[np.isfinite(half_samples)])
        # A subset on which the metric is undefined counts as lying beyond both ends.
        rank = int(_TAIL_PROBABILITY * len(half_samples)) - (len(half_samples) - len(defined))
        if rank < 0:
            estimates[name] = {"value": value, "low": None, "high": None}
            continue
        resamples = b.resamples[row] - a.resamples[row]
        low, high = _compute_interval(
            value,
            resamples[np.isfinite(resamples)],
            b.jackknife[row] - a.jackknife[row],
            a.group_count,
            int(min(a.effective_group_counts[row], b.effective_group_counts[row])),
        )
        # Rounding keeps float noise from excluding zero.
        low, high = round(min(low, float(defined[rank])), 12), round(max(high, float(defined[-1 - rank])), 12)
        estimates[name] = {"value": value, "low": low, "high": high}
    return estimates


def average_bootstraps(results: Sequence[BootstrapResult]) -> BootstrapResult:
    """Return the mean of paired `results`, such as those of several seeds."""
    arrays: dict[str, Any] = {
        name: np.mean([getattr(result, name) for result in results], axis=0)
        for name in ("values", "resamples", "jackknife", "half_samples")
    }
    return replace(results[0], **arrays)


def compute_paired_p_value(a: BootstrapResult, b: BootstrapResult, name: str) -> float:
    """Return the two-sided p-value of the sign-flip test over groups, or of the jackknife t test if that is larger.

    Where no sampled half-sample crosses zero, the t test alone resolves p, down to the exact test's minimum.
    """
    assert a.half_samples is not None and b.half_samples is not None
    row = a.names.index(name)
    difference, jackknife = b.values[row] - a.values[row], b.jackknife[row] - a.jackknife[row]
    if abs(difference) < _TOLERANCE:
        return 1.0
    group_count = int(min(a.effective_group_counts[row], b.effective_group_counts[row]))
    agrees = np.sign(difference) * (b.half_samples[row] - a.half_samples[row]) > _TOLERANCE
    standard_error = max(np.sqrt((len(jackknife) - 1) * jackknife.var()), _TOLERANCE)
    t_tail = stdtr(max(group_count - 1, 1), -abs(difference) / standard_error)
    return float(min(1, 2 * max(1 - agrees.mean(), t_tail, 2.0**-group_count)))


def run_bootstrap(metrics: Mapping[str, Metric], groups: NDArray[Any], *, paired: bool = False) -> BootstrapResult:
    """Evaluate `metrics` on resampled groups. `paired` adds what `estimate_paired_differences` needs."""
    group_indices = np.unique(groups, return_inverse=True)[1]
    group_count, frame_count = int(group_indices.max()) + 1, len(groups)
    rng = np.random.default_rng(0)

    def evaluate_metrics(group_weights: Iterable[NDArray[Any]]) -> NDArray[np.float64]:
        columns = []
        for batch in batched(group_weights, max(1, _WEIGHTS_PER_BATCH // frame_count)):
            weights = np.array(batch, float).take(group_indices, axis=1)
            with np.errstate(invalid="ignore", divide="ignore"):
                columns.append(np.array([metric(weights) for metric in metrics.values()]))
        return np.hstack(columns)

    values = evaluate_metrics([np.ones(group_count)])[:, 0]
    resample_count = int(np.clip(10**7 // frame_count, 300, 1000))
    resamples = evaluate_metrics(
        np.bincount(rng.integers(group_count, size=group_count), minlength=group_count) for _ in range(resample_count)
    )
    block_indices = rng.permutation(group_count) % _MAX_JACKKNIFE_BLOCKS
    block_count = min(group_count, _MAX_JACKKNIFE_BLOCKS)
    jackknife = evaluate_metrics(block_indices != block for block in range(block_count))
    # A metric of lesion-free frames, for example, depends only on the groups that have some.
    defined_counts = np.isfinite(evaluate_metrics(block_indices == block for block in range(block_count))).sum(axis=1)
    effective_counts = np.where((defined_counts == 0) | (defined_counts == block_count), group_count, defined_counts)
    half_samples = None
    if paired and group_count <= _MAX_ENUMERATED_GROUPS:
        half_samples = evaluate_metrics(subset >> np.arange(group_count) & 1 for subset in range(2**group_count))
    elif paired:
        half_samples = evaluate_metrics(rng.integers(2, size=group_count) for _ in range(resample_count))
    return BootstrapResult(tuple(metrics), group_count, values, resamples, jackknife, effective_counts, half_samples)


def _compute_interval(
    value: float,
    resamples: NDArray[np.float64],
    jackknife: NDArray[np.float64],
    group_count: int,
    effective_group_count: int,
) -> tuple[float, float]:
    """Return the bias-corrected and accelerated interval (Efron, 1987), widened where the groups are few.

    Its levels are expanded as Student's t expands the normal (Hesterberg, 2015). A bootstrap cannot reach beyond the
    observed groups, so with few of them the interval also covers the jackknife t interval.
    """
    t_quantile = stdtrit(group_count - 1, 1 - _TAIL_PROBABILITY)
    influence = jackknife.mean() - jackknife
    acceleration = (influence**3).sum() / (6 * (influence**2).sum() ** 1.5 + 1e-300)
    fraction_below = np.mean(resamples < value - _TOLERANCE) + np.mean(np.abs(resamples - value) <= _TOLERANCE) / 2
    bias = ndtri(np.clip(fraction_below, 0.05, 0.95))
    z_scores = bias + np.array([-1, 1]) * t_quantile * np.sqrt(group_count / (group_count - 1))
    low, high = np.quantile(resamples, ndtr(bias + z_scores / np.maximum(1 - acceleration * z_scores, 0.05)))
    margin = 0.0
    if effective_group_count < _MIN_GROUPS_FOR_BOOTSTRAP_ALONE:
        standard_error = np.sqrt((len(jackknife) - 1) * jackknife.var())
        margin = standard_error * stdtrit(max(effective_group_count - 1, 1), 1 - _TAIL_PROBABILITY)
    return float(min(low, value - margin)), float(max(high, value + margin))
