import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import pdist

from mucosa import InputError, edcp
from mucosa.metrics.embeddings import compute_effective_rank, project_to_2d


def compute_reference_edcp(m, m_labels, n, n_labels):
    def sum_scores(own, other):
        def get_min_distance(point, candidates, accepts):
            return min(math.dist(point, candidate) for candidate, label in candidates if accepts(label))

        return sum(
            get_min_distance(p, other, y.__eq__)
            - (get_min_distance(p, other, y.__ne__) + get_min_distance(p, own, y.__ne__)) / 2
            for p, y in own
        )

    first, second = list(zip(m, m_labels, strict=True)), list(zip(n, n_labels, strict=True))
    return (sum_scores(first, second) + sum_scores(second, first)) / (len(m) + len(n))


@given(st.integers(0, 10**6))
def test_edcp_equals_a_direct_implementation(seed):
    rng = np.random.default_rng(seed)
    sets = [
        array
        for size in (9, 14)
        for array in (rng.normal(size=(size, 5)), [0, 1, *rng.integers(2, size=size - 2).tolist()])
    ]
    assert edcp(*sets) == pytest.approx(compute_reference_edcp(*sets))


def test_edcp_of_a_worked_example():
    # The four points score 1 - (12 + 10) / 2, 2 - (9 + 10) / 2, 1 - (9 + 11) / 2 and 2 - (12 + 11) / 2.
    assert edcp([[0], [10]], ["a", "b"], [[1], [12]], ["a", "b"]) == (-10 - 7.5 - 9 - 9.5) / 4


def test_edcp_needs_two_labels():
    with pytest.raises(InputError, match="labels"):
        edcp([[0], [1]], [0, 0], [[2], [3]], [0, 0])


def test_compute_effective_rank_counts_directions():
    assert (compute_effective_rank(np.eye(6)), compute_effective_rank(np.ones((6, 6)))) == pytest.approx((6, 1))


def test_project_to_2d_preserves_distances_within_a_plane():
    angles = np.linspace(0, 3, 7)
    points = np.column_stack([np.cos(angles), np.zeros(7), np.sin(angles)])
    assert pdist(project_to_2d(5 * points)) == pytest.approx(pdist(points))
    assert not project_to_2d(np.ones((4, 3))).round(9).any()
