"""Frames with truth and findings drawn on them."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from mucosa.data.view_mask import BinaryMask, VideoViewMask, compute_mask_box, find_view_mask
from mucosa.structures.findings import Findings, Image
from mucosa.structures.images import shrink_image
from mucosa.structures.masks import find_contours
from mucosa.utils.io import atomic_write

# Green and blue stand out on mucosa, and differ in lightness too.
TRUTH_COLOR, PREDICTION_COLOR = (110, 255, 80), (30, 150, 255)


def draw_findings(
    image: Image, findings: Findings, color: tuple[int, int, int], outline: Sequence[NDArray[np.int32]] = ()
) -> Image:
    """Return a copy of `image` with outlines, reported boxes, their scores, and the heat map."""
    canvas = image.copy()
    height, width = image.shape[:2]
    thickness = max(1, round(max(height, width) / 220))
    if findings.heat is not None:
        alpha = np.asarray(
            cv2.resize(0.6 * findings.heat.astype(np.float32), (width, height), interpolation=cv2.INTER_LINEAR),
            np.float32,
        )
        canvas = np.asarray(cv2.blendLinear(canvas, np.full_like(canvas, color), 1 - alpha, alpha), np.uint8)
    contours = list(outline) if findings.mask is None else find_contours(findings.mask)
    cv2.drawContours(canvas, contours, -1, color, thickness, cv2.LINE_AA)
    if findings.boxes is not None and (color == PREDICTION_COLOR or not contours):
        boxes = findings.boxes[findings.boxes.reported]
        for (x0, y0, x1, y1), score in zip(boxes.xyxy.round().astype(int).tolist(), boxes.scores, strict=True):
            cv2.rectangle(canvas, (x0, y0), (x1, y1), color, max(1, thickness // 2) if contours else thickness)
            if color == PREDICTION_COLOR:
                origin = (x0 + 2, max(y0 - 2 * thickness, 9 * thickness))
                cv2.putText(
                    canvas,
                    f"{score:.2f}",
                    origin,
                    cv2.FONT_HERSHEY_SIMPLEX,
                    thickness / 3.5,
                    (255, 255, 255),
                    1,
                    cv2.LINE_AA,
                )
    return canvas


def blank_outside_view(image: Image, drawn: Image) -> Image:
    """Return `drawn` with black outside the field of view of `image`, since the rest may identify the patient.

    Args:
        image: The frame as it was read.
        drawn: The same frame, with or without findings drawn on it.
    """
    return _apply_view_mask(drawn, find_view_mask(image))


class VideoViewBlanker:
    """`blank_outside_view` for the consecutive frames of one video, with an outline that does not flicker."""

    def __init__(self) -> None:
        self._view_mask = VideoViewMask()

    def blank(self, image: Image, drawn: Image) -> Image:
        return _apply_view_mask(drawn, self._view_mask.update(image))


def _apply_view_mask(drawn: Image, view_mask: BinaryMask) -> Image:
    enlarged = cv2.resize(view_mask, drawn.shape[1::-1], interpolation=cv2.INTER_LINEAR)
    return np.asarray(cv2.copyTo(drawn, enlarged), np.uint8)


def encode_page_image(image: Image, drawn: Image, side: int = 280) -> str:
    """Return `drawn` as a JPEG data URL of at most `side` pixels, blanked and cropped to the view of `image`."""
    view_mask = find_view_mask(image)
    pixels = _apply_view_mask(drawn, view_mask)
    if view_mask.any():
        x0, y0, x1, y1 = compute_mask_box(view_mask, image.shape[:2])
        pixels = pixels[y0:y1, x0:x1]
    return "data:image/jpeg;base64," + base64.b64encode(encode_image(shrink_image(pixels, side), ".jpg", 80)).decode()


def encode_image(pixels: NDArray[np.uint8], suffix: str, quality: int = 90) -> bytes:
    stored = pixels if pixels.ndim == 2 else cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR)
    return cv2.imencode(suffix, stored, [cv2.IMWRITE_JPEG_QUALITY, quality] if suffix == ".jpg" else [])[1].tobytes()


def write_image(path: Path, pixels: NDArray[np.uint8], quality: int = 90) -> None:
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(encode_image(pixels, path.suffix, quality))
