"""The frozen part of an encoder, which is stored and run once for all members."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mucosa.models.base import Features
from mucosa.models.encoders.adapter import to_feature_map
from mucosa.models.heads import DETAIL_SCALE

HIDDEN_STATE = "hidden_state"  # the key of the input to the trainable stages


def select_rows(features: Features, rows: Tensor) -> Features:
    """Select frames of a batch. Feature maps are indexed in channels-last order, which copies ten times faster."""
    return {
        name: x.permute(0, 2, 3, 1).index_select(0, rows).permute(0, 3, 1, 2)
        if x.ndim == 4
        else x.index_select(0, rows)
        for name, x in features.items()
    }


class Normalize(nn.Module):
    """Maps uint8 (batch, height, width, 3) to normalized (batch, 3, height, width) in channels-last order."""

    mean: Tensor
    std: Tensor

    def __init__(self, pretrained_cfg: Mapping[str, Any]) -> None:
        super().__init__()
        for name in ("mean", "std"):
            self.register_buffer(name, 255 * torch.tensor(pretrained_cfg[name], dtype=torch.float32))

    def forward(self, pixels: Tensor) -> Tensor:
        # Whole rows at a time, since arithmetic along an axis of length 3 is not vectorized.
        width = pixels.shape[2]
        rows = (pixels.flatten(2).to(self.mean.dtype) - self.mean.repeat(width)) / self.std.repeat(width)
        return rows.unflatten(2, (width, 3)).permute(0, 3, 1, 2)


@dataclass(frozen=True)
class FeatureSelector:
    """Runs stages, and collects the feature maps of those in `stage_indices`."""

    stage_indices: tuple[int, ...] = ()
    prefix_token_count: int = 0
    standardize: bool = False  # over the channels of each position

    def run_stages(self, stages: Iterable[nn.Module], first_index: int, x: Tensor) -> tuple[Tensor, Features]:
        """Return the last stage's output, and the selected feature maps by stage index."""
        features, index = {}, first_index
        for stage in stages:
            outputs = stage(x)  # a list, if one module runs all stages
            for x in outputs if isinstance(outputs, list) else [outputs]:
                if index in self.stage_indices:
                    features[str(index)] = self._to_feature_map(x)
                index += 1
        return x, features

    def _to_feature_map(self, output: Tensor) -> Tensor:
        feature_map = to_feature_map(output, self.prefix_token_count)
        if not self.standardize:
            return feature_map
        return F.layer_norm(feature_map.permute(0, 2, 3, 1), feature_map.shape[1:2]).permute(0, 3, 1, 2)


class Trunk(nn.Module):
    """Normalization and the frozen stages.

    Args:
        returns_hidden_state: Whether trainable stages follow.
        detail_stride: The stride of the finest selected feature map, if the head also takes the image.
    """

    def __init__(
        self,
        normalize: Normalize,
        stages: Sequence[nn.Module],
        selector: FeatureSelector | None = None,
        returns_hidden_state: bool = True,
        detail_stride: int | None = None,
    ) -> None:
        super().__init__()
        self.normalise, self.stages = normalize, nn.ModuleList(stages)  # both names are stored
        self.selector = selector or FeatureSelector()
        self.returns_hidden_state, self.detail_stride = returns_hidden_state, detail_stride

    def forward(self, pixels: Tensor) -> Features:
        """Take uint8 (batch, height, width, 3)."""
        image = self.normalise(pixels)
        hidden_state, features = self.selector.run_stages(self.stages, 0, image)
        if self.returns_hidden_state:
            features[HIDDEN_STATE] = hidden_state
        if self.detail_stride:
            size = DETAIL_SCALE * -(-image.shape[2] // self.detail_stride)
            features["image"] = F.interpolate(image, (size, size), mode="bilinear")
        return features


class PixelTrunk(Trunk):
    """Passes the pixels through, for members that share no weights and normalize their own input."""

    def forward(self, pixels: Tensor) -> Features:
        return {"pixels": pixels}
