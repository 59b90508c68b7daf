"""Exports a run to ONNX with its weights unchanged."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from mucosa.artifacts.model_metadata import ModelMetadata
from mucosa.artifacts.run_directory import RunDirectory
from mucosa.data.dataset import Frame
from mucosa.data.preprocessing import preprocess_image
from mucosa.data.provenance import TrainingProvenance
from mucosa.data.synthetic import CENTRE_TINTS, render_scene
from mucosa.data.unlabelled_dataset import iterate_source_frames
from mucosa.errors import InputError
from mucosa.exporting.onnx_graph import write_graph
from mucosa.exporting.verification import check_outputs_match, measure_latency_ms
from mucosa.inference.onnx_backend import OnnxBackend, load_onnx_predictor
from mucosa.models.base import MemberModel
from mucosa.models.builder import UserModule
from mucosa.models.device import DeviceConfig
from mucosa.models.loading import load_ensemble
from mucosa.models.torch_backend import TorchBackend, build_feature_extractor
from mucosa.models.trunk import Trunk
from mucosa.structures.findings import Image

_VERIFICATION_FRAME_COUNT = 8


def write_verified_graph(
    path: Path, trunk: Trunk, members: Sequence[MemberModel], metadata: ModelMetadata, images: Sequence[Image]
) -> float:
    """Write the graph, and return its largest difference from the networks in fp32 on `images`."""
    write_graph(path, trunk, members, metadata.preprocessing.size)
    device_config = DeviceConfig.detect("cpu", "fp32")
    original = TorchBackend(build_feature_extractor(trunk, device_config), dict(enumerate(members)), device_config)
    inputs = [preprocess_image(image, metadata.preprocessing)[0] for image in images[:_VERIFICATION_FRAME_COUNT]]
    return check_outputs_match(original, OnnxBackend(path, "cpu"), inputs, len(members))


class RunExporter:
    """The constructor raises if `source` cannot be exported, before anything is written."""

    def __init__(self, source: RunDirectory, module: UserModule | None) -> None:
        self._source = source
        self._trunk, members = load_ensemble(source, module=module)
        self._members = list(members.values())
        if not self._members[0].supports_onnx:
            head = source.metadata.recipe["head"]
            raise InputError(
                f'head="{head}" cannot be exported, because its shapes change with every frame.\n'
                "Distil it with --realtime, or use the run."
            )

    def export(self, target: RunDirectory, image_frames: Sequence[Frame], videos: Sequence[Frame]) -> None:
        """Write the export, verified on the first of the given frames or else on generated ones."""
        metadata = self._source.metadata
        readers = islice(iterate_source_frames(image_frames, videos, []), _VERIFICATION_FRAME_COUNT)
        images = [read_image() for _, read_image in readers]
        images = images or [render_scene(np.random.default_rng(0), tint, 1, 384)[0] for tint in CENTRE_TINTS.values()]
        difference = write_verified_graph(target.graph_file, self._trunk, self._members, metadata, images)
        latency_ms = measure_latency_ms(load_onnx_predictor(metadata, target.graph_file), images)
        TrainingProvenance.read(self._source.path).write(target.path)
        checks = {"frames": len(images), "largest_difference": difference, "latency_ms": latency_ms}
        target.write_metadata(metadata.model_copy(update={"kind": "export", "checks": checks}))
