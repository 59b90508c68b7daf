"""The two views of a frame: crop, flip, colour jitter, greyscale, blur and solarization (Grill et al., 2020)."""

from __future__ import annotations

import math

import cv2
import numpy as np
from numpy.random import Generator

from mucosa.recipes.schema import PretrainRecipe
from mucosa.structures.findings import Image
from mucosa.structures.images import resize_image
from mucosa.training.augmentation.color import make_color_matrix

_SOLARIZATION_TABLE = np.minimum(np.arange(256), 255 - np.arange(256)).astype(np.uint8)
_MAX_JITTER = np.array([0.4, 0.4, 0.2, 0.1])  # brightness, contrast, saturation, hue
_JITTER_PROBABILITY = 0.8
_MAX_CROP_ATTEMPTS = 10


def make_view(image: Image, rng: Generator, recipe: PretrainRecipe, view_index: int) -> Image:
    view = resize_image(_sample_crop(image, rng, recipe.crop), recipe.size, recipe.size)
    if rng.random() < 0.5:
        view = np.asarray(cv2.flip(view, 1), np.uint8)
    if recipe.turn and (quarter_turns := int(rng.integers(4))):
        view = np.asarray(cv2.rotate(view, quarter_turns - 1), np.uint8)
    jitter = recipe.jitter * _MAX_JITTER * rng.uniform(-1, 1, 4)
    gain, contrast, saturation, hue = jitter if rng.random() < _JITTER_PROBABILITY else np.zeros(4)
    is_grey = rng.random() < recipe.grey
    color_matrix = make_color_matrix(view, 1 + gain, 1 + contrast, 0 if is_grey else 1 + saturation, hue)
    view = np.asarray(cv2.transform(view, color_matrix), np.uint8)
    if rng.random() < recipe.blur[view_index]:
        view = np.asarray(cv2.GaussianBlur(view, (0, 0), rng.uniform(0.1, 2)), np.uint8)
    if rng.random() < recipe.solarise[view_index]:
        view = np.asarray(cv2.LUT(view, _SOLARIZATION_TABLE), np.uint8)
    return view


def sample_window(image: Image, area_fraction: float, rng: Generator) -> Image:
    """Return a random crop with the image's aspect ratio."""
    size = np.array(image.shape[:2])
    window_size = np.ceil(size * math.sqrt(area_fraction)).astype(int)
    top, left = (rng.random(2) * (size - window_size + 1)).astype(int)
    return image[top : top + window_size[0], left : left + window_size[1]]


def _sample_crop(image: Image, rng: Generator, min_area_fraction: float) -> Image:
    height, width = image.shape[:2]
    for _ in range(_MAX_CROP_ATTEMPTS):
        area, aspect_ratio = height * width * rng.uniform(min_area_fraction, 1), (4 / 3) ** rng.uniform(-1, 1)
        crop_height, crop_width = round(math.sqrt(area / aspect_ratio)), round(math.sqrt(area * aspect_ratio))
        if 0 < crop_height <= height and 0 < crop_width <= width:
            top, left = rng.integers(height - crop_height + 1), rng.integers(width - crop_width + 1)
            return image[top : top + crop_height, left : left + crop_width]
    return image
