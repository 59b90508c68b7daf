"""Vision transformers with rotary position embeddings (RoPE), such as EVA-02 and DINOv3."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from mucosa.models.encoders.adapter import get_grid_size, round_to_multiple
from mucosa.models.encoders.vit import ViTAdapter, ViTStem


class _RopeCache:
    """The embedding for each grid size. It is not a module, so its frequencies are never cast to bf16."""

    def __init__(self, rope: Any, prefix_token_count: int) -> None:
        self._rope, self._prefix_token_count = rope.eval(), prefix_token_count
        self._embeddings: dict[tuple[int, torch.device], Tensor] = {}

    def get_embedding(self, tokens: Tensor) -> Tensor:
        key = grid_size, device = get_grid_size(tokens, self._prefix_token_count), tokens.device
        if key not in self._embeddings:
            with torch.autocast("cpu", enabled=False):
                self._embeddings[key] = self._rope.get_embed(shape=(grid_size, grid_size)).to(device)
        return self._embeddings[key]


class RopeBlock(nn.Module):
    def __init__(self, block: nn.Module, rope_cache: _RopeCache | None) -> None:
        super().__init__()
        self.block, self._rope_cache = block, rope_cache

    def forward(self, tokens: Tensor) -> Tensor:
        return self.block(tokens, rope=self._rope_cache.get_embedding(tokens) if self._rope_cache else None)


class RopeViTAdapter(ViTAdapter):
    @classmethod
    def get_model_options(cls, meta_model: Any, size: int | None) -> dict[str, Any]:
        patch_size = meta_model.patch_embed.patch_size[0]
        return super().get_model_options(meta_model, size and round_to_multiple(size, patch_size))

    def create_stages(self, model: Any) -> list[nn.Module]:
        rope_cache = None if model.rope is None else _RopeCache(model.rope, self.prefix_token_count)
        blocks = [RopeBlock(block, rope_cache) for block in model.blocks]
        model.rope = None
        return [ViTStem(model, self.strides[0]), *blocks]
