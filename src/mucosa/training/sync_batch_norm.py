"""Batch norm over the batch of all ranks. `nn.SyncBatchNorm` runs only on GPUs, so the CPU has its own."""

from __future__ import annotations

from typing import Any

import torch
from timm.layers.norm_act import SyncBatchNormAct, convert_sync_batchnorm
from torch import Tensor, nn

from mucosa.training.distributed import DistributedContext


class _AllReduceSum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        torch.distributed.all_reduce(total)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return _AllReduceSum.apply(gradient)


class SyncBatchNorm(nn.SyncBatchNorm):
    ignores_input = False  # set on a rank that has no rows of its own, and runs only to join the collectives

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().forward(x)
        normalize = self._normalize_on_cpu if x.is_cpu else super().forward
        # The empty result stays in the graph, so that the backward pass joins the collectives too.
        return 0 * x + normalize(x[:0]).sum() if self.ignores_input else normalize(x)

    def _normalize_on_cpu(self, x: Tensor) -> Tensor:
        values, dimensions = x.float(), [0, *range(2, x.ndim)]
        count = _AllReduceSum.apply(values.new_tensor(x.numel() // x.shape[1]))
        mean = _AllReduceSum.apply(values.sum(dimensions, keepdim=True)) / count
        variance = _AllReduceSum.apply((values - mean).square().sum(dimensions, keepdim=True)) / count
        if self.running_mean is not None and self.running_var is not None and self.num_batches_tracked is not None:
            with torch.no_grad():
                self.num_batches_tracked += 1
                momentum = self.momentum or 1 / int(self.num_batches_tracked)
                self.running_mean.lerp_(mean.flatten(), momentum)
                self.running_var.lerp_(variance.flatten() * count / (count - 1).clamp(min=1), momentum)
        normalized = (values - mean) * (variance + self.eps).rsqrt()
        if self.affine:
            normalized = normalized * self.weight.view_as(mean) + self.bias.view_as(mean)
        return normalized.to(x.dtype)


class _SyncBatchNormAct(SyncBatchNormAct, SyncBatchNorm):
    """timm's batch norm with a fused activation."""


def convert_sync_batch_norm(module: nn.Module, distributed: DistributedContext) -> list[SyncBatchNorm]:
    """Replace the batch norms inside `module`, keeping their tensors and names, and return the new ones.

    With one process, nothing is replaced.
    """
    if distributed.world_size == 1:
        return []
    for submodule in convert_sync_batchnorm(module).modules():
        if isinstance(submodule, nn.SyncBatchNorm):
            submodule.__class__ = _SyncBatchNormAct if isinstance(submodule, SyncBatchNormAct) else SyncBatchNorm
    return [submodule for submodule in module.modules() if isinstance(submodule, SyncBatchNorm)]
