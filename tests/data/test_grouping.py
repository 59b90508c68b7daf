from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import eye_array
from sklearn.cluster import AgglomerativeClustering

from mucosa.data.dataset import Frame
from mucosa.data.grouping import find_groups
from mucosa.data.sequences import infer_sequences


def group_rows(rows):
    """Return the (frame, frame) matrix of shared groups for rows of (centre, patient, video, copy label)."""
    frames = [
        Frame(str(index), Path(f"{index}.png"), centre=centre, patient=patient, video=video)
        for index, (centre, patient, video, _) in enumerate(rows)
    ]
    groups, _ = find_groups(frames, np.zeros((len(rows), 14), np.float32), np.array([row[3] for row in rows]))
    return groups[:, None] == groups


def count_sequences(appearances, labels=None):
    return len(set(infer_sequences(appearances, [""] * len(appearances) if labels is None else labels)))


def test_find_groups_keys_patients_by_centre():
    is_shared = group_rows([("A", "7", None, 0), ("A", "007", None, 1), ("B", "7", None, 2), ("A", None, "7", 3)])
    assert is_shared[0].tolist() == [True, True, False, False]


@given(
    st.lists(
        st.tuples(
            st.sampled_from("ab"), st.sampled_from([None, *"pqrs"]), st.sampled_from([None, *"vw"]), st.integers(0, 30)
        ),
        min_size=1,
        max_size=20,
    ),
    st.randoms(),
)
def test_find_groups_is_independent_of_order_names_and_case(rows, random):
    def rename(name):
        return name and random.choice([str.upper, str.lower])(f"renamed {name}")

    order = random.sample(range(len(rows)), len(rows))
    renamed_rows = [(*map(rename, rows[index][:3]), rows[index][3]) for index in order]
    assert (group_rows(renamed_rows) == group_rows(rows)[np.ix_(order, order)]).all()


def test_infer_sequences_cuts_between_examinations_as_ward_clustering_does():
    rng = np.random.default_rng(0)
    examinations = np.arange(20).repeat(rng.integers(20, 40, 20))
    appearances = rng.normal(size=(20, 14))[examinations] + rng.normal(0, 0.5, (len(examinations), 14))
    sequences = infer_sequences(appearances, [""] * len(examinations))
    assert 10 <= len(set(sequences)) <= 20
    assert all(len(set(sequences[examinations == examination])) == 1 for examination in range(20))
    clustering = AgglomerativeClustering(len(set(sequences)), connectivity=eye_array(len(sequences), k=1))
    expected = clustering.fit_predict(appearances / appearances.std(axis=0))
    assert (np.diff(sequences) != 0).tolist() == (np.diff(expected) != 0).tolist()


@pytest.mark.parametrize("seed", range(5))
def test_infer_sequences_finds_thinned_sequences_despite_changing_brightness(seed):
    rng = np.random.default_rng(seed)
    videos = np.arange(15).repeat(3)
    brightness = rng.normal(0, 2, (len(videos), 1)) * (np.arange(14) < 11)
    appearances = rng.normal(size=(15, 14))[videos] + rng.normal(0, 0.7, (len(videos), 14)) + brightness
    assert count_sequences(appearances) <= 15


@pytest.mark.parametrize("frame_count", [12, 25, 60, 300, 2000])
def test_infer_sequences_leaves_unrelated_frames_apart(frame_count):
    rng = np.random.default_rng(frame_count)
    labels = np.sort(rng.integers(3, size=frame_count))
    appearances = rng.normal(size=(frame_count, 14))
    assert count_sequences(appearances) == frame_count
    assert count_sequences(appearances + 3 * labels[:, None], labels.astype(str)) == frame_count
