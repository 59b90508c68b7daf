"""Selects the adapter for a timm architecture, without allocating its weights."""

from __future__ import annotations

from functools import cache
from typing import Any

import timm
import torch
from timm.models.beit import Beit
from timm.models.eva import Eva
from timm.models.hiera import Hiera
from timm.models.hieradet_sam2 import HieraDet
from timm.models.vision_transformer import VisionTransformer

from mucosa.errors import InputError
from mucosa.models.encoders.adapter import EncoderAdapter
from mucosa.models.encoders.beit import BeitAdapter
from mucosa.models.encoders.fallback import FallbackAdapter
from mucosa.models.encoders.hiera import HieraAdapter, Sam2HieraAdapter
from mucosa.models.encoders.hierarchical import HierarchicalAdapter
from mucosa.models.encoders.rope_vit import RopeViTAdapter
from mucosa.models.encoders.vit import ViTAdapter

_ADAPTERS: dict[type, type[EncoderAdapter]] = {
    VisionTransformer: ViTAdapter,
    Eva: RopeViTAdapter,
    Beit: BeitAdapter,
    Hiera: HieraAdapter,
    HieraDet: Sam2HieraAdapter,
}
# The modules of `timm.models` whose children are known to run in sequence. Others get a trial pass on shapes.
_SEQUENTIAL_FAMILIES = ["resnet", "convnext", "efficientnet", "mobilenetv3", "pvt_v2", "swin_transformer"]


@cache
def create_meta_model(architecture: str) -> Any:
    """Return the model with shapes but no data. It is shared, so callers must not modify it."""
    with torch.random.fork_rng([]), torch.device("meta"):
        return timm.create_model(architecture, num_classes=0).eval()


@cache
def select_adapter(architecture: str) -> type[EncoderAdapter]:
    model = create_meta_model(architecture)
    has_feature_info = bool(getattr(model, "feature_info", None))
    # With `rope_mixed`, every block has learned frequencies, which one module holds for all of them.
    if has_feature_info and not getattr(model, "rope_mixed", False):
        for model_class, adapter in _ADAPTERS.items():
            if isinstance(model, model_class):
                return adapter
        if timm.models.is_model_in_modules(architecture, _SEQUENTIAL_FAMILIES) or _is_sequential(model):
            return HierarchicalAdapter
    if has_feature_info and hasattr(model, "forward_intermediates"):
        return FallbackAdapter
    raise InputError(
        f"timm gives no access to the feature maps of {architecture}.\n"
        "Choose another encoder, or pass the network from Python as module=."
    )


def _is_sequential(meta_model: Any) -> bool:
    """Return whether the children, run in sequence, give the feature maps that `feature_info` describes."""
    try:
        adapter = HierarchicalAdapter(meta_model)
        x = torch.empty(1, *meta_model.pretrained_cfg["input_size"], device="meta")
        for stage, channel_count in zip(adapter.stages, adapter.out_channels, strict=True):
            x = stage(x)
            if x.ndim != 4 or x.shape[1] != channel_count:
                return False
    except Exception:  # modules that are called out of order fail in any way
        return False
    return len(adapter.stages) > 1
