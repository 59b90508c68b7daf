"""The trial forward pass that refuses a network before a job writes anything."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from mucosa.errors import InputError
from mucosa.models.checkpoint import fork_seeded_rng

_MAX_MESSAGE_LENGTH = 300


def run_trial(
    forward: Callable[[Tensor], Mapping[str, Tensor]], shape: tuple[int, int, int], subject: str, remedy: str
) -> None:
    """Call `forward` on random pixels, and raise if it fails or returns values that are not finite.

    Args:
        forward: Takes uint8 (batch, height, width, 3). It should run modules that are discarded or in eval mode.
        shape: The batch size, height and width.
        subject: Starts the error message, as in "resnet18 cannot run at size=64".
    """
    with fork_seeded_rng([0]), torch.no_grad():
        try:
            outputs = forward(torch.randint(256, (*shape, 3), dtype=torch.uint8))
        except InputError:
            raise
        except Exception as error:  # a network may fail in any way
            message = " ".join(str(error).split())[:_MAX_MESSAGE_LENGTH]
            raise InputError(f"{subject} ({type(error).__name__}: {message}).\n{remedy}") from error
    if not all(tensor.isfinite().all() for tensor in outputs.values()):
        raise InputError(f"{subject}: its output is not finite.\nCheck its weights for NaN or infinite values.")
