"""Tables with one row per frame or per box: its class, its mask or its corners, and its origin."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from mucosa.data.dataset import LESION, NORMAL, Annotation, Frame, Shape
from mucosa.data.io.tables import Row, Table, normalize_header, parse_flag
from mucosa.data.label_options import LabelOptions
from mucosa.data.layouts.box_column import BoxCell, convert_box_cells, find_box_column, is_relative, parse_box_cell
from mucosa.data.layouts.context import Layout, LayoutContext
from mucosa.data.layouts.numbered_rows import find_numbered_tables, locate_numbered_rows
from mucosa.data.layouts.origins import apply_row_origin, find_row_image, report_missing_origins
from mucosa.data.layouts.records import FrameRecord, build_frames
from mucosa.data.naming import LESION_WORDS, is_negative_name, is_split_name, parse_split_name, split_words
from mucosa.errors import InputError
from mucosa.utils.text import normalize_name

_BOX_COLUMNS = [
    ("xmin", "ymin", "xmax", "ymax"),
    ("x1", "y1", "x2", "y2", "x3", "y3", "x4", "y4"),
    ("x1", "y1", "x2", "y2"),
    ("x0", "y0", "x1", "y1"),
    ("xtl", "ytl", "xbr", "ybr"),
    ("left", "top", "right", "bottom"),
    *(
        (prefix + x, prefix + y, prefix + width, prefix + height)
        for prefix in ("bbox", "box", "")
        for x, y in (("x", "y"), ("xmin", "ymin"), ("left", "top"), ("xcenter", "ycenter"), ("cx", "cy"))
        for width, height in (("w", "h"), ("width", "height"))
    ),
]
_FURTHER_LABEL_COLUMN = re.compile(
    "(label|finding|class|diagnosis)[2-9]|(second|secondary|third|2nd|3rd|other|additional)(label|finding|diagnosis)s?"
)
# Flags about the patient or the examination, which are not findings.
_METADATA_COLUMN = re.compile(
    "(is|has)?(sex|gender|male|female|smoker|smoking|biopsy|biopsied|resected|reviewed|verified|checked|annotated"
    "|annotator|annotationid|augmented|nbi|wli|difficult|occluded|truncated|unlabell?ed)"
)
_RESULT_FILE_WORDS = {"pred", "preds", "prediction", "predictions", "result", "results", "scores", "output"}
# Multi-hot columns for the position and the view, as in Galar. A frame that has only these set is normal.
_CONTEXT_COLUMN = re.compile(
    "zline|pylorus|ampullaofvater|ileoca?ecalvalve|mouth|o?esophagus|stomach|smallintestine|smallbowel|colon|section"
    "|bubbles|dirt|(no|reduced|good)view|index|unnamed0"
)


@dataclass(frozen=True, slots=True)
class _Entry:
    """What one row says about one frame."""

    frame: Frame
    labels: tuple[str, ...]
    shape: Shape | None
    mask: Path | None
    box_cell: BoxCell | None
    lesion_id: str | None


def read_frames(context: LayoutContext) -> list[Frame]:
    tables = context.source.read_tables(
        lambda roles: bool(roles.keys() & {"file", "frame_number"}) and "start" not in roles
    )
    numbered_paths = find_numbered_tables(tables, context)
    tables = [
        table
        for table in tables
        if ("file" in table.roles or table.path in numbered_paths)
        and not (numbered_paths and table.path not in numbered_paths and is_split_name(table.path.stem))
        and not _holds_predictions(table, context)
        and _holds_labels(table, context)
    ]
    # A score may be the annotator's confidence, but a table without one has the better claim to the same images.
    unscored_names = {row.get("file") for table in tables if "score" not in table.roles for row in table.rows}
    tables = [
        table
        for table in tables
        if "score" not in table.roles or not any(row.get("file") in unscored_names for row in table.rows)
    ]
    entries_by_id: dict[str, list[_Entry]] = defaultdict(list)
    for table in tables:
        context.used_files.add(table.path)
        report_missing_origins(table, context)
        with context.source.record_errors(table.path):
            for entry in _read_entries(table, table.path in numbered_paths, len(tables) > 1, context):
                entries_by_id[entry.frame.id].append(entry)
    if tables:
        others = f" and {len(tables) - 1:,} more tables" if len(tables) > 1 else ""
        context.reason = f"the rows of {context.tree.get_relative_name(tables[0].path)}{others} label frames"

    entries = [entry for frame_entries in entries_by_id.values() for entry in frame_entries]
    if any(row.get("mask") for table in tables for row in table.rows):
        return [frame for frame_entries in entries_by_id.values() if (frame := _merge_masks(frame_entries, context))]
    boxless_entries = [entry for entry in entries if not (entry.shape or entry.box_cell)]
    boxless_labels = {label for entry in boxless_entries for label in entry.labels}
    if len(boxless_entries) < len(entries) and all(
        context.options.is_normal(label) or is_negative_name(label) for label in boxless_labels
    ):
        shapes_by_id = _collect_shapes(entries, context)
        records = (
            FrameRecord(_merge_origins(frame_entries), shapes_by_id[frame_id])
            for frame_id, frame_entries in entries_by_id.items()
        )
        return build_frames(records, context)
    frames = []
    for frame_entries in entries_by_id.values():
        labels = tuple(dict.fromkeys(label for entry in frame_entries for label in entry.labels))
        frames.append(replace(_merge_origins(frame_entries), label=next(iter(labels), None), other_labels=labels[1:]))
    return frames


def get_row_label(row: Row, options: LabelOptions) -> str | None:
    """Return the label. A placeholder such as `NA` is a label only if --normal or --label-map names it."""
    placeholder = row.placeholders.get(row.roles.get("label", ""))
    if placeholder and (options.is_normal(placeholder) or normalize_name(placeholder) in options.renames):
        return placeholder
    return row.get("label")


def _holds_labels(table: Table, context: LayoutContext) -> bool:
    if table.roles.keys() & {"label", "mask"} or _find_box_columns(table) or _find_one_hot_columns(table, context):
        return True
    # Beside masks, a `bbox` column only summarizes them.
    is_chosen = context.options.layout is not None or table.path == context.tree.annotation_file
    return find_box_column(table) is not None and (is_chosen or not context.source.masks.matches)


def _collect_shapes(entries: list[_Entry], context: LayoutContext) -> dict[str, list[Shape]]:
    """Return the shapes by frame id. The tables of one directory share the convention of a box column."""
    shapes_by_id: dict[str, list[Shape]] = defaultdict(list)
    entries_by_column: dict[object, list[tuple[_Entry, BoxCell]]] = defaultdict(list)
    for entry in entries:
        if cell := entry.box_cell:
            entries_by_column[cell.path.parent, cell.title, cell.order].append((entry, cell))
        elif entry.shape:
            shapes_by_id[entry.frame.id].append(entry.shape)
    for column_entries in entries_by_column.values():
        cells = [cell for _, cell in column_entries]
        has_fractions = is_relative(cells)
        with context.source.record_errors(cells[0].path):
            for (entry, cell), boxes in zip(column_entries, convert_box_cells(cells), strict=True):
                if len(entry.labels) not in (0, 1, len(boxes)) and len(boxes) > 1:
                    raise InputError(
                        f"{cell.path} gives {entry.frame.id} {len(boxes)} boxes and {len(entry.labels)} labels.\n"
                        "Write one row for each box."
                    )
                labels = (
                    entry.labels if len(entry.labels) == len(boxes) else (entry.labels[:1] or (LESION,)) * len(boxes)
                )
                track_id = entry.lesion_id if len(boxes) == 1 else None
                shapes_by_id[entry.frame.id] += [
                    Shape(label, box, relative=has_fractions, track_id=track_id)
                    for label, box in zip(labels, boxes, strict=True)
                ]
    return shapes_by_id


def _holds_predictions(table: Table, context: LayoutContext) -> bool:
    """Return whether `table` is a model's output that was saved among the data."""
    if "score" not in table.roles or table.path == context.tree.annotation_file:
        return False
    has_result_name = not _RESULT_FILE_WORDS.isdisjoint(split_words(table.path.stem))
    return has_result_name or "disagreement" in table.header or any(title.startswith("p_") for title in table.header)


def _read_entries(table: Table, is_numbered: bool, is_one_of_several: bool, context: LayoutContext) -> Iterator[_Entry]:
    one_hot_columns, box_columns = _find_one_hot_columns(table, context), _find_box_columns(table)
    normal_label = _choose_normal_label(one_hot_columns, context.options)
    table_fold = _get_table_fold(table, is_one_of_several)
    if is_numbered:
        one_hot_columns = [title for title in one_hot_columns if not _CONTEXT_COLUMN.fullmatch(normalize_header(title))]
        located_rows = locate_numbered_rows(table, context)
    else:
        located_rows = ((row, frame) for row in table.rows if (frame := find_row_image(table, row, context)))
    # An empty cell means "no" in a column of ticks, and "unknown" in a column that also has zeros.
    explicit_columns = [
        title for title in one_hot_columns if any(parse_flag(row.cells.get(title, "")) is False for row in table.rows)
    ]
    label_stem = normalize_header(table.roles.get("label", "")).removesuffix("1")
    further_columns = [
        title
        for title in table.header
        if re.fullmatch(f"{label_stem}[2-9]|{_FURTHER_LABEL_COLUMN.pattern}", normalize_header(title))
    ]
    box_column = None if box_columns or "mask" in table.roles else find_box_column(table)
    label_columns = {*one_hot_columns, *box_columns, *further_columns, box_column or ""}
    known_labels = {normalize_name(row.get("label") or "") for row in table.rows}
    for row, frame in located_rows:
        if table_fold and frame.fold != "test":
            frame = replace(frame, fold=table_fold)
        frame = apply_row_origin(frame, table, row, label_columns)
        labels = tuple(title for title in one_hot_columns if _read_flag(table, row, title))
        if not one_hot_columns:
            cells = filter(None, [get_row_label(row, context.options), *map(row.cells.get, further_columns)])
            labels = tuple(label for cell in cells for label in _split_findings(cell, known_labels))
        elif not labels and all(title in row.cells for title in explicit_columns):
            labels = (normal_label,) if row.placeholders.keys().isdisjoint(one_hot_columns) else ()
        mask = _find_mask(table, row, frame, context) if row.get("mask") else None
        box_cell = parse_box_cell(table, row, box_column, frame) if box_column else None
        yield _Entry(frame, labels, _parse_box(table, row, box_columns, labels), mask, box_cell, row.get("lesion_id"))


def _split_findings(cell: str, known_labels: set[str]) -> list[str]:
    """Split `ulcer; polyp` and `['ulcer', 'polyp']`, but not `polyp, sessile`."""
    if cell.startswith(("['", '["')):
        return [match[2] for match in re.finditer(r"""(['"])(.+?)\1""", cell)]
    parts = [part.strip() for part in re.split(r"[;,|+/&\n]| and ", cell)]
    if all(part and (normalize_name(part) in known_labels or normalize_name(part) in LESION_WORDS) for part in parts):
        return parts
    return [part.strip() for part in re.split(r"[;|\n]", cell) if part.strip()]


def _get_table_fold(table: Table, is_one_of_several: bool) -> str | None:
    """Return the fold that the name of the sheet or file gives to all rows."""
    for name in (table.sheet_name, table.path.stem):
        if is_one_of_several and (match := re.fullmatch(r"(?:split|fold)[ _-]?(\d+)", name, re.IGNORECASE)):
            return match[1]
        if (is_one_of_several or is_split_name(name)) and (split := parse_split_name(name)):
            return split
    return None


def _choose_normal_label(one_hot_columns: list[str], options: LabelOptions) -> str:
    """Return the label of a row in which no column is set."""
    normal_columns = [title for title in one_hot_columns if options.is_normal(title) or normalize_name(title) == NORMAL]
    return next(iter([*normal_columns, *options.normal]), NORMAL)


def _merge_origins(entries: list[_Entry]) -> Frame:
    """Return the frame of the first entry. It has the lesions of all, and is in the test split if any says so."""
    frame = entries[0].frame
    if any(entry.frame.lesion_names for entry in entries[1:]):
        names = dict.fromkeys(name for entry in entries for name in entry.frame.lesion_names)
        frame = replace(frame, lesion_names=tuple(names))
    return replace(frame, fold="test") if any(entry.frame.fold == "test" for entry in entries[1:]) else frame


def _merge_masks(entries: list[_Entry], context: LayoutContext) -> Frame | None:
    masks = {entry.mask for entry in entries if entry.mask}
    if len(masks) > 1:
        message = "{n} frames have several masks. Keep one row for each, with all its lesions in one mask."
        context.problems.add("ambiguous_mask", message, entries[0].frame.id, fatal=True)
    return replace(_merge_origins(entries), annotation=Annotation(mask=min(masks))) if masks else None


def _find_mask(table: Table, row: Row, frame: Frame, context: LayoutContext) -> Path | None:
    masks = context.source.all_image_index.find(row.get("mask") or "", table.path.parent)
    masks = [mask for mask in masks if mask != frame.path]
    if len(masks) != 1:
        message = "{n} rows name a mask that is missing or ambiguous. Write its path from the table's directory."
        context.problems.add("missing_mask", message, f"{table.get_location(row)}: {row.get('mask')}", fatal=True)
        return None
    context.used_files.add(masks[0])
    return masks[0]


def _read_flag(table: Table, row: Row, column: str) -> bool:
    flag = parse_flag(row.cells.get(column, "0"))
    if flag is None:
        raise InputError(f"{table.path} line {row.line}: {column} is {row.cells[column]!r}, not 0 or 1.\nCorrect it.")
    return flag


def _find_one_hot_columns(table: Table, context: LayoutContext) -> list[str]:
    """Return the columns of flags. One with a few other cells is included, or its findings would become normal."""
    if "label" in table.roles:
        return []
    columns = []
    has_lesion_column = False
    for title in table.header:
        is_metadata = parse_split_name(title) or _METADATA_COLUMN.fullmatch(normalize_header(title))
        if title not in table.roles.values() and not is_metadata:
            counts = Counter(row.cells[title] for row in table.rows if title in row.cells)
            flag_count = sum(count for cell, count in counts.items() if parse_flag(cell) is not None)
            names_lesion = not LESION_WORDS.isdisjoint(split_words(title))
            if flag_count and flag_count >= (0.5 if names_lesion else 0.9) * counts.total():
                columns.append(title)
                has_lesion_column |= names_lesion
    if len(columns) == 1:  # beside masks or annotation files, a column such as `has_polyp` only summarizes them
        has_other_labels = context.source.masks.matches or context.tree.filter_by_suffix({".json", ".xml", ".yaml"})
        return columns if has_lesion_column and not has_other_labels else []
    return columns


def _find_box_columns(table: Table) -> list[str]:
    titles = {normalize_header(title): title for title in table.header}
    candidates = ([titles.get(name, "") for name in names] for names in _BOX_COLUMNS)
    return next((columns for columns in candidates if all(columns)), [])


def _parse_box(table: Table, row: Row, box_columns: list[str], labels: tuple[str, ...]) -> Shape | None:
    if not any(column in row.cells for column in box_columns):
        return None
    values = [table.parse_number(row, column) for column in box_columns]
    if not any(values):  # zeros stand for no box
        return None
    xs, ys = values[::2], values[1::2]
    x_title, _, third_title = map(normalize_header, box_columns[:3])
    if third_title.endswith(("w", "width")):
        if x_title == "x" and max(values) <= 1:
            raise InputError(
                f"{table.path} line {row.line}: x and y may be a corner or the centre.\n"
                "Rename them to xmin and ymin, or to x_center and y_center."
            )
        offset = 0.5 if x_title.endswith(("center", "cx")) else 0
        xs, ys = ([start - offset * length, start + (1 - offset) * length] for start, length in (xs, ys))
    box = (min(xs), min(ys), max(xs), max(ys))
    return Shape(labels[0] if labels else LESION, box, relative=max(values) <= 1, track_id=row.get("lesion_id"))


LAYOUT = Layout(read_frames, "a table with a header row, a `file` column, and a `label` or `mask` column")
