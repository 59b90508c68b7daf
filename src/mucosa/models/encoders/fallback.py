"""Encoders that cannot be taken apart. They run whole, so they are either all frozen or all tuned."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from mucosa.errors import InputError
from mucosa.models.encoders.adapter import EncoderAdapter


class WholeEncoder(nn.Module):
    """Returns the feature maps of the first `stage_count` stages."""

    def __init__(self, model: Any, stage_count: int) -> None:
        super().__init__()
        self.model, self._indices = model, list(range(stage_count))

    def forward(self, images: Tensor) -> list[Tensor]:
        return self.model.forward_intermediates(images.contiguous(), indices=self._indices, intermediates_only=True)


class FallbackAdapter(EncoderAdapter):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._model = model

    def split_stages(self, tuned: float, last_index: int) -> tuple[list[nn.Module], list[nn.Module]]:
        if 0 < tuned < 1:
            raise InputError(
                f"{self.architecture} cannot be split into frozen and tuned stages, as tuned={tuned:g} requires.\n"
                "Use --set tuned=0 or --set tuned=1, or another encoder."
            )
        stages: list[nn.Module] = [WholeEncoder(self._model, last_index + 1)]
        return ([], stages) if tuned else (stages, [])
