"""Reads a model directory from Hugging Face, as timm or the `transformers` library saves it."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import BaseModel, Field, PositiveFloat

from mucosa.errors import InputError
from mucosa.models.checkpoint import read_checkpoint
from mucosa.models.encoders.families import create_meta_model
from mucosa.models.encoders.recognition import infer_architecture
from mucosa.utils.io import read_json
from mucosa.utils.validation import validate_json

type _Mean = Annotated[tuple[float, ...], Field(min_length=3, max_length=3)]
type _Std = Annotated[tuple[PositiveFloat, ...], Field(min_length=3, max_length=3)]

_WEIGHTS_FILES = ("model.safetensors", "pytorch_model.bin")
_MODEL_TYPES = (
    *("beit", "convnext", "convnextv2", "deit", "dinov2", "dinov2_with_registers", "dinov3_vit"),
    *("resnet", "swin", "vit", "vit_mae", "vit_msn"),
)


class _TimmPretrainedConfig(BaseModel):
    tag: str | None = None
    mean: _Mean | None = None
    std: _Std | None = None


class _Config(BaseModel):
    """`config.json`. timm writes the first two fields, and `transformers` the others."""

    architecture: str | None = None
    pretrained_cfg: _TimmPretrainedConfig = _TimmPretrainedConfig()
    model_type: str | None = None
    num_attention_heads: int | None = None
    hidden_act: str | None = None
    downsample_in_bottleneck: bool = False
    downsample_in_first_stage: bool = False


class _PreprocessorConfig(BaseModel):
    do_rescale: bool = True
    rescale_factor: PositiveFloat = 1 / 255
    do_normalize: bool = True
    image_mean: _Mean | None = None
    image_std: _Std | None = None


class HubModel(NamedTuple):
    architecture: str
    pixel_statistics: tuple[tuple[float, ...], tuple[float, ...]] | None


def find_weights_file(directory: Path) -> Path | None:
    """Return the weights of a model directory, or None if `directory` is not one."""
    if not (directory / "config.json").is_file():
        return None
    return next((directory / name for name in _WEIGHTS_FILES if (directory / name).is_file()), None)


def read_hub_directory(directory: Path, architecture: str) -> HubModel:
    """Return the timm name, which is `architecture` unless that is empty, and the pixel statistics if stated."""
    config_file, weights_file = directory / "config.json", find_weights_file(directory)
    assert weights_file
    config = validate_json(_Config, read_json(config_file), config_file)
    if config.architecture:
        tag, mean, std = config.pretrained_cfg.tag, config.pretrained_cfg.mean, config.pretrained_cfg.std
        stored_name = f"{config.architecture}.{tag}" if tag else config.architecture
        return HubModel(architecture or stored_name, (mean, std) if mean and std else None)
    if config.model_type and config.model_type not in _MODEL_TYPES:
        raise InputError(
            f'{config_file} has model_type="{config.model_type}", which cannot be converted to a timm model.\n'
            f"Use one of {', '.join(_MODEL_TYPES)}, or pass the network from Python as module=."
        )
    if not architecture:
        # An inferred tag only selects pixel statistics, and would misname these weights in reports.
        architecture = infer_architecture(read_checkpoint(weights_file), weights_file).partition(".")[0]
    _check_config(config, architecture, config_file)
    return HubModel(architecture, _read_pixel_statistics(directory / "preprocessor_config.json"))


def _check_config(config: _Config, architecture: str, path: Path) -> None:
    """Compare the settings that change the features but no tensor's shape."""
    expected: dict[str, object] = {
        "hidden_act": "relu" if config.model_type == "resnet" else "silu" if "_plus_" in architecture else "gelu",
        "downsample_in_bottleneck": False,
        "downsample_in_first_stage": False,
    }
    if config.num_attention_heads:
        modules = create_meta_model(architecture).modules()
        expected["num_attention_heads"] = next((item.num_heads for item in modules if hasattr(item, "num_heads")), None)
    for key, expected_value in expected.items():
        if (value := getattr(config, key)) not in (None, expected_value):
            raise InputError(
                f"{path} has {key}={value}, but {architecture} has {expected_value}.\n"
                "Name a matching architecture as timm_name=directory, or pass the network from Python as module=."
            )


def _read_pixel_statistics(path: Path) -> tuple[tuple[float, ...], tuple[float, ...]] | None:
    if not path.is_file():
        return None
    config = validate_json(_PreprocessorConfig, read_json(path), path)
    mean, std = (config.image_mean, config.image_std) if config.do_normalize else ((0.0,) * 3, (1.0,) * 3)
    if not (mean and std):
        return None
    scale = 255 * (config.rescale_factor if config.do_rescale else 1)
    return tuple(round(value / scale, 8) for value in mean), tuple(round(value / scale, 8) for value in std)
