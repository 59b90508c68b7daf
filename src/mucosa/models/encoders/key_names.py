"""Finds the backbone in a checkpoint, and renames the keys that timm's own filters do not know."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mucosa.models.checkpoint import StateDict

type _Rules = Sequence[tuple[str, str | Callable[[re.Match[str]], str]]]  # arguments of `re.sub`, applied in order

_TRAINING_RULES: _Rules = (
    (r"^blocks\.\d+\.(\d+)\.(?=norm1|norm2|attn|mlp|ls1|ls2)", r"blocks.\1."),  # DINOv2's block_chunks
    (r"^class_token$", "cls_token"),  # VISSL
    (r"^pos_embedding$", "pos_embed"),
)
_TRANSFORMER_RULES: _Rules = (
    (r"^embeddings\.patch_embeddings(\.projection)?\.", "patch_embed.proj."),
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^embeddings\.distillation_token", "dist_token"),
    (r"^embeddings\.norm\.", "patch_embed.norm."),
    (r"^embeddings\.", ""),
    (r"^(encoder\.|model\.)?layer\.", "blocks."),
    (r"^encoder\.relative_position_bias\.", "rel_pos_bias."),
    (r"^encoder\.layers\.", "layers."),
    (r"^layernorm\.", "norm."),
    (r"\.layernorm_before\.", ".norm1."),
    (r"\.layernorm_after\.", ".norm2."),
    (r"\.attention\.(output\.dense|o_proj)\.", ".attn.proj."),
    (r"\.attention\.(attention\.|self\.)?(relative_position_bias\.)?", ".attn."),
    (r"\.attn\.q_proj\.", ".attn.query."),
    (r"\.attn\.k_proj\.", ".attn.key."),
    (r"\.attn\.v_proj\.", ".attn.value."),
    (r"\.intermediate\.dense\.", ".mlp.fc1."),
    (r"\.output\.dense\.", ".mlp.fc2."),
    (r"\.mlp\.weights_in\.", ".mlp.w12."),
    (r"\.mlp\.weights_out\.", ".mlp.w3."),
    (r"\.layer_scale(\d)\.lambda1", r".ls\1.gamma"),
    (r"\.lambda_(\d)", r".gamma_\1"),
)
_DINOV3_RULES: _Rules = (
    (r"^register_tokens", "storage_tokens"),
    (r"\.mlp\.gate_proj\.", ".mlp.w1."),
    (r"\.mlp\.down_proj\.", ".mlp.fc2."),
)
_RESNET_RULES: _Rules = (
    (r"^embedder\.embedder\.convolution", "conv1"),
    (r"^embedder\.embedder\.normalization", "bn1"),
    (r"^encoder\.stages\.(\d)\.layers\.", lambda match: f"layer{int(match[1]) + 1}."),
    (r"\.layer\.(\d)\.convolution", lambda match: f".conv{int(match[1]) + 1}"),
    (r"\.layer\.(\d)\.normalization", lambda match: f".bn{int(match[1]) + 1}"),
    (r"\.shortcut\.convolution", ".downsample.0"),
    (r"\.shortcut\.normalization", ".downsample.1"),
)
_CONVNEXT_RULES: _Rules = (
    (r"^embeddings\.patch_embeddings", "downsample_layers.0.0"),
    (r"^embeddings\.layernorm", "downsample_layers.0.1"),
    (r"^encoder\.stages\.(\d)\.downsampling_layer", r"downsample_layers.\1"),
    (r"^encoder\.stages\.(\d)\.layers", r"stages.\1"),
    (r"\blayernorm\.", "norm."),
    (r"\.layer_scale_parameter", ".gamma"),
    (r"\.grn\.weight", ".grn.gamma"),
    (r"\.grn\.bias", ".grn.beta"),
)
# The first layer of a backbone, as its authors and timm name it.
_FIRST_KEYS = ("patch_embed.proj.weight", "patch_embed1.proj.weight", "downsample_layers.0.0.weight", "stem.0.weight")
# The same in the `transformers` library, whose keys are converted to the original authors'.
_TRANSFORMERS_FIRST_KEYS = (
    "embeddings.patch_embeddings.projection.weight",
    "embeddings.patch_embeddings.weight",
    "embedder.embedder.convolution.weight",
)


def extract_backbone(weights: StateDict, first_key: str) -> dict[str, Tensor]:
    """Return the backbone's tensors without their prefix, such as `module.backbone.`.

    Args:
        first_key: A key of the expected architecture's first layer, for families that are not listed here.
    """
    for key in _TRANSFORMERS_FIRST_KEYS:
        if backbone := _strip_prefix(weights, key):
            return _convert_transformers_keys(backbone)
    for key in (*_FIRST_KEYS, first_key):
        if backbone := _strip_prefix(weights, key):
            return _rename_keys(backbone, _TRAINING_RULES)
    return dict(weights)


def _strip_prefix(weights: StateDict, key: str) -> dict[str, Tensor]:
    """Return the tensors under the shallowest prefix of `key`, which is a teacher's if there is a choice."""
    prefixes = [name.removesuffix(key) for name in weights if name == key or name.endswith(f".{key}")]
    if not prefixes:
        return {}
    prefix = min(prefixes, key=lambda prefix: (prefix.count("."), "teacher" not in prefix))
    return {name.removeprefix(prefix): tensor for name, tensor in weights.items() if name.startswith(prefix)}


def _rename_keys(weights: StateDict, rules: _Rules) -> dict[str, Tensor]:
    renamed = {}
    for name, tensor in weights.items():
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        renamed[name] = tensor
    return renamed


def _convert_transformers_keys(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    if "embedder.embedder.convolution.weight" in weights:
        return _rename_keys(weights, _RESNET_RULES)
    if "embeddings.layernorm.weight" in weights:
        return _rename_keys(weights, _CONVNEXT_RULES)
    weights = _rename_keys(weights, _TRANSFORMER_RULES)
    is_beit = "blocks.0.gamma_1" in weights
    if "register_tokens" in weights and "pos_embed" not in weights:
        is_gated = "blocks.0.mlp.gate_proj.weight" in weights
        weights = _rename_keys(
            weights, [*_DINOV3_RULES, (r"\.mlp\.up_proj\.", ".mlp.w2." if is_gated else ".mlp.fc1.")]
        )
    for prefix in [name.removesuffix("query.weight") for name in weights if name.endswith(".attn.query.weight")]:
        matrices = [weights.pop(f"{prefix}{part}.weight") for part in ("query", "key", "value")]
        weights[f"{prefix}qkv.weight"] = torch.cat(matrices)
        zeros = matrices[0].new_zeros(len(matrices[0]))
        biases = [weights.pop(f"{prefix}{part}.bias", zeros) for part in ("query", "key", "value")]
        if is_beit:
            weights[f"{prefix}q_bias"], _, weights[f"{prefix}v_bias"] = biases
        else:
            weights[f"{prefix}qkv.bias"] = torch.cat(biases)
    return weights
