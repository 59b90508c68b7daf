"""The predictor's backend on ONNX Runtime. It needs no PyTorch."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mucosa.artifacts.model_metadata import ModelMetadata
from mucosa.errors import InputError
from mucosa.inference.postprocessing import RawOutputs
from mucosa.inference.predictor import DEFAULT_THRESHOLD, Predictor
from mucosa.structures.findings import Image
from mucosa.utils.concurrency import get_cpu_count, get_max_workers
from mucosa.utils.progress import log_message

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read once, on import

import onnxruntime

onnxruntime.disable_telemetry_events()

_CPU_PROVIDER, _CUDA_PROVIDER = "CPUExecutionProvider", "CUDAExecutionProvider"


class OnnxBackend:
    """Runs a graph whose input is uint8 `pixels` (batch, size, size, 3). Each output is (batch, members, ...).

    Args:
        is_small: The graph is too small to gain from intra-op threads, so each core runs a frame of its own.
    """

    def __init__(self, path: Path, device: str | None = None, *, is_small: bool = False) -> None:
        if device not in (None, "auto", "cpu", "cuda"):
            raise InputError(f"An export cannot run on --device {device}.\nGive cpu or cuda, or omit the option.")
        providers = [_CPU_PROVIDER]
        if device != "cpu" and _CUDA_PROVIDER in onnxruntime.get_available_providers():
            providers.insert(0, _CUDA_PROVIDER)
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        if is_small and _CUDA_PROVIDER not in providers:
            self.worker_count, options.intra_op_num_threads = get_max_workers(), 1
        else:
            # A second frame keeps the cores busy while the first frame's threads synchronise.
            self.worker_count, options.intra_op_num_threads = 2, get_cpu_count()
        # Spinning idle threads would take the cores from the video decoder.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        try:
            self._session = onnxruntime.InferenceSession(path, options, providers)
        except Exception as error:  # ONNX Runtime's errors have no common base class
            raise InputError(f"{path} cannot be loaded ({str(error)[:200]}).\nCopy the whole export again.") from error
        # ONNX Runtime falls back to the CPU if the CUDA libraries fail to load.
        self.provider: str = self._session.get_providers()[0]
        if device == "cuda" and self.provider != _CUDA_PROVIDER:
            raise InputError(
                f"ONNX Runtime cannot use --device cuda: it loaded {self.provider}.\n"
                "Omit the option, or install onnxruntime-gpu and its CUDA libraries."
            )
        self._output_names = [output.name for output in self._session.get_outputs()]
        self.batch_size = 32 if self.provider == _CUDA_PROVIDER else 1

    def __call__(self, images: Sequence[Image], members: Sequence[int]) -> list[list[RawOutputs]]:
        outputs = dict(zip(self._output_names, self._session.run(None, {"pixels": np.stack(images)}), strict=True))
        return [
            [{name: array[row, member] for name, array in outputs.items()} for member in members]
            for row in range(len(images))
        ]


def load_onnx_predictor(
    metadata: ModelMetadata, graph: Path, device: str | None = None, threshold: float = DEFAULT_THRESHOLD
) -> Predictor:
    """Return a predictor that runs the ONNX file `graph`, and log its device. Its `path` is the graph's directory."""
    backend = OnnxBackend(graph, device, is_small=bool(metadata.student))
    log_message(f"Device: {'cuda' if backend.provider == _CUDA_PROVIDER else 'cpu'} (ONNX Runtime, {backend.provider})")
    return Predictor(metadata, backend, threshold, graph.parent)
