"""The step and time budgets of a job."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass

from mucosa.recipes.schema import BaseRecipe

_MIN_SECONDS = 1e-3


@dataclass(frozen=True)
class TimeBudget:
    """The time that `--minutes` allows a whole command. With `minutes=None` there is no limit."""

    start_time: float  # on the monotonic clock
    minutes: float | None

    @property
    def total_s(self) -> float:
        return 60 * self.minutes if self.minutes else math.inf

    @property
    def remaining_s(self) -> float:
        return self.start_time + self.total_s - time.monotonic()

    def has_used(self, fraction: float) -> bool:
        return time.monotonic() - self.start_time > fraction * self.total_s

    def allocate_s(self, reserved_s: float = 0, fraction: float = 1) -> float | None:
        """Return `fraction` of the seconds that remain after `reserved_s`, or None if there is no limit."""
        return max(fraction * (self.remaining_s - reserved_s), _MIN_SECONDS) if self.minutes else None


def compute_max_steps(recipe: BaseRecipe, frame_count: int) -> int | None:
    """Return the smaller of the recipe's `steps` and `epochs` in steps, or None if it has neither."""
    limits = [recipe.steps] if recipe.steps else []
    if recipe.epochs:
        limits.append(math.ceil(recipe.epochs * frame_count / recipe.batch))
    return min(limits, default=None)
