"""Encoders that are a plain sequence of modules: ResNet, ConvNeXt, EfficientNet, MobileNet, PVTv2, Swin and others."""

from __future__ import annotations

import inspect
from typing import Any

from torch import Tensor, nn

from mucosa.models.encoders.adapter import EncoderAdapter, Stage


class Permute(nn.Module):
    def __init__(self, *dimensions: int) -> None:
        super().__init__()
        self.dimensions = dimensions

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(self.dimensions)


def create_channels_last_stages(model: Any, groups: list[list[nn.Module]]) -> list[nn.Module]:
    """Return a stage for each group of modules that work on (batch, height, width, channels)."""
    first_group, *other_groups = ([*group, Permute(0, 3, 1, 2)] for group in groups)
    return [Stage(model, first_group), *(Stage(model, [Permute(0, 2, 3, 1), *group]) for group in other_groups)]


def group_modules(model: Any) -> list[list[nn.Module]]:
    """Group the children of `model`, in the order of their registration, up to each module in `feature_info`."""
    end_names = {info["module"] for info in model.feature_info}
    groups: list[list[nn.Module]] = [[]]
    for child_name, child in model.named_children():
        modules = {child_name: child}
        if any(name.startswith(f"{child_name}.") for name in end_names):
            modules = {f"{child_name}.{name}": module for name, module in child.named_children()}
        for name, module in modules.items():
            groups[-1].append(module)
            if name in end_names:
                groups.append([])
    return groups[:-1]


class HierarchicalAdapter(EncoderAdapter):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        groups = group_modules(model)
        if getattr(model, "output_fmt", "NCHW") == "NHWC":
            self.stages = create_channels_last_stages(model, groups)
        else:
            self.stages = [Stage(model, group) for group in groups]

    @classmethod
    def get_model_options(cls, meta_model: Any, size: int | None) -> dict[str, Any]:
        # Swin then keeps its pretrained window size, and pads other input sizes to whole windows.
        has_strict_size = "strict_img_size" in inspect.signature(type(meta_model)).parameters
        return {"strict_img_size": False} if has_strict_size else {}
