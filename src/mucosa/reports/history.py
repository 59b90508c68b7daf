"""Reading `history.csv`, and its charts."""

from __future__ import annotations

import csv
import io
from collections import defaultdict
from pathlib import Path

import numpy as np

from mucosa.metrics.curves import Chart
from mucosa.utils.io import unescape_cell

HISTORY_FILE = "history.csv"
_MAX_POINTS = 150
_CHART_TITLES = {"loss": "Training loss", "lr": "Learning rate", "validation": "Validation score"}


def read_history(directory: Path) -> list[dict[str, str]]:
    """Return the rows of `history.csv`, if there is one, without any that a killed process left incomplete."""
    path = directory / HISTORY_FILE
    content = path.read_bytes().rpartition(b"\n")[0] if path.is_file() else b""
    return [
        row | {"member": unescape_cell(row["member"])}
        for row in csv.DictReader(io.StringIO(content.decode(errors="replace"), newline=""))
        if None not in row and None not in row.values() and row["step"].isdigit()
    ]


def build_history_charts(directory: Path, marker: tuple[float, str] | None = None) -> dict[str, Chart]:
    """Return a chart of each column that has values, with one line per member. Long lines show means of steps."""
    rows, charts = read_history(directory), {}
    for column, title in _CHART_TITLES.items():
        points = defaultdict(list)
        for row in rows:
            if row.get(column):
                points[row["member"]].append((float(row["step"]), float(row[column])))
        lines = {}
        for member, member_points in points.items():
            chunks = np.array_split(np.array(member_points), min(len(member_points), _MAX_POINTS))
            steps, values = np.array([chunk.mean(axis=0) for chunk in chunks]).T
            lines[member] = steps, values
        if lines:
            charts[f"history_{column}"] = Chart(
                title,
                "Step of each member" if len(lines) > 1 else "Step",
                "",
                lines,
                dots=column == "validation",
                x_range=None,
                y_range=None,
                marker=marker,
            )
    return charts
