"""Resolves the value of `--encoder` to a timm architecture, its weights and its pixel statistics."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import timm
from timm.data.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from mucosa.artifacts.migrations import read_versioned_json
from mucosa.artifacts.run_directory import is_unfinished
from mucosa.data.provenance import TrainingProvenance
from mucosa.errors import InputError
from mucosa.models.checkpoint import read_checkpoint
from mucosa.models.encoders.adapter import EncoderAdapter
from mucosa.models.encoders.families import create_meta_model, select_adapter
from mucosa.models.encoders.hub_directory import find_weights_file, read_hub_directory
from mucosa.models.encoders.loading import download_weights, load_encoder_weights
from mucosa.models.encoders.recognition import infer_architecture
from mucosa.utils.hashing import compute_digest
from mucosa.utils.progress import log_message

type PixelStatistics = tuple[tuple[float, ...], tuple[float, ...]]  # RGB mean and std, for pixels from 0 to 1

_CHECKPOINT_SUFFIXES = (".safetensors", ".pth", ".pt", ".ckpt", ".bin", ".tar", ".torch")
_PLAIN_VIT = re.compile(r"vit_[a-z]+_patch\d+_\d+")


@dataclass(frozen=True)
class EncoderSpec:
    architecture: str  # a timm name
    source: Path | None = None  # a file of weights; without one, timm's own or random ones
    pretrained: bool = False
    provenance: TrainingProvenance = field(default_factory=TrainingProvenance)
    pixel_statistics: PixelStatistics | None = None  # if they are not timm's for `architecture`

    @classmethod
    def resolve(cls, name: str, pretrained: bool = True) -> EncoderSpec:
        """Resolve a timm name, a pretraining run, a Hugging Face directory, a checkpoint, or `timm_name=path`."""
        architecture, location = "", name
        if "=" in name and not Path(name).exists():
            architecture, _, location = name.partition("=")
            _check_architecture(architecture)
        path = Path(location).expanduser()
        if (path / "encoder.json").is_file() or _is_pretraining_weights(path):
            return cls._from_pretraining_run(path if path.is_dir() else path.parent)
        directory = path if path.is_dir() else path.parent
        weights_file = find_weights_file(directory) if path.exists() else None
        if weights_file and path in (directory, weights_file):
            architecture, statistics = read_hub_directory(directory, architecture)
            spec = cls(_check_architecture(architecture), weights_file)
            return spec._with_statistics(statistics) if statistics else spec._with_assumed_statistics()
        if path.is_dir() and is_unfinished(path):
            raise InputError(f"{path} is not a finished pretraining run.\nRun `mucosa pretrain` again, to continue it.")
        if path.is_file():
            return cls(architecture or infer_architecture(read_checkpoint(path), path), path)._with_assumed_statistics()
        if path.suffix in _CHECKPOINT_SUFFIXES or architecture or len(path.parts) > 1:
            raise InputError(
                f"{path} holds no encoder.\nName a timm model, a pretraining run, a checkpoint file, or a directory "
                "with config.json and model.safetensors."
            )
        return cls(_check_architecture(name), pretrained=pretrained)

    @classmethod
    def _from_pretraining_run(cls, directory: Path) -> EncoderSpec:
        metadata = read_versioned_json(directory / "encoder.json")
        architecture = _check_architecture(metadata["architecture"])
        spec = cls(architecture, directory / "encoder.safetensors", provenance=TrainingProvenance.read(directory))
        return spec._with_statistics(metadata["pixel_statistics"]) if metadata.get("pixel_statistics") else spec

    def _with_statistics(self, mean_and_std: Any) -> Self:
        mean, std = (tuple(values) for values in mean_and_std)
        config = create_meta_model(self.architecture).pretrained_cfg
        is_default = (mean, std) == (tuple(config["mean"]), tuple(config["std"]))
        return self if is_default else replace(self, pixel_statistics=(mean, std))

    def _with_assumed_statistics(self) -> Self:
        """A checkpoint does not record its pixel statistics, so report any that are not ImageNet's usual ones."""
        config = create_meta_model(self.architecture).pretrained_cfg
        mean, std = tuple(config["mean"]), tuple(config["std"])
        if (mean, std) == (IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD):
            return self
        # timm's default weights for these are Google's, with 0.5. DINO, MAE, MoCo and DeiT use ImageNet's statistics.
        if _PLAIN_VIT.fullmatch(self.architecture):
            mean, std = IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
        log_message(
            f"Note: pixels for {self.name} are normalized with mean={mean} and std={std}. For those of other timm "
            "weights, name their tag, as in --encoder vit_small_patch16_224.augreg_in21k=FILE."
        )
        return self._with_statistics((mean, std))

    @property
    def name(self) -> str:
        """The name for reports, without the path of any directory on the user's machine."""
        if self.source is None:
            return self.architecture
        has_generic_name = self.source.stem in ("encoder", "model", "pytorch_model")
        origin = self.source.parent.resolve() if has_generic_name else self.source
        return f"{self.architecture} from {origin.name}"

    @property
    def native_size(self) -> int:
        return int(create_meta_model(self.architecture).pretrained_cfg["input_size"][-1])

    def compute_identity(self) -> str:
        """Return a string that changes if the weights or the pixel statistics do."""
        parts = [self.architecture]
        if self.source:
            parts.append(compute_digest(self.source.read_bytes()))
        if self.pixel_statistics:
            parts.append(str(self.pixel_statistics))
        return " ".join(parts)

    def build(self, size: int, *, keep_positions: bool = False) -> Any:
        """Return the timm model without a classifier.

        Args:
            size: The input size that position embeddings are resampled for.
            keep_positions: Keep them at their native size instead, and resample them in each forward pass.
        """
        adapter, meta_model = select_adapter(self.architecture), create_meta_model(self.architecture)
        options = adapter.get_model_options(meta_model, None if keep_positions else size)
        model: Any = timm.create_model(self.architecture, num_classes=0, **options)
        if self.pixel_statistics:
            mean, std = self.pixel_statistics
            model.pretrained_cfg = model.pretrained_cfg | {"mean": mean, "std": std}
        if source := self.source or (self.pretrained and download_weights(self.architecture)):
            load_encoder_weights(model, source)
        return model

    def create_adapter(self, model: Any) -> EncoderAdapter:
        """Take apart a model that `build` returned."""
        return select_adapter(self.architecture)(model)


def _is_pretraining_weights(path: Path) -> bool:
    return path.name == "encoder.safetensors" and path.with_suffix(".json").is_file()


def _check_architecture(name: str) -> str:
    if ":" in name or not timm.is_model(name):
        raise InputError(f"timm has no model {name}.\nName one such as resnet50, or a pretraining run or checkpoint.")
    try:
        timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        raise InputError(f"timm has no weights {name}.\nLeave out the part after the dot.") from error
    return name
