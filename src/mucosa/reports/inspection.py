"""The result of `inspect`, as a page."""

from __future__ import annotations

from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from mucosa.data.dataset import Frame, FrameSet
from mucosa.data.ground_truth import load_ground_truth
from mucosa.data.io.frames import ImageReader, iterate_readers
from mucosa.errors import InputError
from mucosa.metrics.curves import Chart
from mucosa.reports.gallery import Card
from mucosa.reports.html import write_figures, write_page
from mucosa.reports.visualization import TRUTH_COLOR, draw_findings, encode_page_image
from mucosa.utils.concurrency import prefetch
from mucosa.utils.io import write_csv
from mucosa.utils.text import natural_sort_key

_MAX_SAMPLE_COUNT = 60
_MAX_CHART_CENTRES = 8


def _get_category(frame: Frame) -> str:
    if frame.label:
        return frame.label
    if frame.annotation is None:
        return "unlabelled"
    return "with a lesion" if frame.lesions else "without a lesion"


def write_inspection(output_directory: Path, data: FrameSet, summary: dict[str, Any]) -> None:
    cells: dict[tuple[str | None, str], list[int]] = defaultdict(list)  # frame indices, by centre and category
    for index, frame in enumerate(data.frames):
        cells[frame.centre, _get_category(frame)].append(index)
    categories = sorted({category for _, category in cells}, key=natural_sort_key)
    counts = {
        centre: [len(cells.get((centre, category), ())) for category in categories] for centre in summary["centres"]
    }
    count_rows = [(centre, *row) for centre, row in counts.items()]
    write_csv(output_directory / "tables/counts.csv", ["centre", *categories], count_rows)
    problem_rows = [
        (problem["kind"], problem["message"], file) for problem in summary["problems"] for file in problem["files"]
    ]
    write_csv(output_directory / "tables/problems.csv", ["kind", "message", "file"], problem_rows)
    write_page(
        output_directory / "report.html",
        "inspection.html",
        summary=summary,
        categories=categories,
        counts=counts,
        figures=write_figures(output_directory, _build_charts(data, list(counts)[:_MAX_CHART_CENTRES])),
        cards=_render_samples(data, list(cells.values())),
    )


def _build_charts(data: FrameSet, centres: list[str]) -> dict[str, Chart]:
    lines = {}
    for centre in centres:
        fractions = np.sort([fraction for frame in data.frames if frame.centre == centre for fraction in frame.lesions])
        if len(fractions):
            lines[centre] = fractions, np.arange(1, len(fractions) + 1) / len(fractions)
    if not lines:
        return {}
    return {
        "lesion_sizes": Chart("Lesion sizes", "Box's fraction of the frame", "Fraction of lesions this small", lines)
    }


def _render_samples(data: FrameSet, cells: list[list[int]]) -> list[Card]:
    """Draw the labels on evenly spaced frames of each cell."""
    count_per_cell = max(1, _MAX_SAMPLE_COUNT // max(len(cells), 1))
    indices = {
        cell[position]
        for cell in cells[:_MAX_SAMPLE_COUNT]
        for position in np.linspace(0, len(cell) - 1, count_per_cell).astype(int)
    }

    def render_card(entry: tuple[Frame, ImageReader]) -> Card | None:
        frame, read_pixels = entry
        with suppress(InputError):  # listed among the problems
            image, truth = read_pixels(), load_ground_truth(frame, data.class_ids)
            encoded = encode_page_image(image, draw_findings(image, truth, TRUTH_COLOR))
            return Card(frame.id, frame.centre or "", [_get_category(frame)], "", encoded)
        return None

    return list(filter(None, prefetch(render_card, iterate_readers(data.frames[index] for index in sorted(indices)))))
