"""Conversion of a frame's annotation to `Findings`, the type of a model's predictions."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from mucosa.data.dataset import Frame, Shape
from mucosa.data.io.masks import read_mask
from mucosa.errors import InputError
from mucosa.structures.findings import Boxes, Findings, Mask
from mucosa.structures.masks import masks_to_boxes

# A region under this fraction of the frame, 5 pixels square at 500 x 500, is a stray dot rather than a lesion.
MIN_REGION_FRACTION = 1e-4


def load_ground_truth(frame: Frame, class_ids: Mapping[str, int]) -> Findings:
    """Return a validated frame's lesion boxes, and its mask if the data has outlines. Crowd regions are excluded."""
    if frame.annotation is None:
        return Findings()
    if frame.annotation.mask is not None:
        indices, values = read_mask(frame.annotation.mask)
        names = dict(frame.annotation.value_names)
        lookup = np.array([class_ids.get(names.get(value, value), 0) for value in values], np.uint8)
        return mask_to_findings(lookup[indices])
    shapes = [shape for shape in frame.annotation.shapes if class_ids.get(shape.label) and not shape.is_crowd]
    labels = [class_ids[shape.label] for shape in shapes]
    boxes = Boxes.from_arrays([compute_shape_box(shape, frame.size) for shape in shapes], labels=labels)
    return Findings(
        boxes=boxes, mask=rasterize_shapes(shapes, labels, frame.size) if frame.annotation.outlined else None
    )


def load_crowd_boxes(frame: Frame, class_ids: Mapping[str, int]) -> Boxes:
    """Return the boxes of COCO's `iscrowd` regions, in which a detection is neither a true nor a false positive."""
    shapes = frame.annotation.shapes if frame.annotation else ()
    crowds = [shape for shape in shapes if shape.is_crowd and class_ids.get(shape.label)]
    return Boxes.from_arrays(
        [compute_shape_box(shape, frame.size) for shape in crowds], labels=[class_ids[shape.label] for shape in crowds]
    )


def get_track_ids(frame: Frame, class_ids: Mapping[str, int]) -> list[str | None]:
    """Return the annotated track id of each box of `load_ground_truth`. The list is empty for a mask file."""
    shapes = frame.annotation.shapes if frame.annotation else ()
    return [shape.track_id for shape in shapes if class_ids.get(shape.label) and not shape.is_crowd]


def mask_to_findings(mask: Mask) -> Findings:
    return Findings(boxes=masks_to_boxes(mask, MIN_REGION_FRACTION * mask.size), mask=mask)


def compute_shape_box(shape: Shape, size: tuple[int, int]) -> NDArray[np.float64]:
    extent = np.tile(size[::-1], 2)
    if not shape.box:
        x, y, width, height = cv2.boundingRect(rasterize_shapes([shape], [1], size))
        return np.array([x, y, x + width, y + height], float)
    return (np.array(shape.box, float) * (extent if shape.relative else 1)).clip(0, extent)


def rasterize_shapes(shapes: list[Shape], labels: list[int], size: tuple[int, int]) -> Mask:
    """Rasterize outlines as COCO does."""
    from faster_coco_eval.core import mask as coco_mask

    mask = np.zeros(size, np.uint8)
    extent = np.array(size[::-1])
    for shape, label in zip(shapes, labels, strict=True):
        for polygon in shape.polygons:
            points = np.reshape(polygon, (-1, 2)) * (extent if shape.relative else 1)
            # An extreme coordinate would make the rasterizer iterate over millions of pixels.
            (rle,) = coco_mask.frPyObjects([points.clip(-extent, 2 * extent).ravel().tolist()], *size)
            mask[coco_mask.decode(rle) > 0] = label
        if shape.rle is not None:
            mask[_decode_rle(shape.rle, size)] = label
    return mask


def _decode_rle(rle: Mapping[str, Any], size: tuple[int, int]) -> NDArray[np.bool_]:
    from faster_coco_eval.core import mask as coco_mask

    if tuple(rle["size"]) != size:
        raise InputError(f"a run-length mask is {rle['size'][1]}x{rle['size'][0]}, but its image {size[1]}x{size[0]}")
    try:
        if isinstance(rle["counts"], str):
            return np.asarray(coco_mask.decode(dict(rle)) > 0)
        if sum(rle["counts"]) != size[0] * size[1]:
            raise ValueError("its runs do not add up to its size")
        return np.repeat(np.arange(len(rle["counts"])) % 2 == 1, rle["counts"]).reshape(size, order="F")
    except (ValueError, RuntimeError) as error:
        raise InputError(f"a run-length mask is malformed: {error}") from error


def make_training_mask(truth: Findings, size: tuple[int, int]) -> Mask:
    """Return the mask or, for boxes without outlines, their inscribed ellipses, which have the same bounding boxes."""
    if truth.mask is not None:
        return truth.mask
    assert truth.boxes is not None
    mask = np.zeros(size, np.uint8)
    for (x0, y0, x1, y1), label in zip(truth.boxes.xyxy.tolist(), truth.boxes.labels.tolist(), strict=True):
        cv2.ellipse(
            mask, (((x0 + x1 - 1) / 2, (y0 + y1 - 1) / 2), (max(x1 - x0 - 1, 1), max(y1 - y0 - 1, 1)), 0), (label,), -1
        )
    return mask
