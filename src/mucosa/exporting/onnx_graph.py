"""An ensemble as one ONNX graph."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor, nn

from mucosa.errors import InputError
from mucosa.inference import onnx_backend as _runtime  # noqa: F401 - switches telemetry off before anything imports the runtime
from mucosa.models.trunk import Trunk
from mucosa.utils.io import atomic_write


class _EnsembleGraph(nn.Module):
    def __init__(self, trunk: Trunk, members: Iterable[nn.Module]) -> None:
        super().__init__()
        self.trunk, self.members = trunk, nn.ModuleList(members)

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        features = self.trunk(pixels)
        outputs = [member(features) for member in self.members]
        return {name: torch.stack([output[name] for output in outputs], dim=1) for name in outputs[0]}


def write_graph(path: Path, trunk: Trunk, members: Iterable[nn.Module], size: int) -> None:
    graph = _EnsembleGraph(trunk, members).eval().requires_grad_(False)
    example = torch.zeros(2, size, size, 3, dtype=torch.uint8)
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    output_names = list(graph(example))
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                graph,
                (example,),
                input_names=["pixels"],
                output_names=output_names,
                dynamic_shapes=({0: "batch"},),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(
            f"PyTorch cannot convert this network to ONNX ({cause}).\nDistil it with --realtime, or use the run."
        ) from error
    assert program is not None
    # The exporter records the source file of each node, which would name directories on the user's machine.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
    with atomic_write(path) as temporary_path:
        program.save(temporary_path, external_data=False)
