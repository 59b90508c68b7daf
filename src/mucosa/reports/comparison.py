"""The page and tables of `compare --out`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from mucosa.evaluation.model_comparison import ComparisonSet
from mucosa.metrics.classification import ALL_CLASS_METRICS
from mucosa.metrics.curves import Chart, compute_curves
from mucosa.metrics.pranet import PranetMetrics
from mucosa.reports.formatting import format_count, format_names, format_number, get_metric_name
from mucosa.reports.gallery import get_sample_file, read_sample_uri
from mucosa.reports.html import write_figures, write_page
from mucosa.reports.tables import Cell, Table
from mucosa.utils.io import write_json

_MAX_CHARTS_PER_CURVE = 8


def write_comparison(directory: Path, comparison: Mapping[str, Any], sets: Mapping[str, ComparisonSet]) -> None:
    tables = build_comparison_tables(comparison)
    for name, table in tables.items():
        table.write_csv(directory / "tables" / name)
        table.write_text_formats(directory / "tables" / name)
    write_page(
        directory / "report.html",
        "comparison.html",
        title=f"{format_names(comparison['models'], 'model')} on {format_names(list(sets), 'test set')}",
        comparison=comparison,
        tables=tables,
        figures={
            name: write_figures(directory, _overlay_curves(comparison_set, number))
            for number, (name, comparison_set) in enumerate(sets.items(), 1)
        },
        samples={name: _collect_samples(comparison_set) for name, comparison_set in sets.items()},
    )
    write_json(directory / "comparison.json", comparison)


def build_comparison_tables(comparison: Mapping[str, Any]) -> dict[str, Table]:
    """Return the tables of all models, then each metric by test set, and the paired `tests`."""
    if "test_sets" not in comparison:
        rows = [
            [
                Cell(get_metric_name(name)),
                *(Cell.from_estimate(comparison[key][name]) for key in ("a", "b")),
                Cell.from_estimate(difference, " *" if name in comparison["significant"] else ""),
            ]
            for name, difference in comparison["difference"].items()
            if difference
        ]
        return {"difference": Table("Paired differences", ["Metric", "A", "B", "B minus A"], rows)}
    sets = comparison["test_sets"]
    entries = [(name, model, scores) for name, content in sets.items() for model, scores in content["scores"].items()]
    metrics = list(dict.fromkeys(metric for _, _, scores in entries for metric, score in scores.items() if score))
    column_groups = {
        ("models", "Models"): [name for name in metrics if name not in (*PranetMetrics._fields, *ALL_CLASS_METRICS)],
        ("pranet", "PraNet's protocol"): [name for name in metrics if name in PranetMetrics._fields],
        ("classes", "Over all classes"): [name for name in metrics if name in ALL_CLASS_METRICS],
    }
    tables = {}
    for (key, title), names in column_groups.items():
        if names:
            rows = [
                [
                    Cell(name),
                    _name_model(model, sets[name]["seeds"][model]),
                    *map(_format_score, map(scores.get, names)),
                ]
                for name, model, scores in entries
            ]
            tables[key] = Table(title, ["Test set", "Model", *map(get_metric_name, names)], rows, 2)
    if len(sets) > 1:
        for metric in metrics:
            rows = [
                [Cell(model), *(_format_score(entry["scores"].get(model, {}).get(metric)) for entry in sets.values())]
                for model in comparison["models"]
            ]
            tables[metric] = Table(f"{get_metric_name(metric)}, by test set", ["Model", *sets], rows)
    rows = [
        [
            *map(Cell, (name, test["a"], test["b"], get_metric_name(test["metric"]))),
            Cell.from_estimate(test["difference"]),
            _format_p_value(test["p"]),
            _format_p_value(test["p_holm"], " *" if test["significant"] else ""),
        ]
        for name, content in sets.items()
        for test in content["tests"]
    ]
    if rows:
        tables["tests"] = Table("Paired tests", ["Test set", "A", "B", "Metric", "B minus A", "p", "Holm p"], rows, 4)
    return tables


def _name_model(name: str, seed_count: int) -> Cell:
    return Cell(name, format_count(seed_count, "seed") if seed_count > 1 else "")


def _format_score(score: Mapping[str, Any] | None) -> Cell:
    return Cell.from_estimate(score, f" ± {format_number(score['std'])}" if score and score["std"] is not None else "")


def _format_p_value(p_value: float | None, suffix: str = "") -> Cell:
    if p_value is None:
        return Cell.from_estimate(None)
    return Cell(("< 0.001" if p_value < 0.001 else format_number(p_value)) + suffix)


def _overlay_curves(comparison_set: ComparisonSet, set_number: int) -> dict[str, Chart]:
    """Return each curve with one line per model, from its first seed. A curve per class gives a chart per class."""
    charts: dict[str, Chart] = {}
    for model, (index, *_) in comparison_set.get_indices_by_model().items():
        for name, chart in compute_curves(comparison_set.tables[index], comparison_set.results[index].classes).items():
            if name == "roc_by_class":  # the models need not have the same classes
                continue
            for number, (label, line) in enumerate(list(chart.lines.items())[:_MAX_CHARTS_PER_CURVE], 1):
                key, title = f"{name}_{set_number}", chart.title
                if len(chart.lines) > 1:
                    key, title = f"{key}_{number}", f"{title}: {label}"
                charts.setdefault(key, replace(chart, title=title, lines={})).lines[model] = line
    return charts


def _collect_samples(comparison_set: ComparisonSet) -> dict[str, list[str]]:
    """Return each model's images of the sample frames that all models stored. Format 1 stored none."""
    directories = {
        model: comparison_set.results[indices[0]].directory
        for model, indices in comparison_set.get_indices_by_model().items()
    }
    identities = [
        identity
        for identity in sorted(set(comparison_set.tables[0]["identity"].tolist()))
        if all(get_sample_file(directory, identity).is_file() for directory in directories.values())
    ]
    if not identities:
        return {}
    return {
        model: [read_sample_uri(get_sample_file(directory, identity)) for identity in identities]
        for model, directory in directories.items()
    }
