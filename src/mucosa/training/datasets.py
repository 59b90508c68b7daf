"""Training samples at the network's input size."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from mucosa.artifacts.model_metadata import Preprocessing
from mucosa.data.dataset import Frame, FrameSet
from mucosa.data.ground_truth import load_ground_truth, make_training_mask
from mucosa.data.io.frames import map_images
from mucosa.data.preprocessing import preprocess_image
from mucosa.structures.findings import Image, Mask
from mucosa.training.cache import TensorCache
from mucosa.utils.hashing import compute_digest
from mucosa.utils.progress import iterate_with_progress


class Sample(NamedTuple):
    """It has a mask or class probabilities, depending on the task."""

    image: Image
    mask: Mask | None = None
    class_probabilities: NDArray[np.float32] | None = None


class SampleDataset(Protocol):
    def __getitem__(self, index: int, /) -> Sample: ...


class CachedDataset:
    """Decodes and preprocesses each frame once, and then reads it from the cache."""

    def __init__(self, data: FrameSet, preprocessing: Preprocessing, cache: TensorCache) -> None:
        self._data, self._preprocessing, self._cache = data, preprocessing, cache

    def fill_cache(self, indices: Sequence[int]) -> None:
        """Preprocess the frames in file order, so that a video is decoded only once."""
        frames = (self._data.frames[index] for index in indices)
        pending = [frame for frame in frames if _make_cache_key(frame) not in self._cache]
        for _ in iterate_with_progress(map_images(self._preprocess, pending), "Preparing frames", len(pending)):
            if self._cache.is_full:
                break

    def __getitem__(self, index: int) -> Sample:
        frame = self._data.frames[index]
        entry = self._cache.get(_make_cache_key(frame)) or next(map_images(self._preprocess, [frame]))
        if "mask" in entry:
            return Sample(entry["image"].numpy(), entry["mask"].numpy())
        one_hot = np.array([name == frame.label for name in self._data.classes.names], np.float32)
        return Sample(entry["image"].numpy(), class_probabilities=one_hot)

    def _preprocess(self, frame: Frame, image: Image) -> dict[str, torch.Tensor]:
        pixels, transform = preprocess_image(image, self._preprocessing)
        entry = {"image": torch.from_numpy(pixels)}
        if frame.annotation:
            mask = make_training_mask(load_ground_truth(frame, self._data.class_ids), frame.size)
            entry["mask"] = torch.from_numpy(transform.apply_to_mask(mask))
        self._cache.put(_make_cache_key(frame), entry)
        return entry


def _make_cache_key(frame: Frame) -> str:
    return f"{compute_digest((frame.digest + frame.annotation_digest).encode())}.frame"
