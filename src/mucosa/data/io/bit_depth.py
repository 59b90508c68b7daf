"""Reduction of 10- to 16-bit samples to 8 bits, when the file states only the size of their container."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.typing import NDArray

BIT_DEPTHS = (8, 10, 12, 14, 16)
PEAK_FRAME_COUNT = 100  # frames searched for the peak of a 16-bit video
# Fewer distinct values may all be scaled 8-bit values by coincidence.
_MIN_DISTINCT_VALUES = 6


def reduce_to_8_bits(samples: NDArray[np.integer], bit_depth: int) -> NDArray[np.uint8]:
    """Keep the 8 most significant of `bit_depth` bits."""
    if bit_depth < 8:
        return (np.minimum(samples, 2**bit_depth - 1) * (255 / (2**bit_depth - 1))).round().astype(np.uint8)
    return np.minimum(samples >> (bit_depth - 8), 255).astype(np.uint8)


def infer_bit_depth(samples: NDArray[np.uint16], read_source_peak: Callable[[], int] = lambda: 0) -> int:
    """Return the number of significant bits in 16-bit `samples`.

    The peak alone is ambiguous, since a dark 12-bit frame has the range of a bright 10-bit one. The spacing of the
    values or a saturated highlight settles it; failing those, other frames of the same source do.

    Args:
        read_source_peak: Returns the highest sample among other frames of the same directory or video.
    """
    peak = int(samples.max())
    if peak >= 2**14:
        return 16
    distinct_values = np.flatnonzero(np.bincount(samples.ravel()))
    if len(distinct_values) >= _MIN_DISTINCT_VALUES:
        # 14 is left out: its spacing of 64 is also that of 10 bits stored in the high bits of 16.
        for bit_depth in (16, 12, 10):
            if any(np.isin(distinct_values, levels).all() for levels in _list_scaled_levels(bit_depth)):
                return bit_depth
    if peak + 1 not in (2**10, 2**12, 2**14):
        peak = max(peak, read_source_peak())
    return next(bit_depth for bit_depth in BIT_DEPTHS if peak < 2**bit_depth)


@cache
def _list_scaled_levels(bit_depth: int) -> list[NDArray[np.int64]]:
    """Return the 256 values that 8-bit data takes at `bit_depth`, for each usual method of scaling."""
    levels = np.arange(256)
    shifted = levels << (bit_depth - 8)
    stretched = levels * (2**bit_depth - 1)
    return [shifted, shifted | levels >> (16 - bit_depth), stretched // 255, (stretched + 127) // 255]
