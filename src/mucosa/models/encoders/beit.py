"""BEiT (Bao et al., 2022), whose blocks add a learned relative position bias to their attention."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from mucosa.models.encoders.adapter import get_grid_size, round_to_multiple
from mucosa.models.encoders.vit import ViTAdapter, ViTStem


class BeitBlock(nn.Module):
    """Looks the bias up for each input's grid, where timm's block accepts only the grid that it was built for."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.block, self.bias_table = block, block.attn.relative_position_bias_table
        self._max_offset = block.attn.window_size[0] - 1
        block.attn.relative_position_bias_table = block.attn.relative_position_index = None

    def no_weight_decay(self) -> set[str]:
        return {"bias_table"}

    def forward(self, tokens: Tensor) -> Tensor:
        grid_size, max_offset = get_grid_size(tokens, 1), self._max_offset
        coordinates = torch.arange(grid_size, device=tokens.device)
        offsets = (coordinates[:, None] - coordinates).clamp(-max_offset, max_offset) + max_offset
        index = offsets[:, None, :, None] * (2 * max_offset + 1) + offsets[None, :, None, :]
        # The table's last three rows are class token to patch, patch to class token, and class token to itself.
        row_count = len(self.bias_table)
        index = nn.functional.pad(index.reshape(grid_size**2, grid_size**2), (1, 0), value=row_count - 2)
        first_row = nn.functional.pad(torch.full_like(index[:1, 1:], row_count - 3), (1, 0), value=row_count - 1)
        bias = nn.functional.embedding(torch.cat([first_row, index]), self.bias_table)
        return self.block(tokens, shared_rel_pos_bias=bias.permute(2, 0, 1)[None].contiguous())


class BeitAdapter(ViTAdapter):
    @classmethod
    def get_model_options(cls, meta_model: Any, size: int | None) -> dict[str, Any]:
        return {"img_size": round_to_multiple(size, meta_model.patch_embed.patch_size[0])} if size else {}

    def create_stages(self, model: Any) -> list[nn.Module]:
        blocks = [BeitBlock(block) for block in model.blocks]
        model.patch_embed.img_size = None  # disables timm's check of the input size
        return [ViTStem(model, self.strides[0]), *blocks]
