"""Optimizers and their parameter groups."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import groupby
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from mucosa.recipes.schema import BaseRecipe

_MOMENTUM = 0.9


def build_optimizer(
    recipe: BaseRecipe,
    parameters: Iterable[nn.Parameter],
    encoder_parameters: Iterable[nn.Parameter] = (),
    no_decay_parameters: Iterable[nn.Parameter] = (),
    bias_lr_scale: float = 1,
) -> Optimizer:
    """Build the recipe's optimizer. Biases and norms get neither weight decay nor LARS adaptation.

    Args:
        encoder_parameters: Those of `parameters` that learn at `encoder_lr`.
        no_decay_parameters: Further ones that get no weight decay.
        bias_lr_scale: Multiplies the learning rate of biases and norms.
    """
    encoder_set, no_decay_set = set(encoder_parameters), set(no_decay_parameters)

    def get_options(parameter: nn.Parameter) -> dict[str, Any]:
        is_matrix = parameter.ndim > 1
        lr = recipe.encoder_lr if recipe.encoder_lr and parameter in encoder_set else recipe.lr
        lr *= 1 if is_matrix else bias_lr_scale
        weight_decay = recipe.weight_decay if is_matrix and parameter not in no_decay_set else 0
        return {"lr": lr, "peak_lr": lr, "weight_decay": weight_decay, "always_adapt": is_matrix}

    # Checkpoints store optimizer state by index in this order, so it must not depend on the options.
    ordered = sorted(
        (parameter for parameter in parameters if parameter.requires_grad),
        key=lambda parameter: (parameter not in encoder_set, parameter.ndim <= 1),
    )
    groups = [options | {"params": list(members)} for options, members in groupby(ordered, get_options)]
    if recipe.optimiser == "lars":
        from timm.optim.lars import Lars

        return Lars(groups, momentum=_MOMENTUM)
    if recipe.optimiser == "sgd":
        optimizer = torch.optim.SGD(groups, momentum=_MOMENTUM, fused=True)
        # The fused step needs a buffer for all of a group or none, but a member may have no frame in the first batch.
        for parameter in ordered:
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return optimizer
    return torch.optim.AdamW(groups, fused=True)
