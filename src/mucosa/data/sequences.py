"""Inferring examinations from the order and appearance of files that name no patient or video."""

from __future__ import annotations

import heapq
import math
from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

type Appearances = NDArray[np.float32]  # (frame_count, 14)

_MIN_SEQUENCE_COUNT = 10
_MIN_CORRELATION = 0.05
# Below this range no test has power. Above it, the correlation detects any effect that matters.
_PERMUTATION_TEST_SIZES = range(12, 1024)
_PERMUTATION_COUNT = 200
_MIN_Z_SCORE = 4.0


def compute_appearances(thumbnails: NDArray[np.uint8]) -> Appearances:
    """Return the colour, texture and lighting of (frame_count, 64, 64, 3) `thumbnails`, which one examination keeps."""
    count, side = len(thumbnails), 48
    lab = np.asarray(cv2.cvtColor(thumbnails[:, 8:56, 8:56].reshape(-1, side, 3), cv2.COLOR_RGB2LAB), np.uint8)
    channels = np.stack([channel.reshape(count, -1) for channel in cv2.split(lab)], axis=1)
    quantiles = np.sort(channels, kind="stable")[..., [230, 1152, 2073]].swapaxes(1, 2)  # 10, 50 and 90 %
    lightness = channels[:, 0].reshape(count, side, side).astype(np.float32)
    texture = np.log1p([cv2.norm(cv2.Laplacian(plane, cv2.CV_32F), cv2.NORM_L1) / plane.size for plane in lightness])
    quadrants = cv2.resize(lightness.reshape(-1, side), (2, 2 * count), interpolation=cv2.INTER_AREA)
    return np.hstack([quantiles.reshape(count, -1), texture[:, None], quadrants.reshape(count, -1)], dtype=np.float32)


def infer_sequences(appearances: Appearances, labels: Sequence[str]) -> NDArray[np.intp]:
    """Return a sequence number for each file, in file order. If neighbours are unrelated, every file has its own.

    The lag at which the autocorrelation decays sets the number of sequences, and Ward's criterion their boundaries.
    """
    count = len(appearances)
    if count < _PERMUTATION_TEST_SIZES.start:
        return np.arange(count)
    features = _standardize(appearances)
    # Files sorted by class resemble their neighbours without being related to them.
    residuals = features.copy()
    class_indices = np.unique(labels, return_inverse=True)[1]
    for class_index in np.unique(class_indices):
        residuals[class_indices == class_index] -= residuals[class_indices == class_index].mean(axis=0)
    residuals = _standardize(residuals)

    def compute_autocorrelation(lag: int) -> float:
        return float(np.mean(residuals[lag:] * residuals[:-lag]))

    correlation = compute_autocorrelation(1)
    is_correlated = count >= 2 * _MIN_SEQUENCE_COUNT and correlation >= max(_MIN_CORRELATION, 1.6 / count**0.5)
    if not (is_correlated or (count in _PERMUTATION_TEST_SIZES and _has_close_neighbours(residuals, class_indices))):
        return np.arange(count)
    lags = np.unique(np.geomspace(2, max(2, count // _MIN_SEQUENCE_COUNT), 60).astype(int)).tolist()
    decay_lag = next((lag for lag in lags if compute_autocorrelation(lag) < 0.3 * correlation), count)
    return _merge_adjacent(features, max(min(_MIN_SEQUENCE_COUNT, count // 2), count // (2 * decay_lag)))


def _standardize[T: np.floating](features: NDArray[T]) -> NDArray[T]:
    return (features - features.mean(axis=0)) / (features.std(axis=0) + 1e-6)


def _has_close_neighbours(features: NDArray[np.float32], class_indices: NDArray[np.intp]) -> bool:
    """Return whether adjacent files are closer than they are when each class's files are shuffled.

    In a thinned video many adjacent pairs span a boundary, which dilutes the correlation. The logarithm of the
    distance rewards the pairs that are close and ignores how far apart the others are.
    """
    count = len(features)
    ranks = [np.searchsorted(np.sort(column), column) for column in features.T]
    left_vectors, singular_values, _ = np.linalg.svd(_standardize(np.array(ranks, float).T), full_matrices=False)
    whitened = left_vectors * singular_values**0.4  # partial whitening: most of the features measure brightness
    gram = whitened @ whitened.T
    squared_distances = gram.diagonal()[:, None] + gram.diagonal() - 2 * gram
    closeness = -np.log(np.maximum(squared_distances, 0) + 0.05 * squared_distances.mean() + 1e-9)
    shuffled = np.argsort(class_indices + np.random.default_rng(0).random((_PERMUTATION_COUNT, count)))
    orders = shuffled[:, np.argsort(class_indices, kind="stable").argsort()]
    null_scores = closeness[orders[:, 1:], orders[:, :-1]].sum(axis=1)
    return bool(closeness.diagonal(1).sum() > null_scores.mean() + _MIN_Z_SCORE * null_scores.std() + 1e-6)


def _merge_adjacent(features: NDArray[np.float32], segment_count: int) -> NDArray[np.intp]:
    """Merge adjacent rows into `segment_count` segments by Ward's criterion, in O(n log n). Return each row's segment.

    scikit-learn gives the same segments, but importing it takes longer than inspecting a small data set.
    """
    count = len(features)
    means = features.astype(float)  # at each segment's first row
    sizes, previous_starts = [1] * count, list(range(-1, count - 1))  # a size of 0 marks a row inside a segment

    def make_candidate(left: int, right: int) -> tuple[float, int, int, int]:
        weight = sizes[left] * sizes[right] / (sizes[left] + sizes[right])
        return weight * math.dist(means[left].tolist(), means[right].tolist()) ** 2, left, right, sizes[right]

    heap = sorted(make_candidate(row, row + 1) for row in range(count - 1))
    for _ in range(count - segment_count):
        _, left, right, right_size = heapq.heappop(heap)
        while sizes[left] != right - left or sizes[right] != right_size:  # one side has been merged since
            _, left, right, right_size = heapq.heappop(heap)
        means[left] += (means[right] - means[left]) * (right_size / (sizes[left] + right_size))
        sizes[left], sizes[right] = sizes[left] + right_size, 0
        if left:
            heapq.heappush(heap, make_candidate(previous_starts[left], left))
        if (next_start := left + sizes[left]) < count:
            previous_starts[next_start] = left
            heapq.heappush(heap, make_candidate(left, next_start))
    return np.cumsum(np.array(sizes) > 0) - 1
