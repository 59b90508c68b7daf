"""Splitting frames into folds and a test set, so that no related frames lie on both sides."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mucosa.data.dataset import Frame, FrameSet
from mucosa.errors import InputError, ResultWarning
from mucosa.utils.text import natural_sort_key, normalize_name

type Indices = NDArray[np.intp]
type RunFolds = Mapping[str, str]  # another run's fold for the digest of each frame

FOLD_STRATEGIES = ("centre", "given", "group", "none")
EXCLUDED_FOLD = ""  # in `RunFolds`: a relative of a test frame, which was neither trained on nor scored

_TEST_FOLDS = ("test", "testing")
_TRAINING_FOLDS = ("train", "training")
_MIN_CENTRES_FOR_CENTRE_FOLDS = 3


@dataclass(frozen=True)
class Fold:
    """One member's frames, as indices into the FrameSet."""

    name: str
    train: Indices
    left_out: Indices


@dataclass(frozen=True)
class Split:
    strategy: str
    folds: tuple[Fold, ...]
    test: Indices  # withheld from every member
    warnings: tuple[ResultWarning, ...] = ()

    def find_fold_index(self, name: str) -> int:
        return _find_name(name, [fold.name for fold in self.folds], "--only-fold")


def make_split(
    data: FrameSet,
    strategy: str | RunFolds | None = None,
    *,
    fold_count: int = 5,
    seed: int = 0,
    test_centre: str | None = None,
    withhold_videos: bool = False,
    run_strategy: str | None = None,
) -> Split:
    """Split `data` into folds and a test set. Relatives of test frames are in neither.

    Args:
        strategy: One of `FOLD_STRATEGIES`, another run's folds, or None for the default.
        fold_count: The number of folds of the strategy `group`.
        run_strategy: The strategy that made the other run's folds.
    """
    frames = data.frames
    groups = np.array([frame.group for frame in frames])
    run_folds = strategy if isinstance(strategy, Mapping) else {}
    is_test = _select_test_frames(frames, run_folds, test_centre, withhold_videos)
    is_excluded = np.array([run_folds.get(frame.digest) == EXCLUDED_FOLD for frame in frames])
    is_usable = ~np.isin(groups, groups[is_test | is_excluded])
    if not is_usable.any():
        raise InputError(
            f"All {len(frames):,} frames are withheld for testing, or related to one that is, such as {frames[0].id}.\n"
            "Add the training split, or rename a split that is called `test` but is meant for training."
        )
    split_warnings = []
    if related_count := int(np.sum(~is_usable & ~is_test)):
        message = f"{related_count:,} frames are related to test frames, and are left out of training."
        split_warnings.append(ResultWarning(message, "related_to_test"))

    if strategy is None:
        centres = {frames[index].centre for index in np.flatnonzero(is_usable)}
        strategy = "centre" if len(centres) >= _MIN_CENTRES_FOR_CENTRE_FOLDS else "group"
    kind = strategy if isinstance(strategy, str) else "run"
    fold_names = _assign_fold_names(frames, is_usable, strategy, fold_count, seed)
    folds = []
    for name in sorted(set(fold_names[is_usable].tolist()) - {""}, key=natural_sort_key):
        is_left_out = is_usable & (fold_names == name)
        is_training = is_usable & ~is_left_out
        is_related = is_training & np.isin(groups, groups[is_left_out])
        # Given folds reproduce a published split, so their leak is measured instead.
        if is_related.any() and (kind == "centre" or run_strategy in ("centre", "group")):
            is_training &= ~is_related
            message = f"Member {name} does not train on {is_related.sum():,} frames that are related to its fold's."
            split_warnings.append(ResultWarning(message, "related_to_fold"))
        folds.append(Fold(name, np.flatnonzero(is_training), np.flatnonzero(is_left_out)))

    if not folds and (kind in ("none", "run") or is_test.any()):
        kind, folds = "none", [Fold("all", np.flatnonzero(is_usable), np.empty(0, np.intp))]
    if not folds:
        raise InputError(f"--folds {kind} leaves no frame out.\nChoose --folds group or --folds none.")
    if any(not len(fold.train) for fold in folds):
        raise InputError(f"--folds {kind} leaves a member nothing to train on.\nChoose --folds group or --folds none.")
    if leak_warning := _describe_leak(data, folds):
        split_warnings.append(leak_warning)
    return Split(kind, tuple(folds), np.flatnonzero(is_test), tuple(split_warnings))


def _select_test_frames(
    frames: Sequence[Frame], run_folds: RunFolds, test_centre: str | None, withhold_videos: bool
) -> NDArray[np.bool_]:
    is_test = np.array(
        [
            frame.withheld or normalize_name(frame.fold or "") in _TEST_FOLDS or run_folds.get(frame.digest) == "test"
            for frame in frames
        ]
    )
    is_video = np.array([bool(frame.video) for frame in frames])
    # A recipe withholds sequences in order to train on the stills, so it applies only where there are stills.
    if withhold_videos and not (is_video | is_test).all():
        is_test |= is_video
    if test_centre is not None:
        centres = np.array([frame.centre or "" for frame in frames])
        names = sorted(set(centres.tolist()))
        is_test |= centres == names[_find_name(test_centre, names, "--test-centre")]
    return is_test


def _find_name(name: str, choices: Sequence[str], option: str) -> int:
    for index, choice in enumerate(choices):
        if normalize_name(choice) == normalize_name(name):
            return index
    raise InputError(f"{option} {name} is not in the data.\nChoose from {', '.join(choices)}.")


def _assign_fold_names(
    frames: Sequence[Frame], is_usable: NDArray[np.bool_], strategy: str | RunFolds, fold_count: int, seed: int
) -> NDArray[np.str_]:
    """Return the fold that leaves each frame out. An empty name means that every member trains on it."""
    usable_indices = np.flatnonzero(is_usable).tolist()
    if strategy == "centre":
        return np.array([frame.centre or "" for frame in frames])
    if strategy == "none":
        return np.full(len(frames), "")
    if strategy == "group":
        names = np.full(len(frames), "", "U8")
        fold_indices = assign_group_folds([frames[index] for index in usable_indices], fold_count, seed)
        names[is_usable] = (fold_indices + 1).astype(str)
        return names
    given_folds = [frame.fold if isinstance(strategy, str) else strategy.get(frame.digest) for frame in frames]
    if missing_ids := [frames[index].id for index in usable_indices if given_folds[index] is None]:
        source = "The data" if isinstance(strategy, str) else "The run in --folds"
        raise InputError(
            f"{source} gives no fold to {len(missing_ids):,} frames, such as {missing_ids[0]}.\nUse --folds group."
        )
    return np.array(["" if fold is None or normalize_name(fold) in _TRAINING_FOLDS else fold for fold in given_folds])


def assign_group_folds(frames: Sequence[Frame], fold_count: int, seed: int) -> Indices:
    """Return each frame's fold among `fold_count`, keeping groups whole and stratifying by centre and class."""
    from sklearn.model_selection import StratifiedGroupKFold

    groups = np.array([frame.group for frame in frames])
    fold_count = min(fold_count, len(set(groups.tolist())))
    if fold_count < 2:
        raise InputError(
            "All frames are of one patient, video or image, so none can be left out.\n"
            "Add more, or train without a score by --folds none."
        )
    stratum_names = [f"{frame.centre}/{frame.label}/{bool(frame.lesions)}" for frame in frames]
    strata = np.unique(stratum_names, return_inverse=True)[1]
    if np.bincount(strata).max() < fold_count:
        strata = np.zeros_like(strata)
    fold_indices = np.zeros(len(frames), np.intp)
    with warnings.catch_warnings(action="ignore"):  # a class with fewer frames than folds
        splits = StratifiedGroupKFold(fold_count, shuffle=True, random_state=seed).split(strata, strata, groups)
        for fold_index, (_, left_out) in enumerate(splits):
            fold_indices[left_out] = fold_index
    return np.unique(fold_indices, return_inverse=True)[1]


def _describe_leak(data: FrameSet, folds: Sequence[Fold]) -> ResultWarning | None:
    """Return a warning if a scored frame shares its group with a training frame of its member."""
    groups = np.array([frame.group for frame in data.frames])
    scored_count = sum(len(fold.left_out) for fold in folds)
    leaked_count = sum(int(np.isin(groups[fold.left_out], groups[fold.train]).sum()) for fold in folds)
    if not leaked_count:
        return None
    message = (
        f"These folds leak: {leaked_count:,} of {scored_count:,} scored frames ({leaked_count / scored_count:.0%}) "
        f"share their {data.group_unit} with a training frame."
    )
    if data.task == "classify":
        accuracy = compute_neighbour_label_accuracy(data, folds)
        message += f" Copying the label of the nearest training file scores {accuracy:.1%}."
    return ResultWarning(message + " The scores are optimistic; --folds group does not leak.", "optimistic")


def compute_neighbour_label_accuracy(data: FrameSet, folds: Sequence[Fold]) -> float:
    """Return the accuracy of copying the label of the nearest training file in name order, which uses no pixels."""
    order = sorted(range(len(data.frames)), key=lambda index: natural_sort_key(data.frames[index].path.name))
    ranks = np.argsort(order)
    labels = [data.frames[index].label for index in order]
    targets = np.array([label in data.classes.normal for label in labels] if data.classes.normal else labels)
    is_correct = []
    for fold in folds:
        training_ranks, scored_ranks = np.sort(ranks[fold.train]), ranks[fold.left_out]
        midpoints = (training_ranks[1:] + training_ranks[:-1]) / 2
        is_correct.append(targets[training_ranks[np.searchsorted(midpoints, scored_ranks)]] == targets[scored_ranks])
    return float(np.concatenate(is_correct).mean())
