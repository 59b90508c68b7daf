"""The crop that a model sees: the box of the field of view, and the insets that surround or overlap it.

Stored runs were trained on these boxes, so a change to the thresholds changes their predictions.
"""

from __future__ import annotations

from dataclasses import dataclass

import cv2
import numpy as np

from mucosa.data.view_mask import BinaryMask, find_side_images, find_view_box
from mucosa.structures.boxes import BoxXYXY
from mucosa.structures.findings import Image
from mucosa.structures.images import dilate, erode, shrink_image
from mucosa.structures.masks import find_contours, find_region_boxes

_ANALYSIS_SIDE = 128
_MIN_LIT_FRACTION = 0.15
_MIN_SOLIDITY = 0.985  # a second image, where it joins the first, leaves more of their convex hull unlit
_NECK_RADII = (0, 4, 6)  # pixels at the analysis size


@dataclass(frozen=True, slots=True)
class ScreenLayout:
    view: BoxXYXY
    insets: tuple[BoxXYXY, ...] = ()


def detect_screen_layout(image: Image) -> ScreenLayout:
    """Find the field of view and any insets. If no view is found, the whole frame is the view."""
    height, width = image.shape[:2]
    small = shrink_image(_subsample(image), _ANALYSIS_SIDE)
    red, green, blue = cv2.split(small)
    green_or_blue = cv2.max(green, blue)
    brightness = cv2.max(red, green_or_blue)
    chroma = brightness - cv2.min(red, cv2.min(green, blue))

    # The usual surround is black or dark grey, and text is thin. Tissue has colour even where it is dim.
    lit = (((chroma > 7) & (brightness > 16)) | (brightness > 64)).view(np.uint8)
    panels = _find_panels(small, ((cv2.subtract(green_or_blue, red) > 50) & (brightness > 110)).view(np.uint8), lit)
    for x0, y0, x1, y1 in panels:
        lit[max(y0 - 1, 0) : y1 + 1, max(x0 - 1, 0) : x1 + 1] = 0
    lit = dilate(erode(lit, 5), 5)

    def scale_to_frame(box: BoxXYXY) -> BoxXYXY:
        """Add a margin of one pixel, and scale to the frame's pixels."""
        scale_x, scale_y = width / small.shape[1], height / small.shape[0]
        x0, y0 = max(round((box[0] - 1) * scale_x), 0), max(round((box[1] - 1) * scale_y), 0)
        return x0, y0, min(round((box[2] + 1) * scale_x), width), min(round((box[3] + 1) * scale_y), height)

    whole_frame = (0, 0, width, height)
    if cv2.countNonZero(lit) < _MIN_LIT_FRACTION * lit.size or _has_lit_surround(small, lit):
        view = find_view_box(image)
        if view and view[3] - view[1] > 0.6 * height and view[2] - view[0] > 0.4 * width:
            # A green or blue surround beside the view may itself look like a panel, which does no harm.
            return ScreenLayout(view, tuple(map(scale_to_frame, panels)))
    view, thumbnails = _separate_thumbnails(lit)
    return ScreenLayout(scale_to_frame(view) if view else whole_frame, tuple(map(scale_to_frame, panels + thumbnails)))


def crop_field_of_view(image: Image, *, crop: bool, remove_insets: bool) -> tuple[Image, BoxXYXY]:
    """Return the field of view if `crop`, else the whole frame, and its box. `remove_insets` sets insets to black."""
    whole_frame = ScreenLayout((0, 0, image.shape[1], image.shape[0]))
    layout = detect_screen_layout(image) if crop or remove_insets else whole_frame
    left, top, right, bottom = box = layout.view if crop else whole_frame.view
    cropped = image[top:bottom, left:right]
    if remove_insets and layout.insets:
        cropped = cropped.copy()
        for x0, y0, x1, y1 in layout.insets:
            cropped[max(y0 - top, 0) : max(y1 - top, 0), max(x0 - left, 0) : max(x1 - left, 0)] = 0
    return cropped, box


def _subsample(image: Image) -> Image:
    """Reduce a large frame to a quarter of its side. Reading 4 of every 16 pixels is precise enough for a box."""
    if min(image.shape[:2]) < 5 * _ANALYSIS_SIDE:
        return image
    return np.asarray(cv2.resize(image, (image.shape[1] // 4, image.shape[0] // 4)), np.uint8)


def _has_lit_surround(small: Image, lit: BinaryMask) -> bool:
    """Return whether a whole side of the frame is lit and has a constant colour or slope, which tissue has not."""
    for side, is_lit in ((small[:, 0], lit[:, 0]), (small[:, -1], lit[:, -1])):
        if len(side) > 16 and is_lit[0] | is_lit[-1] and np.count_nonzero(is_lit) > 0.6 * len(side):
            line = side.T.astype(np.int16, order="C")
            curvature = np.abs(line[:, :-8] - 2 * line[:, 4:-4] + line[:, 8:]).max(axis=0)
            if np.count_nonzero(curvature <= 3) > 0.8 * len(curvature):
                return True
    return False


def _list_boxes(mask: BinaryMask) -> tuple[list[BoxXYXY], list[int]]:
    """Return the box and the area of each region."""
    boxes, areas = find_region_boxes(mask.view(bool))
    return [(x0, y0, x1, y1) for x0, y0, x1, y1 in boxes.tolist()], areas.tolist()


def _find_panels(small: Image, green_or_blue: BinaryMask, lit: BinaryMask) -> list[BoxXYXY]:
    """Return the scope-position panels: green or blue rectangles that are computer graphics, and not dye."""
    if cv2.countNonZero(green_or_blue) < 0.005 * green_or_blue.size:
        return []
    closed = erode(dilate(green_or_blue, 3), 3)
    panels = []
    for box, area in zip(*_list_boxes(closed), strict=True):
        x0, y0, x1, y1 = box
        width, height = x1 - x0, y1 - y0
        is_panel_size = 0.008 < area / closed.size < 0.25 and 0.4 < width / height < 2.5 and min(width, height) > 4
        if is_panel_size and area > 0.85 * width * height and _is_graphic(small, closed, lit, box):
            panels.append(box)
    return panels


def _is_graphic(small: Image, mask: BinaryMask, lit: BinaryMask, box: BoxXYXY) -> bool:
    """Return whether the region has straight sides and flat colour, and is not enclosed by tissue."""
    x0, y0, x1, y1 = box
    inner = mask[y0 + 1 : y1 - 1, x0 + 1 : x1 - 1]
    # Dye that runs into a corner of the frame has two straight sides. A message box may hide one side of a panel.
    straight_sides = [side for side in (inner[0], inner[-1], inner[:, 0], inner[:, -1]) if side.mean() > 0.9]
    steps = np.abs(np.diff(small[y0:y1, x0:x1, 1].astype(np.int16), axis=0))
    # Just outside the left and right sides; beyond the frame counts as unlit.
    is_side_lit = [0 <= x < lit.shape[1] and lit[y0:y1, x].mean() > 0.5 for x in (x0 - 3, x1 + 2)]
    return bool(len(straight_sides) >= 3 and np.median(steps) <= 2 and not all(is_side_lit))


def _separate_thumbnails(lit: BinaryMask) -> tuple[BoxXYXY | None, list[BoxXYXY]]:
    """Return the box of the main image, and those of any small second images, which may touch it."""
    if cv2.countNonZero(lit) < _MIN_LIT_FRACTION * lit.size:
        return None, []
    contours = find_contours(lit)
    if len(contours) == 1 and cv2.contourArea(contours[0]) > _MIN_SOLIDITY * cv2.contourArea(
        cv2.convexHull(contours[0])
    ):
        x, y, width, height = cv2.boundingRect(contours[0])
        return (x, y, x + width, y + height), []
    boxes = [box for box, area in zip(*_list_boxes(lit), strict=True) if area > 0.004 * lit.size]
    if not boxes:
        return None, []
    lefts, tops, rights, bottoms = zip(*boxes, strict=True)
    union = (min(lefts), min(tops), max(rights), max(bottoms))
    if union[2] - union[0] < 0.65 * len(lit):  # too narrow for a main image and a second one
        return union, []

    # Erosion cuts the neck where a second image overlaps the corner of the first.
    for radius in _NECK_RADII:
        kernel = np.ones((2 * radius + 1,) * 2, np.uint8)
        eroded = np.asarray(cv2.erode(lit, kernel, borderType=cv2.BORDER_CONSTANT, borderValue=0), np.uint8)
        cores, areas = _list_boxes(eroded)
        if len(cores) < 2:
            continue
        cores = [(x0 - radius, y0 - radius, x1 + radius, y1 + radius) for x0, y0, x1, y1 in cores]
        main = cores[areas.index(max(areas))]
        if thumbnails := [core for core in cores if _is_thumbnail(core, main, lit)]:
            return (main, thumbnails) if _covers_lit_area([main, *thumbnails], lit) else (union, [])

    # A second image that overlaps a side of the first has no neck. Only the part beside the first is an inset.
    for box in find_side_images(lit):
        main = (box[2], *union[1:]) if box[0] <= union[0] else (*union[:2], box[0], union[3])
        if _is_thumbnail(box, main, lit, min_aspect_ratio=0.5) and _covers_lit_area([main, box], lit):
            return main, [box]
    return union, []


def _covers_lit_area(boxes: list[BoxXYXY], lit: BinaryMask) -> bool:
    """A dim view can fall into pieces too, but then more is lit than those pieces."""
    remainder = lit.copy()
    for x0, y0, x1, y1 in boxes:
        remainder[y0:y1, x0:x1] = 0
    return bool(remainder.mean() < 0.01)


def _is_thumbnail(box: BoxXYXY, main: BoxXYXY, lit: BinaryMask, min_aspect_ratio: float = 0.8) -> bool:
    """Return whether `box` is a small, well-filled image beside `main`, at the top or bottom of the screen."""
    x0, y0, x1, y1 = box
    width, height = x1 - x0, y1 - y0
    main_width, main_height = main[2] - main[0], main[3] - main[1]
    return bool(
        not main[0] < (x0 + x1) / 2 < main[2]
        and main_height > 0.7 * len(lit)
        and main_width > 0.9 * main_height
        and 0.15 < height / main_height < 0.5
        and min_aspect_ratio < width / height < 1.6
        and min(y0, len(lit) - y1) < 0.15 * len(lit)
        and lit[y0:y1, x0:x1].mean() > 0.75
    )
