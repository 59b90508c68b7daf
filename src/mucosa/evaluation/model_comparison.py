"""Many results as a table of models by test set, with seeds averaged and paired tests corrected by Holm's method."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mucosa.errors import InputError
from mucosa.evaluation.comparison import align_results, bootstrap_results, excludes_zero, merge_groups
from mucosa.evaluation.stored_results import StoredResults
from mucosa.evaluation.summary import HEADLINE_METRICS
from mucosa.metrics.bootstrap import (
    BootstrapResult,
    average_bootstraps,
    compute_paired_p_value,
    estimate_paired_differences,
)
from mucosa.metrics.classification import ALL_CLASS_METRICS
from mucosa.metrics.pranet import PranetMetrics
from mucosa.metrics.results_table import ResultsTable
from mucosa.utils.graph import label_components
from mucosa.utils.text import natural_sort_key

_SIGNIFICANCE_LEVEL = 0.05
_MAX_SPLIT_CENTRES = 8
_SEED_SUFFIX = re.compile(r"[\W_]*(seed|(?<![a-z])s)?[\W_]?\d+$", re.IGNORECASE)


@dataclass(frozen=True)
class ComparisonSet:
    """A test set: results on the same frames. `tables` holds those frames of each result, in one order."""

    results: list[StoredResults]
    tables: list[ResultsTable]
    model_names: list[str]  # of each result; the seeds of one method share a name

    def get_indices_by_model(self) -> dict[str, list[int]]:
        indices = defaultdict(list)
        for index, name in enumerate(self.model_names):
            indices[name].append(index)
        return indices

    def read_centres(self) -> NDArray[np.str_]:
        return np.array(self.results[0].read_centres())[self.tables[0]["row"]]


def build_comparison_sets(results: Sequence[StoredResults]) -> dict[str, ComparisonSet]:
    """Sort `results` into test sets by their frames, and into models by how they were trained."""
    partition = _partition_by_frames(results)
    model_names = _name_models(results, partition)
    sets: dict[str, ComparisonSet] = {}
    for indices in partition:
        members = [results[index] for index in indices]
        comparison_set = ComparisonSet(members, align_results(members), [model_names[index] for index in indices])
        centres = sorted(set(comparison_set.read_centres().tolist()), key=natural_sort_key)
        name = " + ".join(centres) if len(centres) <= 3 else f"{len(centres)} centres"
        sets[_make_unique(name, sets)] = comparison_set
    return sets


def _partition_by_frames(results: Sequence[StoredResults]) -> list[list[int]]:
    """Join results that share at least half of the smaller one's frames. Two results need only share one frame."""
    if len(results) == 2:
        return [[0, 1]]
    identities = [set(result.table["identity"].tolist()) for result in results]
    pairs = [
        (first, second)
        for first, second in combinations(range(len(results)), 2)
        if 2 * len(identities[first] & identities[second]) >= min(len(identities[first]), len(identities[second]))
    ]
    labels = label_components(len(results), np.array(pairs, np.intp).reshape(-1, 2))
    partition = sorted(np.flatnonzero(labels == label).tolist() for label in np.unique(labels))
    if unpaired := [str(results[indices[0]].directory) for indices in partition if len(indices) == 1]:
        raise InputError(
            f"These results have few frames or no frame in common with any other: {', '.join(unpaired)}.\n"
            "Evaluate at least two models on each test set."
        )
    return partition


def _name_models(results: Sequence[StoredResults], partition: list[list[int]]) -> list[str]:
    """Name each result's model. Results share a name if they differ only in the seed or in the test set."""
    methods = [result.describe_method() for result in results]
    # Two results of one method and seed on one test set, such as a run and its export, cannot be told apart.
    ambiguous = set()
    for indices in partition:
        counts = Counter((methods[index], results[index].seed) for index in indices)
        ambiguous |= {method for (method, _), count in counts.items() if count > 1}
    models: dict[object, list[int]] = defaultdict(list)
    for index, method in enumerate(methods):
        models[index if method in ambiguous else method].append(index)
    indices_by_name: dict[str, list[int]] = {}
    for key, indices in models.items():
        is_per_model = len(partition) > 1 and not isinstance(key, int)
        names = [results[index].model_name if is_per_model else results[index].name for index in indices]
        name = names[0]
        if len(set(names)) > 1:
            stems = {_SEED_SUFFIX.sub("", name) for name in names}
            name = (len(stems) == 1 and stems.pop()) or name
        indices_by_name[_make_unique(name, indices_by_name)] = indices
    name_by_index = {index: name for name, indices in indices_by_name.items() for index in indices}
    return [name_by_index[index] for index in range(len(results))]


def _make_unique(name: str, taken: Mapping[str, object]) -> str:
    candidates = (name, *(f"{name} ({number})" for number in range(2, len(taken) + 2)))
    return next(candidate for candidate in candidates if candidate not in taken)


def summarize_comparison_sets(sets: Mapping[str, ComparisonSet]) -> dict[str, Any]:
    """Return the scores and tests of each set and, if it has a few centres, of each centre."""
    summaries: dict[str, Any] = {}
    for name, comparison_set in sets.items():
        summaries[_make_unique(name, summaries)] = _summarize_set(comparison_set, comparison_set.tables)
        centres = comparison_set.read_centres()
        if 1 < len(names := sorted(set(centres.tolist()), key=natural_sort_key)) <= _MAX_SPLIT_CENTRES:
            for centre in names:
                tables = [table.take(np.flatnonzero(centres == centre)) for table in comparison_set.tables]
                summaries[_make_unique(centre, summaries)] = _summarize_set(comparison_set, tables)
    return summaries


def _summarize_set(comparison_set: ComparisonSet, tables: list[ResultsTable]) -> dict[str, Any]:
    results = comparison_set.results
    metric_names = [*HEADLINE_METRICS[results[0].summary["task"]], *PranetMetrics._fields]
    if len(results[0].classes.names) > 2:
        metric_names += ALL_CLASS_METRICS
    bootstraps = bootstrap_results(tables, [result.classes for result in results], metric_names)
    seeds = {
        model: [bootstraps[index] for index in indices]
        for model, indices in comparison_set.get_indices_by_model().items()
    }
    scores = {}
    for model, seed_results in seeds.items():
        estimates = average_bootstraps(seed_results).to_estimates()
        values = np.array([result.values for result in seed_results]).T
        scores[model] = {
            metric: estimate and {**estimate, "std": float(np.std(row, ddof=1)) if len(row) > 1 else None}
            for (metric, estimate), row in zip(estimates.items(), values, strict=True)
        }
    return {
        "cases": len(tables[0]),
        "groups": len(np.unique(merge_groups(*tables))),
        "seeds": {model: len(seed_results) for model, seed_results in seeds.items()},
        "scores": scores,
        "tests": _test_pairs(seeds),
    }


def _test_pairs(seeds: Mapping[str, Sequence[BootstrapResult]]) -> list[dict[str, Any]]:
    """Test B minus A for every pair of models and every metric. Without an interval, a difference has no p-value."""
    means = {model: average_bootstraps(results) for model, results in seeds.items()}
    tests: list[dict[str, Any]] = []
    for a, b in combinations(seeds, 2):
        for row, (metric, difference) in enumerate(estimate_paired_differences(means[a], means[b]).items()):
            if difference is None:
                continue
            p_value = None
            if difference["low"] is not None:
                seed_p_value = _test_seeds(*([result.values[row] for result in seeds[model]] for model in (a, b)))
                p_value = max(compute_paired_p_value(means[a], means[b], metric), seed_p_value)
            tests.append(
                {"a": a, "b": b, "metric": metric, "difference": difference}
                | {"p": p_value, "p_holm": None, "significant": False}
            )
    testable = [test for test in tests if test["p"] is not None]
    for test, p_value in zip(testable, adjust_holm([test["p"] for test in testable]), strict=True):
        test["p_holm"] = p_value
        test["significant"] = p_value < _SIGNIFICANCE_LEVEL and excludes_zero(test["difference"])
    return tests


def _test_seeds(a: Sequence[float], b: Sequence[float]) -> float:
    """Return Welch's p-value over seeds. A model with one seed takes the other's variance; if both have one, 0."""
    from scipy.stats import ttest_ind_from_stats

    if np.ptp(a) == np.ptp(b) == 0:
        return 0.0
    a_statistics, b_statistics = (
        (np.mean(values), np.std(values, ddof=1) if len(values) > 1 else 0, len(values)) for values in (a, b)
    )
    return float(ttest_ind_from_stats(*a_statistics, *b_statistics, equal_var=min(len(a), len(b)) == 1).pvalue)


def adjust_holm(p_values: Sequence[float]) -> list[float]:
    """Return p-values that control the family-wise error rate (Holm, 1979)."""
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(np.take(p_values, order) * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1).tolist()
