from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mucosa import InputError
from mucosa.data.dataset import Frame, FrameSet
from mucosa.data.splits import EXCLUDED_FOLD, make_split
from mucosa.structures.findings import Classes


def make_frame_set(groups, **columns):
    """Return one frame for each of `groups`. Each of `columns` lists a field's value for every frame."""
    frames = (
        replace(
            Frame(str(index), Path(f"{index}.png"), centre="C", group=group, label="ab"[index % 2], digest=str(index)),
            **{name: values[index] for name, values in columns.items()},
        )
        for index, group in enumerate(groups)
    )
    return FrameSet(tuple(frames), "classify", Classes(("a", "b")), group_unit="patient")


@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 25), st.booleans()), max_size=50),
    st.sampled_from([None, "centre", "group", "none", "run"]),
    st.sampled_from(["fold", "withheld", "centre", "run"]),
)
def test_make_split_keeps_test_frames_and_their_relatives_from_every_member(rows, strategy, declaration):
    # Unrelated training frames in three centres make every strategy possible.
    rows = [*rows, (0, 100, False), (1, 101, False), (2, 102, False), (3, 103, True)]
    centres, groups, is_test = map(np.array, zip(*rows, strict=True))
    columns, options = {"centre": [f"C{centre}" for centre in centres]}, {}
    if strategy == "run" or declaration == "run":
        strategy = {str(index): str(group % 3) for index, group in enumerate(groups)}
    if declaration == "fold":
        columns["fold"] = np.where(is_test, "Test", "train").tolist()
    elif declaration == "withheld":
        columns["withheld"] = is_test.tolist()
    elif declaration == "centre":
        is_test, options = centres == 3, {"test_centre": "c3"}
    else:
        strategy |= {str(index): "test" for index in np.flatnonzero(is_test)}

    split = make_split(make_frame_set(groups.tolist(), **columns), strategy, **options)

    assert split.test.tolist() == np.flatnonzero(is_test).tolist()
    is_usable = ~np.isin(groups, groups[is_test])
    for fold in split.folds:
        assert is_usable[fold.train].all() and is_usable[fold.left_out].all()
        assert not set(groups[fold.train]) & set(groups[fold.left_out])
    used_indices = [fold.train if strategy == "none" else fold.left_out for fold in split.folds]
    assert sorted(np.concatenate(used_indices)) == np.flatnonzero(is_usable).tolist()
    related_count = np.sum(~is_usable & ~is_test)
    counts = [int(warning.split()[0]) for warning in split.warnings if warning.kind == "related_to_test"]
    assert counts == ([related_count] if related_count else [])


def test_make_split_withholds_the_test_frames_of_another_run():
    run_folds = {"0": "1", "1": "2", "2": "test", "3": "train", "4": EXCLUDED_FOLD}
    split = make_split(make_frame_set([0, 1, 2, 2, 3]), run_folds)
    assert split.test.tolist() == [2]
    assert [(fold.name, fold.train.tolist()) for fold in split.folds] == [("1", [1]), ("2", [0])]


@pytest.mark.parametrize(("run_strategy", "training_indices"), [("centre", [3]), ("given", [2, 3])])
def test_make_split_treats_relatives_across_folds_as_the_other_run_did(run_strategy, training_indices):
    run_folds = {"0": "A", "1": "A", "2": "B", "3": "B"}
    split = make_split(make_frame_set([0, 1, 1, 2]), run_folds, run_strategy=run_strategy)
    assert split.folds[0].train.tolist() == training_indices


@pytest.mark.parametrize("strategy", [None, "none", "given"])
def test_make_split_refuses_data_that_is_all_test(strategy):
    with pytest.raises(InputError, match="All 6 frames are withheld"):
        make_split(make_frame_set(range(6), fold=["test"] * 6), strategy)


@pytest.mark.parametrize(("videos", "expected"), [("vvww", []), (["v", "v", None, None], [0, 1])])
def test_make_split_withholds_videos_only_beside_stills(videos, expected):
    assert make_split(make_frame_set([0, 0, 1, 2], video=videos), withhold_videos=True).test.tolist() == expected


@pytest.mark.parametrize(("centre_count", "strategy", "fold_count"), [(2, "group", 5), (3, "centre", 3)])
def test_make_split_defaults_to_centre_folds_from_three_centres(centre_count, strategy, fold_count):
    split = make_split(make_frame_set(range(30), centre=[f"C{index % centre_count}" for index in range(30)]))
    assert (split.strategy, len(split.folds)) == (strategy, fold_count)


def test_make_split_keeps_given_folds_and_measures_their_leak():
    split = make_split(make_frame_set([0, 0, 1, 2], fold="0101"), "given")
    assert [fold.left_out.tolist() for fold in split.folds] == [[0, 2], [1, 3]]
    (warning,) = split.warnings
    assert warning.kind == "optimistic" and "2 of 4 scored frames (50%) share their patient" in warning


@pytest.mark.parametrize(("second_fold", "expected"), [("val", ("val", [0], [1])), ("TRAINING", ("all", [0, 1], []))])
def test_make_split_reads_a_given_train_val_test_split(second_fold, expected):
    split = make_split(make_frame_set(range(3), fold=["Train", second_fold, "test"]), "given")
    assert [(fold.name, fold.train.tolist(), fold.left_out.tolist()) for fold in split.folds] == [expected]
    assert split.test.tolist() == [2]
