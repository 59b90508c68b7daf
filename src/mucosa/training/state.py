"""The position of a job within its budget."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

_LOSS_WINDOW = 20  # steps
# Checkpoints store these fields under other names.
_STORED_NAMES = {
    "max_steps": "steps",
    "max_seconds": "seconds",
    "validation_count": "reviews",
    "stop_reason": "stopped",
}


@dataclass
class TrainingState:
    max_steps: int | None
    max_seconds: float | None
    reserved_s: float = 0  # beyond `max_seconds`, for the work that follows training
    step: int = 0
    elapsed_s: float = 0
    validation_count: int = 0
    loss: float | None = None  # a running mean
    stop_reason: str = ""  # set if training ended early
    history: list[dict[str, Any]] = field(default_factory=list)  # the job's validation results

    @property
    def progress(self) -> float:
        """The fraction of the step or time budget that is used, whichever is larger."""
        step_progress = self.step / self.max_steps if self.max_steps else 0
        time_progress = self.elapsed_s / self.max_seconds if self.max_seconds and self.step else 0
        return min(1, max(step_progress, time_progress))

    def record_loss(self, loss: float, step: int) -> None:
        self.loss = loss if self.loss is None else self.loss + (loss - self.loss) / min(step, _LOSS_WINDOW)

    def update_reserve(self, measured_s: float) -> None:
        """Move `reserved_s` halfway to `measured_s`, since one timing is noisy, and `max_seconds` the other way."""
        assert self.max_seconds is not None
        change = (measured_s - self.reserved_s) / 2
        self.max_seconds = max(self.max_seconds - change, self.elapsed_s)
        self.reserved_s += change

    def to_stored(self) -> dict[str, Any]:
        return {_STORED_NAMES.get(name, name): value for name, value in asdict(self).items()}

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> TrainingState:
        field_names = {stored_name: name for name, stored_name in _STORED_NAMES.items()}
        return cls(**{field_names.get(name, name): value for name, value in stored.items()})
