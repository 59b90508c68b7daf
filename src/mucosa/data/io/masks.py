"""Mask files in any encoding, as a label map and the name of each label."""

from __future__ import annotations

from pathlib import Path

import cv2
import numpy as np
import PIL.Image
from numpy.typing import NDArray

from mucosa.data.io.images import open_image
from mucosa.errors import InputError
from mucosa.structures.findings import Mask
from mucosa.structures.images import compute_channel_max, dilate, erode
from mucosa.structures.masks import find_regions
from mucosa.utils import limits

BACKGROUND, WHITE = "0", "255"
_MAX_CLASS_INDEX = 64
_MAX_BORDER_GREY = 32  # the brightest grey that a screen's nearly black border leaves in a mask
_MIN_LOSSY_FOREGROUND = 24
_COLOR_NAMES = {
    0xFF0000: "red",
    0x00FF00: "green",
    0x0000FF: "blue",
    0xFFFF00: "yellow",
    0xFF00FF: "magenta",
    0x00FFFF: "cyan",
}

type NamedMask = tuple[Mask, tuple[str, ...]]


def read_mask(path: Path) -> NamedMask:
    """Return a label map and the name of each label: a grey value such as `255`, or a colour such as `red`.

    Label 0 is always named `0`. Compression noise and smoothed edges take the nearest true value.
    """
    image = open_image(path)
    pixels = _extract_pixels(image)
    brightness = pixels if pixels.ndim == 2 else compute_channel_max(pixels)
    peak = int(brightness.max())
    if peak == 0:
        return np.zeros(brightness.shape, np.uint8), (BACKGROUND,)
    if image.format in ("JPEG", "MPO"):
        if peak < 8 and np.mean(brightness > 0) > 1e-3:
            raise InputError(f"{path} cannot be read: JPEG has blurred its small class indices; save it as PNG")
        return _label_lossy(pixels, brightness)
    if pixels.ndim == 2 and np.count_nonzero(pixels) == np.count_nonzero(is_peak := pixels == peak):
        return is_peak.view(np.uint8), (BACKGROUND, str(peak))

    # The rest is costly, and all of its work lies in the box around the foreground and a margin of background.
    x, y, width, height = cv2.boundingRect(brightness)
    window = np.s_[max(y - 2, 0) : y + height + 2, max(x - 2, 0) : x + width + 2]
    labels = np.zeros(brightness.shape, np.uint8)
    labels[window], names = _label_lossless(pixels[window], brightness[window], labels.size - labels[window].size)
    return labels, names


def _extract_pixels(image: PIL.Image.Image) -> NDArray[np.uint8]:
    """Return (height, width) if the image has no colour, else (height, width, 3)."""
    if image.mode.startswith("I") or image.mode == "F":
        values = np.asarray(image)
        return (values if values.max() < 256 else values / values.max() * 255).round().astype(np.uint8)
    if image.mode in ("L", "1"):
        return np.asarray(image if image.mode == "L" else image.convert("L"))
    if image.mode == "P" and not image.has_transparency_data and 0 not in image.convert("L").getextrema():
        palette = image.getpalette() or [0, 0, 0]
        if any(palette[:3]) and min(palette[:3]) < 255:  # with no black, the first entry is the background
            return np.asarray(image)
    mode = "RGBA" if image.has_transparency_data else "RGB"
    channels = [np.asarray(channel) for channel in (image if image.mode == mode else image.convert(mode)).split()]
    if len(channels) == 4 and (alpha := channels.pop()).min() < 255:
        is_opaque = alpha > alpha.max() // 2
        channels = [channel * is_opaque for channel in channels]
        if not any(channel.any() for channel in channels):
            return is_opaque.astype(np.uint8) * np.uint8(255)
    red, green, blue = channels
    chroma = max(cv2.norm(red, green, cv2.NORM_INF), cv2.norm(blue, green, cv2.NORM_INF))
    return green if chroma <= (48 if image.format == "JPEG" else 2) else np.asarray(cv2.merge(channels), np.uint8)


def _label_lossy(pixels: NDArray[np.uint8], brightness: NDArray[np.uint8]) -> NamedMask:
    """Threshold at half the peak brightness, and give each region its commonest pure colour."""
    foreground = brightness > max(int(brightness.max()) // 2, _MIN_LOSSY_FOREGROUND)
    if pixels.ndim == 2:
        return foreground.view(np.uint8), (BACKGROUND, WHITE) if foreground.any() else (BACKGROUND,)
    # A hue has one bit for each channel that is on.
    hues = (pixels[foreground] > brightness[foreground, None] // 2) @ np.array([4, 2, 1], np.uint8)
    regions, _, areas = find_regions(foreground)
    votes = np.bincount(regions[foreground] * 8 + hues, minlength=8 * (len(areas) + 1)).reshape(-1, 8)
    used_hues, region_labels = np.unique(np.append(0, votes[1:].argmax(axis=1)), return_inverse=True)
    colors = [(hue >> 2) * 0xFF0000 + (hue >> 1 & 1) * 0xFF00 + (hue & 1) * 0xFF for hue in used_hues.tolist()]
    return region_labels.astype(np.uint8)[regions], tuple(format_mask_value(color, is_color=True) for color in colors)


def _label_lossless(pixels: NDArray[np.uint8], brightness: NDArray[np.uint8], cropped_count: int) -> NamedMask:
    """Give each true value a label, and every other value the label of the nearest true one.

    Args:
        cropped_count: The number of background pixels that were cropped from around `pixels`.
    """
    is_color = pixels.ndim == 3
    packed = pixels @ np.array([1 << 16, 1 << 8, 1], np.int32) if is_color else pixels
    values, indices = np.unique(packed, return_inverse=True) if is_color else (np.arange(256), pixels)
    indices = indices.reshape(brightness.shape)
    counts = np.bincount(indices.ravel(), minlength=len(values))
    counts[0] += cropped_count
    is_true = counts > 0
    if np.count_nonzero(values[is_true]) > 1 and brightness.max() > _MAX_CLASS_INDEX:
        # A true value fills areas. One that only lines an edge comes from smoothing or compression.
        spread = dilate(pixels, 3) - erode(pixels, 3)
        is_interior = (compute_channel_max(spread) if is_color else spread) == 0
        interior_counts = np.bincount(indices[is_interior], minlength=len(values))
        interior_counts[0] += cropped_count
        is_thin = is_true & (interior_counts <= counts / 2)
        if is_thin.sum() > 2 or is_thin[values <= _MAX_BORDER_GREY].any():  # smoothed
            is_true = interior_counts > counts / 2
            if not is_color:
                is_true &= values > _MAX_BORDER_GREY
            if np.count_nonzero(values[is_true]) < 2:
                return _label_lossy(pixels, brightness)
        else:
            is_true = interior_counts > 0
            is_true[indices.flat[brightness.argmax()]] = True
    true_values = np.union1d([0], values[is_true])
    if len(true_values) > limits.MAX_CLASSES:
        return _label_lossy(pixels, brightness)
    shifts = np.array([16, 8, 0] if is_color else [0])
    channels = values[:, None] >> shifts & 255
    nearest = np.argmin([np.abs(channels - (value >> shifts & 255)).sum(axis=1) for value in true_values], axis=0)
    return nearest.astype(np.uint8)[indices], tuple(
        format_mask_value(value, is_color) for value in true_values.tolist()
    )


def format_mask_value(value: int, is_color: bool) -> str:
    """Return the name of a grey level or, if `is_color`, of a colour packed as 0xRRGGBB."""
    if not is_color or value == (value & 255) * 0x010101:
        return str(value & 255)
    return _COLOR_NAMES.get(value, f"#{value:06x}")
