"""Downloads timm's weights, and loads a checkpoint into a timm model with a strict check."""

from __future__ import annotations

import inspect
import io
import math
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import timm
import torch
from timm.models import vision_transformer
from timm.models.beit import Beit
from torch import Tensor

from mucosa.errors import InputError
from mucosa.models.checkpoint import StateDict, read_checkpoint
from mucosa.models.encoders.key_names import extract_backbone

_MAX_TIMEOUT_S = 24 * 60 * 60
# Layers after the last feature map, which checkpoints may lack.
_UNUSED_LAYERS = ("head.", "norm.", "fc_norm.", "attn_pool.")
# Buffers that are counters, or that a model computes for itself.
_DERIVED_BUFFERS = ("num_batches_tracked", "relative_position_index", "relative_coords_table", "attn_mask", "k_bias")
_TOKENS = ("cls_token", "dist_token", "reg_token", "register_tokens", "storage_tokens")
_SHARED_BIAS_TABLE = "rel_pos_bias.relative_position_bias_table"


def download_weights(architecture: str) -> Path:
    """Return timm's weights from Hugging Face. If they are in the local cache, no request is made."""
    from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache

    config = timm.get_pretrained_cfg(architecture)
    if not config or not config.hf_hub_id:
        raise InputError(f"{architecture} has no pretrained weights.\nChoose another, or --set pretrained=false.")
    if isinstance(cached := try_to_load_from_cache(config.hf_hub_id, "model.safetensors"), str):
        return Path(cached)
    # These override the arguments of `hf_hub_download`, and the HTTP client overflows on a timeout of a month or more.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_S)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_TIMEOUT_S)
    try:
        return Path(hf_hub_download(config.hf_hub_id, "model.safetensors"))
    except Exception as error:  # every kind of network failure
        raise InputError(
            f"The weights of {architecture} cannot be downloaded ({type(error).__name__}: {error}).\n"
            f"Fetch huggingface.co/{config.hf_hub_id} on another machine, and give its directory to --encoder."
        ) from error


def load_encoder_weights(model: Any, path: Path) -> None:
    """Load the backbone in the checkpoint `path`, and raise unless it is complete and has nothing in excess."""
    expected = model.state_dict()
    weights = extract_backbone(read_checkpoint(path), next(iter(expected)))
    message = f"{path} does not fit {model.pretrained_cfg['architecture']}"
    remedy = "Name its architecture, as in --encoder timm_name=file."
    try:
        weights = _convert_to_timm(weights, model)
    except (RuntimeError, LookupError, ValueError, AttributeError, AssertionError) as error:
        raise InputError(f"{message} ({type(error).__name__}: {error}).\n{remedy}") from error
    if mismatches := _find_mismatches(weights, expected):
        raise InputError(f"{message}: {mismatches[0]}, and {len(mismatches) - 1} more tensors differ.\n{remedy}")
    loaded = {name: weights[name] for name, tensor in expected.items() if _has_shape(weights, name, tensor)}
    for name, tensor in loaded.items():
        if tensor.sum(dtype=torch.float32).isnan():
            raise InputError(f"In {path}, {name} contains NaN.\nUse a checkpoint from before training diverged.")
    with torch.no_grad():
        model.load_state_dict(expected | loaded)


def _convert_to_timm(weights: dict[str, Tensor], model: Any) -> dict[str, Tensor]:
    """Apply the family's `checkpoint_filter_fn`, which renames original keys and resamples position embeddings."""
    if isinstance(model, vision_transformer.VisionTransformer):
        _prepare_vit_weights(weights, model)
        return vision_transformer.checkpoint_filter_fn(weights, model, adapt_layer_scale=True)
    if isinstance(model, Beit) and _SHARED_BIAS_TABLE in weights:
        # BEiT pretrains one table for all blocks, and fine-tunes a copy in each.
        table = weights.pop(_SHARED_BIAS_TABLE)
        weights |= {f"blocks.{index}.attn.relative_position_bias_table": table for index in range(len(model.blocks))}
    filter_fn = getattr(inspect.getmodule(type(model)), "checkpoint_filter_fn", None)
    if filter_fn is None or not _find_mismatches(weights, model.state_dict()):
        return weights
    with redirect_stdout(io.StringIO()):  # some filters print each key that they skip
        return filter_fn(weights, model)


def _prepare_vit_weights(weights: dict[str, Tensor], model: Any) -> None:
    # timm takes `mask_token` as the sign of DINOv2's original names, but MAE has one too.
    weights.pop("mask_token", None)
    if "register_tokens" in weights or "blocks.0.mlp.w12.weight" in weights:
        weights["mask_token"] = torch.empty(0)
    elif model.no_embed_class and "pos_embed" in weights and "cls_token" in weights:
        positions = weights["pos_embed"]
        if math.isqrt(positions.shape[1] - 1) ** 2 == positions.shape[1] - 1:
            # This model has no position for the class token, so the two are stored as their sum.
            weights["cls_token"], weights["pos_embed"] = weights["cls_token"] + positions[:, :1], positions[:, 1:]


def _find_mismatches(weights: StateDict, expected: StateDict) -> list[str]:
    mismatches = []
    for name, tensor in expected.items():
        if not (
            _has_shape(weights, name, tensor) or name.startswith(_UNUSED_LAYERS) or name.endswith(_DERIVED_BUFFERS)
        ):
            problem = "is missing"
            if name in weights:
                problem = f"has shape {tuple(weights[name].shape)}, not {tuple(tensor.shape)}"
            mismatches.append(f"{name} {problem}")
    # A deeper network of the same family, or one with more tokens or layer scales, would otherwise load in part.
    stage_names = {
        name.split(".")[0] for name in expected if name.count(".") > 2 and not name.startswith(_UNUSED_LAYERS)
    }
    for name in weights:
        is_backbone = name.split(".")[0] in stage_names or name in _TOKENS
        if is_backbone and name not in expected and not name.endswith(_DERIVED_BUFFERS):
            mismatches.append(f"{name} is not part of that architecture")
    return mismatches


def _has_shape(weights: StateDict, name: str, expected: Tensor) -> bool:
    return name in weights and weights[name].shape == expected.shape
