"""Applies augmentation parameters to a batch, on the CPU or a GPU."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional as F

from mucosa.models.device import DeviceConfig
from mucosa.training.augmentation.color import Matrix
from mucosa.training.augmentation.sampling import AugmentationParameters


def apply_augmentation(
    pixels: Tensor, masks: Tensor | None, parameters: Sequence[AugmentationParameters], device_config: DeviceConfig
) -> tuple[Tensor, Tensor | None]:
    """Warp, blur and recolour frames of one size. All `parameters` must have one `output_size`.

    Args:
        pixels: uint8 (batch, height, width, 3), on the device.
        masks: uint8 (batch, height, width).
    """

    def to_tensor(values: ArrayLike) -> Tensor:
        return device_config.move_tensor(torch.from_numpy(np.array(values, np.float32)))

    matrices = to_tensor([_make_sampling_matrix(item, pixels.shape[1], pixels.shape[2]) for item in parameters])
    grid = _make_grid(matrices, *parameters[0].output_size)
    # The fraction of each output pixel that lies inside the frame. The rest is black unless the frame reflects.
    x_coverage, y_coverage = (
        (0.5 + (1 - grid[..., axis].abs()) * size / 2).clamp_(0, 1)
        for axis, size in enumerate((pixels.shape[2], pixels.shape[1]))
    )
    coverage = (x_coverage * y_coverage).maximum(to_tensor([item.reflects for item in parameters])[:, None, None])

    images = F.grid_sample(pixels.permute(0, 3, 1, 2).float(), grid, "bilinear", "reflection", align_corners=False)
    if max_sigma := max(item.blur_sigma for item in parameters):
        images = _blur(images, to_tensor([item.blur_sigma for item in parameters]), math.ceil(3 * max_sigma))
    color = to_tensor([item.color_matrix for item in parameters])
    values = torch.baddbmm(color[:, :, 3:], color[:, :, :3], images.flatten(2)).clamp_(0, 255)
    if any(item.gamma != 1 for item in parameters):
        values = values.div_(255).pow_(to_tensor([item.gamma for item in parameters])[:, None, None]).mul_(255)
    images = values.view_as(images).mul_(coverage[:, None]).round_()

    if masks is not None:
        masks = F.grid_sample(masks[:, None].float(), grid, "nearest", "reflection", align_corners=False)
        masks = masks[:, 0].mul_(coverage >= 0.5).to(torch.uint8)
    return images.permute(0, 2, 3, 1).to(torch.uint8, memory_format=torch.contiguous_format), masks


def _make_sampling_matrix(parameters: AugmentationParameters, height: int, width: int) -> Matrix:
    """Return the (2, 3) map from offsets about the output's middle to `grid_sample`'s coordinates in the frame."""
    frame_size = np.array([width, height])
    linear = np.linalg.inv(parameters.linear) * 2 / frame_size[:, None]
    return np.column_stack([linear, (2 * parameters.centre + 1) / frame_size - 1])


def _make_grid(matrices: Tensor, height: int, width: int) -> Tensor:
    """Return the sampling coordinates (batch, height, width, 2)."""
    y, x = (torch.arange(size, device=matrices.device) - (size - 1) / 2 for size in (height, width))
    x_step, y_step, offset = matrices[:, None, None].unbind(dim=4)
    return (x[:, None] * x_step + offset) + y[:, None, None] * y_step


def _blur(images: Tensor, sigmas: Tensor, radius: int) -> Tensor:
    """Apply a separable Gaussian filter with one sigma per image. Sigma 0 changes nothing."""
    offsets = torch.arange(-radius, radius + 1, device=images.device)
    kernels = (-0.5 * (offsets / sigmas.clamp(min=1e-3)[:, None]).square()).softmax(dim=1).repeat_interleave(3, dim=0)
    planes = F.pad(images, [radius] * 4, "replicate").flatten(0, 1)[None]
    planes = F.conv2d(planes, kernels[:, None, None, :], groups=len(kernels))
    return F.conv2d(planes, kernels[:, None, :, None], groups=len(kernels)).reshape(images.shape)
