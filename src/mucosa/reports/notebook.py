"""Results that a notebook shows as tables and figures."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any


class DisplayableResult(dict[str, Any]):
    """A command's result. It is an ordinary `dict`, and is copied and pickled as one."""

    def __init__(self, content: Mapping[str, Any], directory: Path | None = None) -> None:
        super().__init__(content)
        self._directory = directory and directory.absolute()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def _repr_html_(self) -> str:
        import base64

        from mucosa.reports.comparison import build_comparison_tables
        from mucosa.reports.html import render_template
        from mucosa.reports.score_tables import build_score_tables

        summary = self.get("test", self) if "overall" not in self else self
        tables = {}
        if "overall" in summary:
            tables = build_score_tables(summary)
        elif "difference" in self or "test_sets" in self:
            tables = build_comparison_tables(self)
        images = []
        if self._directory:
            directory = self._directory if summary is self else self._directory / "test"
            for pattern, media_type in (("*.svg", "svg+xml"), ("samples/*.jpg", "jpeg")):
                for path in sorted((directory / "figures").glob(pattern)):
                    images.append(f"data:image/{media_type};base64,{base64.b64encode(path.read_bytes()).decode()}")
        return render_template("notebook.html", summary=summary, tables=tables, images=images)
