"""LabelMe: one JSON file per image. An image without one is unlabelled."""

from __future__ import annotations

import base64
import io
import math

import numpy as np
import PIL.Image
from pydantic import BaseModel, Field, FiniteFloat

from mucosa.data.dataset import Frame, Shape
from mucosa.data.layouts import geometry
from mucosa.data.layouts.context import Layout, LayoutContext
from mucosa.data.layouts.records import FrameRecord, build_frames, make_size
from mucosa.utils.text import normalize_name
from mucosa.utils.validation import validate_json


class _LabelMeShape(BaseModel):
    label: str
    points: list[tuple[FiniteFloat, FiniteFloat]]
    shape_type: str | None = None  # a polygon, in old files
    mask: str | None = None  # a base64 PNG that fills the rectangle `points`


class _LabelMeFile(BaseModel):
    shapes: list[_LabelMeShape]
    flags: dict[str, bool] | None = None
    height: int | None = Field(None, alias="imageHeight")
    width: int | None = Field(None, alias="imageWidth")


def read_frames(context: LayoutContext) -> list[Frame]:
    paths = [
        path
        for path in context.tree.get_annotation_files({".json"})
        if isinstance(content := context.source.read_json(path), dict) and "shapes" in content
    ]
    records = []
    for path, frame in context.pair_with_frames(paths):
        with context.report_malformed(path):
            file = validate_json(_LabelMeFile, context.source.read_json(path), path)
            tags = [name for name, is_set in (file.flags or {}).items() if is_set]
            record = FrameRecord(frame, size=make_size(file.height, file.width), tags=tags)
            for entry in file.shapes:
                if shape := _convert_shape(entry, record.size):
                    record.shapes.append(shape)
                else:
                    record.unsupported_types.append(str(entry.shape_type))
            records.append(record)
    context.reason = f"{len(paths):,} JSON files list `shapes`"
    return build_frames(records, context)


def _convert_shape(entry: _LabelMeShape, size: tuple[int, int] | None) -> Shape | None:
    match normalize_name(entry.shape_type or "polygon"):
        case "polygon":
            return geometry.make_polygon(entry.label, entry.points)
        case "rectangle" | "rotation" | "oriented_rectangle":
            return geometry.make_box(entry.label, entry.points)
        case "circle":
            centre, rim_point = entry.points
            radius = math.dist(centre, rim_point)
            return geometry.make_polygon(entry.label, geometry.get_ellipse_points(centre, (radius, radius)))
        case "mask":
            left, top, _, _ = geometry.make_box(entry.label, entry.points).box
            try:
                with PIL.Image.open(io.BytesIO(base64.b64decode(entry.mask or "")), formats=["PNG"]) as image:
                    geometry.check_mask_size((image.height, image.width))
                    patch = np.asarray(image.convert("L")) > 0
            except (OSError, SyntaxError, PIL.Image.DecompressionBombError) as error:
                raise ValueError("a `mask` is not a base64 PNG") from error
            return geometry.make_mask_shape(entry.label, patch, int(left), int(top), size or (0, 0))
    return None


LAYOUT = Layout(read_frames, "one JSON file per image, with a list of `shapes`", yields_to=("masks", "coco", "yolo"))
