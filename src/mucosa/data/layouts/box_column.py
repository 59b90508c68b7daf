"""A table column that holds whole boxes as text, such as `[20, 10, 40, 30]`."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from heapq import nlargest
from pathlib import Path

from mucosa.data.dataset import Frame
from mucosa.data.io.images import read_image
from mucosa.data.io.tables import Row, Table, normalize_header
from mucosa.data.io.video import read_video_geometry
from mucosa.errors import InputError

type Box = tuple[float, ...]

# For each convention, the names of its four values in order, as headers and the keys of JSON cells give them.
_CONVENTION_PATTERNS = {
    "xyxy": "xyxy|corners|(pascal)?voc|ltrb|xminyminxmaxymax|x1y1x2y2|x0y0x1y1|lefttoprightbottom",
    "yxyx": "yxyx|yminxminymaxxmax|y1x1y2x2",
    "xywh": "coco|ltwh|(xy|xminymin|x1y1|lefttop)(wh|widthheight)",
    "cxcywh": "yolo|(cxcy|xcyc|xcenterycenter)(wh|widthheight)",
}
_HEADER_PATTERN = re.compile(
    f"(gt|true|lesion|polyp)?((b|bounding)?box(es)?(coords|coordinates)?)?"
    f"(?P<order>{'|'.join(_CONVENTION_PATTERNS.values())})?(b?box(es)?)?(px|pixels|n|norm|normali[sz]ed)?"
)
_NUMBER_PATTERN = re.compile(r"(?<![\w.])-?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?(?![\w.])")
_KEY_PATTERN = re.compile(r"""(?<!\w)([A-Za-z]\w*)["']?\s*[:=]\s*(?=[-.0-9])""")
_SIZE_SAMPLE_COUNT = 32  # of the boxes that extend farthest along each axis, whose frames are decoded
_EDGE_TOLERANCE = 0.02  # as a fraction of the frame size


@dataclass(frozen=True, slots=True)
class BoxCell:
    path: Path
    title: str
    frame: Frame
    boxes: tuple[Box, ...]  # in the table's convention
    order: str  # the normalized names of the four values, if the header or the cell gives them
    error: str | None = None  # for a malformed cell; raised only if the boxes are used


def find_box_column(table: Table) -> str | None:
    for title in table.header:
        if normalize_header(title) and _HEADER_PATTERN.fullmatch(normalize_header(title)):
            cells = (row.cells.get(title, "") for row in table.rows)
            # `[20` is the start of a box that a CSV file does not quote.
            if any(len(_NUMBER_PATTERN.findall(cell)) >= 4 or re.match(r"[\[(]+[0-9]", cell) for cell in cells):
                return title
    return None


def parse_box_cell(table: Table, row: Row, title: str, frame: Frame) -> BoxCell | None:
    """Return the boxes of `row`, or None if it has none."""
    text = row.cells.get(title, "")
    values = list(map(float, _NUMBER_PATTERN.findall(text)))
    if not any(map(str.isdigit, text)) or (set(values) in ({0}, {-1}) and text.count("[") == text.count("]")):
        return None
    keys = _KEY_PATTERN.findall(text)
    header = _HEADER_PATTERN.fullmatch(normalize_header(title))
    order = normalize_header("".join(keys[:4])) or (header["order"] if header else None) or ""
    innermost_lists = re.findall(r"\[([^\[\]()]*)\]", text)
    has_box_lists = all(len(_NUMBER_PATTERN.findall(part)) in (0, 2, 4) for part in innermost_lists)
    has_known_keys = not keys or (_get_named_convention(order) and keys == keys[:4] * (len(values) // 4))
    if not (values and len(values) % 4 == 0 and has_box_lists and has_known_keys and all(map(math.isfinite, values))):
        error = (
            f"{table.path} line {row.line}: {title} is {text[:80]!r}, not four numbers for each box.\n"
            'Write it as "[20, 10, 40, 30]", with the quotes in a CSV file.'
        )
        return BoxCell(table.path, title, frame, (), order, error)
    boxes = tuple(tuple(values[start : start + 4]) for start in range(0, len(values), 4))
    return BoxCell(table.path, title, frame, boxes, order)


def convert_box_cells(cells: Sequence[BoxCell]) -> list[list[Box]]:
    """Return the corners of each cell's boxes. All `cells` have one convention."""
    if error := next((cell.error for cell in cells if cell.error), None):
        raise InputError(error)
    convention = _choose_convention(cells)
    return [[_convert_to_corners(box, convention) for box in cell.boxes] for cell in cells]


def is_relative(cells: Sequence[BoxCell]) -> bool:
    return all(max(box) <= 1 + _EDGE_TOLERANCE for cell in cells for box in cell.boxes)


def _get_named_convention(order: str) -> str | None:
    return next((name for name, pattern in _CONVENTION_PATTERNS.items() if re.fullmatch(pattern, order)), None)


def _choose_convention(cells: Sequence[BoxCell]) -> str:
    first, has_fractions = cells[0], is_relative(cells)
    named_convention = _get_named_convention(first.order)
    if has_fractions and re.fullmatch("xy(wh|widthheight)", first.order):  # YOLO's `xywh` starts with the centre
        candidates = ["xywh", "cxcywh"]
    elif named_convention:
        return named_convention
    else:
        candidates = ["xyxy", "xywh", "cxcywh"] if has_fractions else ["xyxy", "xywh"]
    fitting = [convention for convention in candidates if _fits_frames(cells, convention, has_fractions)]
    if len(fitting) == 1:
        return fitting[0]
    cause = f"fit {' and '.join(fitting)} alike" if fitting else f"fit their frames as none of {', '.join(candidates)}"
    raise InputError(
        f"{first.path}: the boxes in the column {first.title!r} {cause}.\n"
        "Rename the column to bbox_xyxy (two corners), bbox_ltwh (left, top, width, height) or bbox_cxcywh (centre, "
        "width, height)."
    )


def _convert_to_corners(box: Box, convention: str) -> Box:
    if convention == "xyxy":
        return box
    if convention == "yxyx":
        return box[1], box[0], box[3], box[2]
    x, y, width, height = box
    if convention == "cxcywh":
        x, y = x - width / 2, y - height / 2
    return x, y, x + width, y + height


def _fits_frames(cells: Sequence[BoxCell], convention: str, has_fractions: bool) -> bool:
    """Return whether, in `convention`, the boxes have an area and lie inside their frames."""
    boxes = [(_convert_to_corners(box, convention), cell.frame) for cell in cells for box in cell.boxes]
    if any(x1 <= x0 or y1 <= y0 for (x0, y0, x1, y1), _ in boxes):
        return False
    if has_fractions:
        return all(min(box) >= -_EDGE_TOLERANCE and max(box) <= 1 + _EDGE_TOLERANCE for box, _ in boxes)
    read_extent = cache(_read_extent)
    for axis in (0, 1):
        for end, index in nlargest(_SIZE_SAMPLE_COUNT, ((box[2 + axis], i) for i, (box, _) in enumerate(boxes))):
            frame = boxes[index][1]
            if end > (1 + _EDGE_TOLERANCE) * read_extent(frame.path, frame.index is not None)[axis]:
                return False
    return True


def _read_extent(path: Path, is_video: bool) -> tuple[float, float]:
    """Return the width and height of the frames in `path`."""
    with suppress(InputError):  # reported when the frames are validated
        if is_video:
            geometry = read_video_geometry(path)
            height, width = map(max, geometry.upright_size, geometry.displayed_size)
        else:
            height, width = read_image(path).shape[:2]
        return width, height
    return math.inf, math.inf
