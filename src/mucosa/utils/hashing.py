"""Content digests."""

from __future__ import annotations

import hashlib
from collections.abc import Buffer


def compute_digest(content: Buffer) -> str:
    """Return the first 96 bits of the SHA-256 of `content`, in hexadecimal."""
    return hashlib.sha256(content).hexdigest()[:24]
