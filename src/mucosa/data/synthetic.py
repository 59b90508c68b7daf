"""Synthetic endoscopy frames, for the demo and the tests. They show no person."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
from numpy.typing import NDArray

from mucosa.structures.findings import Image, Mask

# Each synthetic centre's scope has its own colour.
CENTRE_TINTS = {"Alder": (205, 120, 105), "Birch": (215, 140, 100), "Cedar": (185, 110, 115), "Damson": (205, 130, 120)}


def _sample_noise(rng: np.random.Generator, cell_count: int, side: int) -> NDArray[np.float32]:
    return np.asarray(
        cv2.resize(
            rng.standard_normal((cell_count, cell_count), np.float32), (side, side), interpolation=cv2.INTER_CUBIC
        ),
        np.float32,
    )


def render_scene(
    rng: np.random.Generator, tint: tuple[int, int, int], polyp_count: int, side: int = 160
) -> tuple[Image, Mask]:
    """Return an image and its mask: folded mucosa with vessels and a dark lumen, and domed polyps."""
    y, x = np.mgrid[-1 : 1 : side * 1j, -1 : 1 : side * 1j].astype(np.float32)
    lumen = rng.uniform(-0.7, 0.7, 2)
    depth = np.hypot(x - lumen[0], y - lumen[1]) + 0.08 * _sample_noise(rng, 5, side)
    light = (0.3 + 0.7 * np.tanh(1.5 * depth)) * (
        1 + 0.07 * np.sin(rng.uniform(9, 16) * depth) + 0.06 * _sample_noise(rng, 7, side)
    )
    vessels = np.exp(-np.square(_sample_noise(rng, 9, side) / 0.07))
    colour = np.array(tint) * rng.uniform(0.93, 1.07, 3) * (1 - vessels[..., None] * [0.04, 0.16, 0.14])
    mask = np.zeros((side, side), np.uint8)
    for _ in range(polyp_count):
        (centre_x, centre_y), radii = rng.uniform(-0.55, 0.55, 2), rng.uniform(0.16, 0.34) * rng.uniform(0.85, 1.15, 2)
        distance = np.hypot((x - centre_x) / radii[0], (y - centre_y) / radii[1]) + 0.05 * _sample_noise(rng, 10, side)
        inside = distance < 1
        dome = 0.7 + 0.4 * np.sqrt(np.clip(1 - distance**2, 0, 1)) + 0.05 * _sample_noise(rng, side // 3, side)
        light = np.where(inside, dome, light * (1 - 0.4 * np.exp(-np.square((distance - 1) / 0.2))))
        colour = np.where(inside[..., None], np.array(tint) * [1.08, 0.9, 0.82], colour)
        mask[inside] = 1
    highlights = np.clip(_sample_noise(rng, side // 5, side) - 2.3, 0, 0.4)[..., None] * 500
    return (colour * light[..., None] + highlights + rng.normal(0, 2, colour.shape)).clip(0, 255).astype(np.uint8), mask


def apply_scope_mask(image: Image) -> Image:
    """Black out the corners, as a scope's octagonal view does."""
    y, x = np.abs(np.mgrid[-1 : 1 : len(image) * 1j, -1 : 1 : image.shape[1] * 1j])
    return image * (x + y < 1.7)[..., None]


@dataclass(frozen=True)
class SyntheticDataGenerator:
    seed: int = 0
    side: int = 160

    def write_centre(self, directory: Path, name: str, frame_count: int) -> Path:
        """Write `images/` and `masks/`. A fifth of the frames show no polyp."""
        rng = np.random.default_rng([self.seed, list(CENTRE_TINTS).index(name)])
        for kind in ("images", "masks"):
            (directory / kind).mkdir(parents=True, exist_ok=True)
        for index in range(frame_count):
            image, mask = render_scene(rng, CENTRE_TINTS[name], int(rng.choice(3, p=[0.2, 0.7, 0.1])), self.side)
            PIL.Image.fromarray(apply_scope_mask(image)).save(directory / f"images/{index:03}.jpg", quality=92)
            PIL.Image.fromarray(mask * np.uint8(255)).save(directory / f"masks/{index:03}.png")
        return directory

    def render_clip(self, name: str, polyp_counts: list[int], frames_per_scene: int) -> list[Image]:
        """Return frames that pan over one scene for each entry of `polyp_counts`."""
        rng = np.random.default_rng([self.seed, len(CENTRE_TINTS)])
        frames = []
        for polyp_count in polyp_counts:
            image, _ = render_scene(rng, CENTRE_TINTS[name], polyp_count, self.side + 16)
            for step in np.linspace(0, 16, frames_per_scene).astype(int):
                frames.append(apply_scope_mask(image[step : step + self.side, 8 : 8 + self.side]))
        return frames
