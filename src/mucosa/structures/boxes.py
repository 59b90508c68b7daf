"""Box types and arithmetic."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray
from pydantic import FiniteFloat

type BoxXYWH = tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
type BoxXYXY = tuple[int, int, int, int]


def compute_box_areas(xyxy: NDArray[np.float32]) -> NDArray[np.float64]:
    return np.prod(xyxy[:, 2:].astype(float) - xyxy[:, :2], axis=1)


def compute_box_intersections(a: NDArray[np.float32], b: NDArray[np.float32]) -> NDArray[np.float64]:
    """Return the area of the intersection of every pair, (len(a), len(b))."""
    sides = np.minimum(a[:, None, 2:], b[:, 2:]).astype(float) - np.maximum(a[:, None, :2], b[:, :2])
    return np.asarray(sides.clip(0).prod(axis=2))


def compute_box_iou(a: NDArray[np.float32], b: NDArray[np.float32]) -> NDArray[np.float64]:
    """Return the intersection over union of every pair, (len(a), len(b))."""
    intersections = compute_box_intersections(a, b)
    return intersections / np.maximum(compute_box_areas(a)[:, None] + compute_box_areas(b) - intersections, 1e-12)
