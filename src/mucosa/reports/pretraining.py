"""A pretraining run's `monitor.csv` and `report.html`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mucosa.metrics.curves import Chart
from mucosa.reports.history import build_history_charts
from mucosa.reports.html import write_figures, write_page
from mucosa.utils.io import write_csv

_CURVES = {
    "edcp": ("EDCP, unit length", "Lower is better"),
    "edcp_raw": ("EDCP, raw", "Scales with the features"),
    "knn": ("Nearest neighbours", "Accuracy"),
    "effective_rank": ("Collapse", "Effective rank; 1 is collapsed"),
    "loss": ("Loss", "Running mean"),
}


def write_pretraining_report(
    directory: Path, summary: dict[str, Any], history: Sequence[dict[str, Any]], labels: Sequence[str]
) -> None:
    """`labels` holds the monitor frames' labels, in the order of the `map` of each entry of `history`."""
    columns = ["step", "epoch", *_CURVES]
    rows = [[*(entry.get(name) for name in columns), entry["step"] == summary["kept_step"]] for entry in history]
    write_csv(directory / "monitor.csv", [*columns, "kept"], rows)

    kept = next(entry for entry in history if entry["step"] == summary["kept_step"])
    charts = {}
    for name, (title, y_label) in _CURVES.items():
        if points := [(entry["epoch"], entry[name]) for entry in history if entry.get(name) is not None]:
            epochs, values = np.array(points).T
            charts[name] = Chart(
                title,
                "Epoch",
                y_label,
                {name: (epochs, values)},
                dots=True,
                x_range=None,
                y_range=None,
                marker=(kept["epoch"], "kept"),
            )
    if len(labels):
        name, final = ("kept", kept) if kept["step"] else ("end", history[-1])
        charts["map_start"] = _make_embedding_chart(history[0], labels, "start")
        charts[f"map_{name}"] = _make_embedding_chart(final, labels, name)
    write_page(
        directory / "report.html",
        "pretraining.html",
        summary=summary,
        columns=columns,
        rows=rows,
        figures=write_figures(directory, charts),
        history_figures=write_figures(directory, build_history_charts(directory, (kept["step"], "kept"))),
    )


def _make_embedding_chart(entry: dict[str, Any], labels: Sequence[str], name: str) -> Chart:
    xs, ys = np.array(entry["map"]).T
    lines = {label: (xs[np.equal(labels, label)], ys[np.equal(labels, label)]) for label in sorted(set(labels))}
    title = f"Embeddings at step {entry['step']:,} ({name})"
    return Chart(
        title, "First component", "Second component", lines, dots=True, joined=False, x_range=None, y_range=None
    )
