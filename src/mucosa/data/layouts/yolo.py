"""YOLO: one text file per image, in a twin directory or beside the image."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from mucosa.data.dataset import Frame
from mucosa.data.io.file_index import TABLE_SUFFIXES
from mucosa.data.io.tables import Grid, normalize_header
from mucosa.data.io.yolo import parse_yolo_line, read_yolo_config
from mucosa.data.layouts.context import Layout, LayoutContext
from mucosa.data.layouts.records import FrameRecord, build_frames
from mucosa.data.naming import split_words

type ClassNames = dict[str, str]  # by class index

_NAME_FILES = (
    "classes.txt",
    "classes.names",
    "obj.names",
    "labels.txt",
    "class_names.txt",
    "class_list.txt",
    "_darknet.labels",
)
_PREDICTION_FIELD_COUNT = 6  # a box with a confidence


def read_frames(context: LayoutContext) -> list[Frame]:
    annotation_file = context.tree.annotation_file
    if annotation_file and annotation_file.suffix.lower() not in (".yaml", ".yml", ".txt"):
        return []
    pairs = list(context.pair_with_frames(_find_label_files(context)))
    if not pairs:
        return []
    names_by_directory = dict(_find_class_names(context))
    records = []
    categories_by_directory: dict[Path, tuple[tuple[str, str], ...]] = {}
    for path, frame in pairs:
        # Each export in the tree numbers its own classes, so the nearest list applies.
        nearest = (names_by_directory[parent] for parent in path.parents if parent in names_by_directory)
        class_names = next(nearest, None) or next(iter(names_by_directory.values()), {})
        categories = categories_by_directory.setdefault(frame.path.parent, tuple(class_names.items()))
        records.append(record := FrameRecord(frame, categories=categories))
        with context.report_malformed(path):
            record.shapes += [parse_yolo_line(line.split(), class_names) for line in context.source.read_lines(path)]

    # A missing file is a negative, but a directory without any was never labelled.
    paired_images = {frame.path for _, frame in pairs}
    for directory, categories in categories_by_directory.items():
        for image in context.source.images_by_directory[directory]:
            if image not in paired_images:
                records.append(record := FrameRecord(context.make_frame(image), categories=categories))
                message = "{n} images have no label file, and are negatives, as YOLO defines. Remove any unread ones."
                context.problems.add("missing_label_file", message, record.frame.id)
    context.reason = f"{len(pairs):,} text files with relative coordinates pair with images by name"
    return build_frames(records, context)


def _find_label_files(context: LayoutContext) -> list[Path]:
    """Return the text files that hold YOLO lines, and those of their directories that are empty or malformed."""
    files = [file for file in context.tree.filter_by_suffix({".txt"}) if file.name.casefold() not in _NAME_FILES]
    label_files: list[Path] = []
    empty_files: list[Path] = []
    for directory, siblings in context.tree.group_by_directory(files).items():
        first_lines = {file: next(iter(context.source.read_lines(file)), "").split() for file in siblings}
        is_yolo = {file: _is_yolo_line(fields) for file, fields in first_lines.items()}
        is_label_directory = "labels" in split_words(directory)
        if not (any(is_yolo.values()) or is_label_directory or not any(first_lines.values())):
            continue
        matches = context.source.matcher.match_files(siblings)
        candidates = [file for file in siblings if is_yolo[file] or file in matches]
        field_counts = {len(first_lines[file]) for file in candidates} - {0}
        if any(is_yolo.values()):
            label_files += candidates
        elif not field_counts:
            (label_files if is_label_directory else empty_files).extend(candidates)
        elif field_counts != {_PREDICTION_FIELD_COUNT} and any(
            len(first_lines[file]) > 1 and first_lines[file][0].isdigit() for file in candidates
        ):
            label_files += candidates  # reported as malformed
    return label_files + empty_files if label_files else []


def _is_yolo_line(fields: Sequence[str]) -> bool:
    try:
        parse_yolo_line(fields, {})
    except ValueError:
        return False
    return True


def _find_class_names(context: LayoutContext) -> Iterator[tuple[Path, ClassNames]]:
    """Yield each list of class names with its directory. Of two in one directory, the later one is preferred."""
    tree = context.tree
    for path in tree.filter_by_suffix(TABLE_SUFFIXES):
        for sheet in context.source.read_sheets(path):
            if names := _parse_class_table(sheet.grid):
                context.used_files.add(path)
                yield path.parent, names
    for path in tree.files:
        if path.name.casefold() in _NAME_FILES or path.suffix.lower() == ".names":
            context.used_files.add(path)
            lines = enumerate(context.source.read_lines(path))
            yield path.parent, {str(index): re.sub(rf"^{index}[\s:,]+", "", line) for index, line in lines}
    # The user may name one split, such as `export/test`, whose `data.yaml` lies one level up.
    configs = [tree.root.parent / "data.yaml"] if (tree.root.parent / "data.yaml").is_file() else []
    configs += sorted(tree.filter_by_suffix({".yaml", ".yml"}), key=lambda path: path == tree.annotation_file)
    for path in configs:
        with context.source.record_errors(path):
            if names := read_yolo_config(path).class_names:
                context.used_files.add(path)
                yield path.parent, names


def _parse_class_table(grid: Grid) -> ClassNames:
    """Parse two rows or two columns that give the class indices and the class names."""
    top = [row for row in grid[:256] if any(row)]
    columns = [list(column) for column in zip(*top, strict=False)] if len(grid) <= 256 else []
    for lines in (top[:2], columns):
        titles = [normalize_header(line[0]) for line in lines]
        index_lines = [
            line for title, line in zip(titles, lines, strict=True) if title.endswith(("id", "index", "number"))
        ]
        name_lines = [
            line
            for title, line in zip(titles, lines, strict=True)
            if title in ("name", "class", "label") or title.endswith(("classname", "labelname", "categoryname"))
        ]
        if index_lines and name_lines:
            pairs = [
                (index, name) for index, name in zip(index_lines[0], name_lines[0], strict=False) if index.isdigit()
            ]
            names = dict(pairs)
            if "0" in names and len(set(names.values())) == len(pairs):
                return names
    return {}


LAYOUT = Layout(
    read_frames,
    "one text file per image, with lines `class x_centre y_centre width height` from 0 to 1",
    yields_to=("masks", "polypgen"),
)
