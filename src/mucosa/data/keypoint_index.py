"""Finding the pairs of frames whose keypoints may match, without comparing all pairs."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache

import numpy as np
from numpy.typing import NDArray

from mucosa.data.keypoint_matching import MAX_SCALE_RATIO
from mucosa.data.keypoints import (
    DESCRIPTOR_BITS,
    GEOMETRY_BITS,
    KEYPOINT_COUNT,
    PackedKeypoints,
    unpack_geometry,
)
from mucosa.utils.concurrency import get_max_workers, prefetch
from mucosa.utils.graph import sort_unique

_TABLE_COUNT = 16
_MAX_CONCURRENT_TABLES = 2  # each holds several copies of the keypoints in memory
_WINDOW = 3  # neighbours on each side, in a table's sorted order
_MAX_CANDIDATE_DISTANCE = 5  # in descriptor bits
_MAX_CENTRE_SHIFT = 0.3  # in view widths
_MIN_RUNNER_UP_EVIDENCE = 16  # about three close descriptors; only the best candidate of a query may have less
_BLOCK_SIZE = 2**17
_GEOMETRY_SHIFT = np.uint64(GEOMETRY_BITS)


def find_candidate_pairs(queries: PackedKeypoints, references: PackedKeypoints | None = None) -> NDArray[np.intp]:
    """Return the (query, reference) pairs that may match, sorted by query and then by descending evidence.

    Each table sorts the descriptors by another permutation of their bits, and only neighbours in that order are
    compared (Charikar, 2002). Without `references`, the queries are compared with each other.
    """
    is_self_join = references is None
    query_words = queries.ravel()
    reference_words = query_words if references is None else references.ravel()
    reference_count = len(reference_words) // KEYPOINT_COUNT
    if not query_words.any() or not reference_words.any():
        return np.empty((0, 2), np.intp)

    def collect_votes(table_index: int) -> list[NDArray[np.intp]]:
        """Return one integer for each (query, reference, query keypoint, distance)."""
        table_votes = []
        for query_indices, reference_indices in _iterate_neighbours(query_words, reference_words, table_index):
            first, second = query_words[query_indices], reference_words[reference_indices]
            is_plausible = _is_plausible_copy(first, second)
            query_rows, slots = np.divmod(query_indices[is_plausible], KEYPOINT_COUNT)
            pair_ids = query_rows * reference_count + reference_indices[is_plausible] // KEYPOINT_COUNT
            distances = np.bitwise_count((first ^ second)[is_plausible] >> _GEOMETRY_SHIFT)
            table_votes.append(pair_ids << 9 | slots << 3 | distances)
        return table_votes

    votes = np.empty(0, np.intp)
    for table_votes in prefetch(collect_votes, range(_TABLE_COUNT), min(get_max_workers(), _MAX_CONCURRENT_TABLES)):
        votes = sort_unique(np.concatenate([votes, *table_votes]))

    starts = np.flatnonzero(np.diff(votes >> 9, prepend=-1))
    if not len(starts):
        return np.empty((0, 2), np.intp)
    evidence = np.add.reduceat(_MAX_CANDIDATE_DISTANCE + 3 - (votes & 7), starts)
    pairs = np.column_stack(np.divmod(votes[starts] >> 9, reference_count))
    is_kept = evidence > _MAX_CANDIDATE_DISTANCE
    if is_self_join:
        is_kept &= pairs[:, 0] != pairs[:, 1]
    pairs, evidence = pairs[is_kept], evidence[is_kept]
    if is_self_join:
        pairs, evidence = np.concatenate([pairs, pairs[:, ::-1]]), np.tile(evidence, 2)
    order = np.lexsort((-evidence, pairs[:, 0]))
    pairs, evidence = pairs[order], evidence[order]
    return pairs[(np.diff(pairs[:, 0], prepend=-1) != 0) | (evidence >= _MIN_RUNNER_UP_EVIDENCE)]


@cache
def _build_key_tables() -> NDArray[np.uint32]:
    """Return, for each table and each byte of a descriptor, that byte's contribution to the 32-bit sort key."""
    # Low harmonics, which come first in a descriptor, flip least often, so they tend to lead a key.
    bit_indices = np.arange(DESCRIPTOR_BITS)
    priorities = bit_indices + 90 * np.random.default_rng(0).random((_TABLE_COUNT, DESCRIPTOR_BITS))
    weights = 2**31 >> priorities.argsort().argsort()
    byte_bits = np.unpackbits(np.arange(256, dtype=np.uint8)[None], axis=0)
    return (weights.reshape(_TABLE_COUNT, -1, 8) @ byte_bits).astype(np.uint32)


def _sort_by_key(words: PackedKeypoints, table_index: int) -> NDArray[np.uint64]:
    """Return `key << 32 | index` for each keypoint in `words`, sorted."""
    entries = np.zeros((len(words), 2), "<u4")
    entries[:, 0] = np.arange(len(words), dtype=np.uint32)
    word_bytes = words.astype("<u8", copy=False).view(np.uint8).reshape(-1, 8)
    for byte_index, lookup in enumerate(_build_key_tables()[table_index]):
        entries[:, 1] |= lookup[word_bytes[:, 7 - byte_index]]
    packed = entries.view("<u8").ravel()[words != 0]
    packed.sort()
    return packed


def _iterate_neighbours(
    query_words: PackedKeypoints, reference_words: PackedKeypoints, table_index: int
) -> Iterator[tuple[NDArray[np.intp], NDArray[np.intp]]]:
    """Yield the indices of query and reference keypoints that are neighbours in a table and have close descriptors."""
    is_self_join = query_words is reference_words
    reference_entries = _sort_by_key(reference_words, table_index)
    query_entries = reference_entries if is_self_join else _sort_by_key(query_words, table_index)
    reference_order = reference_entries.astype(np.uint32)
    sorted_references = reference_words[reference_order]
    for start in range(0, len(query_entries), _BLOCK_SIZE):
        block = query_entries[start : start + _BLOCK_SIZE]
        query_order = block.astype(np.uint32).astype(np.intp)
        if is_self_join:
            positions, offsets = np.arange(start, start + len(block)), range(1, _WINDOW + 1)
        else:
            positions, offsets = np.searchsorted(reference_entries, block), range(-_WINDOW, _WINDOW)
        sorted_queries = query_words[query_order]
        for offset in offsets:
            differences = sorted_queries ^ sorted_references.take(positions + offset, mode="clip")
            close = np.flatnonzero(np.bitwise_count(differences >> _GEOMETRY_SHIFT) <= _MAX_CANDIDATE_DISTANCE)
            first = query_order[close]
            second = reference_order.take(positions[close] + offset, mode="clip").astype(np.intp)
            yield (np.minimum(first, second), np.maximum(first, second)) if is_self_join else (first, second)


def _is_plausible_copy(first: PackedKeypoints, second: PackedKeypoints) -> NDArray[np.bool_]:
    """Return whether the similarity transform that maps one keypoint to the other roughly keeps the view's centre."""
    source, target = unpack_geometry(first), unpack_geometry(second)
    centre = source.position / source.axis
    centre = np.where(source.is_left_handed != target.is_left_handed, centre.conj(), centre)
    scale_ratio = np.abs(target.axis) / np.abs(source.axis)
    is_centred = np.abs(target.position - target.axis * centre) < _MAX_CENTRE_SHIFT * np.sqrt(scale_ratio)
    return is_centred & (scale_ratio < MAX_SCALE_RATIO) & (scale_ratio > 1 / MAX_SCALE_RATIO)
