"""Label Studio's JSON and JSON-MIN exports: a list of tasks, with coordinates in per cent."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Annotated, Any
from urllib.parse import unquote

import numpy as np
from numpy.typing import NDArray
from pydantic import AliasChoices, BaseModel, Field, FiniteFloat

from mucosa.data.dataset import LESION, Frame, Shape
from mucosa.data.io.file_index import IMAGE_SUFFIXES, PathIndex
from mucosa.data.layouts import geometry
from mucosa.data.layouts.context import Layout, LayoutContext
from mucosa.data.layouts.origins import apply_field_origin, find_field_roles
from mucosa.data.layouts.records import FrameRecord, build_frames, make_size
from mucosa.data.naming import parse_split_name, remove_upload_prefix
from mucosa.errors import InputError
from mucosa.utils.validation import validate_json

_LABEL_KEYS = AliasChoices("rectanglelabels", "polygonlabels", "brushlabels", "ellipselabels", "labels")


class _Value(BaseModel):
    labels: list[str] = Field([], validation_alias=_LABEL_KEYS)
    choices: list[str] = []
    taxonomy: list[list[str]] = []
    x: FiniteFloat | None = None
    y: FiniteFloat | None = None
    width: FiniteFloat | None = None
    height: FiniteFloat | None = None
    x_radius: FiniteFloat | None = Field(None, alias="radiusX")
    y_radius: FiniteFloat | None = Field(None, alias="radiusY")
    rotation: FiniteFloat = 0
    points: list[tuple[FiniteFloat, FiniteFloat]] | None = None
    rle: list[Annotated[int, Field(ge=0, le=255)]] | None = None


class _Result(BaseModel):
    id: str | int | None = None  # shared by a region and the labels or choices that are attached to it
    type: str = ""
    value: _Value = _Value.model_validate({})
    original_width: FiniteFloat | None = None
    original_height: FiniteFloat | None = None


class _Annotation(BaseModel):
    result: list[_Result] = []
    was_cancelled: bool = False
    ground_truth: bool = False


class _Task(BaseModel):
    data: dict[str, Any]
    annotations: list[_Annotation] = Field([], validation_alias=AliasChoices("annotations", "completions"))


def read_frames(context: LayoutContext) -> list[Frame]:
    records: list[FrameRecord] = []
    for path in context.tree.get_annotation_files({".json"}):
        content = context.source.read_json(path)
        content = content if isinstance(content, list) else [content]  # a storage holds one file per task
        keys = {key for task in content if isinstance(task, dict) for key in task}
        is_minimal = "annotation_id" in keys and not keys & {"data", "bbox"}
        if is_minimal or ("data" in keys and keys & {"annotations", "completions"}):
            context.used_files.add(path)
            with context.source.record_errors(path):
                tasks = validate_json(
                    list[_Task], list(map(_expand_minimal_task, content)) if is_minimal else content, path
                )
                if is_minimal and not any(annotation.result for task in tasks for annotation in task.annotations):
                    raise InputError(f"{path} has no field that is known to hold labels.\nExport JSON, not JSON-MIN.")
                records += _read_records(tasks, path, context)
    context.reason = f"{len(context.used_files):,} JSON files list tasks with annotations"
    return build_frames(records, context)


def _expand_minimal_task(task: object) -> object:
    """Convert a task of JSON-MIN, in which each control's results lie under the control's name."""
    if not isinstance(task, dict):
        return task
    results: list[object] = []
    label_field = find_field_roles(tuple(task)).get("label")
    for name, value in task.items():
        if isinstance(value, list) and all(isinstance(region, dict) for region in value):
            results += [region | {"value": region} for region in value]
        elif name.casefold() == "choices" or name == label_field:
            results.append({"value": value if isinstance(value, dict) else {"choices": [value]}})
    return {"data": task, "annotations": [{"result": results}] if task.get("annotation_id") else []}


def _read_records(tasks: list[_Task], path: Path, context: LayoutContext) -> Iterator[FrameRecord]:
    # On upload, Label Studio adds a prefix to a name, replaces its spaces, and removes its other special characters.
    uploaded_names = PathIndex((_simplify_name(image.name), image) for image in context.source.frame_images)
    for index, task in enumerate(tasks):
        annotations = [annotation for annotation in task.annotations if not annotation.was_cancelled]
        if not annotations:
            continue
        name = _get_image_name(task)
        if not context.source.frame_index.find(name):
            name = remove_upload_prefix(name)
        if not context.source.frame_index.find(name) and len(images := uploaded_names.find(name)) == 1:
            name = str(images[0])
        if frame := context.find_image(name, path, context.tree.get_relative_name(path)):
            frame = apply_field_origin(replace(frame, fold=frame.fold or parse_split_name(path.stem)), task.data)
            for annotation in [annotation for annotation in annotations if annotation.ground_truth] or annotations:
                with context.report_malformed(path, f"task {index + 1}"):
                    yield _convert_annotation(annotation, frame)


def _simplify_name(name: str) -> str:
    return re.sub(r"[^-\w.]", "", name.replace(" ", "_"))


def _get_image_name(task: _Task) -> str:
    for value in task.data.values():
        if isinstance(value, str):
            name = unquote(value.partition("?d=")[2] or value.partition("?")[0])  # `?d=` serves local files
            if PurePosixPath(name).suffix.lower() in IMAGE_SUFFIXES:
                return name
    return "(no image)"


def _convert_annotation(annotation: _Annotation, frame: Frame) -> FrameRecord:
    record = FrameRecord(frame)
    results_by_id: dict[object, list[_Result]] = {}
    for index, result in enumerate(annotation.result):
        results_by_id.setdefault(result.id or (index,), []).append(result)
    for results in results_by_id.values():
        labels = [label for result in results for label in result.value.labels]
        choices = [choice for result in results for choice in result.value.choices]
        choices += [branch[-1] for result in results for branch in result.value.taxonomy if branch]
        shapes = (_convert_region(result, next(iter(labels + choices), LESION)) for result in results)
        if shape := next(filter(None, shapes), None):
            record.shapes.append(shape)
        elif choices:
            record.tags += choices
        elif results[0].type not in ("textarea", "rating", "number", "relation", "datetime", "choices"):
            record.unsupported_types.append(results[0].type)
    return record


def _convert_region(result: _Result, label: str) -> Shape | None:
    value, size = result.value, make_size(result.original_height, result.original_width)
    if value.rle is not None:
        return geometry.make_mask_shape(label, decode_brush(bytes(value.rle), size or (0, 0)), 0, 0, size or (0, 0))
    if value.points is not None:
        return replace(geometry.make_polygon(label, np.array(value.points) / 100), relative=True)
    if value.x is None or value.y is None:
        return None
    if value.x_radius is not None and value.y_radius is not None:
        points = geometry.get_ellipse_points((value.x, value.y), (value.x_radius, value.y_radius))
        make_shape = geometry.make_polygon
    elif value.width is not None and value.height is not None:
        points = geometry.get_box_corners(value.x, value.y, value.x + value.width, value.y + value.height)
        make_shape = geometry.make_box
    else:
        return None
    # The rotation is in pixels, about (x, y): the first corner of a rectangle, or the centre of an ellipse.
    extent = np.array(size[::-1] if size and min(size) > 0 and value.rotation else (1, 1), float)
    points = geometry.rotate_points(points * extent, value.rotation, extent * (value.x, value.y)) / extent
    return replace(make_shape(label, points / 100), relative=True)


def decode_brush(encoded: bytes, size: tuple[int, int]) -> NDArray[np.bool_]:
    """Decode a brush mask of `size` (height, width): RGBA samples in the bit-packed runs of thi.ng's `rle-pack`."""
    geometry.check_mask_size(size)
    position = 0

    def read_bits(count: int) -> int:
        nonlocal position
        start, end = position // 8, (position + count + 7) // 8
        if end > len(encoded):
            raise ValueError("a brush mask is truncated")
        position += count
        return int.from_bytes(encoded[start:end]) >> (-position % 8) & ((1 << count) - 1)

    sample_count, sample_bits = read_bits(32), read_bits(5) + 1
    if sample_count != 4 * size[0] * size[1]:
        raise ValueError(f"a brush mask has {sample_count // 4:,} pixels, but its image {size[1]}x{size[0]}")
    length_bits = [read_bits(4) + 1 for _ in range(4)]
    is_marked = np.zeros(sample_count // 4, bool)
    start = 0
    while start < sample_count:
        is_repeat = read_bits(1)
        end = min(start + 1 + read_bits(length_bits[read_bits(2)]), sample_count)
        # Alpha is every fourth sample. It is 0 outside the stroke, and the stroke's opacity varies between versions.
        if not is_repeat:
            for index in range(start, end):
                if read_bits(sample_bits) and index % 4 == 3:
                    is_marked[index // 4] = True
        elif read_bits(sample_bits):
            is_marked[start // 4 : end // 4] = True
        start = end
    return is_marked.reshape(size)


LAYOUT = Layout(
    read_frames, "a JSON list of tasks, each with `data` and `annotations`", yields_to=("masks", "coco", "yolo")
)
