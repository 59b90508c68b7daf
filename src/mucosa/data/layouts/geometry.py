"""Construction of a `Shape` from the primitives that annotation tools draw."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from mucosa.data.dataset import Shape
from mucosa.data.ground_truth import rasterize_shapes
from mucosa.utils import limits

_ELLIPSE_POINT_COUNT = 64


def _to_points(coordinates: ArrayLike, min_count: int) -> NDArray[np.float64]:
    points = np.asarray(coordinates, float).reshape(-1, 2)
    if not min_count <= len(points) <= limits.MAX_POLYGON_POINTS:
        raise ValueError(f"a shape has {len(points):,} points, not {min_count} to {limits.MAX_POLYGON_POINTS:,}")
    if not np.isfinite(points).all():
        raise ValueError("a coordinate is not a finite number")
    return points


def make_box(label: str, points: ArrayLike) -> Shape:
    """Return the bounding box of two or more `points` (x, y), in any order."""
    corners = _to_points(points, 2)
    return Shape(label, (*corners.min(axis=0).tolist(), *corners.max(axis=0).tolist()))


def make_polygon(label: str, points: ArrayLike) -> Shape:
    vertices = _to_points(points, 3)
    return replace(make_box(label, vertices), polygons=(tuple(vertices.ravel().tolist()),))


def get_box_corners(x0: float, y0: float, x1: float, y1: float) -> NDArray[np.float64]:
    return np.array([[x0, y0], [x1, y0], [x1, y1], [x0, y1]], float)


def get_ellipse_points(centre: Sequence[float], radii: Sequence[float]) -> NDArray[np.float64]:
    angles = np.linspace(0, 2 * np.pi, _ELLIPSE_POINT_COUNT, endpoint=False)
    return np.stack([np.cos(angles), np.sin(angles)], axis=1) * radii + centre


def rotate_points(points: NDArray[np.float64], degrees: float, pivot: ArrayLike) -> NDArray[np.float64]:
    """Rotate clockwise on the screen, where y points down."""
    if not degrees:
        return points
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return (points - np.asarray(pivot)) @ np.array([[cos, sin], [-sin, cos]]) + np.asarray(pivot)


def check_mask_size(size: tuple[int, int]) -> None:
    if min(size) < 1 or size[0] * size[1] > limits.MAX_IMAGE_PIXELS:
        raise ValueError(f"a mask has the size {size[1]}x{size[0]}, not 1 to {limits.MAX_IMAGE_PIXELS:,} pixels")


def make_mask_shape(label: str, patch: NDArray[np.bool_], left: int, top: int, size: tuple[int, int]) -> Shape:
    """Return the region that `patch` marks when placed at (`left`, `top`) in a frame of `size` (height, width)."""
    from faster_coco_eval.core import mask as coco_mask

    check_mask_size(size)
    rows, columns = np.nonzero(patch)
    rows, columns = rows + top, columns + left
    is_inside = (rows >= 0) & (rows < size[0]) & (columns >= 0) & (columns < size[1])
    if not is_inside.any():
        raise ValueError("a mask marks no pixel of the frame")
    rows, columns = rows[is_inside], columns[is_inside]
    mask = np.zeros(size, np.uint8, order="F")
    mask[rows, columns] = 1
    counts: Any = coco_mask.encode(mask)["counts"]
    box = (float(columns.min()), float(rows.min()), float(columns.max() + 1), float(rows.max() + 1))
    return Shape(label, box, rle={"size": size, "counts": counts if isinstance(counts, str) else counts.decode()})


def resize_shape(shape: Shape, size: tuple[int, int], new_size: tuple[int, int]) -> Shape:
    """Map `shape` from a frame of `size` (height, width) to the same frame at `new_size`."""
    if shape.relative:
        return shape
    if shape.rle:
        mask = cv2.resize(rasterize_shapes([shape], [1], size), new_size[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
        resized = make_mask_shape(shape.label, mask > 0, 0, 0, new_size)
        return replace(shape, box=resized.box, rle=resized.rle)

    def scale(coordinates: tuple[float, ...]) -> tuple[float, ...]:
        return tuple((np.reshape(coordinates, (-1, 2)) * new_size[::-1] / size[::-1]).ravel().tolist())

    return replace(shape, box=scale(shape.box), polygons=tuple(map(scale, shape.polygons)))
