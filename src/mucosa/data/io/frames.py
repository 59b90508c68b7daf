"""The pixels of many frames, whether they are stored as images or in videos."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import groupby

from mucosa.data.dataset import Frame
from mucosa.data.io.images import read_image
from mucosa.data.io.video import decode_video
from mucosa.errors import InputError
from mucosa.structures.findings import Image
from mucosa.utils.concurrency import prefetch

type ImageReader = Callable[[], Image]


def iterate_readers(frames: Iterable[Frame]) -> Iterator[tuple[Frame, ImageReader]]:
    """Pair each frame with a call that returns its pixels. A video is decoded once if its indices increase."""
    for path, file_frames in groupby(frames, lambda frame: frame.path):
        stream, last_index = decode_video(path), -1
        for frame in file_frames:
            if frame.index is None:
                yield frame, partial(read_image, path)
                continue
            if frame.index <= last_index:
                stream = decode_video(path)
            last_index = frame.index
            decoded = next((decoded for decoded in stream if decoded.index == frame.index), None)
            if decoded is None:
                raise InputError(f"{path} has no frame {frame.index}.\nCheck that the video has not changed.")
            yield frame, decoded.pixels


def map_images[R](function: Callable[[Frame, Image], R], frames: Iterable[Frame]) -> Iterator[R]:
    """Yield `function(frame, pixels)` for each frame in order, computed on all cores."""
    return prefetch(lambda pair: function(pair[0], pair[1]()), iterate_readers(frames))
