"""A hash of a whole frame, which survives resizing, re-encoding, mirroring and rotation by right angles."""

from __future__ import annotations

from itertools import pairwise

import cv2
import numpy as np
from numpy.typing import NDArray

from mucosa.structures.findings import Image
from mucosa.utils.graph import sort_unique

type DctHashes = NDArray[np.uint64]  # (..., DCT_WORD_COUNT): a coarse 64-bit hash, then a fine 256-bit one

DCT_WORD_COUNT = 5
POSE_COUNT = 8
MAX_CERTAIN_DISTANCE = 12  # in bits; a more distant match may be another frame of the same screen or video

_THUMBNAIL_SIDE = 64
# The coarse hash finds candidates. The fine one confirms them, since screens alone can make coarse hashes agree.
_MAX_COARSE_DISTANCE = 7
_MAX_FINE_DISTANCE = 26
_MAX_BUCKET_CANDIDATES = 48
_BLOCK_SIZE = 2**15
# Mirroring an image negates its odd frequencies.
_SIGNS = np.array([[1, 1] * 8, [1, -1] * 8], np.float32)
_MIRROR_SIGNS = np.array([np.outer(vertical, horizontal) for vertical in _SIGNS for horizontal in _SIGNS])


def make_thumbnail(image: Image) -> Image:
    """Return `image` averaged down to 64 x 64 pixels."""
    size = (_THUMBNAIL_SIDE, _THUMBNAIL_SIDE)
    if not 8 * _THUMBNAIL_SIDE <= len(image) <= 256 * _THUMBNAIL_SIDE:
        return np.asarray(cv2.resize(image, size, interpolation=cv2.INTER_AREA), np.uint8)
    # The same average up to rounding, several times faster: bands of rows are summed as integers first.
    edges, fractions = np.divmod(np.arange(_THUMBNAIL_SIDE + 1) * len(image) / _THUMBNAIL_SIDE, 1)
    rows = edges.astype(np.intp)
    bands = np.array([image[start:end].sum(axis=0, dtype=np.uint16) for start, end in pairwise(rows)], np.float32)
    partial_rows = image[rows[1:-1]] * fractions[1:-1, None, None].astype(np.float32)
    bands[:-1] += partial_rows
    bands[1:] -= partial_rows
    sums = cv2.resize(bands, size, interpolation=cv2.INTER_AREA)
    return np.asarray(cv2.convertScaleAbs(sums, alpha=_THUMBNAIL_SIDE / len(image)), np.uint8)


def compute_dct_hashes(thumbnails: NDArray[np.uint8]) -> DctHashes:
    """Return the hashes of (frame_count, 64, 64, 3) `thumbnails` in each pose, as (frame_count, POSE_COUNT, 5).

    A bit states whether a low-frequency coefficient exceeds the median. Pose 0 is upright; see `apply_pose`.
    """
    grey = cv2.cvtColor(thumbnails.reshape(-1, _THUMBNAIL_SIDE, 3), cv2.COLOR_RGB2GRAY).astype(np.float32)
    spectra = np.array([cv2.dct(plane)[:16, :16] for plane in grey.reshape(thumbnails.shape[:3])])[:, None]
    poses = np.concatenate([spectra * _MIRROR_SIGNS, spectra.swapaxes(2, 3) * _MIRROR_SIGNS], axis=1)
    bands = (poses[..., :side, :side].reshape(len(poses), POSE_COUNT, -1) for side in (8, 16))
    bits = np.concatenate([band > np.sort(band)[..., band.shape[2] // 2, None] for band in bands], axis=2)
    return np.packbits(bits, axis=2).view("<u8")


def apply_pose[T: np.generic](pixels: NDArray[T], pose: int) -> NDArray[T]:
    """Return `pixels` transposed (bit 2 of `pose`), then flipped vertically (bit 1) and horizontally (bit 0)."""
    if pose & 4:
        pixels = pixels.swapaxes(0, 1)
    return pixels[:: -1 if pose & 2 else 1, :: -1 if pose & 1 else 1]


def find_matching_pairs(queries: DctHashes, references: DctHashes) -> NDArray[np.intp]:
    """Return the sorted (query, reference) pairs whose hashes match, without comparing all pairs.

    Two hashes within 7 bits agree to 1 bit in at least one of their four quarters (multi-index hashing, Norouzi
    et al., 2012). In a crowded bucket only the nearest in sorted order are compared, so the time stays linear.
    """
    pair_ids = [np.empty(0, np.intp)]
    for shift in (0, 16, 32, 48):
        query_keys, reference_keys = (_rotate_left(hashes[:, 0], shift) for hashes in (queries, references))
        query_order, reference_order = np.argsort(query_keys), np.argsort(reference_keys, kind="stable")
        reference_keys = reference_keys[reference_order]
        bucket_sizes = np.bincount(_get_buckets(reference_keys), minlength=2**16)
        bucket_ends = bucket_sizes.cumsum()
        for start in range(0, len(queries), _BLOCK_SIZE):
            block = query_order[start : start + _BLOCK_SIZE]
            keys = query_keys[block]
            for flipped_bit in (0, *(1 << bit for bit in range(48, 64))):
                rows, positions = _probe(keys ^ np.uint64(flipped_bit), reference_keys, bucket_sizes, bucket_ends)
                is_close = np.bitwise_count(keys[rows] ^ reference_keys[positions]) <= _MAX_COARSE_DISTANCE
                first, second = block[rows[is_close]], reference_order[positions[is_close]]
                distances = np.bitwise_count(queries[first, 1:] ^ references[second, 1:]).sum(axis=1)
                pair_ids.append((first * len(references) + second)[distances <= _MAX_FINE_DISTANCE])
        pair_ids = [sort_unique(np.concatenate(pair_ids))]
    return np.column_stack(np.divmod(pair_ids[0], max(len(references), 1)))


def compute_hash_distances(queries: DctHashes, references: DctHashes, pairs: NDArray[np.intp]) -> NDArray[np.uint16]:
    """Return the Hamming distance of each (query, reference) of `pairs`."""
    distances = np.zeros(len(pairs), np.uint16)
    for query_words, reference_words in zip(queries.T, references.T, strict=True):
        distances += np.bitwise_count(query_words[pairs[:, 0]] ^ reference_words[pairs[:, 1]])
    return distances


def _rotate_left(words: NDArray[np.uint64], shift: int) -> NDArray[np.uint64]:
    return words << np.uint64(shift) | words >> np.uint64(-shift % 64)


def _get_buckets(keys: NDArray[np.uint64]) -> NDArray[np.intp]:
    return (keys >> np.uint64(48)).astype(np.intp)


def _probe(
    keys: NDArray[np.uint64],
    sorted_keys: NDArray[np.uint64],
    bucket_sizes: NDArray[np.intp],
    bucket_ends: NDArray[np.intp],
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return pairs of an index into `keys` and an index into `sorted_keys` that share a bucket."""
    buckets = _get_buckets(keys)
    sizes, ends = bucket_sizes[buckets], bucket_ends[buckets]
    starts, counts = ends - sizes, np.minimum(sizes, _MAX_BUCKET_CANDIDATES)
    crowded = np.flatnonzero(sizes > counts)
    centred_starts = np.searchsorted(sorted_keys, keys[crowded]) - _MAX_BUCKET_CANDIDATES // 2
    starts[crowded] = centred_starts.clip(starts[crowded], ends[crowded] - _MAX_BUCKET_CANDIDATES)
    rows = np.repeat(np.arange(len(keys)), counts)
    return rows, np.arange(len(rows)) + (starts - counts.cumsum() + counts)[rows]
