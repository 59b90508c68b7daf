"""Schedules as functions of training progress from 0 to 1."""

from __future__ import annotations

import math

from mucosa.recipes.schema import BaseRecipe

_MIN_WARMUP_MULTIPLIER = 1e-3


def cosine_schedule(progress: float, start: float, end: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * min(progress, 1))) / 2


def get_lr_multiplier(progress: float, recipe: BaseRecipe) -> float:
    """Return the fraction of the peak learning rate: a linear warm-up, then a cosine decay to `final_lr`."""
    if progress < recipe.warmup:
        return max(progress / recipe.warmup, _MIN_WARMUP_MULTIPLIER)
    return cosine_schedule((progress - recipe.warmup) / max(1 - recipe.warmup, 1e-9), 1, recipe.final_lr)
