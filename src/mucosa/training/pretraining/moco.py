"""Momentum contrast, version 2 (He et al., 2020; Chen et al., 2020)."""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from mucosa.recipes.schema import PretrainRecipe
from mucosa.training.distributed import DistributedContext
from mucosa.training.pretraining.base import SelfSupervisedMethod, build_projection_head, create_ema_copy
from mucosa.training.pretraining.network import TrainableEncoder

_EMPTY_POSITION = -(2**40)  # far from every frame


def moco_loss(
    queries: Tensor, keys: Tensor, queue: Tensor, temperature: float, excluded_mask: Tensor | None = None
) -> Tensor:
    """InfoNCE (equation 1) against a queue of L2-normalized keys.

    Args:
        excluded_mask: (queries, queue), true for the entries that are not negatives of a query.
    """
    with torch.autocast(queries.device.type, enabled=False):
        queries = F.normalize(queries.float()) / temperature
        positives = (queries * F.normalize(keys.float())).sum(dim=1, keepdim=True)
        negatives = queries @ queue.T
        if excluded_mask is not None:
            negatives = negatives.masked_fill(excluded_mask, -torch.inf)
        return (torch.cat([positives, negatives], dim=1).logsumexp(dim=1) - positives[:, 0]).mean()


class Moco(SelfSupervisedMethod):
    """With split batch norm: a query and its key are in different splits, so batch statistics cannot match them."""

    queue: Tensor
    queue_positions: Tensor

    def __init__(
        self, encoder: TrainableEncoder, recipe: PretrainRecipe, distributed: DistributedContext, dataset_size: int
    ) -> None:
        super().__init__(encoder, recipe, distributed, dataset_size)
        self.projector = build_projection_head(encoder.width, recipe.hidden, recipe.output, batch_norm=False)
        self.ema_encoder, self.ema_projector = create_ema_copy(encoder), create_ema_copy(self.projector)
        has_batch_norm = any(isinstance(module, nn.BatchNorm2d) for module in encoder.modules())
        self.split_count = max(1, min(recipe.splits, recipe.batch // 2)) if has_batch_norm else 1
        queue_length = min(recipe.queue, dataset_size) if recipe.neighbourhood else recipe.queue
        self.register_buffer("queue", F.normalize(torch.randn(queue_length, recipe.output)))
        self.register_buffer("queue_positions", torch.full((queue_length,), _EMPTY_POSITION))

    def get_second_view_order(self) -> NDArray[np.intp]:
        return np.argsort(np.arange(self.recipe.batch) % self.split_count, kind="stable")

    def forward(self, first_view: Tensor, second_view: Tensor, frame_positions: Tensor, progress: float) -> Tensor:
        self.update_ema([self.ema_encoder, self.ema_projector], [self.encoder, self.projector], progress)
        with torch.no_grad():
            keys = self.ema_projector(self._encode_in_splits(self.ema_encoder, second_view))
            keys = keys[np.argsort(self.get_second_view_order())]
        queries = self.projector(self._encode_in_splits(self.encoder, first_view))
        excluded_mask = None
        if self.recipe.neighbourhood:
            excluded_mask = (frame_positions[:, None] - self.queue_positions).abs() <= self.recipe.neighbourhood
        loss = moco_loss(queries, keys, self.queue, self.recipe.temperature, excluded_mask)
        self.queue = torch.cat([F.normalize(keys.float()), self.queue])[: len(self.queue)]
        self.queue_positions = torch.cat([frame_positions, self.queue_positions])[: len(self.queue)]
        return loss

    def _encode_in_splits(self, encoder: TrainableEncoder, view: Tensor) -> Tensor:
        splits = view.tensor_split(max(1, self.split_count // self.distributed.world_size))
        return self.distributed.all_gather(torch.cat([encoder(split) for split in splits]))
