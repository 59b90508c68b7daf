"""Barlow Twins (Zbontar et al., 2021)."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

from mucosa.recipes.schema import PretrainRecipe
from mucosa.training.distributed import DistributedContext
from mucosa.training.pretraining.base import SelfSupervisedMethod, build_projection_head
from mucosa.training.pretraining.network import TrainableEncoder
from mucosa.training.sync_batch_norm import convert_sync_batch_norm


def barlow_twins_loss(first: Tensor, second: Tensor, off_diagonal: float = 5e-3) -> Tensor:
    """The distance of the cross-correlation matrix from the identity (equation 1).

    The matrix, up to 8192 squared, is never formed: the sum of its squares equals the inner product of the two views'
    Gram matrices, whose side is only the batch size.
    """
    with torch.autocast(first.device.type, enabled=False):
        a, b = (F.batch_norm(view.float(), None, None, training=True) for view in (first, second))
        diagonal = (a * b).mean(dim=0)
        sum_of_squares = ((a @ a.T) * (b @ b.T)).sum() / len(a) ** 2
        return (diagonal - 1).square().sum() + off_diagonal * (sum_of_squares - diagonal.square().sum())


class BarlowTwins(SelfSupervisedMethod):
    def __init__(
        self, encoder: TrainableEncoder, recipe: PretrainRecipe, distributed: DistributedContext, dataset_size: int
    ) -> None:
        super().__init__(encoder, recipe, distributed, dataset_size)
        convert_sync_batch_norm(encoder, distributed)
        self.projector = build_projection_head(encoder.width, recipe.hidden, recipe.hidden, recipe.output)

    def forward(self, first_view: Tensor, second_view: Tensor, frame_positions: Tensor, progress: float) -> Tensor:
        all_gather = self.distributed.all_gather
        first, second = (self.projector(all_gather(self.encoder(view))) for view in (first_view, second_view))
        return barlow_twins_loss(first, second, self.recipe.off_diagonal)
