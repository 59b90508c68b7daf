"""The predictor's PyTorch backend."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from mucosa.artifacts.run_directory import RunDirectory
from mucosa.inference.postprocessing import RawOutputs
from mucosa.models.base import Features, MemberModel
from mucosa.models.builder import UserModule
from mucosa.models.device import DeviceConfig
from mucosa.models.loading import load_ensemble
from mucosa.models.trunk import Trunk
from mucosa.structures.findings import Image

# Maps uint8 pixels (batch, height, width, 3), on any device, to the trunk's output on the model's device.
type FeatureExtractor = Callable[[Tensor], Features]

_CPU_CHUNK_PIXELS = 150_000  # the features of about this many pixels fit in a processor's cache
_GPU_CHUNK_SIZE = 256
_CPU_BATCH_SIZE, _GPU_BATCH_SIZE = 8, 32


def build_feature_extractor(trunk: Trunk, device_config: DeviceConfig) -> FeatureExtractor:
    """Move `trunk` to the device for inference, and return a function that runs it."""
    device_config.move_module(trunk, frozen=True)

    @torch.no_grad()
    def extract_features(pixels: Tensor) -> Features:
        chunk_size = _GPU_CHUNK_SIZE
        if device_config.is_cpu and len(trunk.stages):
            chunk_size = max(4, _CPU_CHUNK_PIXELS // pixels.shape[1] ** 2)
        chunks = [trunk(chunk) for chunk in device_config.move_tensor(pixels).split(chunk_size)]
        if len(chunks) == 1:
            return chunks[0]
        return {name: torch.cat([chunk[name] for chunk in chunks]) for name in chunks[0]}

    return extract_features


class TorchBackend:
    worker_count = 1

    def __init__(
        self, extract_features: FeatureExtractor, members: Mapping[int, MemberModel], device_config: DeviceConfig
    ) -> None:
        self.extract_features, self.members, self.device_config = extract_features, members, device_config
        self.batch_size = _CPU_BATCH_SIZE if device_config.is_cpu else _GPU_BATCH_SIZE
        if any(member.output_type == "instances" for member in members.values()):
            self.batch_size = 1

    @torch.no_grad()
    def __call__(self, images: Sequence[Image], members: Sequence[int]) -> list[list[RawOutputs]]:
        features = self.extract_features(torch.from_numpy(np.stack(images)))
        with self.device_config.autocast():
            outputs = [self.members[index](features) for index in members]
        arrays = [{name: tensor.float().cpu().numpy() for name, tensor in output.items()} for output in outputs]
        return [
            [{name: array[row] for name, array in member_arrays.items()} for member_arrays in arrays]
            for row in range(len(images))
        ]


def load_backend(run: RunDirectory, device: str | None, module: UserModule | None = None) -> TorchBackend:
    device_config = DeviceConfig.detect(device, run.metadata.recipe["precision"])
    trunk, members = load_ensemble(run, module=module)
    device_config.log()
    for member in members.values():
        member.move_to(device_config, frozen=True)
    return TorchBackend(build_feature_extractor(trunk, device_config), members, device_config)
