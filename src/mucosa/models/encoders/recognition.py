"""Infers a checkpoint's timm architecture from its keys and shapes. Loading then checks every tensor."""

from __future__ import annotations

import math
from pathlib import Path

import timm

from mucosa.errors import InputError
from mucosa.models.checkpoint import StateDict
from mucosa.models.encoders.key_names import extract_backbone

_VIT_SIZES = {192: "tiny", 384: "small", 768: "base", 1024: "large", 1280: "huge", 1536: "giant"}
# By the width of the first stage and the number of blocks in the third.
_CONVNEXT_SIZES = {(40, 6): "atto", (48, 6): "femto", (64, 6): "pico", (80, 8): "nano", (96, 9): "tiny"} | {
    (96, 27): "small",
    (128, 27): "base",
    (192, 27): "large",
    (256, 27): "xlarge",
}
_SWIN_SIZES = {(96, 6): "tiny", (96, 18): "small", (128, 18): "base", (192, 18): "large"}
# By the shape of a block's first convolution, and the number of blocks in the third stage.
_RESNETS = {
    ((64, 64, 3, 3), 2): "resnet18",
    ((64, 64, 3, 3), 6): "resnet34",
    ((64, 64, 1, 1), 6): "resnet50",
    ((64, 64, 1, 1), 23): "resnet101",
    ((64, 64, 1, 1), 36): "resnet152",
}


def infer_architecture(checkpoint: StateDict, path: Path) -> str:
    weights = extract_backbone(checkpoint, "conv1.weight")
    name = None
    if "cls_token" in weights and "patch_embed.proj.weight" in weights:
        name = _infer_vit(weights)
    elif (table := weights.get("layers.0.blocks.0.attn.relative_position_bias_table")) is not None:
        size = _SWIN_SIZES.get((32 * table.shape[1], _count_blocks(weights, "layers.2.blocks.")))
        window_size = (math.isqrt(len(table)) + 1) // 2
        name = f"swin_{size}_patch4_window{window_size}_{32 * window_size}"
    elif (stem := weights.get("downsample_layers.0.0.weight", weights.get("stem.0.weight"))) is not None:
        block_count = _count_blocks(weights, "stages.2.blocks.") or _count_blocks(weights, "stages.2.")
        family = "convnextv2" if any(".grn." in key for key in weights) else "convnext"
        name = f"{family}_{_CONVNEXT_SIZES.get((len(stem), block_count))}"
    elif (convolution := weights.get("layer1.0.conv1.weight")) is not None:
        name = _RESNETS.get((tuple(convolution.shape), _count_blocks(weights, "layer3.")))  # type: ignore[arg-type]
    if name is None or not timm.is_model(name):
        raise InputError(f"The architecture of {path} is not recognized.\nName it, as in --encoder pvt_v2_b2={path}.")
    return name


def _infer_vit(weights: StateDict) -> str:
    projection = weights["patch_embed.proj.weight"]
    size, patch = _VIT_SIZES.get(len(projection)), f"patch{projection.shape[-1]}"
    has_registers = bool(weights.keys() & {"reg_token", "register_tokens", "storage_tokens"})
    if has_registers and "pos_embed" not in weights:
        is_gated = weights.keys() & {"blocks.0.mlp.w1.weight", "blocks.0.mlp.fc1_g.weight"}
        has_bias = weights.keys() & {"blocks.0.attn.qkv.bias", "blocks.0.attn.q_bias"}
        return f"vit_{size}{'_plus' if is_gated else ''}_{patch}_dinov3{'_qkvb' if has_bias else ''}"
    if any(key.endswith("relative_position_bias_table") for key in weights):
        return f"beit_{size}_{patch}_224"
    if "dist_token" in weights:
        return f"deit_{size}_distilled_{patch}_224"
    if weights.keys() & {"blocks.0.ls1.gamma", "blocks.0.gamma_1"}:
        if patch == "patch16" and not has_registers:
            return f"deit3_{size}_patch16_224"  # also the architecture of a DINOv2 with this patch size
        return f"vit_{size}_{patch}{'_reg4' if has_registers else ''}_dinov2"
    # These tags carry ImageNet's pixel statistics, which DINO and MAE use.
    name = f"vit_{size}_{patch}_224"
    return next((f"{name}.{tag}" for tag in ("dino", "mae") if f"{name}.{tag}" in timm.list_pretrained()), name)


def _count_blocks(weights: StateDict, prefix: str) -> int:
    return len({key.removeprefix(prefix).split(".")[0] for key in weights if key.startswith(prefix)})
