"""Unlabelled frames with a teacher's predictions as their labels."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import safetensors.numpy
import torch

from mucosa.artifacts.model_metadata import Preprocessing
from mucosa.data.preprocessing import preprocess_image
from mucosa.data.unlabelled_dataset import UnlabelledDataset
from mucosa.inference.predictor import Predictor
from mucosa.structures.findings import Findings
from mucosa.training.cache import TensorCache
from mucosa.training.datasets import Sample
from mucosa.utils.progress import iterate_with_progress


class PseudoLabelDataset:
    def __init__(self, frames: UnlabelledDataset, cache: TensorCache, size: int) -> None:
        self.frames, self._cache = frames, cache
        # The frames were cropped to the field of view when they were packed.
        self._preprocessing = Preprocessing(size=size, crop_to_view=False, remove_insets=False)

    def __getitem__(self, index: int) -> Sample:
        pixels, transform = preprocess_image(self.frames[index], self._preprocessing)
        label = self.read_label(index)
        if label.mask is None:
            return Sample(pixels, class_probabilities=label.probabilities)
        return Sample(pixels, transform.apply_to_mask(label.mask))

    def has_label(self, index: int) -> bool:
        return str(index) in self._cache

    def read_label(self, index: int) -> Findings:
        arrays = safetensors.numpy.load_file(self._cache.directory / str(index))
        return Findings(probabilities=arrays.get("probabilities"), mask=arrays.get("mask"))

    def predict(self, predictor: Predictor, indices: Iterable[int]) -> Iterator[tuple[int, Findings]]:
        for index, _, findings in predictor.stream(
            (index, partial(self.frames.__getitem__, index)) for index in indices
        ):
            yield index, findings

    def generate_labels(self, teacher: Predictor, indices: Sequence[int]) -> Iterator[int]:
        """Label those of `indices` that have no label yet, in order, and yield each index once it is stored."""
        pending = [index for index in indices if not self.has_label(index)]
        for index, findings in iterate_with_progress(self.predict(teacher, pending), "Labelling frames", len(pending)):
            arrays = {"mask": findings.mask} if findings.mask is not None else {"probabilities": findings.probabilities}
            self._cache.put(str(index), {name: torch.from_numpy(array) for name, array in arrays.items()})
            if self._cache.is_full:
                raise OSError(f"The disk that holds {self._cache.directory} is nearly full")
            yield index
