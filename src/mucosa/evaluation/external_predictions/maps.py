"""A directory of masks or probability maps."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from mucosa.data.dataset import Frame, FrameSet
from mucosa.data.ground_truth import MIN_REGION_FRACTION, mask_to_findings
from mucosa.data.io.file_index import DirectoryListing, PathIndex
from mucosa.data.io.images import open_image
from mucosa.data.io.masks import BACKGROUND, read_mask
from mucosa.data.layouts.masks import get_mask_stem
from mucosa.errors import InputError
from mucosa.evaluation.external_predictions.pairing import (
    Assignment,
    ExternalPredictions,
    FrameIndex,
    ReadOptions,
    assign_to_frames,
    merge_lesion_classes,
)
from mucosa.structures.findings import Boxes, Findings, Mask
from mucosa.structures.masks import find_regions
from mucosa.utils import limits
from mucosa.utils.concurrency import prefetch

_PREDICTION_SUFFIX = re.compile(r"[_ -](pred(icted|iction)?|prob|seg)$")
_MAX_CLASS_INDEX = 8  # integers up to this are class or instance indices, not 8-bit probabilities
_MAX_GREY_CHROMA = 8  # the difference between channels that re-encoding leaves in a grey image
_MAX_MASK_COLOURS = 16
_MAX_BLACK, _MAX_JPEG_BLACK = 16, 48
_MIN_PURE_FRACTION = 0.9  # of the foreground of a coloured JPEG mask


@dataclass(frozen=True, slots=True)
class _MapStatistics:
    is_coloured: bool = False
    maximum: float = 0
    levels: frozenset[int] | None = frozenset()  # the non-zero values; None if they are fractional or many


def match_map_files(listing: DirectoryListing, files: Sequence[Path], data: FrameSet) -> Assignment[Path]:
    """Assign each file to the frame of its name, with or without a suffix such as `_mask`, or else of its label's."""
    index = FrameIndex(data)
    # PraNet's scripts name a map as the label's mask, and nnU-Net drops the image's `_0000` in the same way.
    masks = PathIndex(
        (str(frame.annotation.mask), frame) for frame in data.frames if frame.annotation and frame.annotation.mask
    )
    named = []
    for file in files:
        name = listing.get_relative_name(file.with_suffix(""))
        if not index.find(name):
            stem = "/".join([*name.split("/")[:-1], _PREDICTION_SUFFIX.sub("", get_mask_stem(file))])
            frames = [] if index.find(stem) else masks.find(name)
            name = str(frames[0].path) if len(frames) == 1 else stem
        named.append((name, file))
    return assign_to_frames(named, data, listing.root)


def read_maps(
    listing: DirectoryListing, files: Sequence[Path], data: FrameSet, options: ReadOptions
) -> ExternalPredictions:
    assignment = match_map_files(listing, files, data)
    # Whether 1 means certainty, a class or 1/255 shows only in the whole set.
    statistics = list(prefetch(_compute_statistics, assignment.by_frame.values()))
    is_coloured = any(entry.is_coloured for entry in statistics)
    maximum = max(entry.maximum for entry in statistics)
    levels = None
    if all(entry.levels is not None for entry in statistics):
        levels = {level for entry in statistics for level in entry.levels or ()}
    has_label_values = levels is not None and set(map(str, levels)) <= data.class_ids.keys()
    has_indices = levels is not None and maximum <= _MAX_CLASS_INDEX
    warnings = list(assignment.warnings)

    load_findings: Callable[[Path, Frame], Findings]
    if len(data.classes.names) > 1 and (
        is_coloured or ((has_label_values or has_indices) and levels not in ({1}, {255}))
    ):
        load_findings, is_mask = partial(_load_class_mask, data=data), True
    else:
        is_mask = is_coloured or has_label_values or has_indices or levels in ({255}, {65535})
        scale = 1 if is_mask else _infer_scale(maximum, levels, listing.root, options)
        load_findings = partial(_load_probability_map, scale=scale, threshold=options.threshold, is_mask=is_mask)
        data, class_warnings = merge_lesion_classes(data)
        warnings += class_warnings
    findings: dict[str, Callable[[], Findings]] = {
        frame.id: partial(load_findings, assignment.by_frame[frame.id], frame)
        for frame in data.frames
        if frame.id in assignment.by_frame
    }
    return ExternalPredictions(data, findings, options.threshold, not is_mask or not (maximum or is_coloured), warnings)


def attach_saved_masks(predictions: ExternalPredictions, directory: Path) -> ExternalPredictions:
    """Add the masks and maps that `mucosa predict` wrote below `directory` to the boxes of its `detections.json`."""
    has_classes = (directory / "class_masks").is_dir()
    listing = DirectoryListing.scan(directory / ("class_masks" if has_classes else "masks"))
    files = match_map_files(listing, listing.images, predictions.data).by_frame
    # A class mask holds category ids. A binary mask holds 255 for category 1.
    categories = [str(value if has_classes else min(value, 1)) for value in range(256)]
    lookup = np.array(
        [0] + [predictions.class_ids_by_category.get(category, 0) for category in categories[1:]], np.uint8
    )

    def load_findings(frame: Frame) -> Findings:
        mask = lookup[np.asarray(open_image(files[frame.id]).convert("L"))]
        findings = replace(predictions.findings[frame.id](), mask=_resize_mask(mask, frame))
        map_file = directory / "probabilities" / files[frame.id].relative_to(listing.root)
        if map_file.is_file():
            return replace(findings, probability_map=_resize_mask(np.asarray(open_image(map_file).convert("L")), frame))
        return findings

    findings: dict[str, Callable[[], Findings]] = {
        frame.id: partial(load_findings, frame)
        for frame in predictions.data.frames
        if frame.id in files and frame.id in predictions.findings
    }
    return replace(predictions, findings=findings, accepts_threshold=False)


def _infer_scale(maximum: float, levels: set[int] | None, source: Path, options: ReadOptions) -> int:
    """Return the value that stands for probability 1."""
    scale = 1 if maximum <= 1 + 1e-3 else 255 if maximum <= 255 else 65535
    if scale == 255 and maximum < scale / 2 and levels is None:
        raise InputError(
            f"{source} has fractional values up to {maximum:g}.\nSave probabilities from 0 to 1, not logits."
        )
    is_ambiguous = maximum < scale / 2 and (scale > 255 or (levels is not None and len(levels) == 1))
    if maximum > 65535 or (is_ambiguous and options.requested_threshold is None):
        raise InputError(
            f"The highest value in {source} is {maximum:g}, which may mean a lesion or a probability of "
            f"{maximum:g}/{scale}.\nSave masks as 0 and 255, or give --threshold to read the values as probabilities."
        )
    return scale


def _compute_statistics(path: Path) -> _MapStatistics:
    values = _read_map(path)
    if values.ndim == 3:
        _check_colours(values, path)
        return _MapStatistics(is_coloured=True)
    maximum = float(values.max())
    if values.dtype.kind == "f" and not np.array_equal(values, values.round()):
        return _MapStatistics(maximum=maximum, levels=None)
    if maximum > 65535:
        return _MapStatistics(maximum=maximum, levels=None)
    levels = np.flatnonzero(np.bincount(values[values > 0].astype(np.intp))).tolist()
    return _MapStatistics(maximum=maximum, levels=frozenset(levels) if len(levels) <= limits.MAX_CLASSES else None)


def _check_colours(pixels: NDArray[np.uint8], path: Path) -> None:
    """A coloured mask has flat colours on black. A colour map or an overlay does not."""
    brightness = pixels.max(axis=2)
    if path.suffix.lower() in (".jpg", ".jpeg", ".webp"):
        interior = pixels[cv2.erode((brightness > _MAX_JPEG_BLACK).view(np.uint8), np.ones((5, 5), np.uint8)) > 0]
        is_pure = ((interior < 64) | (interior > 191)).all(axis=1)
        is_mask = bool(brightness.min() <= _MAX_BLACK and is_pure.sum() >= _MIN_PURE_FRACTION * len(is_pure))
    else:
        colour_count = len(np.unique(pixels[brightness > 0] @ np.array([1 << 16, 1 << 8, 1], np.int32)))
        is_mask = not brightness.all() and colour_count <= _MAX_MASK_COLOURS
    if not is_mask:
        raise InputError(
            f"{path} is a colour-mapped image or an overlay, from which probabilities cannot be recovered.\n"
            "Save the maps in grey (with matplotlib, cmap='gray', vmin=0, vmax=1) or as .npy, or masks on black."
        )


def _read_map(path: Path) -> NDArray[Any]:
    """Return the stored values, (height, width), or uint8 (height, width, 3) if the image has colour."""
    values = _read_array(path) if path.suffix.lower() == ".npy" else _read_image(path)
    if not (np.isfinite(values) & (values >= 0)).all():
        raise InputError(f"{path} has negative or non-finite values.\nSave probabilities from 0 to 1, not logits.")
    return values


def _read_array(path: Path) -> NDArray[np.float32]:
    try:
        array = np.lib.format.open_memmap(path, mode="r").squeeze()
    except (ValueError, OSError, EOFError, SyntaxError, TokenError) as error:
        raise InputError(f"{path} cannot be read as an array of numbers.\nSave it again with numpy.save.") from error
    if array.ndim != 2 or array.dtype.kind not in "biuf" or not 0 < array.size <= limits.MAX_IMAGE_PIXELS:
        raise InputError(
            f"{path} holds {array.dtype} of shape {array.shape}.\nSave one probability per pixel, as (height, width)."
        )
    return np.array(array, np.float32)


def _read_image(path: Path) -> NDArray[Any]:
    image = open_image(path)
    if image.mode[0] in "LIF" and not image.has_transparency_data:
        return np.asarray(image)
    rgba = np.asarray(image.convert("RGBA"))
    rgb, alpha = rgba[..., :3], rgba[..., 3]
    if alpha.min() < 255:
        visible = rgb[alpha > 0]
        if (visible == visible[:1]).all():  # one colour, with the map in its opacity
            return alpha
        rgb = np.where(alpha[..., None] > 127, rgb, np.uint8(0))
    red, green, blue = cv2.split(np.ascontiguousarray(rgb))
    return rgb if max(cv2.absdiff(red, green).max(), cv2.absdiff(blue, green).max()) > _MAX_GREY_CHROMA else green


def _load_probability_map(path: Path, frame: Frame, scale: float, threshold: float, *, is_mask: bool) -> Findings:
    """Threshold the map at the frame's size. Each region scores its mean probability, or 1 in a mask."""
    values = _read_map(path)
    if values.ndim == 3:
        values = read_mask(path)[0]
    probabilities = (values > 0).astype(np.float32) if is_mask else np.minimum(values.astype(np.float32) / scale, 1)
    probabilities = np.asarray(cv2.resize(probabilities, frame.size[::-1], interpolation=cv2.INTER_LINEAR), np.float32)
    if is_mask:
        return mask_to_findings((probabilities >= 0.5).view(np.uint8))
    foreground = (probabilities >= threshold) & (probabilities > 0)
    region_ids, xyxy, areas = find_regions(foreground)
    scores = np.bincount(region_ids[foreground], probabilities[foreground], len(areas) + 1)[1:] / areas
    boxes = Boxes.from_arrays(xyxy, scores)[areas > MIN_REGION_FRACTION * foreground.size]
    probability_map = cv2.convertScaleAbs(probabilities, alpha=255).astype(np.uint8, copy=False)
    return Findings(boxes=boxes, mask=foreground.view(np.uint8), probability_map=probability_map)


def _load_class_mask(path: Path, frame: Frame, data: FrameSet) -> Findings:
    indices: NDArray[np.integer]
    if path.suffix.lower() == ".npy":
        array = _read_array(path).astype(np.intp)
        levels, indices = np.unique(array, return_inverse=True)
        values = tuple(map(str, levels.tolist()))
    else:
        indices, values = read_mask(path)
    names = dict(frame.annotation.value_names) if frame.annotation else {}
    values = tuple(names.get(value, value) for value in values)
    if unknown := [value for value in values if value != BACKGROUND and value not in data.class_ids]:
        raise InputError(
            f"{path} holds the value {unknown[0]}, which no label has.\nSave masks as the labels are saved."
        )
    lookup = np.array([data.class_ids.get(value, 0) for value in values], np.uint8)
    return mask_to_findings(_resize_mask(lookup[indices], frame))


def _resize_mask(mask: Mask, frame: Frame) -> Mask:
    return np.asarray(cv2.resize(mask, frame.size[::-1], interpolation=cv2.INTER_NEAREST_EXACT), np.uint8)
