"""Class names for mask values, from the files that exports put beside their masks."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path

from mucosa.data.io.file_index import TABLE_SUFFIXES
from mucosa.data.io.masks import format_mask_value
from mucosa.data.io.tables import Grid, normalize_header
from mucosa.data.layouts.context import LayoutContext
from mucosa.data.naming import split_words

type ValueNames = tuple[tuple[str, str], ...]  # (mask value as `read_mask` names it, class name)

_RGB = r"([0-9]{1,3})[\s,]+([0-9]{1,3})[\s,]+([0-9]{1,3})"
_CVAT_LINE = re.compile(rf"([^:#]+):{_RGB}(?::.*)?")  # polyp:250,50,83::
_CAMVID_LINE = re.compile(rf"{_RGB}\s+(\D.*)")  # 250 50 83 polyp
_INDEX_LINE = re.compile(r"([0-9]{1,3})[\s:,=]+(\D.*)")  # 1 polyp
_NAME_HEADERS = ("class", "name", "classname", "classnames", "label")
_FILE_WORDS = {"labelmap", "label", "labels", "class", "classes", "colormap", "colors", "colours", "palette"}


def find_value_names(context: LayoutContext) -> Callable[[Path], ValueNames]:
    """Return a function that gives the names for a mask, from the nearest directory above it that defines any."""
    names_by_directory: dict[Path, ValueNames] = {}
    for path in context.tree.filter_by_suffix(TABLE_SUFFIXES | {".txt", ".json"}):
        if path.name.casefold() == "dataset.json":
            names = _parse_nnunet_labels(context.source.read_json(path))
        elif _FILE_WORDS.isdisjoint(split_words(path.stem)) or path.suffix.lower() == ".json":
            continue
        elif path.suffix.lower() == ".txt":
            names = _parse_lines(context.source.read_lines(path))
        else:
            names = [entry for sheet in context.source.read_sheets(path)[:1] for entry in _parse_table(sheet.grid)]
        if names:
            context.used_files.add(path)
            names_by_directory[path.parent] = tuple(names)

    @cache
    def get_directory_names(directory: Path) -> ValueNames:
        ancestors = (directory, *directory.parents)
        return next((names_by_directory[ancestor] for ancestor in ancestors if ancestor in names_by_directory), ())

    return lambda mask: get_directory_names(mask.parent) if names_by_directory else ()


def _name_color(channels: Iterable[str | int]) -> str:
    red, green, blue = map(int, channels)
    return format_mask_value(red << 16 | green << 8 | blue, True)


def _name_index(index: int, name: str) -> list[tuple[str, str]]:
    """A class index is stored as a grey value, or as that entry of Pascal VOC's palette."""
    color = [sum((index >> 3 * bit + channel & 1) << 7 - bit for bit in range(3)) for channel in range(3)]
    return [(_name_color(color), name), (str(index), name)]


def _parse_nnunet_labels(content: object) -> list[tuple[str, str]]:
    labels = content.get("labels") if isinstance(content, dict) else None
    names = []
    for key, value in labels.items() if isinstance(labels, dict) else []:
        if isinstance(value, list) and len(value) == 1:  # a region of one label
            value = value[0]
        if key.isdecimal() and isinstance(value, str):  # version 1 maps each index to its name
            names.append((key, value))
        elif str(value).isdecimal():
            names.append((str(value), key))
    return names


def _parse_lines(lines: Sequence[str]) -> list[tuple[str, str]]:
    names = []
    for line in lines:
        if match := _CVAT_LINE.fullmatch(line):
            names.append((_name_color(match.groups()[1:]), match[1].strip()))
        elif match := _CAMVID_LINE.fullmatch(line):
            names.append((_name_color(match.groups()[:3]), match[4]))
        elif match := _INDEX_LINE.fullmatch(line):
            names += _name_index(int(match[1]), match[2])
    if not names and lines and split_words(lines[0]) == ("background",):  # otherwise the first index is unknown
        names = [entry for index, name in enumerate(lines[:255]) for entry in _name_index(index, name)]
    return names


def _parse_table(grid: Grid) -> list[tuple[str, str]]:
    """Parse Roboflow's `Pixel Value, Class`, or a table with `name, r, g, b`."""
    for header_index, header in enumerate(grid[:30]):
        columns = {normalize_header(title): index for index, title in enumerate(header)}
        name_column = next((columns[key] for key in _NAME_HEADERS if key in columns), None)
        for keys in (("r", "g", "b"), ("red", "green", "blue"), ("pixelvalue",), ("value",), ("index",), ("id",)):
            if name_column is not None and all(key in columns for key in keys):
                rows = (row + [""] * len(header) for row in grid[header_index + 1 :])
                entries = (([row[columns[key]] for key in keys], row[name_column]) for row in rows)
                return [
                    (_name_color(values) if len(values) == 3 else str(int(values[0])), name)
                    for values, name in entries
                    if name and all(value.isdecimal() and len(value) <= 3 for value in values)
                ]
    return []
