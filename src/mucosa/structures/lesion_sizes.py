"""The size bins of lesions, by the fraction of the frame that a lesion's box covers."""

from __future__ import annotations

import math

SIZE_BINS = {"under 2 %": 0.02, "2 to 10 %": 0.1, "over 10 %": math.inf}  # the names are stored


def get_size_bin(area_fraction: float) -> str:
    return next(name for name, limit in SIZE_BINS.items() if area_fraction < limit)
