"""Text that is burned into a frame."""

from __future__ import annotations

import cv2
import numpy as np
from numpy.typing import NDArray

from mucosa.structures.boxes import BoxXYXY
from mucosa.structures.findings import Image
from mucosa.structures.images import dilate, erode, resize_image

_MAX_SIDE, _MIN_SIDE = 960, 200  # of the pyramid levels that are searched
_STROKE_KERNEL_SIZE = 7  # wider than any stroke, at the level where its text is found
MIN_TEXT_CONTRAST = 45
_MIN_TEXT_HEIGHT, _MAX_TEXT_HEIGHT = 5, 24
_MIN_STROKE_COUNT = 5


def compute_stroke_contrast(pixels: NDArray[np.uint8], size: int) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """Return the contrast of bright and of dark details narrower than `size`: the top-hat and black-hat transforms."""
    return pixels - dilate(erode(pixels, size), size), erode(dilate(pixels, size), size) - pixels


def find_text_lines(image: Image) -> list[BoxXYXY]:
    """Return a box around each horizontal line of bright or dark text."""
    height, width = image.shape[:2]
    grey = np.asarray(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), np.uint8)
    boxes = []
    while max(grey.shape) >= _MIN_SIDE and min(grey.shape) > _MAX_TEXT_HEIGHT:
        if max(grey.shape) <= _MAX_SIDE:
            scales = np.tile([width / grey.shape[1], height / grey.shape[0]], 2)
            for contrast in compute_stroke_contrast(grey, _STROKE_KERNEL_SIZE):
                for box in _find_lines(contrast):
                    x0, y0, x1, y1 = (scales * box).round().clip(0, [width, height] * 2).astype(int).tolist()
                    boxes.append((x0, y0, x1, y1))
        grey = resize_image(grey, grey.shape[1] // 2, grey.shape[0] // 2)
    return boxes


def _find_lines(contrast: NDArray[np.uint8]) -> list[BoxXYXY]:
    """Join strokes horizontally, and keep the groups that have the regular body of a line of text."""
    strokes = (contrast > MIN_TEXT_CONTRAST).view(np.uint8)
    if not strokes.any():
        return []
    joined = cv2.morphologyEx(strokes, cv2.MORPH_CLOSE, np.ones((1, 11), np.uint8))
    lines = []
    for contour in cv2.findContours(joined, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]:
        if len(contour) < 4:
            continue
        x, y, width, height = cv2.boundingRect(contour)
        if not _MIN_TEXT_HEIGHT <= height <= _MAX_TEXT_HEIGHT or width < 2 * height:
            continue
        patch = contrast[y : y + height, x : x + width]
        line_strokes = patch > max(MIN_TEXT_CONTRAST, int(patch.max()) // 2)
        if line_strokes[height // 2].tobytes().count(b"\0\1") < 2:  # rejects most highlights at little cost
            continue
        if _is_text(line_strokes, joined[y : y + height, x : x + width] > 0):
            lines.append((x - height, y - 2, x + width + height, y + height + 2))
    return lines


def _is_text(strokes: NDArray[np.bool_], joined: NDArray[np.bool_]) -> bool:
    width = strokes.shape[1]
    stroke_counts = (strokes[:, 1:] > strokes[:, :-1]).sum(axis=1) + strokes[:, 0]
    # The body of a line, from the baseline to the height of its small letters, is crossed by strokes in every row.
    is_body = (joined.mean(axis=1) > 0.7) & (stroke_counts >= _MIN_STROKE_COUNT - 2)
    body_height = int(is_body.sum())
    return bool(
        body_height >= max(_MIN_TEXT_HEIGHT - 1, 0.5 * len(strokes))
        and np.median(stroke_counts[is_body]) >= max(_MIN_STROKE_COUNT, 0.5 * width / body_height)
    )
