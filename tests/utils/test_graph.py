import numpy as np
import pytest
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from mucosa.utils.graph import label_components


@pytest.mark.parametrize("edge_count", [0, 1, 100, 250, 500, 5000])
def test_label_components_matches_scipy(edge_count):
    edges = np.random.default_rng(edge_count).integers(500, size=(edge_count, 2))
    adjacency = coo_array((np.ones(edge_count), tuple(edges.T)), shape=(500, 500))
    assert label_components(500, edges).tolist() == connected_components(adjacency, directed=False)[1].tolist()


def test_label_components_joins_a_long_shuffled_path():
    nodes = np.random.default_rng(0).permutation(100_000)
    assert not label_components(len(nodes), np.column_stack([nodes[:-1], nodes[1:]])).any()
