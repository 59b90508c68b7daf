"""One pass over the pixels of each frame and mask, which measures all that later steps need from them."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched
from pathlib import Path

import numpy as np

from mucosa.data.dataset import Frame
from mucosa.data.field_of_view import detect_screen_layout
from mucosa.data.ground_truth import MIN_REGION_FRACTION
from mucosa.data.io.frames import ImageReader, iterate_readers
from mucosa.data.io.masks import read_mask
from mucosa.data.perceptual_hash import HASH_BATCH_SIZE, ReducedFrame, compute_perceptual_hashes, reduce_frame
from mucosa.data.sequences import compute_appearances
from mucosa.errors import InputError
from mucosa.structures.boxes import compute_box_areas
from mucosa.structures.masks import masks_to_boxes
from mucosa.utils.concurrency import get_max_workers, map_in_processes, prefetch
from mucosa.utils.hashing import compute_digest

_MIN_MULTIPROCESS_FRAME_COUNT = 200  # fewer do not repay the start of the interpreters, which is concurrent
_PROCESS_CHUNK_SIZE = 2 * HASH_BATCH_SIZE
_MAX_CHUNK_BYTES = 2**23
_BLANK_RANGE = 4  # in grey levels


@dataclass(frozen=True, slots=True)
class MaskMeasurement:
    size: tuple[int, int]  # height, width
    digest: str
    lesions: tuple[tuple[str, float], ...]  # each one's mask value, and its box area as a fraction of the frame
    values: tuple[str, ...]  # every value but 0
    border_fraction: float  # of the outermost pixels that are not 0


@dataclass(frozen=True, slots=True)
class FrameMeasurement:
    size: tuple[int, int]  # height, width
    digest: str
    is_blank: bool
    has_inset: bool | None  # None where insets were not looked for
    mask: MaskMeasurement | str | None  # a string is the reason why the mask cannot be read
    has_keypoints: bool  # False where `perceptual_hash` was computed without them
    perceptual_hash: bytes = b""
    appearance: bytes = b""  # float32


@dataclass(frozen=True, slots=True)
class MeasurementOptions:
    detect_insets: bool
    zero_is_lesion: bool  # a mask's value 0 may be a lesion, since the label map names it
    detect_keypoints: bool = True


type Outcome = FrameMeasurement | InputError
type _Decoded = tuple[FrameMeasurement, ReducedFrame] | InputError
type _FrameReader = tuple[Frame, ImageReader]


def measure_frames(frames: Sequence[Frame], options: MeasurementOptions) -> Generator[Outcome]:
    """Yield each frame's measurement, or the error that reading it raised, in order."""
    process_count = get_max_workers() if len(frames) >= _MIN_MULTIPROCESS_FRAME_COUNT else 1
    # Measuring a small frame mostly holds the interpreter lock. A large video frame costs too much to send elsewhere.
    if process_count > 1 and _get_video_frame_bytes(frames) <= _MAX_CHUNK_BYTES // HASH_BATCH_SIZE:
        for outcomes in map_in_processes(partial(_measure_chunk, options), _iterate_chunks(frames), process_count):
            yield from outcomes
    else:
        yield from _complete_measurements(prefetch(partial(_decode_frame, options), iterate_readers(frames)))


def _get_video_frame_bytes(frames: Sequence[Frame]) -> int:
    """Return the decoded size of a frame of the first video in `frames`, or 0 if there is none."""
    video_frames = (frame for frame in frames if frame.index is not None)
    return next((read_pixels().nbytes for _, read_pixels in iterate_readers(video_frames)), 0)


def _iterate_chunks(frames: Sequence[Frame]) -> Iterator[list[_FrameReader]]:
    """Yield lists of frames with picklable readers. A video is decoded here, since that has to happen in order."""
    chunk: list[_FrameReader] = []
    byte_count = 0
    for frame, read_pixels in iterate_readers(frames):
        if frame.index is None:
            chunk.append((frame, read_pixels))
        else:
            pixels = read_pixels()
            byte_count += pixels.nbytes
            chunk.append((frame, partial(np.asarray, pixels)))
        if len(chunk) == _PROCESS_CHUNK_SIZE or byte_count >= _MAX_CHUNK_BYTES:
            yield chunk
            chunk, byte_count = [], 0
    yield chunk


def _measure_chunk(options: MeasurementOptions, chunk: Sequence[_FrameReader]) -> list[Outcome]:
    return list(_complete_measurements(_decode_frame(options, frame_reader) for frame_reader in chunk))


def _complete_measurements(decoded_frames: Iterable[_Decoded]) -> Iterator[Outcome]:
    """Add the perceptual hash and the appearance, which are computed in batches."""
    for batch in batched(decoded_frames, HASH_BATCH_SIZE):
        reduced_frames = [entry[1] for entry in batch if not isinstance(entry, InputError)]
        thumbnails = np.array([frame.thumbnail for frame in reduced_frames])
        hashes = compute_perceptual_hashes(reduced_frames)
        appearances = iter(compute_appearances(thumbnails) if reduced_frames else ())
        for entry in batch:
            if isinstance(entry, InputError):
                yield entry
            else:
                yield replace(entry[0], perceptual_hash=next(hashes), appearance=next(appearances).tobytes())


def _decode_frame(options: MeasurementOptions, frame_reader: _FrameReader) -> _Decoded:
    frame, read_pixels = frame_reader
    try:
        image = np.ascontiguousarray(read_pixels())
    except InputError as error:
        return error
    reduced_frame = reduce_frame(image, with_keypoints=options.detect_keypoints)
    mask_path = frame.annotation.mask if frame.annotation else None
    measurement = FrameMeasurement(
        size=(len(image), image.shape[1]),
        digest=compute_digest(image),
        is_blank=bool(np.ptp(reduced_frame.thumbnail[..., 1]) < _BLANK_RANGE),
        has_inset=bool(detect_screen_layout(image).insets) if options.detect_insets else None,
        mask=_measure_mask(mask_path, options.zero_is_lesion) if mask_path else None,
        has_keypoints=options.detect_keypoints,
    )
    return measurement, reduced_frame


def _measure_mask(path: Path, zero_is_lesion: bool) -> MaskMeasurement | str:
    try:
        mask, values = read_mask(path)
    except InputError as error:
        return str(error)
    label_offset = 1 if zero_is_lesion else 0
    boxes = masks_to_boxes(mask + np.uint8(1) if zero_is_lesion else mask, MIN_REGION_FRACTION * mask.size)
    area_fractions = (compute_box_areas(boxes.xyxy) / mask.size).tolist()
    border = np.concatenate([mask[0], mask[-1], mask[:, 0], mask[:, -1]])
    return MaskMeasurement(
        size=(len(mask), mask.shape[1]),
        digest=compute_digest(np.ascontiguousarray(mask)) + ",".join(values),
        lesions=tuple(zip((values[label - label_offset] for label in boxes.labels), area_fractions, strict=True)),
        values=values[1:],
        border_fraction=int(np.count_nonzero(border)) / len(border),
    )
