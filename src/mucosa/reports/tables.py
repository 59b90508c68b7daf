"""Tables as a page shows them, and their CSV, Markdown and LaTeX forms. Users' text stays text in each."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mucosa.reports.formatting import format_number
from mucosa.utils.io import write_csv, write_text

# Markup characters, and those that turn text into a link or an emoji.
_MARKDOWN_PATTERN = re.compile(r"[\\`*_\[\]<>|&~$@]|:(?=\S)|(?<=www)\.")
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # after a row's end, these would be its options
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
        "≤": r"$\leq$",
        "≥": r"$\geq$",
        "\N{MINUS SIGN}": "$-$",
        "\N{EN DASH}": "--",
    }
)


@dataclass(frozen=True, slots=True)
class Cell:
    text: str
    detail: str = ""  # shown in parentheses

    @classmethod
    def from_estimate(cls, estimate: Mapping[str, Any] | None, suffix: str = "") -> Cell:
        if estimate is None:
            return cls("\N{EN DASH}")
        detail = "no interval"
        if estimate["low"] is not None:
            detail = f"{format_number(estimate['low'])} to {format_number(estimate['high'])}"
        return cls(format_number(estimate["value"]) + suffix, detail)

    def __str__(self) -> str:
        return f"{self.text} ({self.detail})" if self.detail else self.text


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[Cell]]
    label_count: int = 1  # of the leading columns that name a row, and are aligned left

    def write_csv(self, stem: Path) -> None:
        write_csv(stem.with_suffix(".csv"), self.header, (map(str, row) for row in self.rows))

    def write_text_formats(self, stem: Path) -> None:
        write_text(stem.with_suffix(".md"), self.to_markdown())
        write_text(stem.with_suffix(".tex"), self.to_latex())

    def to_markdown(self) -> str:
        header, *rows = ([_MARKDOWN_PATTERN.sub(r"\\\g<0>", text) for text in row] for row in self._get_texts())
        alignments = [":--"] * self.label_count + ["--:"] * (len(header) - self.label_count)
        return "".join(f"| {' | '.join(row)} |\n" for row in (header, alignments, *rows))

    def to_latex(self) -> str:
        """Return a `tabular` environment, which needs no package."""
        header, *rows = (
            " & ".join(text.translate(_LATEX_ESCAPES) for text in row) + r" \\" for row in self._get_texts()
        )
        begin = rf"\begin{{tabular}}{{{('l' * self.label_count).ljust(len(self.header), 'r')}}}"
        return "\n".join([begin, r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}", ""])

    def _get_texts(self) -> list[list[str]]:
        rows = [[Cell(heading) for heading in self.header], *self.rows]
        return [[" ".join(str(cell).split()) for cell in row] for row in rows]
