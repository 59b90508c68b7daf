"""The times of a video's frames, which are cached because only decoding the whole video gives them."""

from __future__ import annotations

import hashlib
from contextlib import closing
from pathlib import Path

import numpy as np

from mucosa.data.io.video import decode_video
from mucosa.data.measurement_cache import compute_code_version, get_file_identity
from mucosa.utils.disk_cache import DiskCache

_MAX_VIDEO_COUNT = 1000


def load_frame_times(video: Path) -> list[float]:
    """Return the time of each frame in seconds. Raises `DamagedVideoError`, which is never cached."""
    identity = get_file_identity(video)
    key = hashlib.sha256(repr((compute_code_version(), identity)).encode()).digest()[:16]
    with closing(DiskCache("frame_times", _MAX_VIDEO_COUNT)) as disk_cache:
        if identity and (entry := disk_cache.get(key)):
            return np.frombuffer(entry, "<f8").tolist()
        times_s = [frame.time_s for frame in decode_video(video)]
        if identity:
            disk_cache.put(key, np.array(times_s, "<f8").tobytes())
        return times_s
