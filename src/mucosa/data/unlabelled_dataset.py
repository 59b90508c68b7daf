"""Unlabelled frames: streamed once from images and videos, filtered, and packed into one file of JPEGs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, pairwise
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

from mucosa.data.dataset import Frame
from mucosa.data.dct_hash import make_thumbnail
from mucosa.data.field_of_view import crop_field_of_view
from mucosa.data.io.frames import ImageReader, iterate_readers
from mucosa.data.io.video import DamagedVideoError, decode_video
from mucosa.data.perceptual_hash import (
    PerceptualHashes,
    ReducedFrame,
    compute_perceptual_hashes,
    find_duplicates,
    join_hashes,
    reduce_frame,
    split_hashes,
    stack_hashes,
)
from mucosa.data.sequences import Appearances, compute_appearances, infer_sequences
from mucosa.errors import InputError
from mucosa.structures.findings import Image
from mucosa.structures.images import resize_image
from mucosa.utils.concurrency import prefetch
from mucosa.utils.io import atomic_write, read_json, write_json
from mucosa.utils.progress import iterate_with_progress

_BLACK_LEVEL = 20  # a frame is black if 95 % of its pixels are darker
_MIN_DETAIL = 0.004  # the mean high-frequency amplitude, as a fraction of the brightness
_MIN_DIFFERENCE = 2.5  # the mean absolute difference from the previous frame, in grey levels
_BATCH_SIZE = 1024
_JPEG_FILE, _ARRAY_FILE, _SUMMARY_FILE = "pool.bin", "pool.safetensors", "pool.json"


@dataclass(frozen=True)
class UnlabelledDataset:
    directory: Path
    offsets: NDArray[np.int64]  # of each frame's JPEG in the file, and of the file's end
    sequences: NDArray[np.int64]  # equal for the consecutive frames of one video or inferred sequence
    hashes: PerceptualHashes
    skipped: dict[str, int]  # the number of frames for each reason
    errors: list[str]  # an error message for each file that cannot be read

    def __len__(self) -> int:
        return len(self.sequences)

    def __getitem__(self, index: int) -> Image:
        start, end = self.offsets[index : index + 2]
        jpeg = np.fromfile(self.directory / _JPEG_FILE, np.uint8, end - start, offset=start)
        return np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_COLOR_RGB), np.uint8)

    @classmethod
    def open(cls, directory: Path) -> UnlabelledDataset | None:
        """Return the data set that was packed into `directory`, or None if packing did not finish."""
        if not (directory / _SUMMARY_FILE).is_file():
            return None
        arrays, summary = load_file(directory / _ARRAY_FILE), read_json(directory / _SUMMARY_FILE)
        hashes = join_hashes(arrays["fingerprints"], arrays.get("keypoints"))
        return cls(directory, arrays["offsets"], arrays["sequences"], hashes, summary["skipped"], summary["faults"])

    def write_index(self) -> None:
        dct_hashes, keypoints = split_hashes(self.hashes)
        with atomic_write(self.directory / _ARRAY_FILE) as temporary_path:
            arrays = {"offsets": self.offsets, "sequences": self.sequences}
            save_file(arrays | {"fingerprints": dct_hashes, "keypoints": keypoints}, temporary_path)
        write_json(self.directory / _SUMMARY_FILE, {"skipped": self.skipped, "faults": self.errors})


@dataclass(frozen=True)
class PackOptions:
    side: int  # the most pixels on a packed frame's shorter side
    crop_to_view: bool
    curate: bool  # skip black, blurred and near-identical frames
    gigabytes: float


@dataclass(frozen=True, slots=True)
class _Candidate:
    source: Path  # the video, or the image's directory
    reduced_frame: ReducedFrame
    appearance: NDArray[np.float32]
    centre_patch: Image
    jpeg: bytes
    defect: str | None


def iterate_source_frames(
    images: Sequence[Frame], videos: Sequence[Frame], errors: list[str]
) -> Iterator[tuple[Path, ImageReader]]:
    """Yield every frame's directory or video, and its reader. A damaged video also adds a message to `errors`."""
    yield from ((frame.path.parent, read_pixels) for frame, read_pixels in iterate_readers(images))
    for video in videos:
        try:
            yield from ((video.path, decoded.pixels) for decoded in decode_video(video.path))
        except DamagedVideoError as error:
            errors.append(str(error))


def hash_source_frames(images: Sequence[Frame], videos: Sequence[Frame], errors: list[str]) -> Iterator[bytes]:
    """Yield every frame's perceptual hash. An unreadable image raises, and a damaged video adds to `errors`."""
    sources = iterate_source_frames(images, videos, errors)
    return compute_perceptual_hashes(prefetch(lambda source: reduce_frame(source[1]()), sources))


def pack_unlabelled_dataset(
    images: Sequence[Frame], videos: Sequence[Frame], excluded: PerceptualHashes, options: PackOptions, directory: Path
) -> UnlabelledDataset:
    """Write the frames into `directory`, except copies of `excluded` and those that `options.curate` removes."""
    errors: list[str] = []
    skipped_counts: Counter[str] = Counter()
    offsets, sources, hashes, appearances = [0], [], [], []
    previous: _Candidate | None = None
    outcomes = prefetch(lambda pair: _read_candidate(*pair, options), iterate_source_frames(images, videos, errors))
    outcome_stream = iterate_with_progress(outcomes, "Reading frames", None if videos else len(images))
    with atomic_write(directory / _JPEG_FILE) as temporary_path, temporary_path.open("wb") as stream:
        for candidate, perceptual_hash, is_excluded in _mark_excluded(outcome_stream, excluded, errors):
            reason = "excluded" if is_excluded else candidate.defect
            if not reason and options.curate and previous and _is_near_identical(previous, candidate):
                reason = "near-identical"
            if reason:
                skipped_counts[reason] += 1
                continue
            previous = candidate
            offsets.append(offsets[-1] + stream.write(candidate.jpeg))
            sources.append(candidate.source)
            appearances.append(candidate.appearance)
            hashes.append(perceptual_hash)
            if offsets[-1] > options.gigabytes * 2**30:
                raise InputError(
                    f"The first {len(hashes):,} frames already fill {options.gigabytes:g} GB.\nRaise --set cache_gb."
                )
    sequences = _number_sequences(sources, np.array(appearances))
    dataset = UnlabelledDataset(
        directory, np.array(offsets), sequences, stack_hashes(hashes), dict(skipped_counts), errors
    )
    dataset.write_index()
    return dataset


def _mark_excluded(
    outcomes: Iterable[_Candidate | InputError], excluded: PerceptualHashes, errors: list[str]
) -> Iterator[tuple[_Candidate, bytes, bool]]:
    """Yield each candidate, its perceptual hash, and whether it is a copy of one of `excluded`."""
    for batch in batched(outcomes, _BATCH_SIZE):
        errors += [str(outcome) for outcome in batch if isinstance(outcome, InputError)]
        candidates = [outcome for outcome in batch if isinstance(outcome, _Candidate)]
        hashes = list(compute_perceptual_hashes(candidate.reduced_frame for candidate in candidates))
        yield from zip(candidates, hashes, find_duplicates(hashes, excluded).tolist(), strict=True)


def _is_near_identical(first: _Candidate, second: _Candidate) -> bool:
    if first.source != second.source:
        return False
    return bool(cv2.absdiff(first.centre_patch, second.centre_patch).mean() < _MIN_DIFFERENCE)


def _number_sequences(sources: Sequence[Path], appearances: Appearances) -> NDArray[np.int64]:
    """Number the sequences from 1. A video is one sequence, and a directory's files may be any number."""
    source_ids: dict[Path, int] = {}
    frame_source_ids = np.array([source_ids.setdefault(source, len(source_ids)) for source in sources], np.intp)
    order = np.argsort(frame_source_ids, kind="stable")
    bounds = pairwise([0, *np.bincount(frame_source_ids).cumsum()])
    inferred = np.zeros(len(sources), np.intp)
    for source, (start, end) in zip(source_ids, bounds, strict=True):
        if source.is_dir():
            inferred[order[start:end]] = infer_sequences(appearances[order[start:end]], [""] * (end - start))
    return np.cumsum((np.diff(inferred, prepend=-1) != 0) | (np.diff(frame_source_ids, prepend=-1) != 0))


def _read_candidate(source: Path, read_pixels: ImageReader, options: PackOptions) -> _Candidate | InputError:
    try:
        image = read_pixels()
    except InputError as error:
        return error
    view, _ = crop_field_of_view(image, crop=options.crop_to_view, remove_insets=options.crop_to_view)
    scale = min(1, options.side / min(view.shape[:2]))
    view = resize_image(view, max(1, round(view.shape[1] * scale)), max(1, round(view.shape[0] * scale)))
    centre = resize_image(view, 160, 160)[24:136, 24:136]
    return _Candidate(
        source=source,
        reduced_frame=reduce_frame(image),
        appearance=compute_appearances(make_thumbnail(view)[None])[0],
        centre_patch=resize_image(centre, 28, 28),
        jpeg=cv2.imencode(".jpg", cv2.cvtColor(view, cv2.COLOR_RGB2BGR), [cv2.IMWRITE_JPEG_QUALITY, 95])[1].tobytes(),
        defect=_detect_defect(centre) if options.curate else None,
    )


def _detect_defect(centre: Image) -> str | None:
    grey = cv2.cvtColor(centre, cv2.COLOR_RGB2GRAY).astype(np.float32)
    if np.mean(grey < _BLACK_LEVEL) > 0.95:
        return "black"
    detail = np.abs(grey - cv2.GaussianBlur(grey, (0, 0), 1.5)).mean()
    return "blurred" if detail < _MIN_DETAIL * grey.mean() else None
