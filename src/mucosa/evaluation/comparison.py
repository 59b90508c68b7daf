"""Aligning results on the same frames, and resampling them alike."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from mucosa.errors import InputError
from mucosa.evaluation.stored_results import StoredResults
from mucosa.evaluation.summary import build_task_metrics
from mucosa.metrics.bootstrap import BootstrapResult, Estimate, Estimates, estimate_paired_differences, run_bootstrap
from mucosa.metrics.classification import ALL_CLASS_METRICS
from mucosa.metrics.detection import build_pranet_metrics
from mucosa.metrics.results_table import ResultsTable
from mucosa.structures.findings import Classes
from mucosa.utils.concurrency import prefetch
from mucosa.utils.graph import label_components


def align_results(results: Sequence[StoredResults]) -> list[ResultsTable]:
    """Select the frames that all `results` hold, in one order. Frames are identified by their pixels.

    The column `row` of each returned table holds its frames' indices in the stored table.
    """
    indices = [_index_rows(result.table) for result in results]
    keys = [key for key in indices[0] if all(key in rows for rows in indices)]
    if not keys:
        names = " and ".join(str(result.directory) for result in results)
        raise InputError(f"{names} have no frame in common.\nEvaluate each on the same data first.")
    tables = []
    for result, rows_by_key in zip(results, indices, strict=True):
        rows = np.array([rows_by_key[key] for key in keys])
        tables.append(ResultsTable(result.table.take(rows).columns | {"row": rows}))
        if not np.array_equal(_get_truth(tables[0], results[0].classes), _get_truth(tables[-1], result.classes)):
            raise InputError(
                f"{results[0].directory} and {result.directory} label the same frames differently.\n"
                "Score both with one --normal and --label-map."
            )
    return tables


def _get_truth(results: ResultsTable, classes: Classes) -> NDArray[np.str_]:
    """Return each frame's ground truth, sorted so that identical frames may pair in either order."""
    if results.is_classification:
        truth = (classes.is_lesion if classes.normal else np.char.lower(classes.names))[results["truth"]]
    else:
        truth = results.sum_per_frame("lesion")
    return truth[np.lexsort([truth, results["identity"]])].astype(str)


def _index_rows(results: ResultsTable) -> dict[tuple[int, int], int]:
    """Map (identity, occurrence of that identity) to its row."""
    occurrences: Counter[int] = Counter()
    rows = {}
    for row, identity in enumerate(results["identity"].tolist()):
        rows[identity, occurrences[identity]] = row
        occurrences[identity] += 1
    return rows


def merge_groups(first: ResultsTable, *others: ResultsTable) -> NDArray[np.intp]:
    """Return groups in which frames are related if any of the aligned results relates them."""
    groups = first["group"]
    for other in others:
        offset = groups.max() + 1
        pairs = np.column_stack([groups, other["group"] + offset])
        groups = label_components(offset + other["group"].max() + 1, pairs)[groups]
    return first.number_groups(groups)


def bootstrap_results(
    tables: Sequence[ResultsTable], classes: Sequence[Classes], metric_names: Sequence[str] | None = None
) -> list[BootstrapResult]:
    """Resample aligned `tables` alike, on the metrics that all of them have, or those among `metric_names`."""
    metrics = [
        build_task_metrics(table, table_classes) | build_pranet_metrics(table)
        for table, table_classes in zip(tables, classes, strict=True)
    ]
    names = [name for name in metric_names or metrics[0] if all(name in entry for entry in metrics)]
    if len({len(entry.names) for entry in classes}) > 1:
        names = [name for name in names if name not in ALL_CLASS_METRICS]
    selected = [{name: entry[name] for name in names} for entry in metrics]
    return list(prefetch(partial(run_bootstrap, groups=merge_groups(*tables), paired=True), selected))


def estimate_differences(
    a: ResultsTable, a_classes: Classes, b: ResultsTable, b_classes: Classes
) -> tuple[Estimates, Estimates, Estimates]:
    """Return the estimates of A, of B, and of B minus A, for aligned tables."""
    a_bootstrap, b_bootstrap = bootstrap_results([a, b], [a_classes, b_classes])
    return a_bootstrap.to_estimates(), b_bootstrap.to_estimates(), estimate_paired_differences(a_bootstrap, b_bootstrap)


def excludes_zero(estimate: Estimate | None) -> bool:
    if estimate is None or estimate["low"] is None or estimate["high"] is None:
        return False
    return estimate["low"] > 0 or estimate["high"] < 0
