"""The interface that presents any timm model as a chain of stages, which splits into a frozen and a trainable part."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F


class EncoderAdapter:
    """Takes a timm model apart. The model must not be called afterwards, but its parameters are the stages' own.

    A stage maps one tensor to the next: a feature map (batch, channels, height, width), or tokens (batch,
    `prefix_token_count` + patches, channels) whose patches form a square grid. Stage 0 takes the normalized image.
    Runs store each stage's weights by its index, so the way that an adapter groups modules must not change.
    """

    def __init__(self, model: Any) -> None:
        feature_info = list(model.feature_info)
        self.architecture: str = model.pretrained_cfg["architecture"]
        self.out_channels: list[int] = [info["num_chs"] for info in feature_info]
        self.strides: list[int] = [info["reduction"] for info in feature_info]
        self.prefix_token_count = 0  # class, distillation and register tokens
        self.stages: list[nn.Module] = []

    @classmethod
    def get_model_options(cls, meta_model: Any, size: int | None) -> dict[str, Any]:
        """Return the arguments of `timm.create_model` for inputs of mostly `size`, or by default the native size."""
        return {}

    def get_stage_index(self, depth: float) -> int:
        """Return the index of the stage at `depth`, which is 0 for the first stage and 1 for the last."""
        return round(depth * (len(self.out_channels) - 1))

    def count_frozen_stages(self, tuned: float) -> int:
        """Return how many stages precede the last fraction `tuned`. Stage 0 is tuned only by `tuned=1`."""
        if tuned == 0:
            return len(self.out_channels)
        return 0 if tuned == 1 else len(self.out_channels) - max(self.get_stage_index(tuned), 1)

    def split_stages(self, tuned: float, last_index: int) -> tuple[list[nn.Module], list[nn.Module]]:
        """Return the frozen and the trainable stages, without those after `last_index`."""
        stages, frozen_count = self.stages[: last_index + 1], self.count_frozen_stages(tuned)
        return stages[:frozen_count], stages[frozen_count:]


class Stage(nn.Sequential):
    """Consecutive modules of `model`. Keeps what `model.no_weight_decay()` says about their parameters."""

    def __init__(self, model: Any, modules: Iterable[nn.Module]) -> None:
        super().__init__(*modules)
        names = model.no_weight_decay() if hasattr(model, "no_weight_decay") else ()
        parameters = {parameter for name, parameter in model.named_parameters() if name in names}
        self._no_decay_names = {name for name, parameter in self.named_parameters() if parameter in parameters}

    def no_weight_decay(self) -> set[str]:
        return self._no_decay_names


def to_feature_map(output: Tensor, prefix_token_count: int) -> Tensor:
    """Return a stage's output as (batch, channels, height, width)."""
    if output.ndim == 4:
        return output
    grid_size = get_grid_size(output, prefix_token_count)
    return output[:, prefix_token_count:].unflatten(1, (grid_size, grid_size)).permute(0, 3, 1, 2)


def get_grid_size(tokens: Tensor, prefix_token_count: int) -> int:
    return math.isqrt(tokens.shape[1] - prefix_token_count)


def round_to_multiple(size: int, multiple: int) -> int:
    return max(1, round(size / multiple)) * multiple


def resize_to_multiple(images: Tensor, multiple: int) -> Tensor:
    """Resize square images to the nearest side that `multiple` divides, so that the feature grid covers them."""
    size = round_to_multiple(images.shape[2], multiple)
    return images if size == images.shape[2] else F.interpolate(images, (size, size), mode="bilinear")
