"""Paired comparisons of runs and evaluations."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from mucosa.artifacts.job_manifest import claim_output_directory
from mucosa.errors import InputError, ResultWarning
from mucosa.evaluation.comparison import align_results, estimate_differences, excludes_zero, merge_groups
from mucosa.evaluation.model_comparison import ComparisonSet, build_comparison_sets, summarize_comparison_sets
from mucosa.evaluation.stored_results import StoredResults
from mucosa.evaluation.summary import serialize_warnings
from mucosa.metrics.bootstrap import MIN_PAIRED_GROUPS
from mucosa.reports.comparison import write_comparison
from mucosa.reports.formatting import format_count
from mucosa.reports.notebook import DisplayableResult
from mucosa.utils.hashing import compute_digest
from mucosa.utils.io import PathLike, to_path, to_paths

# The warnings about one result that may bias a difference from another.
_BIAS_WARNING_KINDS = ("optimistic", "seen_unlabelled", "binary_maps")


def compare(a: PathLike, b: PathLike, *others: PathLike, out: PathLike | None = None) -> dict[str, Any]:
    """Compare runs or evaluations on the frames that they share. Each difference is B minus A.

    Args:
        out: A directory for `report.html`, `tables/` and `comparison.json`.

    Returns:
        For two results, `a`, `b`, `difference`, and `significant`, which lists the metrics whose interval excludes
        zero and is empty for two seeds of one method. For more results, or with `out`, `models` and `test_sets`.
    """
    paths = to_paths([a, b, *others])
    # A single model has no out-of-fold scores, so it is compared on the withheld frames.
    if not all((path / "metrics.json").is_file() for path in paths):
        paths = [path / "test" if (path / "test/metrics.json").is_file() else path for path in paths]
    results = [StoredResults.read(path) for path in paths]
    task = results[0].summary["task"]
    for result in results:
        if result.summary["task"] != task:
            raise InputError(
                f"{paths[0]} has the task {task!r}, but {result.directory} has {result.summary['task']!r}.\n"
                "Compare results of one task."
            )
    if not others and out is None:
        return DisplayableResult(_compare_pair(*results))

    sets = build_comparison_sets(results)
    output_directory = None if out is None else to_path(out)
    if output_directory:
        digests = [compute_digest((path / "metrics.json").read_bytes()) for path in paths]
        claim_output_directory(output_directory, {"command": "compare", "results": digests})
    comparison = _compare_sets(sets, task)
    if not others:
        comparison |= _compare_pair(*results)
    if output_directory:
        write_comparison(output_directory, comparison, sets)
    return DisplayableResult(comparison, output_directory)


def _compare_sets(sets: Mapping[str, ComparisonSet], task: str) -> dict[str, Any]:
    warnings = []
    for name, entry in sets.items():
        results = {str(result.directory): result for result in entry.results}
        group_count = len(np.unique(merge_groups(*entry.tables)))
        for warning in _collect_warnings(results, len(entry.tables[0]), group_count):
            warnings.append(ResultWarning(f"On {name}: {warning}", warning.kind))
    return {
        "task": task,
        "models": list(dict.fromkeys(name for entry in sets.values() for name in entry.model_names)),
        "test_sets": summarize_comparison_sets(sets),
        **serialize_warnings(warnings),
    }


def _compare_pair(first: StoredResults, second: StoredResults) -> dict[str, Any]:
    tables = align_results([first, second])
    group_count = len(np.unique(merge_groups(*tables)))
    warnings = _collect_warnings({"A": first, "B": second}, len(tables[0]), group_count)
    a_scores, b_scores, differences = estimate_differences(tables[0], first.classes, tables[1], second.classes)
    significant = [name for name, difference in differences.items() if excludes_zero(difference)]
    if first.training and second.training and first.training.differs_only_in_seed(second.training):
        significant = []
        message = (
            f"A and B are one method with the seeds {first.training.seed} and {second.training.seed}. Their difference "
            "is training noise, which a difference between methods must exceed, so none is marked as significant."
        )
        warnings.insert(0, ResultWarning(message, "seeds"))
    return {
        "task": first.summary["task"],
        "cases": len(tables[0]),
        "groups": group_count,
        "interval_unit": " or ".join(dict.fromkeys([first.summary["interval_unit"], second.summary["interval_unit"]])),
        "scored_by": {"a": first.summary["scored_by"], "b": second.summary["scored_by"]},
        "a": a_scores,
        "b": b_scores,
        "difference": differences,
        "significant": significant,
        **serialize_warnings(warnings),
    }


def _collect_warnings(results: dict[str, StoredResults], paired_count: int, group_count: int) -> list[ResultWarning]:
    warnings = []
    if group_count < MIN_PAIRED_GROUPS:
        message = (
            f"A 95 % interval of a difference needs at least {MIN_PAIRED_GROUPS} independent groups, and these frames "
            f"form {group_count}. No difference has an interval."
        )
        warnings.append(ResultWarning(message, "few_groups"))
    for name, result in results.items():
        if unpaired_count := len(result.table) - paired_count:
            message = f"Left out, since another result lacks them: {format_count(unpaired_count, 'frame')} of {name}."
            warnings.append(ResultWarning(message, "unpaired_frames"))
        warnings += [
            ResultWarning(f"{name}: {warning}", warning.kind)
            for warning in result.warnings
            if warning.kind in _BIAS_WARNING_KINDS
        ]
    return warnings
