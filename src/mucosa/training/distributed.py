"""The processes that share a job under `torchrun` or SLURM. Usually there is one."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from mucosa.models.device import DeviceConfig


class DistributedContext:
    """Every rank must call each collective method, in the same order. With one process they do nothing."""

    def __init__(self, device_config: DeviceConfig) -> None:
        self.device_config = device_config
        self.rank, self.world_size = read_rank_and_world_size()
        self._fabric: Any = None
        if self.world_size > 1:
            from mucosa.training.cluster import launch_fabric

            self._fabric = launch_fabric(device_config.device, self.rank, self.world_size)

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def get_rank_slice(self, batch_size: int) -> slice:
        """Return this rank's rows of a batch."""
        return slice(self.rank * batch_size // self.world_size, (self.rank + 1) * batch_size // self.world_size)

    def broadcast[T](self, value: T) -> T:
        """Return rank 0's `value` on every rank."""
        return self._fabric.broadcast(value) if self.world_size > 1 else value

    def all_reduce_sum(self, values: Tensor) -> Tensor:
        return self._fabric.all_reduce(values, reduce_op="sum") if self.world_size > 1 else values

    def all_gather(self, rows: Tensor) -> Tensor:
        """Concatenate every rank's `rows`. Gradients flow back to the rank that each row came from."""
        if self.world_size == 1:
            return rows
        return self._fabric.all_gather(rows, sync_grads=rows.requires_grad).flatten(0, 1)

    def all_reduce_gradients(self, parameters: Iterable[nn.Parameter]) -> None:
        """Replace each gradient with its sum over all ranks. A missing gradient counts as zero."""
        if self.world_size == 1:
            return
        trainable = [parameter for parameter in parameters if parameter.requires_grad]
        gradients = [torch.zeros_like(item) if item.grad is None else item.grad for item in trainable]
        flat_sum = self.all_reduce_sum(torch.cat([gradient.flatten() for gradient in gradients]))
        sums = flat_sum.split([gradient.numel() for gradient in gradients])
        for parameter, gradient, gradient_sum in zip(trainable, gradients, sums, strict=True):
            parameter.grad = gradient.copy_(gradient_sum.view(parameter.shape))

    @contextmanager
    def main_process_first(self) -> Iterator[None]:
        """Run the block on rank 0 before any other rank starts it."""
        if not self.is_main_process:
            self.broadcast(None)
        yield
        if self.is_main_process:
            self.broadcast(None)


def read_rank_and_world_size() -> tuple[int, int]:
    """Read them from the environment that `torchrun` or `srun` sets."""
    if "WORLD_SIZE" in os.environ and "RANK" in os.environ:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    # A batch script has SLURM_NTASKS too, but only `srun` starts the tasks and sets SLURM_STEP_NUM_TASKS.
    if "SLURM_PROCID" in os.environ and "SLURM_STEP_NUM_TASKS" in os.environ:
        return int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_STEP_NUM_TASKS"])
    return 0, 1
