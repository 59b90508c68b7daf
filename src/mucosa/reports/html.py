"""Self-contained pages and SVG figures, from the templates. All text is escaped."""

from __future__ import annotations

import math
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from numpy.typing import NDArray

from mucosa.metrics.curves import Chart
from mucosa.reports.formatting import format_count, get_metric_name
from mucosa.utils.io import write_text

_LEFT, _TOP, _WIDTH, _HEIGHT = 52, 30, 290, 230  # of the plot area, in SVG units
_MAX_POINTS_PER_LINE = 1500


@cache
def _get_environment() -> Environment:
    loader = PackageLoader("mucosa.reports")
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"counted": format_count, "metric_name": get_metric_name}
    return environment


def render_template(template: str, **context: Any) -> str:
    return _get_environment().get_template(template).render(**context)


def write_page(path: Path, template: str, **context: Any) -> None:
    write_text(path, render_template(template, **context))


def write_svg(directory: Path, name: str, /, **context: Any) -> dict[str, Markup]:
    """Render the template `<name>.svg` into `figures/`, and return the markup as `write_figures` does."""
    figure = Markup(render_template(f"{name}.svg", **context))
    write_text(directory / "figures" / f"{name}.svg", figure)
    return {name: figure}


def write_figures(directory: Path, charts: dict[str, Chart]) -> dict[str, Markup]:
    """Save each chart as `figures/<name>.svg`, and return the markup for a page to embed."""
    figures = {name: _render_svg(chart) for name, chart in charts.items()}
    for name, figure in figures.items():
        write_text(directory / "figures" / f"{name}.svg", figure)
    return figures


def _render_svg(chart: Chart) -> Markup:
    marker_xs = np.array(chart.marker[:1] if chart.marker else [])
    x_ticks = _compute_ticks(chart.x_range, np.concatenate([marker_xs, *(xs for xs, _ in chart.lines.values())]))
    y_ticks = _compute_ticks(chart.y_range, np.concatenate([ys for _, ys in chart.lines.values()]))
    scale_x = partial(_scale_to_axis, ticks=x_ticks, start=_LEFT, length=_WIDTH)
    scale_y = partial(_scale_to_axis, ticks=y_ticks, start=_TOP + _HEIGHT, length=-_HEIGHT)
    lines = {}
    for name, (xs, ys) in chart.lines.items():
        points = list(dict.fromkeys(zip(scale_x(xs), scale_y(ys), strict=True)))
        lines[name] = points[:: math.ceil(len(points) / _MAX_POINTS_PER_LINE)] + points[-1:]
    template = _get_environment().get_template("chart.svg")
    return Markup(
        template.render(
            chart=chart,
            lines=lines,
            marker_x=chart.marker and scale_x(marker_xs)[0],
            extra_margin=7 * max(0, *(len(f"{tick:g}") - 4 for tick in y_ticks)),  # for long tick labels
            x_ticks=zip(scale_x(x_ticks), x_ticks, strict=True),
            y_ticks=zip(scale_y(y_ticks), y_ticks, strict=True),
            left=_LEFT,
            top=_TOP,
            right=_LEFT + _WIDTH,
            bottom=_TOP + _HEIGHT,
        )
    )


def _scale_to_axis(values: NDArray[Any], ticks: NDArray[Any], start: float, length: float) -> list[float]:
    return (start + length * (values - ticks[0]) / (ticks[-1] - ticks[0])).round(1).tolist()


def _compute_ticks(limits: tuple[float, float] | None, values: NDArray[Any]) -> NDArray[np.float64]:
    """Return about five round ticks that span `limits`, or else `values`."""
    low, high = limits or (float(values.min()), float(values.max()))
    min_step = (high - low or abs(high) or 1) / 5
    magnitude = 10 ** math.floor(math.log10(min_step))
    step = next(factor * magnitude for factor in (1, 2, 5, 10) if factor * magnitude >= min_step * 0.999)
    first = math.floor(low / step + 1e-9)
    return np.arange(first, max(math.ceil(high / step - 1e-9), first + 1) + 1) * float(step)
