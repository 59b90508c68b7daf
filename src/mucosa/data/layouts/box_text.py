"""Text files with the corners of boxes in pixels: one file per image, or one list for many images."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from mucosa.data.dataset import LESION, Frame, Shape
from mucosa.data.io.file_index import IMAGE_SUFFIXES
from mucosa.data.layouts.context import Layout, LayoutContext
from mucosa.data.layouts.geometry import make_box
from mucosa.data.layouts.records import FrameRecord, build_frames
from mucosa.data.naming import parse_split_name

_NUMBER = r"-?[0-9]{1,9}(?:\.[0-9]+)?"
_CORNERS = rf"({_NUMBER})[\s,]+({_NUMBER})[\s,]+({_NUMBER})[\s,]+({_NUMBER})"
_CORNERS_LINE = re.compile(_CORNERS)
_NAMED_BOX_LINE = re.compile(rf"([^\W\d][^\s,]{{0,99}}(?: [^\W\d]{{1,99}}){{0,4}})[\s,]+{_CORNERS}")
_LIST_LINE = re.compile(rf"(?i)(.{{1,1000}}?(?:{'|'.join(map(re.escape, sorted(IMAGE_SUFFIXES)))}))(?:\s+(.*))?")
_LISTED_BOX = re.compile(rf"{_CORNERS},\s*([0-9]+)")


def read_frames(context: LayoutContext) -> list[Frame]:
    records: list[FrameRecord] = []
    per_image_files = []
    files = context.tree.get_annotation_files({".txt"})
    for siblings in context.tree.group_by_directory(files).values():
        other_files = []
        for path in siblings:
            if _is_box_list(context.source.read_lines(path)):
                context.used_files.add(path)
                with context.report_malformed(path):
                    records += _read_box_list(path, context)
            else:
                other_files.append(path)
        if any(_is_box_file(context.source.read_lines(path)) for path in other_files):
            matches = context.source.matcher.match_files(other_files)
            if matches:
                per_image_files += [
                    path for path in other_files if path in matches or _is_box_file(context.source.read_lines(path))
                ]
    for path, frame in context.pair_with_frames(per_image_files):
        with context.report_malformed(path):
            records.append(FrameRecord(frame, parse_box_file(context.source.read_lines(path))))
    context.reason = f"{len(context.used_files):,} text files give the corners of boxes in pixels"
    return build_frames(records, context)


def _is_box_file(lines: Sequence[str]) -> bool:
    if lines and lines[0].isdecimal():
        return lines == ["0"] or (len(lines) > 1 and _CORNERS_LINE.fullmatch(lines[1]) is not None)
    return bool(lines and _NAMED_BOX_LINE.fullmatch(lines[0]))


def parse_box_file(lines: Sequence[str]) -> list[Shape]:
    """Parse a count followed by lines `xmin ymin xmax ymax` (LDPolypVideo), or lines `class xmin ymin xmax ymax`."""
    has_count = bool(lines) and lines[0].isdecimal()
    box_lines = lines[1:] if has_count else lines
    if has_count and int(lines[0]) != len(box_lines):
        raise ValueError(f"the first line announces {lines[0]} boxes, but {len(box_lines)} follow")
    shapes = []
    for line in box_lines:
        match = (_CORNERS_LINE if has_count else _NAMED_BOX_LINE).fullmatch(line)
        if match is None:
            raise ValueError(f"{line[:80]!r} is not `{'' if has_count else 'class '}xmin ymin xmax ymax`")
        shapes.append(_make_shape(LESION if has_count else match[1], match.groups()[-4:]))
    return shapes


def _make_shape(label: str, corners: Sequence[str]) -> Shape:
    x0, y0, x1, y1 = map(float, corners)
    if x1 < x0 or y1 < y0:  # probably a width and height, which must not be read as a corner
        raise ValueError(f"{' '.join(corners)} is not `xmin ymin xmax ymax`")
    return make_box(label, (x0, y0, x1, y1))


def _is_box_list(lines: Sequence[str]) -> bool:
    matches = (_LIST_LINE.fullmatch(line) for line in lines[:1000])
    return any(match and _LISTED_BOX.match(match[2] or "") for match in matches)


def _read_box_list(path: Path, context: LayoutContext) -> Iterator[FrameRecord]:
    """Read lines `file xmin,ymin,xmax,ymax,class ...`, of the SUN database and of Keras YOLO exports."""
    names_file = path.with_name("_classes.txt")
    class_names = context.source.read_lines(names_file) if names_file.is_file() else []
    if class_names:
        context.used_files.add(names_file)
    records: dict[str, FrameRecord] = {}
    for line in context.source.read_lines(path):
        match = _LIST_LINE.fullmatch(line)
        if match is None:
            raise ValueError(f"{line[:80]!r} does not start with the name of an image")
        name = match[1]
        if len(context.source.frame_index.find(name, path.parent)) > 1:
            name = f"{path.stem}/{name}"  # `case1.txt` describes the directory `case1`
        frame = context.find_image(name, path, context.tree.get_relative_name(path))
        if frame is None:
            continue
        frame = replace(frame, fold=frame.fold or parse_split_name(path.stem))
        record = records.setdefault(frame.id, FrameRecord(frame))
        for text in re.sub(r",\s+", ",", match[2] or "").split():
            box = _LISTED_BOX.fullmatch(text)
            if box is None:
                raise ValueError(f"{text[:80]!r} is not `xmin,ymin,xmax,ymax,class`")
            shape, class_index = _make_shape(LESION, box.groups()[:4]), int(box[5])
            if class_index < len(class_names):
                record.shapes.append(replace(shape, label=class_names[class_index]))
            elif class_index == 0:
                record.shapes.append(shape)
            elif shape.box[:2] != shape.box[2:]:  # SUN marks a frame without a polyp with class 1 and no box
                record.shapes.append(replace(shape, label=f"{LESION} {class_index}"))
    yield from records.values()


LAYOUT = Layout(
    read_frames,
    "text files with a count and then `xmin ymin xmax ymax`, with `class xmin ymin xmax ymax`, or with "
    "`file xmin,ymin,xmax,ymax,class`",
    yields_to=("masks", "polypgen", "coco", "yolo", "voc"),
)
