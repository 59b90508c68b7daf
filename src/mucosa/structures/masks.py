"""Connected regions and contours of masks."""

from __future__ import annotations

import cv2
import numpy as np
from numpy.typing import NDArray

from mucosa.structures.findings import Boxes, Mask


def find_regions(foreground: NDArray[np.bool_]) -> tuple[NDArray[np.int32], NDArray[np.int32], NDArray[np.int32]]:
    """Return the 8-connected regions: a map that labels them from 1, their `xyxy` boxes and their areas."""
    _, labels, stats, _ = cv2.connectedComponentsWithStats(np.ascontiguousarray(foreground).view(np.uint8))
    xyxy = np.array(stats[1:, :4], np.int32)
    xyxy[:, 2:] += xyxy[:, :2]
    return np.asarray(labels, np.int32), xyxy, np.asarray(stats[1:, 4], np.int32)


def find_region_boxes(foreground: NDArray[np.bool_]) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Return the boxes and the areas of `find_regions`."""
    mask = np.ascontiguousarray(foreground).view(np.uint8)
    if len(contours := find_contours(mask)) == 1:  # the usual case, and several times faster than labelling
        x, y, width, height = cv2.boundingRect(contours[0])
        return np.array([[x, y, x + width, y + height]], np.int32), np.array([cv2.countNonZero(mask)], np.int32)
    return find_regions(foreground)[1:]


def masks_to_boxes(mask: Mask, min_area: float = 0) -> Boxes:
    """Return one box for each region of each class that has more than `min_area` pixels."""
    x, y, width, height = cv2.boundingRect(mask)
    cropped = mask[y : y + height, x : x + width]
    boxes, labels = [], []
    for label in range(1, int(cropped.max(initial=0)) + 1):
        xyxy, areas = find_region_boxes(cropped == label)
        class_boxes = xyxy[areas > min_area] + (x, y, x, y)
        boxes += class_boxes.tolist()
        labels += [label] * len(class_boxes)
    return Boxes.from_arrays(boxes, labels=labels)


def find_contours(mask: Mask) -> list[NDArray[np.int32]]:
    """Return the vertices of the outer and inner borders of the non-zero regions, each (point_count, 1, 2)."""
    contours, _ = cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    return [np.asarray(contour, np.int32) for contour in contours]


def find_outlines(mask: Mask) -> list[NDArray[np.int32]]:
    """Return every pixel of the outermost borders of the non-zero regions, each (point_count, 1, 2)."""
    contours, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
    return [np.asarray(contour, np.int32) for contour in contours]


def fill_convex_hull(mask: Mask) -> Mask:
    """Return a mask that is 1 in the convex hull of the non-zero pixels."""
    hull = np.zeros_like(mask)
    if contours := find_contours(mask):
        cv2.fillConvexPoly(hull, cv2.convexHull(np.concatenate(contours)), 1)
    return hull
