"""Text and tables on stdout. Users' text is never interpreted as markup."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table

_console = Console(markup=False, highlight=False, emoji=False)


def print_text(text: str) -> None:
    _console.print(text, soft_wrap=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(*header, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    _console.print(table)


def format_estimate(score: Mapping[str, Any] | None, sign: str = "") -> str:
    if score is None:
        return "-"
    interval = "" if score["low"] is None else f"  ({score['low']:{sign}.4f} to {score['high']:{sign}.4f})"
    return f"{score['value']:{sign}.4f}{interval}"
