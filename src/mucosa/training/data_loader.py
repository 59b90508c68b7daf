"""Turns a step index into a batch of tensors on the device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mucosa.data.splits import Indices
from mucosa.errors import InputError
from mucosa.models.base import Targets
from mucosa.recipes.schema import TrainRecipe
from mucosa.structures.findings import Classes
from mucosa.training.augmentation.sampling import AUGMENTATION_SAMPLERS
from mucosa.training.augmentation.transforms import apply_augmentation
from mucosa.training.datasets import Sample, SampleDataset
from mucosa.training.distributed import DistributedContext
from mucosa.training.sampler import HardNegativeSampler, sample_batch_indices

_AUGMENTATION_STREAM, _NEGATIVE_STREAM = 1, 2  # keep the random numbers of one seed, step and row apart


@dataclass(frozen=True)
class Batch:
    step: int
    global_indices: Indices  # the dataset indices of the step, over all ranks
    local_indices: Indices  # those of this rank, which the tensors hold
    pixels: Tensor  # uint8 (batch, height, width, 3), padded if the frames differ in size
    targets: Targets


class DataLoader:
    """Samples batches from `dataset[indices]`, and their last rows from `dataset[negative_indices]`, if given."""

    def __init__(
        self,
        dataset: SampleDataset,
        indices: Indices,
        classes: Classes,
        recipe: TrainRecipe,
        distributed: DistributedContext,
        seed: tuple[int, ...],
        negative_indices: range = range(0),
    ) -> None:
        self.negative_indices = negative_indices
        self.negative_sampler = HardNegativeSampler(len(negative_indices))
        self.negative_row_count = count_negative_rows(recipe) if negative_indices else 0
        self.dataset, self.indices, self.recipe, self.distributed, self.seed = (
            dataset,
            indices,
            recipe,
            distributed,
            seed,
        )
        self._class_count = len(classes.names)
        self._is_lesion_class = None
        if classes.normal and len(classes.names) > 2:
            self._is_lesion_class = self._stack(list(classes.is_lesion))

    def load_batch(self, step: int) -> Batch:
        batch_size = self.recipe.batch
        labelled_row_count = batch_size - self.negative_row_count
        indices = self.indices[sample_batch_indices(len(self.indices), labelled_row_count, step, self.seed)]
        if self.negative_row_count:
            rng = np.random.default_rng([*self.seed, step, 0, _NEGATIVE_STREAM])
            offsets = self.negative_sampler.sample_indices(self.negative_row_count, step, rng)
            indices = np.concatenate([indices, self.negative_indices.start + offsets])
        rank_slice = self.distributed.get_rank_slice(batch_size)
        samples = {row: self.dataset[indices[row]] for row in range(batch_size)[rank_slice]}

        pixel_chunks, mask_chunks = [], []
        for _, rows in groupby(samples, lambda row: samples[row].image.shape):
            pixels, masks = self._load_chunk({row: samples[row] for row in rows}, step)
            pixel_chunks.append(pixels)
            if masks is not None:
                mask_chunks.append(masks)
        probabilities = [item.class_probabilities for item in samples.values() if item.class_probabilities is not None]
        targets = Targets(
            self._class_count,
            class_probabilities=self._stack(probabilities) if probabilities else None,
            is_lesion_class=self._is_lesion_class,
            masks=_concatenate_padded(mask_chunks) if mask_chunks else None,
            image_sizes=self._stack([np.array(chunk.shape[1:3]) for chunk in pixel_chunks for _ in range(len(chunk))]),
        )
        return Batch(step, indices, indices[rank_slice], _concatenate_padded(pixel_chunks), targets)

    def _load_chunk(self, samples: dict[int, Sample], step: int) -> tuple[Tensor, Tensor | None]:
        """Augment samples of one size, given by their row in the batch."""
        pixels = self._stack([sample.image for sample in samples.values()])
        mask_arrays = [sample.mask for sample in samples.values() if sample.mask is not None]
        masks = self._stack(mask_arrays) if mask_arrays else None
        if self.recipe.augment == "none":
            return pixels, masks
        sample_parameters = AUGMENTATION_SAMPLERS[self.recipe.augment]
        parameters = [
            sample_parameters(sample, np.random.default_rng([*self.seed, step, row, _AUGMENTATION_STREAM]), self.recipe)
            for row, sample in samples.items()
        ]
        return apply_augmentation(pixels, masks, parameters, self.distributed.device_config)

    def _stack(self, arrays: Sequence[NDArray[np.generic]]) -> Tensor:
        return self.distributed.device_config.move_tensor(torch.from_numpy(np.stack(arrays)))


def count_negative_rows(recipe: TrainRecipe) -> int:
    if recipe.batch < 2:
        raise InputError("--negatives needs a batch with a labelled and a negative frame, got batch=1.\nRaise batch.")
    return min(max(1, round(recipe.batch * recipe.negative_fraction)), recipe.batch - 1)


def _concatenate_padded(chunks: Sequence[Tensor]) -> Tensor:
    """Concatenate tensors (rows, height, width, ...), padding the bottom and right with zeros."""
    if len(chunks) == 1:
        return chunks[0]
    height, width = (max(chunk.shape[axis] for chunk in chunks) for axis in (1, 2))
    padded = [chunk.new_zeros(len(chunk), height, width, *chunk.shape[3:]) for chunk in chunks]
    for target, chunk in zip(padded, chunks, strict=True):
        target[:, : chunk.shape[1], : chunk.shape[2]] = chunk
    return torch.cat(padded)
