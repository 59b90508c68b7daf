"""The tables of one evaluation, and the centres to point out, from the content of `metrics.json`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any

from mucosa.evaluation.summary import HEADLINE_METRICS
from mucosa.reports.formatting import format_count, get_metric_name
from mucosa.reports.tables import Cell, Table

SLICE_HEADINGS = {
    "by_centre": "Centre",
    "by_size": "Largest lesion's fraction of the frame",
    "members": "Member",
    "by_class": "Class",
}
# Metrics that do not depend on a centre's fraction of empty frames.
_CENTRE_METRICS = ("dice_lesion_frames", "lesion_sensitivity", "empty_frame_specificity", "sensitivity", "specificity")
_MIN_FAILURE_GAP = 0.05
_MAX_NAMED_CENTRES = 3


def build_score_tables(summary: Mapping[str, Any]) -> dict[str, Table]:
    """Return the tables that apply, by file name."""
    headline_metrics = [name for name in HEADLINE_METRICS[summary["task"]] if summary["overall"].get(name)]
    tables = {}
    if "pranet" in summary:
        scores = {"All": summary["pranet"]}
        if len(summary["pranet_by_centre"]) > 1:
            scores = summary["pranet_by_centre"] | scores
        tables["pranet"] = _build_table("PraNet's protocol", "Centre", scores, list(summary["pranet"]), {})
    for key, heading in SLICE_HEADINGS.items():
        if scores := summary[key]:
            extra_columns = {}
            if key in summary["counts"]:
                extra_columns["Frames"] = [f"{summary['counts'][key][name]:,}" for name in scores]
            if key == "by_centre":
                words = {True: "yes", False: "no", None: "unknown"}
                extra_columns["Seen in training"] = [words[summary["centre_seen"][name]] for name in scores]
            if key == "members":
                scores = {name if name == "all" else f"without {name}": row for name, row in scores.items()}
            metrics = list(next(iter(scores.values()))) if key == "by_class" else headline_metrics
            tables[key] = _build_table(f"By {heading.lower()}", heading, scores, metrics, extra_columns)
    if patients := summary.get("patients"):
        metrics = [name for name, estimate in patients["metrics"].items() if estimate]
        scores = {format_count(patients["count"], "patient"): patients["metrics"]}
        tables["patients"] = _build_table("Per patient", "Mean over", scores, metrics, {})
    subgroups = {
        f"{column}: {name}": subgroup
        for column, values in summary.get("by_column", {}).items()
        for name, subgroup in values.items()
    }
    if subgroups:
        scores = {name: subgroup["metrics"] for name, subgroup in subgroups.items()}
        frame_counts = {"Frames": [f"{subgroup['frames']:,}" for subgroup in subgroups.values()]}
        tables["by_column"] = _build_table("By subgroup", "Subgroup", scores, headline_metrics, frame_counts)
    rows = [[Cell(get_metric_name(name)), Cell.from_estimate(score)] for name, score in summary["overall"].items()]
    return tables | {"overall": Table("All metrics", ["Metric", "Value (95 % interval)"], rows)}


def _build_table(
    title: str,
    heading: str,
    scores: Mapping[str, Mapping[str, Any]],
    metrics: Sequence[str],
    extra_columns: Mapping[str, Sequence[str]],
) -> Table:
    rows = [
        [
            Cell(name),
            *(Cell(column[index]) for column in extra_columns.values()),
            *(Cell.from_estimate(estimates[metric]) for metric in metrics),
        ]
        for index, (name, estimates) in enumerate(scores.items())
    ]
    return Table(title, [heading, *extra_columns, *map(get_metric_name, metrics)], rows)


def describe_weakest_centres(summary: Mapping[str, Any]) -> list[str]:
    """Name each centre whose interval lies under the other centres' median or, if none does, the lowest centre."""
    failures: list[tuple[float, str, str]] = []
    candidates: list[tuple[float, str]] = []
    for metric in _CENTRE_METRICS:
        estimates = {name: scores[metric] for name, scores in summary["by_centre"].items() if scores.get(metric)}
        if len(estimates) < 2:
            continue
        for name, estimate in estimates.items():
            reference = median(other["value"] for other_name, other in estimates.items() if other_name != name)
            gap = reference - estimate["value"]
            others = "at the other centre" if len(estimates) == 2 else "as the median of the other centres"
            evidence = f"{get_metric_name(metric)}: {Cell.from_estimate(estimate)}, against {reference:.3f} {others}."
            if gap >= _MIN_FAILURE_GAP and estimate["high"] is not None and estimate["high"] < reference:
                failures.append((gap, name, f"The model does clearly worse at {name}. {evidence}"))
            elif gap > 0:
                candidates.append((gap, f"The weakest centre is {name}, though not clearly so. {evidence}"))
    sentences: dict[str, str] = {}
    for _, name, sentence in sorted(failures, reverse=True):
        sentences.setdefault(name, sentence)
    return list(sentences.values())[:_MAX_NAMED_CENTRES] or [sentence for _, sentence in sorted(candidates)[-1:]]
