"""Copies and averages of weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn


class BestWeights(nn.Module):
    """A copy of a module's state dict, held as buffers so that checkpoints include it."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        for name, tensor in module.state_dict().items():
            self.register_buffer(name.replace(".", "/"), tensor.clone())

    def update(self, module: nn.Module) -> None:
        self.load_state_dict({name.replace(".", "/"): tensor for name, tensor in module.state_dict().items()})

    def get_weights(self) -> dict[str, Tensor]:
        return {name.replace("/", "."): tensor for name, tensor in self.state_dict().items()}


def average_weights(state_dicts: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Return the mean of each floating-point tensor (Wortsman et al., 2022), and the first value of any other."""
    return {
        name: torch.stack([item[name] for item in state_dicts]).mean(dim=0) if tensor.is_floating_point() else tensor
        for name, tensor in state_dicts[0].items()
    }
