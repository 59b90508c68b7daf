"""A per-user cache of frame measurements, so that an unchanged data set is decoded once and not by every command."""

from __future__ import annotations

import hashlib
import json
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import fields
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mucosa.data.dataset import Frame
from mucosa.data.measurement import FrameMeasurement, MaskMeasurement, MeasurementOptions, Outcome, measure_frames
from mucosa.data.perceptual_hash import label_duplicates
from mucosa.utils.disk_cache import DiskCache

_MAX_ENTRY_COUNT = 400_000  # about 550 MB
_MAX_DATASET_COUNT = 100
_SOURCE_PACKAGES = ("data", "structures", "utils")
_LIBRARIES = ("av", "cv2", "numpy", "PIL", "pydicom")


def load_measurements(frames: Sequence[Frame], options: MeasurementOptions) -> Iterator[Outcome]:
    """Yield what `measure_frames` does, measuring only the frames that the cache lacks."""
    keys = [_compute_key(frame, options) for frame in frames]
    with closing(DiskCache("measurements", _MAX_ENTRY_COUNT)) as disk_cache:
        cached = [_deserialize(disk_cache.get(key), options) if key else None for key in keys]
        missing_frames = [frame for frame, measurement in zip(frames, cached, strict=True) if measurement is None]
        with closing(measure_frames(missing_frames, options)) as outcomes:
            for key, measurement in zip(keys, cached, strict=True):
                outcome = measurement or next(outcomes)
                # An error may be transient, such as a network file system that is down, so it is never cached.
                if (
                    key
                    and not measurement
                    and isinstance(outcome, FrameMeasurement)
                    and not isinstance(outcome.mask, str)
                ):
                    disk_cache.put(key, _serialize(outcome))
                yield outcome


def load_copy_labels(perceptual_hashes: Sequence[bytes], *, use_keypoints: bool) -> NDArray[np.intp]:
    """Return what `label_duplicates` does, from the cache if it has seen the same hashes in the same order."""
    digest = hashlib.sha256(repr((compute_code_version(), use_keypoints)).encode())
    for perceptual_hash in perceptual_hashes:
        digest.update(perceptual_hash)
    with closing(DiskCache("copy_labels", _MAX_DATASET_COUNT)) as disk_cache:
        if entry := disk_cache.get(digest.digest()):
            return np.frombuffer(entry, "<i4").astype(np.intp)
        labels = label_duplicates(perceptual_hashes, use_keypoints=use_keypoints)
        disk_cache.put(digest.digest(), labels.astype("<i4").tobytes())
        return labels


def _compute_key(frame: Frame, options: MeasurementOptions) -> bytes | None:
    """Return a digest of all that the measurement depends on, or None if the frame must not be cached."""
    paths = [frame.path]
    if frame.annotation and frame.annotation.mask:
        paths.append(frame.annotation.mask)
    identities = [get_file_identity(path) for path in paths]
    if None in identities:
        return None
    description = repr((compute_code_version(), identities, frame.index, options.zero_is_lesion))
    return hashlib.sha256(description.encode()).digest()[:16]


def get_file_identity(path: Path) -> tuple[object, ...] | None:
    """Return values that change whenever the file does, or None where that cannot be relied on yet.

    The change time, unlike the modification time, cannot be set back. But a second write within one tick of the file
    system's clock leaves both unchanged, so a file is cached only once that tick has passed.
    """
    try:
        status = path.stat()
    except OSError:
        return None
    tick_ns = 50 * 10**6 if status.st_ctime_ns % 10**9 else 2 * 10**9
    if time.time_ns() - status.st_ctime_ns < tick_ns:
        return None
    return os.fspath(path.absolute()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@cache
def compute_code_version() -> str:
    """Return a digest of the source that measures frames, and of the installations of the libraries that it calls."""
    digest = hashlib.sha256()
    for package in _SOURCE_PACKAGES:
        for path in sorted((Path(__file__).parents[1] / package).rglob("*.py")):
            digest.update(path.read_bytes())
    for spec in map(find_spec, _LIBRARIES):
        if spec and spec.origin:
            digest.update(repr(get_file_identity(Path(spec.origin))).encode())
    return digest.hexdigest()


def _serialize(measurement: FrameMeasurement) -> bytes:
    """Return a line of JSON, followed by the two binary fields."""
    mask = measurement.mask
    mask_values = [getattr(mask, field.name) for field in fields(MaskMeasurement)] if mask else None
    values = [measurement.size, measurement.digest, measurement.is_blank, measurement.has_inset, mask_values]
    header = json.dumps([*values, measurement.has_keypoints, len(measurement.appearance)]).encode()
    return header + b"\n" + measurement.appearance + measurement.perceptual_hash


def _deserialize(entry: bytes | None, options: MeasurementOptions) -> FrameMeasurement | None:
    """Invert `_serialize`. Return None if there is no `entry`, or it lacks something that `options` asks for."""
    if entry is None:
        return None
    header, _, binary = entry.partition(b"\n")
    size, digest, is_blank, has_inset, mask_values, has_keypoints, appearance_length = json.loads(header)
    if (options.detect_insets and has_inset is None) or (options.detect_keypoints and not has_keypoints):
        return None
    mask = None
    if mask_values:
        mask_size, mask_digest, lesions, values, border_fraction = mask_values
        lesions = tuple(map(tuple, lesions))
        mask = MaskMeasurement(tuple(mask_size), mask_digest, lesions, tuple(values), border_fraction)
    return FrameMeasurement(
        size=tuple(size),
        digest=digest,
        is_blank=is_blank,
        has_inset=has_inset if options.detect_insets else None,
        mask=mask,
        has_keypoints=has_keypoints,
        perceptual_hash=binary[appearance_length:],
        appearance=binary[:appearance_length],
    )
