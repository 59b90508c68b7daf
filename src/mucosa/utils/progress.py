"""Progress bars and log messages, on stderr."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

_LOG_INTERVAL_S = 20
_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def log_message(message: str) -> None:
    _console.print(message)


@contextmanager
def show_progress(description: str, total: float | None) -> Iterator[Callable[[float], None]]:
    """Yield a function that takes the completed part of `total`. Without a terminal, log a line periodically."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    progress = Progress(*columns, console=_console, transient=True, disable=not _console.is_terminal)
    task = progress.add_task(description, total=total)
    last_log_time = time.monotonic()

    def update(completed: float) -> None:
        nonlocal last_log_time
        progress.update(task, completed=completed)
        if progress.disable and time.monotonic() - last_log_time > _LOG_INTERVAL_S:
            last_log_time = time.monotonic()
            remaining_s = progress.tasks[0].time_remaining
            status = f"{completed / total:.0%}" if total else f"{completed:,.0f}"
            log_message(
                f"{description}: {status}" + ("" if remaining_s is None else f", {timedelta(seconds=remaining_s)} left")
            )

    with progress:
        yield update


def iterate_with_progress[T](items: Iterable[T], description: str, total: int | None) -> Iterator[T]:
    with show_progress(description, total) as update:
        for completed, item in enumerate(items, 1):
            yield item
            update(completed)
