"""An evaluation's files: `metrics.json`, `cases.csv`, `report.html`, and the report's tables and figures."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mucosa.artifacts.model_metadata import ModelMetadata
from mucosa.data.dataset import FrameSet
from mucosa.evaluation.patients import score_each_patient
from mucosa.evaluation.summary import HEADLINE_METRICS, Evaluation
from mucosa.metrics.curves import compute_confusion_matrix, compute_curves
from mucosa.metrics.pranet import PRANET_COLUMNS
from mucosa.metrics.segmentation import MASK_METRIC_NAMES
from mucosa.reports.checklist import build_checklist, build_frame_flow
from mucosa.reports.formatting import format_names
from mucosa.reports.gallery import select_worst_cases, write_samples
from mucosa.reports.history import build_history_charts
from mucosa.reports.html import write_figures, write_page, write_svg
from mucosa.reports.methods import build_methods_paragraph, describe_scores
from mucosa.reports.score_tables import SLICE_HEADINGS, build_score_tables, describe_weakest_centres
from mucosa.utils.io import write_csv, write_json

_MAX_CONFUSION_FIGURE_CLASSES = 40


def write_evaluation(
    directory: Path,
    evaluation: Evaluation,
    data: FrameSet,
    model: ModelMetadata | None,
    labelled_count: int | None = None,
) -> None:
    """`labelled_count` is the number of labelled frames that were read, if `data` holds only some of them."""
    summary, results, classes = evaluation.summary, evaluation.results, evaluation.classes
    if model and model.fold_members and evaluation.scored_by == "members":
        summary["has_final_model"] = True
    columns = _build_case_columns(evaluation)
    write_csv(directory / "cases.csv", list(columns), zip(*columns.values(), strict=True))
    results.write(directory)
    _write_metric_tables(directory / "tables", summary)
    if "patients" in summary:
        columns = score_each_patient(results, classes, [case.frame for case in evaluation.cases])
        write_csv(directory / "tables/by_patient.csv", list(columns), zip(*columns.values(), strict=True))
    tables = build_score_tables(summary)
    for name, table in tables.items():
        table.write_text_formats(directory / "tables" / name)

    figures = write_figures(directory, compute_curves(results, classes))
    confusion_matrix = []
    if results.is_classification:
        confusion_matrix = compute_confusion_matrix(results, classes).tolist()
        rows = [(name, *counts) for name, counts in zip(classes.names, confusion_matrix, strict=True)]
        write_csv(directory / "tables/confusion.csv", ["true class", *classes.names], rows)
        if len(rows) <= _MAX_CONFUSION_FIGURE_CLASSES:
            figures |= write_svg(directory, "confusion", names=classes.names, matrix=confusion_matrix)
    else:
        write_samples(directory, evaluation, data)
    flow = build_frame_flow(evaluation, data, labelled_count or len(data.frames))
    cards, error_counts = select_worst_cases(evaluation, data)
    write_page(
        directory / "report.html",
        "evaluation.html",
        title=f"{_name_model(evaluation, model)} on {format_names(list(summary['by_centre']), 'centre')}",
        summary=summary,
        scored_by=describe_scores(summary),
        headline_metrics=HEADLINE_METRICS[summary["task"]],
        weakest_centres=describe_weakest_centres(summary),
        tables=tables,
        figures=figures,
        history_figures=write_figures(directory, build_history_charts(directory)),
        flow_figures=write_svg(directory, "flow", steps=flow),
        confusion_matrix=confusion_matrix,
        cards=cards,
        error_counts=error_counts,
        methods=build_methods_paragraph(evaluation, model),
        checklist=build_checklist(summary, model, flow),
    )
    write_json(directory / "metrics.json", summary)


def _name_model(evaluation: Evaluation, model: ModelMetadata | None) -> str:
    if model is None:
        return evaluation.model_name or "Saved predictions"
    encoder = (model.student or model.recipe)["encoder"]
    if evaluation.model_name:
        return f"{evaluation.model_name} ({encoder})"
    return f"{encoder} (recipe {model.recipe['name']})"


def _write_metric_tables(directory: Path, summary: dict[str, Any]) -> None:
    tables = {"overall": {"all": summary["overall"]}} | {key: summary[key] for key in SLICE_HEADINGS}
    if "pranet" in summary:
        tables["pranet"] = {"all": summary["pranet"]} | summary["pranet_by_centre"]
    if "patients" in summary:
        tables["patients"] = {"all": summary["patients"]["metrics"]}
    tables["by_column"] = {
        f"{column}: {name}": subgroup["metrics"]
        for column, subgroups in summary.get("by_column", {}).items()
        for name, subgroup in subgroups.items()
    }
    for key, slices in tables.items():
        rows = [
            (name, metric, estimate["value"], estimate["low"], estimate["high"])
            for name, estimates in slices.items()
            for metric, estimate in estimates.items()
            if estimate
        ]
        if rows:
            write_csv(directory / f"{key}.csv", ["name", "metric", "value", "low", "high"], rows)


def _build_case_columns(evaluation: Evaluation) -> dict[str, list[Any]]:
    cases, results, names = evaluation.cases, evaluation.results, evaluation.classes.names
    columns: dict[str, list[Any]] = {
        "file": [case.frame.id for case in cases],
        "centre": [case.frame.centre for case in cases],
        "fold": [case.fold for case in cases],
    }
    if results.is_classification:
        columns["label"] = [case.frame.label for case in cases]
        columns["prediction"] = [case.predicted for case in cases]
        columns["score"] = _round_cells(results["score"])
        columns |= {f"p_{name}": _round_cells(results["probabilities"][:, index]) for index, name in enumerate(names)}
    else:
        columns["label"] = [
            ";".join(names[label - 1] for label in np.unique(case.truth.labels)) if case.truth else "" for case in cases
        ]
        columns |= {name: _round_cells(results[name]) for name in ("score", *MASK_METRIC_NAMES)}
        columns["lesions"] = results.sum_per_frame("lesion").tolist()
        columns["found"] = results.sum_per_frame("lesion", results["lesion_found"]).astype(int).tolist()
        columns["false_alarms"] = results.false_alarm_counts.astype(int).tolist()
    columns["disagreement"] = _round_cells(np.array([case.findings.disagreement for case in cases], float))
    columns["group"] = results["group"].tolist()
    columns["patient"] = [case.frame.patient for case in cases]
    columns["video"] = [case.frame.video for case in cases]
    columns |= {name: _round_cells(results[name]) for name in PRANET_COLUMNS.values() if name in results.columns}
    return columns


def _round_cells(values: ArrayLike) -> list[float | None]:
    """Round to six decimals. NaN becomes an empty cell."""
    rounded = np.asarray(values, float).round(6)
    return list(np.where(np.isnan(rounded), np.array(None), rounded))
