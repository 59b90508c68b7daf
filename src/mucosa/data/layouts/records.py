"""Conversion of what annotation files say about each frame to labelled frames, for all layouts alike."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from mucosa.data.dataset import Annotation, Frame, Shape
from mucosa.data.io.video import read_video_geometry
from mucosa.data.layouts.context import LayoutContext
from mucosa.data.layouts.geometry import resize_shape
from mucosa.data.naming import LESION_WORDS, is_normal_name, split_words


@dataclass
class FrameRecord:
    """One annotation of one frame. With no shape and no tag, it is a negative."""

    frame: Frame
    shapes: list[Shape] = field(default_factory=list)
    size: tuple[int, int] | None = None  # (height, width), if the file states it
    tags: list[str] = field(default_factory=list)  # labels of the whole frame
    unsupported_types: list[str] = field(default_factory=list)  # of shapes without an area, such as points
    coco_id: str | None = None
    categories: tuple[tuple[str, str], ...] = ()


def build_frames(records: Iterable[FrameRecord], context: LayoutContext) -> list[Frame]:
    """Return frames with shapes or, if no record has a shape and some have tags, frames with classes."""
    unique_records = _remove_duplicates(records, context)
    for record in unique_records:
        for shape_type in record.unsupported_types:
            message = "{n} shapes have no area, and are excluded. A frame with no other shape is unlabelled."
            context.problems.add("unsupported_shape", message, f"{record.frame.id}: {shape_type}")
    shapes = [shape for record in unique_records for shape in record.shapes]
    if not shapes and any(record.tags for record in unique_records):
        return [
            replace(record.frame, label=record.tags[0], other_labels=tuple(record.tags[1:]))
            if record.tags
            else record.frame
            for record in unique_records
        ]

    _correct_pixel_aspect(unique_records)
    has_outlines = not shapes or any(shape.polygons or shape.rle for shape in shapes)
    lesion_labels = {shape.label for shape in shapes}
    frames = []
    for record in unique_records:
        # A frame that is tagged as a lesion but has no shape is not a negative.
        has_lesion_tag = any(
            tag in lesion_labels or (not LESION_WORDS.isdisjoint(split_words(tag)) and not is_normal_name(tag))
            for tag in record.tags
        )
        if not record.shapes and (record.unsupported_types or has_lesion_tag):
            frames.append(record.frame)
            continue
        annotation = Annotation(
            shapes=tuple(record.shapes),
            outlined=has_outlines and all(shape.polygons or shape.rle or shape.is_crowd for shape in record.shapes),
            size=record.size,
            coco_id=record.coco_id,
            categories=record.categories,
        )
        frames.append(replace(record.frame, annotation=annotation))
    return frames


def _remove_duplicates(records: Iterable[FrameRecord], context: LayoutContext) -> list[FrameRecord]:
    records_by_id: dict[str, FrameRecord] = {}
    for record in records:
        first = records_by_id.setdefault(record.frame.id, record)
        if (first.shapes, first.tags) != (record.shapes, record.tags):
            message = (
                "{n} images have several annotations that differ. Keep one, or select one by naming its file as DATA "
                "or its directory with --masks."
            )
            context.problems.add("several_labels", message, record.frame.id, fatal=True)
        elif record.frame.fold == "test" or first.frame.fold is None:  # as when `all.json` lies beside `test.json`
            first.frame = replace(first.frame, fold=record.frame.fold)
    return list(records_by_id.values())


def _correct_pixel_aspect(records: Sequence[FrameRecord]) -> None:
    """Map shapes on a video with non-square pixels from its stored pixels, which tools show, to the decoded size."""
    records_by_video: dict[Path, list[FrameRecord]] = defaultdict(list)
    for record in records:
        if record.frame.index is not None:
            records_by_video[record.frame.path].append(record)
    for video, video_records in records_by_video.items():
        geometry = read_video_geometry(video)
        height, width = geometry.upright_size
        if geometry.upright_size == geometry.displayed_size:
            continue
        boxes = [shape.box for record in video_records for shape in record.shapes if shape.box]
        exceeds_stored_size = any(x1 > 1.02 * width or y1 > 1.02 * height for _, _, x1, y1 in boxes)
        for record in video_records:
            if record.size == geometry.upright_size or (record.size is None and not exceeds_stored_size):
                record.shapes = [
                    resize_shape(shape, (height, width), geometry.displayed_size) for shape in record.shapes
                ]
                record.size = geometry.displayed_size


def make_size(height: float | None, width: float | None) -> tuple[int, int] | None:
    """Return (height, width), or None where a tool omitted the size or wrote 0."""
    return (round(height), round(width)) if height and width else None
