"""How well an encoder's embeddings separate lesion from normal, without training anything."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.spatial.distance import cdist

from mucosa.errors import InputError

type Points = NDArray[np.float64]


def edcp(m: ArrayLike, m_labels: ArrayLike, n: ArrayLike, n_labels: ArrayLike) -> float:
    """The Euclidean distance between closest points (Xing and Mouchère, 2022). Lower is better.

    Each point scores its distance to the nearest of its label in the other set, less the mean of its distances to
    the nearest of another label in each set.

    Args:
        m: Embeddings, (points, features), used as they are.
        n: Embeddings of other frames.
    """
    points = [np.asarray(values, float) for values in (m, n)]
    labels = [np.asarray(values) for values in (m_labels, n_labels)]
    has_valid_shapes = all(x.ndim == 2 and y.shape == x.shape[:1] for x, y in zip(points, labels, strict=True))
    if (
        not has_valid_shapes
        or points[0].shape[1] != points[1].shape[1]
        or not all(np.isfinite(x).all() for x in points)
    ):
        raise InputError("edcp needs two sets of finite embeddings, (points, features), with a label for each point.")
    if set(labels[0].tolist()) != set(labels[1].tolist()) or len(set(labels[0].tolist())) < 2:
        raise InputError("edcp needs the same labels in both sets, and at least two of them.")
    cross_distances = cdist(*points)

    def score_points(index: int, distances: Points) -> Points:
        is_same_label = labels[index][:, None] == labels[1 - index]
        same = np.where(is_same_label, distances, np.inf).min(axis=1)
        other = np.where(is_same_label, np.inf, distances).min(axis=1)
        own = np.where(labels[index][:, None] == labels[index], np.inf, cdist(points[index], points[index])).min(axis=1)
        return same - (other + own) / 2

    return float(np.concatenate([score_points(0, cross_distances), score_points(1, cross_distances.T)]).mean())


def normalize_rows(points: Points) -> Points:
    return points / np.maximum(np.linalg.norm(points, axis=1, keepdims=True), 1e-12)


def compute_knn_accuracy(m: Points, m_labels: NDArray[Any], n: Points, n_labels: NDArray[Any], k: int = 5) -> float:
    """Classify each set's points by their `k` nearest neighbours in the other set, by cosine distance."""
    from sklearn.neighbors import KNeighborsClassifier

    is_correct = [
        KNeighborsClassifier(min(k, len(train)), metric="cosine").fit(train, train_labels).predict(queries) == truth
        for train, train_labels, queries, truth in ((m, m_labels, n, n_labels), (n, n_labels, m, m_labels))
    ]
    return float(np.concatenate(is_correct).mean())


def compute_effective_rank(points: Points) -> float:
    """The number of directions in use (Garrido et al., 2023). It falls towards 1 as an encoder collapses."""
    singular_values = np.linalg.svd(normalize_rows(points), compute_uv=False)
    fractions = singular_values / max(singular_values.sum(), 1e-12) + 1e-12
    return float(np.exp(-(fractions * np.log(fractions)).sum()))


def project_to_2d(points: Points) -> Points:
    """The first two principal components of the unit-length embeddings."""
    from sklearn.decomposition import PCA

    with np.errstate(invalid="ignore"):  # a collapsed encoder has no variance to explain
        return np.asarray(PCA(2, svd_solver="full").fit_transform(normalize_rows(points)))
