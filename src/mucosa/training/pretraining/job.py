"""Pretraining as a job for the training loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mucosa.data.unlabelled_dataset import UnlabelledDataset
from mucosa.models.base import find_no_decay_parameters
from mucosa.models.checkpoint import StateDict, fork_seeded_rng
from mucosa.models.torch_backend import build_feature_extractor
from mucosa.models.trunk import HIDDEN_STATE, Trunk
from mucosa.recipes.schema import PretrainRecipe
from mucosa.structures.findings import Image
from mucosa.training.best_weights import BestWeights
from mucosa.training.distributed import DistributedContext
from mucosa.training.optimizers import build_optimizer
from mucosa.training.pretraining.barlow_twins import BarlowTwins
from mucosa.training.pretraining.base import SelfSupervisedMethod
from mucosa.training.pretraining.byol import Byol
from mucosa.training.pretraining.moco import Moco
from mucosa.training.pretraining.monitor import Monitor
from mucosa.training.pretraining.network import TrainableEncoder
from mucosa.training.pretraining.views import make_view, sample_window
from mucosa.training.sampler import sample_batch_indices
from mucosa.training.state import TrainingState

METHODS: dict[str, type[SelfSupervisedMethod]] = {"byol": Byol, "moco": Moco, "barlow": BarlowTwins}

_MAX_NEIGHBOUR_OFFSET = 2  # frames between the sources of the two views
_SEQUENCE_STRIDE = 2**30  # separates the frame positions of different sequences
_WINDOW_STREAM = 3  # the random stream that both views share; each view has stream `view_index + 1`


@dataclass(frozen=True)
class ViewBatch:
    frame_positions: Tensor  # of all ranks' rows
    first_view: Tensor  # uint8 (rows of this rank, size, size, 3)
    second_view: Tensor


class PretrainingJob:
    def __init__(
        self,
        trunk: Trunk,
        encoder: TrainableEncoder,
        dataset: UnlabelledDataset,
        monitor: Monitor | None,
        recipe: PretrainRecipe,
        distributed: DistributedContext,
        seed: int,
        on_validation: Callable[[TrainingState, StateDict], None],
    ) -> None:
        self.dataset, self.monitor, self.recipe, self.distributed = dataset, monitor, recipe, distributed
        self.seed: tuple[int, ...] = (seed,)
        self._device_config, self._on_validation = distributed.device_config, on_validation
        self._extract_features = build_feature_extractor(trunk, self._device_config)
        with fork_seeded_rng([seed, 1]):
            method = METHODS[recipe.method](encoder, recipe, distributed, len(dataset))
        self.method = self._device_config.move_module(method)
        self.best_weights = BestWeights(encoder)
        self.module: nn.Module = nn.ModuleList([self.method, self.best_weights])
        self.optimizer = build_optimizer(
            recipe, method.parameters(), encoder.parameters(), find_no_decay_parameters(encoder), recipe.bias_lr
        )

    def load_batch(self, step: int) -> ViewBatch:
        indices = sample_batch_indices(len(self.dataset), self.recipe.batch, step, self.seed)
        rank_slice = self.distributed.get_rank_slice(len(indices))
        read_image = cache(self.dataset.__getitem__)

        def load_view(row: int, view_index: int) -> Image:
            rng, index = np.random.default_rng([*self.seed, step, row, view_index + 1]), int(indices[row])
            if view_index == 1 and rng.random() < self.recipe.neighbours:
                index = self._sample_neighbour(index, rng)
            window_rng = np.random.default_rng([*self.seed, step, row, _WINDOW_STREAM])
            return make_view(
                sample_window(read_image(index), self.recipe.focus, window_rng), rng, self.recipe, view_index
            )

        arrays = (
            indices + _SEQUENCE_STRIDE * self.dataset.sequences[indices],
            np.stack([load_view(row, 0) for row in range(len(indices))[rank_slice]]),
            np.stack([load_view(row, 1) for row in self.method.get_second_view_order()[rank_slice].tolist()]),
        )
        return ViewBatch(*(self._device_config.move_tensor(torch.from_numpy(array)) for array in arrays))

    def _sample_neighbour(self, index: int, rng: np.random.Generator) -> int:
        """Return a nearby frame of the same sequence, or else `index`."""
        offset = rng.choice([-1, 1]) * rng.integers(1, _MAX_NEIGHBOUR_OFFSET + 1)
        neighbour = int(np.clip(index + offset, 0, len(self.dataset) - 1))
        return neighbour if self.dataset.sequences[neighbour] == self.dataset.sequences[index] else index

    def compute_gradients(self, batch: ViewBatch, progress: float) -> Tensor:
        views = [self._extract_features(view)[HIDDEN_STATE] for view in (batch.first_view, batch.second_view)]
        with self._device_config.autocast():
            loss = self.method.train()(*views, batch.frame_positions, progress) / self.distributed.world_size
        loss.backward()
        self.distributed.all_reduce_gradients(self.method.parameters())
        if self.recipe.clip:
            nn.utils.clip_grad_norm_(self.method.parameters(), self.recipe.clip)
        return loss

    def validate(self, state: TrainingState) -> bool:
        """Keep the weights if they are the best on the monitor so far or, without a monitor, if they are finite."""
        encoder = self.method.encoder.eval()

        def compute_feature_maps(images: Sequence[Image]) -> Tensor:
            hidden_state = self._extract_features(torch.from_numpy(np.stack(images)))[HIDDEN_STATE]
            with torch.no_grad(), self._device_config.autocast():
                return encoder.compute_feature_map(hidden_state)

        metrics = self.monitor.compute_metrics(compute_feature_maps) if self.monitor else {}
        if metrics is None or not all(tensor.isfinite().all() for tensor in encoder.state_dict().values()):
            return True  # the loop stops at the next loss, which is not finite either
        epoch = state.step * self.recipe.batch / len(self.dataset)
        state.history.append({"step": state.step, "epoch": round(epoch, 3), "loss": state.loss} | metrics)
        validations_since_best = len(state.history) - 1 - self.find_best_index(state.history)
        if validations_since_best == 0:
            self.best_weights.update(encoder)
        self._on_validation(state, encoder.state_dict())
        return state.progress >= 1 or not self.recipe.patience or validations_since_best < self.recipe.patience

    def find_best_index(self, history: Sequence[dict[str, Any]]) -> int:
        """Return the index of the entry whose weights are kept. The earliest wins a tie."""
        if not self.monitor:
            return len(history) - 1
        return int(np.argmax([entry["knn"] if self.recipe.select == "knn" else -entry["edcp"] for entry in history]))
