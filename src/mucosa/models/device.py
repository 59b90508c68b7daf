"""Selects the fastest device and precision, and prepares modules and tensors for them."""

from __future__ import annotations

import ctypes
import os
import platform
import warnings
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from timm.layers.layer_scale import LayerScale
from torch import Tensor, nn

from mucosa.errors import InputError
from mucosa.utils.progress import log_message


@dataclass(frozen=True)
class DeviceConfig:
    device: torch.device
    dtype: torch.dtype

    @classmethod
    def detect(cls, device: str | None = None, precision: str = "auto") -> DeviceConfig:
        """Select the device that `device` names, or by default the first of CUDA, MPS and the CPU that works."""
        _configure_malloc()
        is_available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
        available_types = [device_type for device_type in is_available if is_available[device_type]]
        is_automatic = device in (None, "auto")
        selected = _parse_device(available_types[0] if is_automatic else str(device), available_types)
        if reason := _probe_device(selected):
            if not is_automatic:
                raise InputError(
                    f"This PyTorch build cannot run on --device {device} ({reason}).\n"
                    "Install a build that supports this GPU, or use --device cpu."
                )
            log_message(f"This PyTorch build cannot run on {selected} ({reason}), so the CPU is used.")
            selected = torch.device("cpu")
        return cls(selected, torch.bfloat16 if precision == "auto" and _supports_bf16(selected) else torch.float32)

    @property
    def is_cpu(self) -> bool:
        return self.device.type == "cpu"

    def log(self) -> None:
        name = f" ({torch.cuda.get_device_name(self.device)})" if self.device.type == "cuda" else ""
        log_message(f"Device: {self.device}{name}, {'bf16' if self.dtype == torch.bfloat16 else 'fp32'}.")

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def move_tensor(self, tensor: Tensor) -> Tensor:
        """Copy `tensor` to the device without waiting for the device's queued work."""
        if self.device.type == "cuda" and tensor.is_cpu:
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)

    def move_module[M: nn.Module](self, module: M, *, frozen: bool = False) -> M:
        """Move `module` to the device in place. A `frozen` one is cast to `dtype` once, not on every forward pass."""
        module.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        # Without AMX, fused attention does not use the bf16 instructions, and two plain products are 3x faster.
        disable_fused_attention = (
            self.is_cpu and self.dtype == torch.bfloat16 and not torch.cpu.get_capabilities().get("amx_bf16")
        )
        for submodule in module.modules():
            if disable_fused_attention and hasattr(submodule, "fused_attn"):
                submodule.fused_attn = False  # type: ignore[assignment]
            if type(submodule) is LayerScale:
                submodule.__class__ = _DtypePreservingLayerScale
        return module.to(self.dtype).eval().requires_grad_(False) if frozen else module


class _DtypePreservingLayerScale(LayerScale):
    """Autocast does not cast this product, so an fp32 `gamma` would promote every later activation to fp32."""

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gamma.to(x.dtype)


def _parse_device(name: str, available_types: list[str]) -> torch.device:
    device_type, _, index = name.partition(":")
    device_count = torch.cuda.device_count() if device_type == "cuda" else 1
    if device_type not in available_types or (index and not (index.isdigit() and int(index) < device_count)):
        raise InputError(f"--device {name} is not on this machine.\nChoose from {', '.join(available_types)}.")
    if device_type != "cuda":
        return torch.device(device_type)
    # With one visible GPU per task, every local rank gets index 0.
    local_rank = int(os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or 0)
    return torch.device(device_type, int(index) if index else local_rank % device_count)


def _probe_device(device: torch.device) -> str | None:
    """Run one kernel, and return the error if it fails, as it does on a GPU that the build has no kernels for."""
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        return str(error).splitlines()[0]
    return None


def _supports_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and any(torch.cpu.get_capabilities().get(flag) for flag in ("avx512_bf16", "amx_bf16"))


@cache
def _configure_malloc() -> None:
    """Stop glibc from returning every large tensor to the kernel. The page faults cost a third of the speed."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        for option in (trim_threshold, mmap_threshold):
            ctypes.CDLL(None).mallopt(option, 2**30)
