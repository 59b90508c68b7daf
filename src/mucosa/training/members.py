"""Which members a run has, and the frames of each."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto

import numpy as np

from mucosa.data.dataset import Frame
from mucosa.data.splits import Fold, Indices, Split, assign_group_folds
from mucosa.errors import InputError
from mucosa.recipes.schema import TrainRecipe

_VALIDATION_FOLD_COUNT = 5


class MemberRole(Enum):
    ENSEMBLE = auto()  # prediction uses it
    CROSS_VALIDATION = auto()  # it only gives out-of-fold scores and the calibration


def _make_empty_indices() -> Indices:
    return np.empty(0, np.intp)


@dataclass(frozen=True)
class MemberSpec:
    """One network to train. Indices refer to the frames of the plan's data set."""

    name: str
    role: MemberRole
    seed: tuple[int, ...]
    train_indices: Indices
    validation_indices: Indices = field(default_factory=_make_empty_indices)  # these select its checkpoint
    holdout_indices: Indices = field(default_factory=_make_empty_indices)  # it scores these out of fold
    initial_members: tuple[int, ...] = ()  # it starts from the mean of these members' trained weights


def plan_members(frames: Sequence[Frame], split: Split, recipe: TrainRecipe, seed: int) -> list[MemberSpec]:
    """Return the members in the order of their directories. Those that prediction uses come first."""
    labelled_indices = sample_labelled_indices(frames, recipe.label_fraction, seed)

    def plan_member(fold: Fold, role: MemberRole, member_seed: tuple[int, ...]) -> MemberSpec:
        train_indices, validation_indices = np.intersect1d(fold.train, labelled_indices), _make_empty_indices()
        if recipe.select == "left_out" and len(fold.left_out):
            validation_indices = fold.left_out
        elif recipe.select != "last":
            folds = assign_group_folds(
                [frames[index] for index in train_indices.tolist()], _VALIDATION_FOLD_COUNT, seed
            )
            train_indices, validation_indices = train_indices[folds != 0], train_indices[folds == 0]
        train_frames = [frames[index] for index in train_indices.tolist()]
        if len({frame.label for frame in train_frames}) < 2 and not any(frame.lesions for frame in train_frames):
            raise InputError(
                f"Without fold {fold.name}, there is only one class to learn from.\n"
                "Add frames, or choose other --folds."
            )
        return MemberSpec(fold.name, role, member_seed, train_indices, validation_indices, fold.left_out)

    if not recipe.final_fraction or split.strategy == "none":
        return [plan_member(fold, MemberRole.ENSEMBLE, (seed, index)) for index, fold in enumerate(split.folds)]
    # The fold members start from the same weights, or their mean would be meaningless.
    fold_members = [plan_member(fold, MemberRole.CROSS_VALIDATION, (seed, 0)) for fold in split.folds]
    all_indices = np.unique(np.concatenate([part for fold in split.folds for part in (fold.train, fold.left_out)]))
    final_member = plan_member(Fold("all", all_indices, _make_empty_indices()), MemberRole.ENSEMBLE, (seed, 1))
    return [replace(final_member, initial_members=tuple(range(1, len(fold_members) + 1))), *fold_members]


def sample_labelled_indices(frames: Sequence[Frame], fraction: float, seed: int) -> Indices:
    """Return a random `fraction` of every class."""
    indices_by_label = defaultdict(list)
    for index in np.random.default_rng(seed).permutation(len(frames)).tolist():
        indices_by_label[frames[index].label].append(index)
    samples = [indices[: math.ceil(fraction * len(indices))] for indices in indices_by_label.values()]
    return np.sort(np.concatenate(samples))
