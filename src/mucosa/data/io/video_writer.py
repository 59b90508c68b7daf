"""H.264 video encoding."""

from __future__ import annotations

from collections.abc import Iterable
from fractions import Fraction
from itertools import chain
from pathlib import Path

from mucosa.structures.findings import Image
from mucosa.utils.io import atomic_write

_TIME_BASE = Fraction(1, 90_000)


def write_video(path: Path, frames: Iterable[tuple[float, Image]]) -> None:
    """Encode `frames`, each a pair of a time in seconds and RGB pixels."""
    import av

    frames = iter(frames)
    first_frame = next(frames)
    with atomic_write(path) as temporary_path, av.open(str(temporary_path), "w") as container:
        stream = container.add_stream("libx264", options={"preset": "veryfast", "crf": "20"})
        stream.cctx.height, stream.cctx.width = (side + side % 2 for side in first_frame[1].shape[:2])
        stream.cctx.pix_fmt, stream.cctx.time_base = "yuv420p", _TIME_BASE
        for time_s, image in chain([first_frame], frames):
            frame = av.VideoFrame.from_ndarray(image, format="rgb24")
            frame.pts, frame.time_base = round(time_s / _TIME_BASE), _TIME_BASE
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
