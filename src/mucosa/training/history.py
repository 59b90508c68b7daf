"""`history.csv`: the loss, learning rate and validation scores of every step, written during training."""

from __future__ import annotations

import csv
import io
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from filelock import FileLock

from mucosa.artifacts.job_lifecycle import CACHE_DIRECTORY
from mucosa.reports.history import HISTORY_FILE, read_history
from mucosa.training.state import TrainingState
from mucosa.utils.io import escape_cell, write_csv

_FLUSH_INTERVAL_S = 2.0
_STEP_COLUMNS = ("step", "elapsed_s", "member", "loss", "lr")


class HistoryWriter:
    """Appends the rows of members that train together. Other commands may append other members' rows meanwhile.

    Args:
        member_names: By member index, in the order of the job's losses.
        score_columns: Maps each key of the entries of `TrainingState.history` to record to its column.
    """

    def __init__(self, directory: Path, member_names: Mapping[int, str], score_columns: Mapping[str, str]) -> None:
        self._directory, self._member_names, self._score_columns = directory, member_names, score_columns
        self._columns = [*_STEP_COLUMNS, *score_columns.values()]
        self._lock = FileLock(directory / CACHE_DIRECTORY / "history.lock")
        self._rows: list[dict[str, Any]] = []
        self._loggers: dict[str, Any] = {}
        self._last_flush_time = time.monotonic()

    @contextmanager
    def open(self, step: int) -> Iterator[None]:
        """Drop these members' rows after `step`, which training is about to repeat, and flush on exit."""
        names = self._member_names.values()
        with self._lock:
            rows = [
                row for row in read_history(self._directory) if row["member"] not in names or int(row["step"]) <= step
            ]
            write_csv(self._directory / HISTORY_FILE, self._columns, (map(row.get, self._columns) for row in rows))
        if find_spec("tensorboard") or find_spec("tensorboardX"):
            from lightning_fabric.loggers.tensorboard import TensorBoardLogger

            self._loggers = {
                name: TensorBoardLogger(self._directory, "tensorboard", f"member-{index + 1}", purge_step=step + 1)
                for index, name in self._member_names.items()
            }
        try:
            yield
        finally:
            self.flush()
            for logger in self._loggers.values():
                logger.finalize("success")

    def add_steps(self, state: TrainingState, losses: Sequence[Sequence[float]], rates: Sequence[float]) -> None:
        """Add the steps up to `state.step`, with `losses` by step and member, and a learning rate per step."""
        if time.monotonic() - self._last_flush_time > _FLUSH_INTERVAL_S:
            self.flush()
        for step, (member_losses, rate) in enumerate(zip(losses, rates, strict=True), state.step - len(losses) + 1):
            for name, loss in zip(self._member_names.values(), member_losses, strict=True):
                # A member that has no frame in the shared batch has a loss of exactly 0.
                if loss or len(member_losses) == 1:
                    values = step, round(state.elapsed_s, 3), name, float(f"{loss:.6g}"), float(f"{rate:.6g}")
                    self._rows.append(dict(zip(_STEP_COLUMNS, values, strict=True)))

    def add_validation(self, state: TrainingState) -> None:
        """Add the scores that the job recorded at `state.step`."""
        rows = {row["member"]: row for row in self._rows if row["step"] == state.step}
        for entry in state.history:
            if entry["step"] == state.step:
                name = self._member_names[entry.get("member", 0)]
                if name not in rows:
                    rows[name] = {"step": state.step, "elapsed_s": round(state.elapsed_s, 3), "member": name}
                    self._rows.append(rows[name])
                rows[name] |= {column: entry[key] for key, column in self._score_columns.items() if key in entry}

    def flush(self) -> None:
        text = io.StringIO()
        csv.writer(text).writerows([escape_cell(row.get(column)) for column in self._columns] for row in self._rows)
        with self._lock, (self._directory / HISTORY_FILE).open("ab") as stream:
            stream.write(text.getvalue().encode(errors="backslashreplace"))
        for row in self._rows:
            if logger := self._loggers.get(row.pop("member")):
                step = row.pop("step")
                logger.log_metrics(row, step)
        self._rows.clear()
        self._last_flush_time = time.monotonic()
