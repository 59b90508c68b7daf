"""Deciding whether one affine transform relates the keypoints of two frames."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mucosa.data.keypoints import GEOMETRY_BITS, KEYPOINT_COUNT, PackedKeypoints, unpack_geometry
from mucosa.utils.concurrency import prefetch

type PairTest = Callable[[PackedKeypoints, PackedKeypoints], NDArray[np.bool_]]  # compares row i with row i

MAX_SCALE_RATIO = 2.2

_BATCH_SIZE = 64
_MAX_MATCH_DISTANCE = 9  # in descriptor bits
_MAX_MATCH_COUNT = 32
_TOLERANCE = 0.03  # in view widths, as are all lengths here
_MIN_INLIER_WEIGHT = 35  # about four close matches
_MIN_RELIABLE_KEYPOINT_COUNT = 24
_MAX_ANISOTROPY = 0.4
_MIN_SCORE = 22.2
_UNCERTAIN_MARGIN = 5
_GEOMETRY_SHIFT = np.uint64(GEOMETRY_BITS)


@dataclass(frozen=True, slots=True)
class _Matches:
    """Keypoints that are each other's nearest descriptor. Every array is (pair_count, _MAX_MATCH_COUNT)."""

    source: NDArray[np.complex64]  # positions in the first frame, mirrored where `is_mirrored`
    target: NDArray[np.complex64]  # positions in the second frame
    similarity: NDArray[np.complexfloating]  # the scaling and rotation from one keypoint to the other
    is_mirrored: NDArray[np.bool_]
    weight: NDArray[np.float32]  # larger for closer descriptors; 0 is padding


def apply_pair_test(
    pair_test: PairTest, queries: PackedKeypoints, references: PackedKeypoints, pairs: NDArray[np.intp]
) -> NDArray[np.bool_]:
    """Return the result of `pair_test` for each (query, reference) of `pairs`, computed in batches."""
    batches = (pairs[start : start + _BATCH_SIZE] for start in range(0, len(pairs), _BATCH_SIZE))
    results = prefetch(lambda batch: pair_test(queries[batch[:, 0]], references[batch[:, 1]]), batches)
    return np.concatenate([np.empty(0, bool), *results])


def confirm_hash_matches(first: PackedKeypoints, second: PackedKeypoints) -> NDArray[np.bool_]:
    """Return False where frames with similar DCT hashes show different tissue, as within one screen layout."""
    matches = _match_descriptors(first, second)
    inlier_weight = (matches.weight * _find_inliers(matches)[0]).sum(axis=1)
    keypoint_count = np.minimum(np.count_nonzero(first, axis=1), np.count_nonzero(second, axis=1))
    return (inlier_weight >= _MIN_INLIER_WEIGHT) | (keypoint_count < _MIN_RELIABLE_KEYPOINT_COUNT)


def verify_copies(first: PackedKeypoints, second: PackedKeypoints) -> NDArray[np.bool_]:
    """Return whether the keypoints alone show that two frames contain the same tissue."""
    margins = _compute_score_margins(first, second)
    # The fit depends on its direction, and a chance match rarely holds in both.
    is_close = np.abs(margins) < _UNCERTAIN_MARGIN
    margins[is_close] += _compute_score_margins(second[is_close], first[is_close]).clip(min=-_UNCERTAIN_MARGIN)
    return margins > 0


def _compute_score_margins(first: PackedKeypoints, second: PackedKeypoints) -> NDArray[np.float64]:
    """Return by how much each pair's score exceeds that required of a copy."""
    matches = _match_descriptors(first, second)
    is_inlier, transform = _find_inliers(matches)
    scale = np.maximum(np.abs(transform[:, 1]), 1e-6)
    log_scale = np.abs(np.log(scale))
    inlier_weight = (matches.weight * is_inlier).sum(axis=1)
    is_mirrored = (matches.is_mirrored & is_inlier).any(axis=1)
    is_plausible = (
        (inlier_weight >= _MIN_INLIER_WEIGHT)
        & (log_scale < np.log(MAX_SCALE_RATIO))
        & (np.abs(transform[:, 2]) < _MAX_ANISOTROPY * scale)
    )
    repeat_count = np.zeros(len(first))
    repeat_count[is_plausible] = _count_repeats(
        *(values[is_plausible] for values in (first, second, transform, is_mirrored))
    )
    # The weights are a logistic regression of copies against unrelated frames. A copy's inliers are many and spread in
    # both directions, and a change of scale leaves fewer keypoints in common.
    score = (
        0.111 * inlier_weight
        + 0.85 * repeat_count
        + 52 * np.minimum(_compute_minor_spread(matches.target, is_inlier) / np.sqrt(scale), 0.15)
        + 15.9 * np.minimum(log_scale, 0.55)
        - 0.36 * ((matches.weight > 0) & ~is_inlier).sum(axis=1)
        - 11.5 * np.abs(transform[:, 0])
    )
    # Text over the tissue stays in place from frame to frame, so aligned frames need more evidence than it provides.
    alignment = np.where(is_mirrored, 0, np.exp(-((np.abs(transform[:, 1] - 1) / 0.2) ** 2)))
    return np.where(is_plausible, score - _MIN_SCORE - 14 * alignment, -np.inf)


def _match_descriptors(first: PackedKeypoints, second: PackedKeypoints) -> _Matches:
    distances = np.bitwise_count((first >> _GEOMETRY_SHIFT)[:, :, None] ^ (second >> _GEOMETRY_SHIFT)[:, None])
    nearest = distances.argmin(axis=2)
    rows = np.arange(len(first))[:, None]
    slots = np.arange(KEYPOINT_COUNT)
    distance, second = distances[rows, slots, nearest], second[rows, nearest]
    is_mutual = distances.argmin(axis=1)[rows, nearest] == slots
    is_match = is_mutual & (distance <= _MAX_MATCH_DISTANCE) & (first != 0) & (second != 0)
    weight = np.where(is_match, np.float32(_MAX_MATCH_DISTANCE + 4) - distance, 0)
    best = np.argsort(-weight, axis=1, kind="stable")[:, :_MAX_MATCH_COUNT]
    source, target = unpack_geometry(first[rows, best]), unpack_geometry(second[rows, best])
    is_mirrored = source.is_left_handed != target.is_left_handed
    return _Matches(
        source=np.where(is_mirrored, source.position.conj(), source.position),
        target=target.position,
        similarity=target.axis / np.where(is_mirrored, source.axis.conj(), source.axis),
        is_mirrored=is_mirrored,
        weight=weight[rows, best],
    )


def _find_inliers(matches: _Matches) -> tuple[NDArray[np.bool_], NDArray[np.complex128]]:
    """Return the matches that one affine transform explains, and its (t, a, b) in `target = t + a z + b conj(z)`.

    Every match proposes a similarity transform. The one with the most support starts a least-squares fit.
    """
    source, target, similarity = matches.source, matches.target, matches.similarity
    source_offsets, target_offsets = source[:, None] - source[..., None], target[:, None] - target[..., None]
    is_compatible = matches.is_mirrored[:, None] == matches.is_mirrored[..., None]
    is_compatible &= matches.weight[:, None] > 0
    errors = np.abs(target_offsets - similarity[..., None] * source_offsets)
    is_supporter = is_compatible & (errors < _TOLERANCE + 0.35 * np.abs(target_offsets))
    is_supporter &= np.abs(similarity[:, None] - similarity[..., None]) < 0.5 * np.abs(similarity[..., None])
    support = (is_supporter @ matches.weight[..., None])[..., 0] * (matches.weight > 0)
    best = np.arange(len(source)), support.argmax(axis=1)
    is_inlier, is_eligible = is_supporter[best], is_compatible[best]

    design = np.stack([np.ones_like(source), source, source.conj()], axis=2).astype(np.complex128)
    ridge = np.diag([1e-6, 1e-6, 0.01])  # prefers a similarity transform where the matches are few or collinear
    for tolerance in (2 * _TOLERANCE, _TOLERANCE):
        adjoint = (design * is_inlier[..., None]).conj().transpose(0, 2, 1)
        transform = np.linalg.solve(adjoint @ design + ridge, adjoint @ target[..., None])
        is_inlier = is_eligible & (np.abs((design @ transform)[..., 0] - target) < tolerance)
        is_inlier &= np.abs(similarity - transform[:, 1]) < 0.5 * np.abs(transform[:, 1])
    return is_inlier, transform[..., 0]


def _count_repeats(
    first: PackedKeypoints, second: PackedKeypoints, transform: NDArray[np.complex128], is_mirrored: NDArray[np.bool_]
) -> NDArray[np.float32]:
    """Return a soft count of the keypoints that `transform` maps onto one of `second`, whatever their descriptors."""
    source, target = unpack_geometry(first), unpack_geometry(second)
    shift, similarity, shear = transform.astype(np.complex64).T[..., None]
    positions, axes = (
        np.where(is_mirrored[:, None], values.conj(), values) for values in (source.position, source.axis)
    )
    positions = shift + similarity * positions + shear * positions.conj()
    distances = np.abs(positions[..., None] - target.position[:, None]) / np.sqrt(np.abs(similarity[..., None]))
    pair, row, column = np.nonzero((distances < 2 * _TOLERANCE) & (first != 0)[..., None] & (second != 0)[:, None])
    ratios = target.axis[pair, column] / (axes * similarity)[pair, row]
    errors = np.array([distances[pair, row, column] / 0.025, np.log(np.abs(ratios)) / 0.25, np.angle(ratios) / 0.35])
    agreement = np.zeros(first.shape, np.float32)
    np.maximum.at(agreement, (pair, row), np.exp(-np.square(errors).sum(axis=0)))
    return agreement.sum(axis=1)


def _compute_minor_spread(positions: NDArray[np.complex64], is_inlier: NDArray[np.bool_]) -> NDArray[np.float64]:
    """Return the standard deviation of each row's inliers along their minor axis."""
    counts = np.maximum(is_inlier.sum(axis=1), 1)
    offsets = (positions - ((positions * is_inlier).sum(axis=1) / counts)[:, None]) * is_inlier
    minor_moment = (np.abs(offsets) ** 2).sum(axis=1) - np.abs((offsets**2).sum(axis=1))
    return np.sqrt(np.maximum(minor_moment, 0) / (2 * counts))
