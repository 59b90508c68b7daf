"""COCO JSON, as CVAT, Label Studio and Roboflow export it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from mucosa.data.dataset import LESION, Frame, Shape
from mucosa.data.io.coco import CocoAnnotation, CocoFile, CocoRle
from mucosa.data.layouts.context import Layout, LayoutContext
from mucosa.data.layouts.origins import apply_field_origin
from mucosa.data.layouts.records import FrameRecord, build_frames, make_size
from mucosa.data.naming import parse_split_name
from mucosa.utils.validation import validate_json


def read_frames(context: LayoutContext) -> list[Frame]:
    records: list[FrameRecord] = []
    for path in context.tree.get_annotation_files({".json"}):
        content = context.source.read_json(path)
        if isinstance(content, dict) and {"images", "annotations"} <= content.keys():
            context.used_files.add(path)
            with context.source.record_errors(path):
                records += _read_records(validate_json(CocoFile, content, path), path, context)
    context.reason = f"{len(context.used_files):,} JSON files list `images` and `annotations`"
    return build_frames(records, context)


def _read_records(coco: CocoFile, path: Path, context: LayoutContext) -> Iterator[FrameRecord]:
    file_name = context.tree.get_relative_name(path)
    class_names = {str(category.id): category.name for category in coco.categories}
    image_ids = {str(image.id) for image in coco.images}
    if len(image_ids) < len(coco.images):
        context.problems.add("bad_annotation", "Two images share an id. Export the set again.", file_name, fatal=True)
    has_only_crowds = all(annotation.iscrowd for annotation in coco.annotations)
    shapes: dict[str, list[Shape]] = defaultdict(list)
    for index, annotation in enumerate(coco.annotations):
        if annotation.reported is False:  # Mucosa's own detections keep the boxes below the operating point
            continue
        shape = annotation.to_shape(class_names.get(str(annotation.category_id), "") if class_names else LESION)
        if shape and shape.label and str(annotation.image_id) in image_ids:
            shape = replace(shape, is_crowd=_is_crowd(annotation, has_only_crowds), track_id=_get_track_id(annotation))
            shapes[str(annotation.image_id)].append(shape)
        else:
            message = "{n} annotations lack an image, a category or a position. Correct or delete them."
            context.problems.add("bad_annotation", message, f"{file_name}: annotation {index}", fatal=True)

    categories = tuple(class_names.items())
    file_fold = parse_split_name(path.stem) or context.make_frame(path).fold
    for image in coco.images:
        if frame := context.find_image(image.file_name, path, file_name):
            frame = apply_field_origin(frame, image.model_extra) if image.model_extra else frame
            yield FrameRecord(
                replace(frame, fold="test" if file_fold == "test" else frame.fold or file_fold),
                shapes.get(str(image.id), []),
                make_size(image.height, image.width),
                coco_id=str(image.id),
                categories=categories,
            )


def _is_crowd(annotation: CocoAnnotation, has_only_crowds: bool) -> bool:
    """CVAT and other tools set `iscrowd` on every brush mask, only because COCO uses run lengths for crowds."""
    is_brush_mask = isinstance(annotation.segmentation, CocoRle) and (
        annotation.attributes is not None or has_only_crowds
    )
    return bool(annotation.iscrowd) and not is_brush_mask


def _get_track_id(annotation: CocoAnnotation) -> str | None:
    track_id = annotation.track_id
    if track_id is None and isinstance(annotation.attributes, dict):
        track_id = annotation.attributes.get("track_id")
    return None if track_id is None else str(track_id)


LAYOUT = Layout(read_frames, "a JSON file with `images` and `annotations`")
