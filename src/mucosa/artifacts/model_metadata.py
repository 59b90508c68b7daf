"""The schema of `model.json`."""

from __future__ import annotations

import platform
from importlib import metadata
from typing import Any, Literal

from pydantic import BaseModel

from mucosa.artifacts.migrations import FORMAT_VERSION
from mucosa.structures.findings import Classes, Task

# What a member outputs for a frame: class logits, a map of lesion logits, or scored boxes with masks.
type OutputType = Literal["logits", "map", "instances"]


class Preprocessing(BaseModel, frozen=True):
    size: int
    max_size: int | None = None
    crop_to_view: bool
    remove_insets: bool


class Calibration(BaseModel, frozen=True):
    """Logits become `slope * logits + bias`. `bias` applies only to region scores."""

    slope: float = 1
    bias: float = 0


class ModelMetadata(BaseModel, frozen=True):
    """`model.json`: what prediction needs besides the weights, in a run or an export. Field names are stored."""

    format: int = FORMAT_VERSION
    kind: Literal["run", "export"] = "run"
    task: Task
    output_type: OutputType
    classes: Classes
    labels: dict[str, str]  # each label in the training data -> its class
    members: tuple[str, ...]  # those that prediction fuses; the n-th has the directory members/<n>
    fold_members: tuple[str, ...] = ()  # further members, which gave only the out-of-fold scores and the calibration
    folds: str
    centres: tuple[str, ...]  # those trained on
    negative_count: int = 0  # the frames of --negatives that it was trained on
    preprocessing: Preprocessing
    vote: float
    iou: float
    calibration: Calibration = Calibration()
    operating_points: tuple[tuple[float, float], ...] = ()  # (sensitivity, threshold), out of fold
    recipe: dict[str, Any]
    architecture: str
    pixel_statistics: tuple[tuple[float, ...], tuple[float, ...]] | None = None  # mean and std, if not those of timm
    seed: int
    versions: dict[str, str]
    student: dict[str, Any] | None = None  # the recipe of a model distilled from the one described
    checks: dict[str, Any] = {}  # what `export` measured


def get_library_versions() -> dict[str, str]:
    names = ("mucosa", "torch", "torchvision", "timm", "onnxruntime", "numpy")
    installed = {name: package.version for name in names for package in metadata.distributions(name=name)}
    return {"python": platform.python_version()} | installed
