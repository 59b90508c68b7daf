"""The interface of a self-supervised method, and the parts that the methods share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from copy import deepcopy
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from mucosa.recipes.schema import PretrainRecipe
from mucosa.training.distributed import DistributedContext
from mucosa.training.pretraining.network import TrainableEncoder
from mucosa.training.schedules import cosine_schedule

# Checkpoints store these attributes of a method under other names.
_STORED_NAMES = {
    "encoder": "tail",
    "projector": "project",
    "predictor": "predict",
    "ema_encoder": "target_tail",
    "ema_projector": "target_project",
    "queue_positions": "queue_places",
}


class SelfSupervisedMethod(nn.Module, ABC):
    """Heads and a loss on an encoder. Every rank runs the heads on the whole batch, so their statistics span it."""

    def __init__(
        self, encoder: TrainableEncoder, recipe: PretrainRecipe, distributed: DistributedContext, dataset_size: int
    ) -> None:
        super().__init__()
        self.encoder, self.recipe, self.distributed = encoder, recipe, distributed
        self.register_state_dict_post_hook(_use_stored_names)
        self.register_load_state_dict_pre_hook(_use_attribute_names)

    def get_second_view_order(self) -> NDArray[np.intp]:
        """Return the order of the rows in a batch's second view."""
        return np.arange(self.recipe.batch)

    @abstractmethod
    def forward(self, first_view: Tensor, second_view: Tensor, frame_positions: Tensor, progress: float) -> Tensor:
        """Return the loss of the whole batch, given the trunk's output for this rank's rows of the two views.

        Args:
            frame_positions: Each frame's index in the data set, offset so that different sequences lie far apart.
        """

    def update_ema(self, ema_modules: Sequence[nn.Module], modules: Sequence[nn.Module], progress: float) -> None:
        """Update the exponential moving average of the parameters of `modules`."""
        averages, parameters = (
            [parameter.data for module in group for parameter in module.parameters()]
            for group in (ema_modules, modules)
        )
        torch._foreach_lerp_(averages, parameters, 1 - cosine_schedule(progress, *self.recipe.momentum))


def create_ema_copy[M: nn.Module](module: M) -> M:
    return deepcopy(module).requires_grad_(False)


def build_projection_head(*widths: int, batch_norm: bool = True) -> nn.Sequential:
    """Build linear layers of `widths`, with ReLU and optional batch norm between them."""
    layers: list[nn.Module] = []
    for in_features, out_features in pairwise(widths[:-1]):
        layers.append(nn.Linear(in_features, out_features, bias=not batch_norm))
        if batch_norm:
            layers.append(nn.BatchNorm1d(out_features))
        layers.append(nn.ReLU())
    return nn.Sequential(*layers, nn.Linear(widths[-2], widths[-1]))


def _use_stored_names(module: nn.Module, state_dict: dict[str, Tensor], prefix: str, *_: object) -> None:
    _rename_keys(state_dict, prefix, _STORED_NAMES)


def _use_attribute_names(module: nn.Module, state_dict: dict[str, Tensor], prefix: str, *_: object) -> None:
    _rename_keys(state_dict, prefix, {stored: name for name, stored in _STORED_NAMES.items()})


def _rename_keys(state_dict: dict[str, Tensor], prefix: str, new_names: Mapping[str, str]) -> None:
    for key in [key for key in state_dict if key.startswith(prefix)]:
        name, dot, rest = key.removeprefix(prefix).partition(".")
        state_dict[prefix + new_names.get(name, name) + dot + rest] = state_dict.pop(key)
