"""Recognizing a frame in a copy, by its DCT hash or else by its keypoints.

A frame's perceptual hash is a `bytes` of 64-bit words: the upright DCT hash, the keypoints, and the DCT hashes of the
seven other poses. Only queries need the other poses, so records omit them.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched

import numpy as np
from numpy.typing import NDArray

from mucosa.data.dct_hash import (
    DCT_WORD_COUNT,
    MAX_CERTAIN_DISTANCE,
    POSE_COUNT,
    DctHashes,
    compute_dct_hashes,
    compute_hash_distances,
    find_matching_pairs,
    make_thumbnail,
)
from mucosa.data.keypoint_index import find_candidate_pairs
from mucosa.data.keypoint_matching import PairTest, apply_pair_test, confirm_hash_matches, verify_copies
from mucosa.data.keypoints import KEYPOINT_COUNT, NormalizedView, PackedKeypoints, detect_keypoints, normalize_view
from mucosa.structures.findings import Image
from mucosa.utils.graph import label_components

type PerceptualHashes = NDArray[np.uint64]  # (frame_count, _RECORD_WORD_COUNT): the upright DCT hash, then keypoints

HASH_BATCH_SIZE = 16

_RECORD_WORD_COUNT = DCT_WORD_COUNT + KEYPOINT_COUNT
_VERIFICATION_ROUNDS = 4  # each verifies one candidate for each frame, which keeps the time linear


@dataclass(frozen=True, slots=True)
class ReducedFrame:
    """The few kilobytes of a frame that its hash depends on. Hashing many of these at once is several times faster."""

    thumbnail: Image
    view: NormalizedView | None  # None leaves the keypoints empty


def reduce_frame(image: Image, *, with_keypoints: bool = True) -> ReducedFrame:
    return ReducedFrame(make_thumbnail(image), normalize_view(image) if with_keypoints else None)


def compute_perceptual_hashes(frames: Iterable[ReducedFrame]) -> Iterator[bytes]:
    for batch in batched(frames, HASH_BATCH_SIZE):
        poses = compute_dct_hashes(np.array([frame.thumbnail for frame in batch])).reshape(len(batch), -1)
        keypoints = np.zeros((len(batch), KEYPOINT_COUNT), np.uint64)
        if views := {row: frame.view for row, frame in enumerate(batch) if frame.view}:
            keypoints[list(views)] = detect_keypoints(list(views.values()))
        words = np.hstack([poses[:, :DCT_WORD_COUNT], keypoints, poses[:, DCT_WORD_COUNT:]], dtype="<u8")
        yield from (row.tobytes() for row in words)


def compute_perceptual_hash(image: Image) -> bytes:
    return next(compute_perceptual_hashes([reduce_frame(image)]))


def get_upright_hash(perceptual_hash: bytes) -> bytes:
    """Return the DCT hash of the frame as it is, which repeats of the frame share."""
    return perceptual_hash[: 8 * DCT_WORD_COUNT]


def stack_hashes(perceptual_hashes: Iterable[bytes]) -> PerceptualHashes:
    buffer = bytearray()
    for perceptual_hash in perceptual_hashes:
        buffer += perceptual_hash[: 8 * _RECORD_WORD_COUNT]
    return np.frombuffer(buffer, "<u8").reshape(-1, _RECORD_WORD_COUNT)


def split_hashes(hashes: PerceptualHashes) -> tuple[DctHashes, PackedKeypoints]:
    return np.ascontiguousarray(hashes[:, :DCT_WORD_COUNT]), np.ascontiguousarray(hashes[:, DCT_WORD_COUNT:])


def join_hashes(dct_hashes: DctHashes, keypoints: PackedKeypoints | None) -> PerceptualHashes:
    """Invert `split_hashes`. `keypoints` may cover only the first rows, or none, as in records of format 1."""
    hashes = np.zeros((len(dct_hashes), _RECORD_WORD_COUNT), np.uint64)
    hashes[:, :DCT_WORD_COUNT] = dct_hashes
    if keypoints is not None:
        hashes[: len(keypoints), DCT_WORD_COUNT:] = keypoints
    return hashes


def stack_poses(perceptual_hashes: Sequence[bytes]) -> DctHashes:
    """Return the DCT hashes of every pose, as (frame_count, POSE_COUNT, DCT_WORD_COUNT)."""
    buffer = b"".join(get_upright_hash(entry) + entry[8 * _RECORD_WORD_COUNT :] for entry in perceptual_hashes)
    return np.frombuffer(buffer, "<u8").reshape(-1, POSE_COUNT, DCT_WORD_COUNT)


def _match_dct_hashes(queries: Sequence[bytes], references: DctHashes) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the (query, reference) pairs that match in any pose: the certain ones, and candidates to confirm."""
    poses = stack_poses(queries).reshape(-1, DCT_WORD_COUNT)
    pairs = find_matching_pairs(poses, references)
    distances = compute_hash_distances(poses, references, pairs)
    pairs[:, 0] //= POSE_COUNT
    order = np.lexsort((distances, pairs[:, 0]))
    return pairs[distances <= MAX_CERTAIN_DISTANCE], pairs[order[distances[order] > MAX_CERTAIN_DISTANCE]]


def _pop_best_candidates(candidates: NDArray[np.intp]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Split (query, reference) pairs, sorted by query and then by merit, into each query's first and the rest."""
    is_first = np.diff(candidates[:, 0], prepend=-1) != 0
    return candidates[is_first], candidates[~is_first]


def find_duplicates(queries: Sequence[bytes], references: PerceptualHashes) -> NDArray[np.bool_]:
    """Return which of `queries` are copies of one of `references`."""
    is_duplicate = np.zeros(len(queries), bool)
    if not len(references) or not len(queries):
        return is_duplicate
    dct_hashes, reference_keypoints = split_hashes(references)
    query_keypoints = split_hashes(stack_hashes(queries))[1]
    certain_pairs, hash_candidates = _match_dct_hashes(queries, dct_hashes)
    is_duplicate[certain_pairs[:, 0]] = True
    keypoint_candidates = find_candidate_pairs(query_keypoints, reference_keypoints)
    for candidates, pair_test in ((hash_candidates, confirm_hash_matches), (keypoint_candidates, verify_copies)):
        for _ in range(_VERIFICATION_ROUNDS):
            pairs, candidates = _pop_best_candidates(candidates[~is_duplicate[candidates[:, 0]]])
            is_duplicate[pairs[:, 0]] = apply_pair_test(pair_test, query_keypoints, reference_keypoints, pairs)
    return is_duplicate


def label_duplicates(perceptual_hashes: Sequence[bytes], *, use_keypoints: bool = True) -> NDArray[np.intp]:
    """Return a label for each frame, which it shares with its copies. The labels are independent of the order.

    Args:
        use_keypoints: If False, join only the frames whose DCT hashes match with certainty.
    """
    distinct_hashes = sorted(set(perceptual_hashes))
    dct_hashes, keypoints = split_hashes(stack_hashes(distinct_hashes))
    certain_pairs, hash_candidates = _match_dct_hashes(distinct_hashes, dct_hashes)
    labels = label_components(len(distinct_hashes), certain_pairs)
    stages: list[tuple[NDArray[np.intp], PairTest]] = []
    if use_keypoints:
        stages = [(hash_candidates, confirm_hash_matches), (find_candidate_pairs(keypoints), verify_copies)]
    for candidates, pair_test in stages:
        for _ in range(_VERIFICATION_ROUNDS):
            # Once a video's frames are joined, the next round goes on to their candidates elsewhere.
            pairs, candidates = _pop_best_candidates(candidates[labels[candidates[:, 0]] != labels[candidates[:, 1]]])
            edges = labels[pairs[apply_pair_test(pair_test, keypoints, keypoints, pairs)]]
            labels = label_components(len(labels), edges)[labels]
    label_by_hash = dict(zip(distinct_hashes, labels.tolist(), strict=True))
    return np.array([label_by_hash[entry] for entry in perceptual_hashes], np.intp)
