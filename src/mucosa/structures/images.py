"""Resizing and morphology of 8-bit images."""

from __future__ import annotations

import cv2
import numpy as np
from cv2.typing import MatLike
from numpy.typing import NDArray


def resize_image(image: NDArray[np.uint8], width: int, height: int) -> NDArray[np.uint8]:
    """Resize without aliasing. Halving first is several times faster than one area-averaged step."""
    while image.shape[0] >= 2 * height and image.shape[1] >= 2 * width:
        rows, columns = image.shape[0] // 2, image.shape[1] // 2
        image = np.asarray(cv2.resize(image, (columns, rows), interpolation=cv2.INTER_LINEAR), np.uint8)
    return np.asarray(cv2.resize(image, (width, height), interpolation=cv2.INTER_LINEAR), np.uint8)


def shrink_image(image: NDArray[np.uint8], max_side: int) -> NDArray[np.uint8]:
    """Resize so that the longer side is at most `max_side`, keeping the aspect ratio."""
    height, width = image.shape[:2]
    scale = min(1, max_side / max(height, width))
    return resize_image(image, max(1, round(width * scale)), max(1, round(height * scale)))


def compute_channel_max(image: MatLike) -> NDArray[np.uint8]:
    """Return the highest of three channels. This is many times faster than `image.max(axis=2)`."""
    first, second, third = cv2.split(image)
    return np.asarray(cv2.max(cv2.max(first, second), third), np.uint8)


def dilate(image: NDArray[np.uint8], size: int) -> NDArray[np.uint8]:
    """Return the maximum over a square window of side `size`."""
    return np.asarray(cv2.dilate(image, np.ones((size, size), np.uint8)), np.uint8)


def erode(image: NDArray[np.uint8], size: int) -> NDArray[np.uint8]:
    """Return the minimum over a square window of side `size`. Pixels beyond the border are ignored."""
    return np.asarray(cv2.erode(image, np.ones((size, size), np.uint8)), np.uint8)
