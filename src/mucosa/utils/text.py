"""Normalization and ordering of names."""

from __future__ import annotations

import re
import unicodedata

_DIGITS = re.compile(r"([0-9]{1,30})")


def natural_sort_key(name: object) -> list[str | int]:
    """Return a sort key that orders frame 9 before frame 10."""
    parts: list[str | int] = [*_DIGITS.split(str(name).casefold())]
    parts[1::2] = map(int, parts[1::2])
    return parts


def normalize_name(name: str) -> str:
    """Return `name` without differences in Unicode form, letter case and surrounding whitespace."""
    return unicodedata.normalize("NFKC", name).strip().casefold()
