"""Hiera (Ryali et al., 2023), and its variant in SAM 2."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from timm.layers.pos_embed import resample_abs_pos_embed_polyphase
from timm.models.hiera import Reroll, Unroll
from torch import Tensor, nn
from torch.nn import functional as F

from mucosa.models.encoders.adapter import EncoderAdapter, Stage, resize_to_multiple, round_to_multiple
from mucosa.models.encoders.hierarchical import create_channels_last_stages

_MASK_UNIT_SIZE = 32  # in pixels; attention windows and pooling need a whole number of these


class HieraStem(nn.Module):
    """The patch and position embeddings, for any square input."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.projection, self.pos_embed, self.pos_embed_win = (
            model.patch_embed.proj,
            model.pos_embed,
            model.pos_embed_win,
        )
        self._mask_unit_shape = model.mask_unit_size

    def forward(self, images: Tensor) -> Tensor:
        patches = self.projection(resize_to_multiple(images, _MASK_UNIT_SIZE))
        grid_shape = patches.shape[2:]
        if self.pos_embed_win is not None:
            positions = F.interpolate(self.pos_embed.float(), grid_shape, mode="bicubic", antialias=True)
            unit_count = grid_shape[0] // self._mask_unit_shape[0]
            return patches + (positions + self.pos_embed_win.tile(unit_count, unit_count)).to(patches.dtype)
        positions = self.pos_embed
        if positions.shape[1] != grid_shape[0] * grid_shape[1]:
            positions = resample_abs_pos_embed_polyphase(positions, grid_shape, self._mask_unit_shape)
        return patches + positions.mT.unflatten(2, grid_shape).to(patches.dtype)


class HieraBlocks(nn.Module):
    """Runs blocks on a feature map. They take tokens in the order of timm's `Unroll`, which depends on the size.

    Args:
        input_schedule: The pooling strides that remain before the blocks.
        output_schedule: Those that remain after them.
    """

    def __init__(self, blocks: Sequence[nn.Module], input_schedule: list[Any], output_schedule: list[Any]) -> None:
        super().__init__()
        self.blocks = nn.Sequential(*blocks)
        for module in self.modules():
            if getattr(module, "use_mask_unit_attn", False):
                module.fused_attn = False  # type: ignore[assignment]  # ONNX cannot fuse attention on five dimensions
        self._input_schedule, self._output_schedule = input_schedule, output_schedule

    def forward(self, feature_map: Tensor) -> Tensor:
        input_size = feature_map.shape[2]
        output_size = input_size // 2 ** (len(self._input_schedule) - len(self._output_schedule))
        unroll = Unroll((input_size, input_size), (1, 1), self._input_schedule)
        reroll = Reroll((output_size, output_size), (1, 1), self._output_schedule, stage_ends=[0], q_pool=0)
        tokens = self.blocks(unroll(feature_map.flatten(2).mT.contiguous()))
        return reroll(tokens, block_idx=0).permute(0, 3, 1, 2)


class HieraAdapter(EncoderAdapter):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        schedules = [model.unroll.schedule, *(model.reroll.schedule[end][0] for end in model.stage_ends)]
        first, *others = (
            HieraBlocks(blocks, *schedule_pair)
            for blocks, schedule_pair in zip(_group_blocks(model), pairwise(schedules), strict=True)
        )
        self.stages = [Stage(model, [HieraStem(model), first]), *others]

    @classmethod
    def get_model_options(cls, meta_model: Any, size: int | None) -> dict[str, Any]:
        return {"img_size": round_to_multiple(size, _MASK_UNIT_SIZE)} if size else {}


class Sam2HieraStem(nn.Module):
    """Takes over `model`, whose blocks it removes."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        model.blocks, model.head = nn.Sequential(), nn.Identity()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return self.model.forward_features(resize_to_multiple(images, _MASK_UNIT_SIZE))


class Sam2HieraAdapter(EncoderAdapter):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        groups = _group_blocks(model)
        groups[0].insert(0, Sam2HieraStem(model))
        self.stages = create_channels_last_stages(model, groups)


def _group_blocks(model: Any) -> list[list[nn.Module]]:
    return [list(model.blocks)[start + 1 : end + 1] for start, end in pairwise([-1, *model.stage_ends])]
