"""One file per frame: YOLO text (`save_txt`, with or without `save_conf`), or Ultralytics' `Results.to_json`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel, FiniteFloat

from mucosa.data.dataset import LESION, FrameSet, Shape
from mucosa.data.io.file_index import DirectoryListing
from mucosa.data.io.yolo import parse_yolo_line
from mucosa.errors import InputError
from mucosa.evaluation.external_predictions.detections import (
    Detection,
    build_predictions,
    fill_absent_frames,
    get_label_categories,
)
from mucosa.evaluation.external_predictions.pairing import (
    Assignment,
    ExternalPredictions,
    ReadOptions,
    assign_to_frames,
)
from mucosa.utils import limits
from mucosa.utils.io import read_json
from mucosa.utils.validation import validate_json

_CLASS_LIST_NAMES = ("classes.txt", "obj.names")
_BOX_FIELD_COUNT = 5  # the class and four coordinates


class _Box(BaseModel):
    x1: FiniteFloat
    y1: FiniteFloat
    x2: FiniteFloat
    y2: FiniteFloat


class _Segments(BaseModel):
    x: list[FiniteFloat]
    y: list[FiniteFloat]


class _Result(BaseModel):
    name: str
    confidence: FiniteFloat
    box: _Box
    segments: _Segments = _Segments(x=[], y=[])


def read_yolo_files(
    listing: DirectoryListing, suffix: str, data: FrameSet, options: ReadOptions
) -> ExternalPredictions:
    """Read the files with `suffix`, `.txt` or `.json`. A frame without a file has no detections."""
    class_lists = [file for file in listing.files if file.name.casefold() in _CLASS_LIST_NAMES]
    files = [file for file in listing.filter_by_suffix({suffix}) if file not in class_lists]
    named = ((listing.get_relative_name(file.with_suffix("")), file) for file in files)
    assignment = assign_to_frames(named, data, listing.root)
    read_file = _read_text_file if suffix == ".txt" else _read_json_file
    by_frame = {frame_id: read_file(file) for frame_id, file in assignment.by_frame.items()}
    categories = {detection.shape.label for detections in by_frame.values() for detection in detections}
    if suffix == ".json":
        names = {name: name for name in categories}
    elif class_lists:
        names = {str(index): name.strip() for index, name in enumerate(_read_text(class_lists[0]).strip().splitlines())}
    else:
        names = _name_class_indices(categories, data)
    filled = fill_absent_frames(Assignment(by_frame, assignment.warnings), data)
    return build_predictions(filled, names, data, options, listing.root)


def _name_class_indices(indices: set[str], data: FrameSet) -> dict[str, str]:
    """Name YOLO's class indices after the labels' categories, in the order of their ids."""
    names = get_label_categories(data)
    if any(frame.annotation and frame.annotation.coco_id is not None for frame in data.frames):
        # A converter may have dropped a category without lesions, such as Roboflow's supercategory.
        if not all(category.isdecimal() and name in data.class_ids for category, name in names.items()):
            return {index: f"class {index}" for index in indices}
        return {str(index): names[category] for index, category in enumerate(sorted(names, key=int))}
    # These are the names that YOLO labels without a class list get.
    return names or {index: LESION if index == "0" else f"{LESION} {index}" for index in indices}


def _read_text(path: Path) -> str:
    limits.check_file_size(path, limits.MAX_TABLE_BYTES)
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"{path} cannot be read as text ({error}).\nSave it as UTF-8.") from error


def _read_text_file(path: Path) -> list[Detection]:
    detections = []
    for line_number, line in enumerate(_read_text(path).splitlines(), 1):
        try:
            if fields := line.split():
                detections.append(_parse_line(fields))
        except ValueError as error:
            raise InputError(
                f"{path} line {line_number} is not a YOLO prediction: {error}.\n"
                "Write `class x_centre y_centre width height confidence`, or a polygon, in fractions of the frame."
            ) from error
    return detections


def _parse_line(fields: list[str]) -> Detection:
    """Parse a box or a polygon, followed by an optional confidence and an optional track id."""
    # A final 1 is a track id only in a line that would otherwise be a triangle without a confidence.
    min_track_id = 1 if len(fields) == _BOX_FIELD_COUNT + 2 else 2
    if (
        len(fields) > _BOX_FIELD_COUNT
        and len(fields) % 2
        and fields[-1].isdecimal()
        and int(fields[-1]) >= min_track_id
    ):
        fields = fields[:-1]
    score = None
    if len(fields) > _BOX_FIELD_COUNT and len(fields) % 2 == 0:
        fields, score = fields[:-1], float(fields[-1])
    return Detection(replace(parse_yolo_line(fields, {}), label=str(int(float(fields[0])))), score)


def _read_json_file(path: Path) -> list[Detection]:
    detections = []
    for result in validate_json(list[_Result], read_json(path), path):
        box, segments = (result.box.x1, result.box.y1, result.box.x2, result.box.y2), result.segments
        if len(segments.x) != len(segments.y) or len(segments.x) > limits.MAX_POLYGON_POINTS:
            raise InputError(
                f"{path} has `segments` with {len(segments.x)} x and {len(segments.y)} y.\nExport it again."
            )
        polygon = tuple(value for point in zip(segments.x, segments.y, strict=True) for value in point)
        polygons = (polygon,) if len(segments.x) >= 3 else ()
        is_normalized = max(box) <= 1  # to_json(normalize=True)
        detections.append(Detection(Shape(result.name, box, polygons, relative=is_normalized), result.confidence))
    return detections
