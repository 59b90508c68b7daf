"""Load a trained model."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from mucosa.artifacts.run_directory import RunDirectory
from mucosa.errors import InputError
from mucosa.inference.predictor import Predictor, resolve_threshold
from mucosa.utils.io import PathLike, to_path

if TYPE_CHECKING:
    from mucosa.models.builder import UserModule


def load(
    path: PathLike,
    *,
    threshold: float | None = None,
    sensitivity: float | None = None,
    device: str | None = None,
    module: UserModule | None = None,
) -> Predictor:
    """Load a run or an export. `load(path).predict(image)` returns the findings on one frame.

    Args:
        module: For a run trained with `module`, a network of the same structure, or a function that builds one.
    """
    run = RunDirectory(to_path(path))
    threshold = resolve_threshold(run.metadata, threshold, sensitivity)
    if run.metadata.kind == "export":
        from mucosa.inference.onnx_backend import load_onnx_predictor

        return load_onnx_predictor(run.metadata, run.graph_file, device, threshold)

    from mucosa.models.torch_backend import load_backend

    return Predictor(run.metadata, load_backend(run, device, module), threshold, run.path)


def open_model(
    model: PathLike | Predictor, threshold: float | None, sensitivity: float | None, device: str | None
) -> Predictor:
    """Load `model` if it is a path. A loaded model keeps its threshold unless `threshold` or `sensitivity` is given."""
    if not isinstance(model, Predictor):
        return load(model, threshold=threshold, sensitivity=sensitivity, device=device)
    if device is not None:
        raise InputError(f"device={device!r} cannot move a loaded model.\nPass device to mucosa.load instead.")
    if threshold is None and sensitivity is None:
        return model
    return replace(model, threshold=resolve_threshold(model.metadata, threshold, sensitivity))
