"""The backgrounds of an endoscopy screen: flat colours and gradients, as opposed to a camera's image."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from mucosa.structures.findings import Image
from mucosa.structures.images import compute_channel_max, dilate, erode, shrink_image
from mucosa.structures.masks import fill_convex_hull

DARK_LEVEL, WHITE_LEVEL = 40, 245  # a view's lumen and highlights take these values too
_ANALYSIS_SIDE = 128
_MAX_CANDIDATE_COUNT = 8
_MIN_AREA_FRACTION = 0.003
_MIN_EDGE_STEP = 8  # grey levels
_MIN_WHITE_EDGE_STEP = 70  # overexposed tissue is flat too, and falls off steeply
_MIN_SHARP_FRACTION = 0.6  # of a background's outline
_MIN_PANEL_SHARP_FRACTION = 0.85  # for a colour that is in no corner of the frame
_MIN_DARK_PANEL_SHARP_FRACTION = 0.95  # for a dark colour away from the border, which may be the lumen
_MIN_DARK_BORDER_FRACTION = 0.12
_MAX_GRADIENT_ROUGHNESS, _MAX_GRADIENT_RESIDUAL = 9, 3  # grey levels


type Color = tuple[int, ...]  # red, green, blue


@dataclass(frozen=True, slots=True)
class Background:
    color: Color  # of a gradient, the mean
    tolerance: int = 3  # grey levels
    gradient: Image | None = None  # at the analysis size
    extent: NDArray[np.uint8] | None = None  # 1 where `gradient` applies

    def compute_excess(self, image: Image) -> NDArray[np.uint8]:
        """Return by how much each pixel's difference from this background exceeds `tolerance`."""
        size = image.shape[1::-1]
        reference: Any = (*self.color, 0) if self.gradient is None else cv2.resize(self.gradient, size)
        excess = np.maximum(compute_channel_max(cv2.absdiff(image, reference)), self.tolerance) - self.tolerance
        if self.extent is not None:
            excess[cv2.resize(self.extent, size, interpolation=cv2.INTER_NEAREST) == 0] = 255
        return np.asarray(excess, np.uint8)


def find_backgrounds(image: Image) -> list[Background]:
    """Return the backgrounds of the surround and its panels.

    Tissue can be smooth too, but it fades into its neighbours, whereas a background ends at sharp edges.
    """
    small = shrink_image(image, _ANALYSIS_SIDE)
    roughness = compute_channel_max(cv2.subtract(dilate(small, 3), erode(small, 3)))
    backgrounds = _find_flat_backgrounds(small, roughness)
    return backgrounds + _find_gradients(small, roughness, backgrounds)


def _find_flat_backgrounds(small: Image, roughness: NDArray[np.uint8]) -> list[Background]:
    """Try the commonest colours among the flat pixels, and the colour of each dark corner."""
    flat_pixels = small[roughness <= 2].astype(np.int32)
    colors, counts = np.unique(flat_pixels @ np.array([1 << 16, 1 << 8, 1], np.int32), return_counts=True)
    order = np.argsort(-counts, kind="stable")[:_MAX_CANDIDATE_COUNT]
    common = colors[order[counts[order] >= max(_MIN_AREA_FRACTION * roughness.size, 4)]].tolist()
    corners = [tuple(color) for color in small[[0, 0, -1, -1], [0, -1, 0, -1]].tolist()]
    candidates: list[Color] = [(color >> 16, color >> 8 & 255, color & 255) for color in common]
    candidates += [color for color in corners if _is_dark_grey(color)]

    backgrounds: list[Background] = []
    for color in dict.fromkeys(candidates):
        if any(_compute_color_distance(color, known.color) <= 1 for known in backgrounds):
            continue
        background = Background(color)
        is_corner_color = any(_compute_color_distance(color, corner) <= 2 for corner in corners)
        if is_corner_color and _is_dark_grey(color):
            backgrounds.append(background)
            continue
        excess = background.compute_excess(small)
        min_step = _MIN_WHITE_EDGE_STEP if min(color) >= WHITE_LEVEL else _MIN_EDGE_STEP
        min_fraction = _MIN_SHARP_FRACTION if is_corner_color else _MIN_PANEL_SHARP_FRACTION
        if max(color) <= DARK_LEVEL and np.mean(_get_border(excess) == 0) < _MIN_DARK_BORDER_FRACTION:
            min_fraction = _MIN_DARK_PANEL_SHARP_FRACTION
        if _measure_outline_sharpness(excess, min_step) > min_fraction:
            backgrounds.append(background)
    return backgrounds


def _get_border[T: np.generic](pixels: NDArray[T]) -> NDArray[T]:
    return np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])


def _compute_color_distance(first: Color, second: Color) -> int:
    return max(abs(a - b) for a, b in zip(first, second, strict=True))


def _is_dark_grey(color: Color) -> bool:
    return max(color) <= DARK_LEVEL and color[0] - min(color) <= 3


def _find_gradients(small: Image, roughness: NDArray[np.uint8], known: list[Background]) -> list[Background]:
    """Fit a polynomial to each smooth region at a corner of the frame. This covers noisy flat colours too."""
    height, width = roughness.shape
    if min(height, width) < 16:
        return []
    is_smooth = roughness <= _MAX_GRADIENT_ROUGHNESS
    _, regions = cv2.connectedComponents(is_smooth.view(np.uint8), connectivity=4)
    corner_regions = [regions[rows, columns] for rows in (np.s_[:6], np.s_[-6:]) for columns in (np.s_[:6], np.s_[-6:])]
    is_unexplained = is_smooth
    for background in known:
        is_unexplained = is_unexplained & (background.compute_excess(small) > 0)

    gradients = []
    for label in set(np.concatenate(corner_regions).ravel().tolist()) - {0}:
        region = regions == label
        # A flat surround and a dim view form one smooth region, whose border the flat colour already explains.
        border = _get_border(region)
        if (border & _get_border(is_unexplained)).sum() <= border.sum() / 2 or region.mean() < _MIN_AREA_FRACTION:
            continue
        if gradient := _fit_gradient(small, region):
            gradients.append(gradient)
    return gradients


def _fit_gradient(small: Image, region: NDArray[np.bool_]) -> Background | None:
    indices = np.flatnonzero(region)
    indices = indices[:: max(1, len(indices) // 400)]
    all_terms = _list_polynomial_terms(*region.shape)
    terms, pixels = all_terms[indices], small.reshape(-1, 3)[indices].astype(np.float32)
    # The region may run on into tissue of the same colour, so outliers are dropped in rounds.
    is_inlier = np.ones(len(indices), bool)
    for _ in range(4):
        coefficients = np.linalg.lstsq(terms[is_inlier], pixels[is_inlier], rcond=1e-3)[0]
        residuals = np.abs(terms @ coefficients - pixels).max(axis=1)
        median_residual = float(np.median(residuals))
        if median_residual > _MAX_GRADIENT_ROUGHNESS:
            return None
        is_inlier = residuals <= max(1.5 * median_residual, 1)
    red, green, blue = pixels.mean(axis=0).round().astype(int).tolist()
    # Blurred tissue is nearly a polynomial, so a gradient of its colour must fit throughout.
    is_tissue_color = red > max(green, blue)
    if median_residual > _MAX_GRADIENT_RESIDUAL or (is_tissue_color and np.quantile(residuals, 0.8) > 3):
        return None
    gradient = Background(
        color=(red, green, blue),
        tolerance=3 + round(2 * median_residual),
        gradient=(all_terms @ coefficients).clip(0, 255).round().astype(np.uint8).reshape(small.shape),
    )
    extent = dilate(fill_convex_hull(region.view(np.uint8)), 9)
    excess = np.where(extent, gradient.compute_excess(small), np.uint8(1))  # the end of the extent is no step
    is_sharp = _measure_outline_sharpness(excess, _MIN_EDGE_STEP) > _MIN_SHARP_FRACTION
    fits_border = np.mean(_get_border(excess)[_get_border(region)] == 0) > 0.75
    return replace(gradient, extent=extent) if is_sharp and fits_border else None


@lru_cache(maxsize=8)
def _list_polynomial_terms(height: int, width: int) -> NDArray[np.float32]:
    """Return the monomials up to degree 3, and the radius, at each pixel: (height * width, 12)."""
    y, x = np.mgrid[-1 : 1 : height * 1j, -1 : 1 : width * 1j].reshape(2, -1).astype(np.float32)
    radii = [np.hypot(x, y), np.hypot(x, y * height / width)]
    return np.stack([x**i * y**j for i in range(4) for j in range(4 - i)] + radii, axis=1)


def _measure_outline_sharpness(excess: NDArray[np.uint8], min_step: int) -> float:
    """Return the fraction of the outline of the areas with `excess` 0 that lies at a step of more than `min_step`."""
    area = dilate(erode((excess == 0).view(np.uint8), 3), 3)
    outline = area > erode(area, 3)
    return float(np.count_nonzero(outline & (dilate(excess, 5) > min_step)) / max(int(outline.sum()), 1))
