"""Reads and writes weights. No code in a file is ever run."""

from __future__ import annotations

import re
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn

from mucosa.errors import InputError
from mucosa.utils.io import atomic_write

type StateDict = Mapping[str, Tensor]

# In order of preference. VISSL nests its backbone under classy_state_dict, base_model, model and trunk.
_CONTAINER_KEYS = (
    *("teacher", "model", "state_dict", "model_state_dict", "model_state", "module", "student"),
    *("classy_state_dict", "base_model", "trunk"),
)
_METADATA_PATTERN = re.compile(
    r"(argparse|collections|datetime|easydict|numpy|omegaconf|pathlib|types|typing|vissl|yacs)\."
    r"|builtins\.(bool|dict|float|frozenset|int|list|range|slice|str|tuple)$"
)
_DICT_PATTERN = re.compile(r"(dict|Dict|CfgNode)$")
_LEGACY_SIGNATURE = b"\x80\x02\x8a\x0a"  # the pickled magic number that starts a file from before PyTorch 1.6


@contextmanager
def fork_seeded_rng(seed: Sequence[int]) -> Iterator[None]:
    """Seed PyTorch's CPU generator for the block, and restore its state afterwards."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(int(np.random.SeedSequence(seed).generate_state(1)[0]))
        yield


def save_weights(path: Path, weights: StateDict, metadata: dict[str, str] | None = None) -> None:
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(
            save({name: tensor.detach().cpu().contiguous().clone() for name, tensor in weights.items()}, metadata)
        )


def load_weights(module: nn.Module, path: Path) -> None:
    try:
        module.load_state_dict(load_file(path))
    except (OSError, SafetensorError, RuntimeError) as error:
        raise InputError(
            f"{path} cannot be loaded ({str(error)[:200]}).\nCopy the whole run directory again."
        ) from error


class _Placeholder:
    """Stands in for an object that a checkpoint stores beside its weights. It discards its arguments and state."""

    def __init__(self, *arguments: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...


class _DictPlaceholder:
    """PyTorch's restricted unpickler assigns items only to its own dictionary types."""

    def __new__(cls, *arguments: object) -> OrderedDict[object, object]:  # type: ignore[misc]
        return OrderedDict()


def read_checkpoint(path: Path) -> dict[str, Tensor]:
    """Return the state dict in a published checkpoint, without the containers around it."""
    try:
        content = load_file(path) if path.suffix == ".safetensors" else _load_pickle(path)
    except InputError:
        raise
    except Exception as error:  # a damaged or unsafe pickle raises all kinds
        unsafe_global = re.search(r"GLOBAL (\S+)", str(error))
        cause = f"it refers to the Python object {unsafe_global[1]}" if unsafe_global else type(error).__name__
        raise InputError(
            f"{path} cannot be loaded as plain weights ({cause}).\n"
            "Download it again, or ask its authors for the state dict alone."
        ) from error
    while isinstance(content, dict):
        key = next((key for key in _CONTAINER_KEYS if isinstance(content.get(key), dict) and content[key]), None)
        if key is None:
            break
        content = content[key]
    items = content.items() if isinstance(content, dict) else ()
    if tensors := {str(name): value for name, value in items if isinstance(value, Tensor)}:
        return tensors
    raise InputError(f"{path} holds no weights.\nName a state dict, or a checkpoint that has one under `model`.")


def _load_pickle(path: Path) -> Any:
    """Load with `weights_only`. Training metadata becomes placeholders, so its classes are never imported or called."""
    with path.open("rb") as file:
        if file.read(len(_LEGACY_SIGNATURE)) == _LEGACY_SIGNATURE:
            raise InputError(
                f"{path} has the format from before PyTorch 1.6, which PyTorch cannot load without running its code.\n"
                "If you trust it, convert it once: torch.save(torch.load(OLD, 'cpu', weights_only=False), NEW)."
            )
    names = filter(_METADATA_PATTERN.match, torch.serialization.get_unsafe_globals_in_checkpoint(path))
    placeholders = [(_DictPlaceholder if _DICT_PATTERN.search(name) else _Placeholder, name) for name in names]
    with torch.serialization.safe_globals(placeholders):  # type: ignore[arg-type]
        return torch.load(path, "cpu", weights_only=True)
