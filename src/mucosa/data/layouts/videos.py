"""Labelled video: a table of frame ranges, or a JSON file of boxes for every frame."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from pydantic import AliasChoices, BaseModel, Field, FiniteFloat

from mucosa.data.dataset import LESION, Frame, Shape
from mucosa.data.io.tables import Row, Table, parse_flag, parse_integer
from mucosa.data.layouts.context import Layout, LayoutContext
from mucosa.data.layouts.origins import apply_row_origin
from mucosa.data.layouts.records import FrameRecord, build_frames, make_size
from mucosa.data.layouts.table import get_row_label
from mucosa.errors import InputError
from mucosa.utils.text import normalize_name
from mucosa.utils.validation import validate_json


class _Box(BaseModel):
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]  # xyxy
    label: str = LESION
    track_id: str | int | None = Field(None, validation_alias=AliasChoices("track_id", "lesion_id"))


class _BoxFile(BaseModel):
    width: int | None = None
    height: int | None = None
    frames: list[list[_Box] | None]  # null where a frame was not read


def read_frames(context: LayoutContext) -> list[Frame]:
    source = context.source
    records: list[FrameRecord] = []
    for path in context.tree.get_annotation_files({".json"}):
        if isinstance(content := source.read_json(path), dict) and "frames" in content:
            videos = source.video_index.find(normalize_name(path.stem).removesuffix("_boxes"), path.parent)
            if len(videos) == 1:
                context.used_files.add(path)
                with source.record_errors(path):
                    records += _read_boxes(validate_json(_BoxFile, content, path), path, videos[0], context)
    frames = build_frames(records, context)

    rows_by_video: dict[Path, list[tuple[Table, Row]]] = defaultdict(list)
    for table in source.read_tables(lambda roles: {"start", "end", "label"} <= roles.keys()):
        context.used_files.add(table.path)
        for row in table.rows:
            name = row.get("video") or row.get("file") or "(no name)"
            if len(videos := source.video_index.find(name, table.path.parent)) == 1:
                rows_by_video[videos[0]].append((table, row))
            else:
                message = (
                    "{n} rows name a video that is missing or ambiguous. Write its path from the table's directory."
                )
                context.problems.add("missing_video", message, f"{table.get_location(row)}: {name}", fatal=True)
    for video, rows in rows_by_video.items():
        with source.record_errors(rows[0][0].path):
            frames += _apply_ranges(context.list_video_frames(video), rows, context)
    context.reason = f"{len(context.used_files):,} files give frame ranges, or boxes for each frame"
    return frames


def _read_boxes(file: _BoxFile, path: Path, video: Path, context: LayoutContext) -> Iterator[FrameRecord]:
    frames = context.list_video_frames(video)
    if len(file.frames) > len(frames):
        message = "{n} box files list more frames than their videos have. Check that they belong together."
        detail = f"{context.tree.get_relative_name(path)}: {len(file.frames)} for {len(frames)}"
        context.problems.add("bad_annotation", message, detail, fatal=True)
    for frame, boxes in zip(frames, file.frames, strict=False):
        if boxes is not None:
            shapes = [
                Shape(box.label, box.bbox, track_id=None if box.track_id is None else str(box.track_id))
                for box in boxes
            ]
            yield FrameRecord(frame, shapes, make_size(file.height, file.width))


def _apply_ranges(frames: list[Frame], rows: list[tuple[Table, Row]], context: LayoutContext) -> list[Frame]:
    """Label the frames of one video. Ranges count from 0 and include both ends."""
    labels: list[tuple[str, ...]] = [()] * len(frames)
    lesion_ids: list[str | None] = [None] * len(frames)
    for table, row in rows:
        label = get_row_label(row, context.options)
        if label is None:
            continue
        start, end = (_parse_frame_number(table, row, role) for role in ("start", "end"))
        if not 0 <= start <= end < len(frames):
            message = "{n} ranges exceed their video, or end before they start. Correct them; frames count from 0."
            detail = f"{table.get_location(row)}: {start} to {end} of {len(frames)}"
            context.problems.add("bad_range", message, detail, fatal=True)
            continue
        earlier_labels = {name for names in labels[start : end + 1] for name in names}
        if any(context.options.is_normal(name) != context.options.is_normal(label) for name in earlier_labels):
            message = "{n} ranges mark frames as both normal and a lesion. Correct their ends."
            context.problems.add("several_labels", message, table.get_location(row), fatal=True)
        labels[start : end + 1] = [names if label in names else (*names, label) for names in labels[start : end + 1]]
        lesion_ids[start : end + 1] = [row.get("lesion_id") or f"{table.path.name}:{row.line}"] * (end + 1 - start)

    is_fully_read = any(parse_flag(row.get("fully_read") or "") for _, row in rows)
    if is_fully_read and not context.options.normal:
        raise InputError(
            f"{rows[0][0].path} declares a video fully read.\nName its unlisted frames' label with --normal."
        )
    if not frames:
        return []
    origin = frames[0]
    for table, row in reversed(rows):
        origin = apply_row_origin(origin, table, row)
    default_label = context.options.normal[0] if is_fully_read else None
    return [
        replace(
            frame,
            label=names[0] if names else default_label,
            other_labels=names[1:],
            lesion_id=lesion_id,
            centre=origin.centre,
            patient=origin.patient,
            fold=origin.fold,
            attributes=origin.attributes,
            lesion_names=origin.lesion_names,
        )
        for frame, names, lesion_id in zip(frames, labels, lesion_ids, strict=True)
    ]


def _parse_frame_number(table: Table, row: Row, role: str) -> int:
    text = row.get(role) or ""
    if (number := parse_integer(text)) is None:
        raise InputError(f"{table.path} line {row.line}: {text!r} is no frame number.\nWrite digits alone, as in 1200.")
    return number


LAYOUT = Layout(
    read_frames, "a table with `video`, `start_frame`, `end_frame` and `label`, or <video>_boxes.json with `frames`"
)
