"""An encoder split for pretraining: a frozen trunk that all views and networks share, and the trainable stages."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mucosa.models.checkpoint import StateDict, fork_seeded_rng
from mucosa.models.encoders.adapter import to_feature_map
from mucosa.models.encoders.spec import EncoderSpec
from mucosa.models.trial import run_trial
from mucosa.models.trunk import HIDDEN_STATE, FeatureSelector, Normalize, Trunk
from mucosa.recipes.schema import PretrainRecipe


class TrainableEncoder(nn.Module):
    def __init__(self, stages: Sequence[nn.Module], prefix_token_count: int, width: int) -> None:
        super().__init__()
        self.stages, self.prefix_token_count, self.width = nn.Sequential(*stages), prefix_token_count, width

    def compute_feature_map(self, hidden_state: Tensor) -> Tensor:
        """Return (batch, height, width, channels). Tokens are standardized, as they are for a member's head."""
        output, _ = FeatureSelector().run_stages(self.stages, 0, hidden_state)
        feature_map = to_feature_map(output, self.prefix_token_count).permute(0, 2, 3, 1)
        return F.layer_norm(feature_map, (self.width,)) if output.ndim == 3 else feature_map

    def forward(self, hidden_state: Tensor) -> Tensor:
        return self.compute_feature_map(hidden_state).mean(dim=(1, 2), dtype=torch.float32)


def split_encoder(encoder: EncoderSpec, recipe: PretrainRecipe, seed: int) -> tuple[Trunk, TrainableEncoder, StateDict]:
    """Return the trunk, the trainable stages, and a state dict under timm's names that shares their memory."""
    with fork_seeded_rng([seed]):
        model = encoder.build(recipe.size, keep_positions=True)  # later training may use any size
    weights = model.state_dict()
    adapter = encoder.create_adapter(model)
    frozen_stages, trainable_stages = adapter.split_stages(recipe.tuned, adapter.get_stage_index(1))
    trainable = TrainableEncoder(trainable_stages, adapter.prefix_token_count, adapter.out_channels[-1])
    return Trunk(Normalize(model.pretrained_cfg), frozen_stages), trainable, weights


def merge_encoder_weights(
    encoder: EncoderSpec, recipe: PretrainRecipe, seed: int, tuned_weights: StateDict
) -> StateDict:
    """Return the initial weights under timm's names, with those of the trainable stages replaced."""
    _, trainable, weights = split_encoder(encoder, recipe, seed)
    trainable.load_state_dict(tuned_weights)
    return weights


def check_encoder(encoder: EncoderSpec, recipe: PretrainRecipe, seed: int) -> None:
    """Raise if the encoder cannot be pretrained with `recipe`. Nothing has been written yet."""
    trunk, trainable, _ = split_encoder(encoder, recipe, seed)
    trunk.eval()
    trainable.eval()

    def forward(pixels: Tensor) -> dict[str, Tensor]:
        return {"embedding": trainable(trunk(pixels)[HIDDEN_STATE])}

    native_size = encoder.native_size
    remedy = f"Use --set size={native_size} --set monitor_size=none for its native size, or choose another encoder."
    for setting, size in {"size": recipe.size, "monitor_size": recipe.monitor_size}.items():
        if size:
            run_trial(forward, (1, size, size), f"{encoder.name} cannot run at {setting}={size}", remedy)
