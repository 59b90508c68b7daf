"""Tensors cached on disk for the length of a job, so that neither memory nor repeated work grows with the data."""

from __future__ import annotations

import shutil
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from mucosa.models.base import Features
from mucosa.models.checkpoint import save_weights
from mucosa.models.torch_backend import FeatureExtractor
from mucosa.utils.hashing import compute_digest

_MIN_FREE_BYTES = 2 * 2**30  # for checkpoints and results


class TensorCache:
    """One file per key. Once it is full, `put` does nothing and callers recompute the value.

    Keys are digests of content. The cache lies inside one run, whose `job.json` fixes the encoder and preprocessing.
    """

    def __init__(self, directory: Path, max_gigabytes: float) -> None:
        self.directory = directory
        directory.mkdir(parents=True, exist_ok=True)
        used_bytes = sum(file.stat().st_size for file in directory.glob("[!.]*"))
        self._free_bytes = min(max_gigabytes * 2**30 - used_bytes, shutil.disk_usage(directory).free - _MIN_FREE_BYTES)

    def __contains__(self, key: str) -> bool:
        return (self.directory / key).is_file()

    @property
    def is_full(self) -> bool:
        return self._free_bytes <= 0

    def get(self, key: str) -> dict[str, Tensor] | None:
        try:
            return load_file(self.directory / key)
        except (FileNotFoundError, SafetensorError):
            return None

    def put(self, key: str, tensors: dict[str, Tensor]) -> None:
        self._free_bytes -= sum(tensor.nbytes for tensor in tensors.values())
        if not self.is_full:
            save_weights(self.directory / key, tensors)


class CachedFeatureExtractor:
    """Runs a feature extractor on the CPU once per distinct image."""

    def __init__(self, extract_features: FeatureExtractor, cache: TensorCache, key_suffix: str) -> None:
        self._extract_features, self._cache, self._key_suffix = extract_features, cache, key_suffix

    def __call__(self, pixels: Tensor) -> Features:
        keys = [f"{compute_digest(image.tobytes())}.{self._key_suffix}" for image in pixels.numpy()]
        entries = {key: entry for key in keys if (entry := self._cache.get(key))}
        if missing_rows := {key: row for row, key in enumerate(keys) if key not in entries}:
            features = self._extract_features(pixels[list(missing_rows.values())])
            # Feature maps are cached in channels-last order, which is their order in memory.
            features = {name: x.permute(0, 2, 3, 1) if x.ndim == 4 else x for name, x in features.items()}
            for row, key in enumerate(missing_rows):
                entries[key] = {name: x[row] for name, x in features.items()}
                self._cache.put(key, entries[key])
        stacked = {name: torch.stack([entries[key][name] for key in keys]) for name in entries[keys[0]]}
        return {name: x.permute(0, 3, 1, 2) if x.ndim == 4 else x for name, x in stacked.items()}
