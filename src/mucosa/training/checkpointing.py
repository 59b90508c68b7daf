"""The checkpoint of an unfinished job: weights, optimizer state and `TrainingState` in one safetensors file."""

from __future__ import annotations

import json
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.optim import Optimizer

from mucosa.models.checkpoint import save_weights
from mucosa.training.state import TrainingState

_MODULE_PREFIX, _OPTIMIZER_PREFIX, _STATE_KEY = "state/", "optimiser/", "position"
_FORMAT_1_OPTIMIZER_NAMES = {"velocity": "momentum_buffer"}


def save_checkpoint(path: Path, module: nn.Module, optimizer: Optimizer, state: TrainingState) -> None:
    tensors = {_MODULE_PREFIX + name: tensor for name, tensor in module.state_dict().items()}
    for index, entries in optimizer.state_dict()["state"].items():
        tensors |= {f"{_OPTIMIZER_PREFIX}{index}/{name}": tensor for name, tensor in entries.items()}
    save_weights(path, tensors, {_STATE_KEY: json.dumps(state.to_stored())})


def load_checkpoint(path: Path, module: nn.Module, optimizer: Optimizer) -> TrainingState:
    """Restore `module` and `optimizer` in place, and return the stored state."""
    tensors = load_file(path)
    module.load_state_dict(_select_by_prefix(tensors, _MODULE_PREFIX))
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    optimizer_state: dict[int, dict[str, Tensor]] = {}
    for key, tensor in _select_by_prefix(tensors, _OPTIMIZER_PREFIX).items():
        index, name = key.split("/")
        # Fused optimizers need their state in the same memory format as the parameter.
        restored = torch.empty_like(parameters[int(index)]).copy_(tensor) if tensor.ndim else tensor.clone()
        optimizer_state.setdefault(int(index), {})[_FORMAT_1_OPTIMIZER_NAMES.get(name, name)] = restored
    optimizer.load_state_dict({"state": optimizer_state, "param_groups": optimizer.state_dict()["param_groups"]})
    with safe_open(path, "pt") as file:
        return TrainingState.from_stored(json.loads(file.metadata()[_STATE_KEY]))


def _select_by_prefix(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
