"""The exact shape of the field of view. The rest of the screen may identify the patient."""

from __future__ import annotations

import cv2
import numpy as np
from numpy.typing import NDArray

from mucosa.data.screen_text import MIN_TEXT_CONTRAST, compute_stroke_contrast, find_text_lines
from mucosa.data.surround import DARK_LEVEL, WHITE_LEVEL, Background, find_backgrounds
from mucosa.structures.boxes import BoxXYXY
from mucosa.structures.findings import Image
from mucosa.structures.images import compute_channel_max, dilate, erode, shrink_image
from mucosa.structures.masks import fill_convex_hull, find_outlines

type BinaryMask = NDArray[np.uint8]  # (height, width), 0 or 1

_MASK_SIDE = 320
_MIN_VIEW_FRACTION = 0.05  # of the frame's area
_MIN_THICKNESS = 0.06  # of the frame's shorter side: thicker than a stroke of text
_MIN_STROKE_CONTRAST = 14
_MIN_SEAM_FRACTION = 0.55
_MAX_TEXT_GAP = 15  # pixels of the mask
_TEXT_HOLD_FRAME_COUNT = 12


def find_view_mask(image: Image) -> BinaryMask:
    """Return the field of view without any text on it, at no more than `_MASK_SIDE` pixels. Empty if none is found."""
    small = shrink_image(image, _MASK_SIDE)
    text = _find_text(image, small)
    return _find_view(small, text) & (1 - text)


def find_view_box(image: Image) -> BoxXYXY | None:
    """Return the box around the field of view, whatever the surround's colour, or None if no view is found."""
    small = shrink_image(image, _MASK_SIDE)
    view = dilate(_find_view(small, np.zeros(small.shape[:2], np.uint8)), 3)
    return compute_mask_box(view, image.shape[:2]) if view.any() else None


def compute_mask_box(mask: BinaryMask, frame_size: tuple[int, ...]) -> BoxXYXY:
    """Return the box around `mask` in the pixels of a frame of `frame_size`, (height, width)."""
    x, y, width, height = cv2.boundingRect(mask)
    scale_y, scale_x = frame_size[0] / mask.shape[0], frame_size[1] / mask.shape[1]
    return round(x * scale_x), round(y * scale_y), round((x + width) * scale_x), round((y + height) * scale_y)


class VideoViewMask:
    """The view mask of consecutive frames. It holds still where the view fades to black or white at its edge."""

    def __init__(self) -> None:
        self._view = self._text_timeouts = np.zeros((0, 0), np.uint8)

    def update(self, image: Image) -> BinaryMask:
        """Return the mask of the next frame."""
        small = shrink_image(image, _MASK_SIDE)
        text = _find_text(image, small)
        view = _find_view(small, text)
        if self._view.shape != view.shape:
            self._view = self._text_timeouts = np.zeros_like(view)
        # Pixels of earlier views stay only while they cannot hold anything legible, as the layout may have changed.
        brightness = compute_channel_max(small)
        is_blank = ((brightness <= DARK_LEVEL) | (brightness >= WHITE_LEVEL)) & (_find_strokes(small) == 0)
        self._view = view | (self._view & (is_blank | dilate(view, 3)))
        # Text is missed in the frames where a highlight passes behind it.
        self._text_timeouts = np.maximum(np.maximum(self._text_timeouts, 1) - 1, text * _TEXT_HOLD_FRAME_COUNT)
        return self._view & (self._text_timeouts == 0)


def _find_text(image: Image, small: Image) -> BinaryMask:
    """Return the text in `image` as a mask at the size of `small`."""
    boxes = find_text_lines(image)
    mask, scale = np.zeros(small.shape[:2], np.uint8), max(small.shape[:2]) / max(image.shape[:2])
    for x0, y0, x1, y1 in boxes:
        mask[int(y0 * scale) : int(y1 * scale) + 1, int(x0 * scale) : int(x1 * scale) + 1] = 1
    # A line that a highlight made unrecognisable usually lies between others.
    return erode(dilate(mask, _MAX_TEXT_GAP), _MAX_TEXT_GAP) if boxes else mask


def _find_view(small: Image, text: BinaryMask) -> BinaryMask:
    backgrounds = find_backgrounds(small)
    view = _separate_view(small, backgrounds, text)
    if not view.any():
        # A view of one flat red, as when the lens touches the wall, was taken for a background.
        others = [background for background in backgrounds if background.color[0] <= 1.3 * max(background.color[1:])]
        if len(others) < len(backgrounds):
            view = _separate_view(small, others, text) & (1 - _find_strokes(small))
    return view


def _separate_view(small: Image, backgrounds: list[Background], text: BinaryMask) -> BinaryMask:
    """Return the convex hull of the main image, less whatever in its concavities may belong to the surround."""
    excess = np.full(small.shape[:2], 255, np.uint8)  # beyond the tolerance of the nearest background
    for background in backgrounds:
        excess = np.minimum(excess, background.compute_excess(small))
    # Blur and compression fill the gaps between letters, but only with a fraction of the letters' contrast.
    foreground = (excess > dilate(excess, 5) // 5).view(np.uint8)
    thickness = 2 * round(_MIN_THICKNESS * min(small.shape[:2]) / 2) + 1
    core = _select_main_image(_open(_fill_holes(foreground, (2 * thickness) ** 2), thickness), excess)
    tissue = _open(_find_tissue_colors(small), thickness)
    if text.any():
        core = _drop_unrecognized_surround(core, tissue, text)
    core = _cut_at_seams(small, core, tissue)
    for x0, _, x1, _ in find_side_images(core):
        core[:, x0:x1] = 0
    if cv2.countNonZero(core) < _MIN_VIEW_FRACTION * core.size:
        return np.zeros_like(core)

    strokes = _find_strokes(small)
    brightness = compute_channel_max(small)
    panels = _open(((excess == 0) & (brightness > DARK_LEVEL) & (brightness < WHITE_LEVEL)).view(np.uint8), 5)
    view = _fill_holes(core, core.size) | (fill_convex_hull(core) & (1 - (strokes | dilate(panels, 3))))
    if text.any() and view[[1, 1, -2, -2], [1, -2, 1, -2]].any():
        # A screen whose view seems to reach a corner may have a surround that was not recognised.
        y, x = np.ogrid[-1 : 1 : view.shape[0] * 1j, -1 : 1 : view.shape[1] * 1j]
        view &= 1 - (_find_strokes(small, MIN_TEXT_CONTRAST) & (np.hypot(x, y) > 1))
    return erode(view, 3)


def _open(mask: BinaryMask, size: int) -> BinaryMask:
    return dilate(erode(mask, size), size)


def _fill_holes(mask: BinaryMask, max_area: int) -> BinaryMask:
    filled = mask.copy()
    contours, hierarchy = cv2.findContours(mask, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    for index, contour in enumerate(contours):
        if hierarchy.reshape(-1, 4)[index, 3] >= 0 and cv2.contourArea(contour) <= max_area:
            cv2.fillPoly(filled, [contour], 1)
    return filled


def _find_strokes(small: Image, min_contrast: int = _MIN_STROKE_CONTRAST) -> BinaryMask:
    """Return the surroundings of every thin detail, whether or not it is text."""
    contrast = compute_channel_max(np.maximum(*compute_stroke_contrast(small, 7)))
    return dilate((contrast > min_contrast).view(np.uint8), 7)


def _select_main_image(solid: BinaryMask, excess: NDArray[np.uint8]) -> BinaryMask:
    """Keep the largest region, and the regions that fade into the dark: a thumbnail or a logo has sharp edges."""
    selected = np.zeros_like(solid)
    nearby_excess = dilate(excess, 5)
    for rank, outline in enumerate(sorted(find_outlines(solid), key=cv2.contourArea, reverse=True)):
        if rank == 0 or np.mean(nearby_excess[outline[:, 0, 1], outline[:, 0, 0]] < 16) > 0.25:
            cv2.fillPoly(selected, [outline], 1)
    return selected & solid


def _cut_at_seams(small: Image, core: BinaryMask, tissue: BinaryMask) -> BinaryMask:
    """Drop what lies beyond a straight edge across `core`, such as a panel or thumbnails that abut the view."""
    core = core.copy()
    interior = erode(core, 7)
    for axis, oriented in ((1, core), (0, core.T)):
        steps = compute_channel_max(cv2.convertScaleAbs(cv2.Sobel(small, cv2.CV_16S, axis, 1 - axis, ksize=1)))
        steps, inside = (steps, interior) if axis else (steps.T, interior.T)
        # A seam is a step that is much higher than those two pixels to either side.
        is_seam = np.zeros(steps.shape, bool)
        is_seam[:, 2:-2] = steps[:, 2:-2] // 2 > np.maximum(np.maximum(steps[:, :-4], steps[:, 4:]), 2)
        lengths, seam_lengths = np.count_nonzero(inside, axis=0), np.count_nonzero(is_seam & inside, axis=0)
        seams = np.flatnonzero(seam_lengths > np.maximum(_MIN_SEAM_FRACTION * lengths, 0.08 * len(steps)))
        if axis == 0:  # a title or status bar is low; an edge further in belongs to a message box on the view
            seams = seams[np.abs(lengths.cumsum()[seams] / max(lengths.sum(), 1) - 0.5) > 0.25]
        bounds = np.concatenate([[0], seams, [len(lengths)]])
        weights = lengths + 3 * np.count_nonzero(tissue & core, axis=1 - axis)
        largest = int(np.diff(np.append(0, weights.cumsum())[bounds]).argmax())
        oriented[:, : bounds[largest]] = oriented[:, bounds[largest + 1] :] = 0
    return core


def find_side_images(mask: BinaryMask) -> list[BoxXYXY]:
    """Return the thumbnails that touch the left or right of the view: runs of columns of one small height."""
    tops, bottoms = mask.argmax(axis=0), len(mask) - mask[::-1].argmax(axis=0)
    heights = (bottoms - tops) * mask.any(axis=0)
    max_height = int(heights.max())
    view_columns, all_columns = np.flatnonzero(2 * heights >= max_height), np.flatnonzero(heights)
    boxes = []
    for columns in (all_columns[all_columns < view_columns[0]], all_columns[all_columns > view_columns[-1]]):
        if len(columns) > 0.1 * max_height:
            top, bottom = int(np.median(tops[columns])), int(np.median(bottoms[columns]))
            if np.mean((abs(tops[columns] - top) <= 1) & (abs(bottoms[columns] - bottom) <= 1)) > 0.5:
                boxes.append((int(columns[0]), top, int(columns[-1]) + 1, bottom))
    return boxes


def _find_tissue_colors(small: Image) -> BinaryMask:
    red, green, blue = cv2.split(small)
    return ((red > green) & (red - np.minimum(red, blue) > red // 8)).view(np.uint8)


def _drop_unrecognized_surround(core: BinaryMask, tissue: BinaryMask, text: BinaryMask) -> BinaryMask:
    """Keep only the tissue-coloured part of a `core` whose other part has text and reaches two corners of the frame."""
    if not (outlines := find_outlines(tissue & core)):
        return core
    hull = np.zeros_like(core)
    cv2.fillConvexPoly(hull, cv2.convexHull(max(outlines, key=cv2.contourArea)), 1)
    outside = core & (1 - hull)
    is_surround = outside[[0, 0, -1, -1], [0, -1, 0, -1]].sum() >= 2 and (text & outside).any()
    return core & hull if is_surround and cv2.countNonZero(hull) > 0.1 * hull.size else core
