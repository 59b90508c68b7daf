"""Draws the augmentation parameters of one frame."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.random import Generator

from mucosa.recipes.schema import TrainRecipe
from mucosa.training.augmentation.color import Matrix, make_color_matrix
from mucosa.training.datasets import Sample

# ImageNet's principal colour components (Krizhevsky et al., 2012).
_EIGENVECTORS = np.array([[-0.5675, 0.7192, 0.4009], [-0.5808, -0.0045, -0.8140], [-0.5836, -0.6948, 0.4203]])
_EIGENVALUES = np.array([0.2175, 0.0188, 0.0045])


@dataclass(frozen=True)
class AugmentationParameters:
    output_size: tuple[int, int]  # height, width
    linear: Matrix  # (2, 2), from offsets (x, y) in the frame to offsets in the output
    centre: Matrix  # the point (x, y) of the frame that lands in the middle of the output
    color_matrix: Matrix = field(default_factory=lambda: np.eye(3, 4))
    gamma: float = 1
    blur_sigma: float = 0  # in output pixels
    reflects: bool = False  # whether reflections, not black, fill the output outside the frame


def _make_rotation(angle: float) -> Matrix:
    return np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])


def _sample_turn(sample: Sample, rng: Generator, recipe: TrainRecipe) -> AugmentationParameters:
    """Flips on both axes and a rotation (Xing and Mouchère, 2022)."""
    size = len(sample.image)
    linear = _make_rotation(rng.uniform(0, 2 * math.pi)) * rng.choice([-1, 1], 2)
    return AugmentationParameters((size, size), linear, np.full(2, (size - 1) / 2))


def _sample_detectron(sample: Sample, rng: Generator, recipe: TrainRecipe) -> AugmentationParameters:
    """Brightness, contrast, saturation, PCA lighting, crop and flip (Hong et al., 2021)."""
    lighting = 255 * _EIGENVECTORS @ (rng.normal(0, 0.1, 3) * _EIGENVALUES)
    gain, contrast, saturation = rng.uniform(0.8, 1.2, 3)
    size = np.array(sample.image.shape[:2])
    crop_size = (size * rng.uniform(0.8, 1, 2)).round().astype(int)
    crop_centre = rng.integers(0, size - crop_size + 1) + (crop_size - 1) / 2
    return AugmentationParameters(
        (sample.image.shape[0], sample.image.shape[1]),
        np.diag((size / crop_size)[::-1] * [rng.choice([-1, 1]), 1]),
        crop_centre[::-1],
        make_color_matrix(sample.image, gain, contrast, saturation, shift=lighting),
        reflects=True,
    )


def _sample_strong(sample: Sample, rng: Generator, recipe: TrainRecipe) -> AugmentationParameters:
    """Varies what differs between scopes and hospitals: distance, angle, colour, exposure and sharpness."""
    size = len(sample.image)
    output_side = min(size, recipe.train_size or size)
    jitter = recipe.colour * rng.uniform(-1, 1, 8)
    gain = np.exp(0.3 * jitter[0] + 0.12 * jitter[1:4])
    contrast, saturation, hue = math.exp(0.25 * jitter[4]), math.exp(0.4 * jitter[5]), 0.03 * jitter[6]
    blur_sigma = rng.uniform(0.5, 2) if rng.random() < 0.3 * recipe.colour else 0

    zoom = math.exp(rng.uniform(*np.log(sorted(recipe.zoom))))
    # Half of the frames keep axis-aligned edges, as every test frame has.
    angle = rng.uniform(0, 2 * math.pi) if rng.random() < 0.5 else rng.integers(4) * math.pi / 2
    linear = zoom * _make_rotation(angle) * rng.choice([-1, 1], 2) * np.exp(rng.uniform(-0.12, 0.12, 2))
    max_shift = abs(size - output_side / zoom) / 2 + (0.03 if sample.mask is None else 0.08) * size
    return AugmentationParameters(
        (output_side, output_side),
        linear,
        (size - 1) / 2 + rng.uniform(-max_shift, max_shift, 2),
        make_color_matrix(sample.image, gain, contrast, saturation, hue),
        math.exp(0.3 * jitter[7]),
        blur_sigma * zoom,
        reflects=rng.random() < recipe.mirror,
    )


# By the recipe's `augment`, for every value but "none".
AUGMENTATION_SAMPLERS: dict[str, Callable[[Sample, Generator, TrainRecipe], AugmentationParameters]] = {
    "turn": _sample_turn,
    "detectron": _sample_detectron,
    "strong": _sample_strong,
}
