"""Bootstrap your own latent (Grill et al., 2020)."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

from mucosa.recipes.schema import PretrainRecipe
from mucosa.training.distributed import DistributedContext
from mucosa.training.pretraining.base import SelfSupervisedMethod, build_projection_head, create_ema_copy
from mucosa.training.pretraining.network import TrainableEncoder
from mucosa.training.sync_batch_norm import convert_sync_batch_norm


def byol_loss(prediction: Tensor, target: Tensor) -> Tensor:
    """The mean squared error between L2-normalized vectors (equation 2)."""
    return (F.normalize(prediction.float()) - F.normalize(target.float())).square().sum(dim=1).mean()


class Byol(SelfSupervisedMethod):
    def __init__(
        self, encoder: TrainableEncoder, recipe: PretrainRecipe, distributed: DistributedContext, dataset_size: int
    ) -> None:
        super().__init__(encoder, recipe, distributed, dataset_size)
        convert_sync_batch_norm(encoder, distributed)
        self.projector = build_projection_head(encoder.width, recipe.hidden, recipe.output)
        self.predictor = build_projection_head(recipe.output, recipe.hidden, recipe.output)
        self.ema_encoder, self.ema_projector = create_ema_copy(encoder), create_ema_copy(self.projector)

    def forward(self, first_view: Tensor, second_view: Tensor, frame_positions: Tensor, progress: float) -> Tensor:
        self.update_ema([self.ema_encoder, self.ema_projector], [self.encoder, self.projector], progress)
        all_gather, views = self.distributed.all_gather, (first_view, second_view)
        with torch.no_grad():
            targets = [self.ema_projector(all_gather(self.ema_encoder(view))) for view in reversed(views)]
        predictions = [self.predictor(self.projector(all_gather(self.encoder(view)))) for view in views]
        return byol_loss(predictions[0], targets[0]) + byol_loss(predictions[1], targets[1])
