"""Colour changes as one affine map of RGB."""

from __future__ import annotations

import math

import cv2
import numpy as np
from numpy.typing import NDArray

from mucosa.structures.findings import Image

type Matrix = NDArray[np.float64]

_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])


def make_color_matrix(
    image: Image, gain: float | Matrix, contrast: float, saturation: float, hue: float = 0, shift: float | Matrix = 0
) -> Matrix:
    """Return a (3, 4) matrix for RGB values from 0 to 255.

    Args:
        image: Contrast is scaled about its mean luma.
        hue: A rotation about the grey axis, in turns.
    """
    hue_rotation = np.asarray(cv2.Rodrigues(np.full(3, 2 * math.pi * hue / math.sqrt(3)))[0], float)
    linear = (saturation * np.eye(3) + (1 - saturation) * _LUMA_WEIGHTS) @ hue_rotation * gain
    mean_luma = float(_LUMA_WEIGHTS @ (linear @ np.array(cv2.mean(image)[:3])))
    return np.column_stack([contrast * linear, np.broadcast_to((1 - contrast) * mean_luma + shift, 3)])
