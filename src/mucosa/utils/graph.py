"""Edge lists and connected components."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray


def sort_unique(edge_ids: NDArray[np.intp]) -> NDArray[np.intp]:
    """Return the distinct non-negative `edge_ids` in ascending order, several times faster than `np.unique`."""
    edge_ids = np.sort(edge_ids)
    return edge_ids[np.diff(edge_ids, prepend=-1) != 0]


def label_components(node_count: int, edges: NDArray[np.intp]) -> NDArray[np.intp]:
    """Return each node's connected component. Components are numbered in the order of their first nodes.

    This is hooking and pointer jumping (Shiloach and Vishkin, 1982). SciPy gives the same labels, but importing it
    takes longer than inspecting a small data set.
    """
    roots = np.arange(node_count)
    while len(edges := edges[edges[:, 0] != edges[:, 1]]):
        np.minimum.at(roots, np.maximum(*edges.T), np.minimum(*edges.T))
        while not np.array_equal(ancestors := roots[roots], roots):
            roots = ancestors
        edges = roots[edges]
    return np.cumsum(roots == np.arange(node_count))[roots] - 1
