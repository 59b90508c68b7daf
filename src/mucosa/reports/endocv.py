"""The EndoCV2021 submission layout.

The challenge's evaluator keeps only boxes of the category `polyp`, and takes every JPEG pixel above 0 as lesion.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path, PurePosixPath

import cv2
import numpy as np
from numpy.typing import NDArray

from mucosa.data.dataset import Frame
from mucosa.errors import InputError
from mucosa.reports.writers import write_coco
from mucosa.structures.findings import Mask
from mucosa.utils.io import atomic_write
from mucosa.utils.jsonl_log import JsonlLog, Record

_BLOCK_SIZE = 8
_MAX_ATTEMPTS = 2000
_MAX_BLOCKS_PER_ATTEMPT = 4096  # a JPEG image has at most 65,500 rows


class EndocvWriter:
    def __init__(self, output_directory: Path, frames: Sequence[Frame]) -> None:
        self._output_directory = output_directory
        self._set_names = _assign_test_sets(frames)

    def write_mask(self, frame: Frame, mask: Mask) -> None:
        directory = self._output_directory / "segmentation" / f"{self._set_names[frame.id]}_pred"
        with atomic_write(directory / f"{frame.path.stem}_mask.jpg") as temporary_path:
            temporary_path.write_bytes(encode_jpeg_mask(mask > 0))

    def write_detections(self, journal: JsonlLog) -> None:
        for set_name in set(self._set_names.values()):
            path = self._output_directory / "detection" / f"{set_name}.json"
            write_coco(path, partial(self._read_test_set, journal, set_name), ["polyp"])

    def _read_test_set(self, journal: JsonlLog, set_name: str) -> Iterator[Record]:
        for record in journal:
            if self._set_names[record["file"]] == set_name:
                boxes = [box | {"category_id": 1} for box in record["boxes"]]
                yield record | {"file": PurePosixPath(record["file"]).name, "boxes": boxes}


def encode_jpeg_mask(foreground: NDArray[np.bool_]) -> bytes:
    """Encode a mask as a JPEG whose background decodes to exactly 0, and whose foreground stays above 127.

    Even at quality 100, rounding lifts some background pixels of a mixed 8 x 8 block to 1. The error depends on all
    of the block's values, so its foreground is redrawn from slightly lower values until the background is clean.
    """
    height, width = foreground.shape
    pixels = foreground.astype(np.uint8).ravel() * np.uint8(255)
    # The encoder pads partial blocks by repeating the last row and column.
    indices = np.arange(pixels.size, dtype=np.int32).reshape(height, width)
    indices = np.pad(indices, [(0, -height % _BLOCK_SIZE), (0, -width % _BLOCK_SIZE)], mode="edge")
    block_grid = indices.reshape(len(indices) // _BLOCK_SIZE, _BLOCK_SIZE, -1, _BLOCK_SIZE).swapaxes(1, 2)
    blocks = block_grid.reshape(-1, _BLOCK_SIZE, _BLOCK_SIZE)
    is_foreground = pixels[blocks] > 0
    mixed_blocks = blocks[is_foreground.any(axis=(1, 2)) & ~is_foreground.all(axis=(1, 2))]

    rng = np.random.default_rng(0)
    for start in range(0, len(mixed_blocks), _MAX_BLOCKS_PER_ATTEMPT):
        pending = mixed_blocks[start : start + _MAX_BLOCKS_PER_ATTEMPT]
        for attempt in range(_MAX_ATTEMPTS):
            values = pixels[pending]
            decoded = np.asarray(cv2.imdecode(_encode_jpeg(values.reshape(-1, _BLOCK_SIZE)), cv2.IMREAD_GRAYSCALE))
            pending = pending[((decoded.reshape(values.shape) > 0) != (values > 0)).any(axis=(1, 2))]
            if not len(pending):
                break
            redrawn = pending[pixels[pending] > 0]
            pixels[redrawn] = rng.integers(max(250 - attempt, 130), 256, len(redrawn))
    return _encode_jpeg(pixels.reshape(height, width)).tobytes()


def _encode_jpeg(pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
    return cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, 100])[1]


def _assign_test_sets(frames: Sequence[Frame]) -> dict[str, str]:
    """Map each frame id to its test set: the one that its directory names, or else one set per directory."""
    directories = list(dict.fromkeys(frame.path.parent for frame in frames))
    numbers = [re.findall(r"EndoCV_DATA(\d+)", str(directory), re.IGNORECASE) for directory in directories]
    if not all(numbers):
        numbers = [[number] for number in range(1, len(directories) + 1)]
    names = {directory: f"EndoCV_DATA{matches[-1]}" for directory, matches in zip(directories, numbers, strict=True)}
    set_names = {frame.id: names[frame.path.parent] for frame in frames}
    (_, stem), count = Counter((set_names[frame.id], frame.path.stem.casefold()) for frame in frames).most_common(1)[0]
    if count > 1:
        raise InputError(f"Two images are named {stem}, and EndoCV's layout has one mask for both.\nRename one.")
    return set_names
