"""YOLO's files: `data.yaml`, and one line per box or polygon in fractions of the frame size."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from mucosa.data.dataset import LESION, Shape
from mucosa.data.naming import is_split_name, parse_split_name
from mucosa.errors import InputError
from mucosa.utils import limits

_COORDINATE_TOLERANCE = 0.05  # exporters round, and annotators draw slightly past the frame


def parse_yolo_line(fields: Sequence[str], class_names: Mapping[str, str]) -> Shape:
    """Parse `class x_centre y_centre width height` or `class x0 y0 x1 y1 ...`, without a confidence.

    Args:
        class_names: The name of each class index. If empty, the classes are `lesion`, `lesion 1`, and so on.

    Raises:
        ValueError: If the line is malformed, or `class_names` lacks its class.
    """
    class_number, *values = map(float, fields)
    if not (math.isfinite(class_number) and class_number.is_integer() and class_number >= 0):
        raise ValueError(f"the class {fields[0]!r} is not an index")
    class_index = int(class_number)
    if not class_names:
        label = f"{LESION} {class_index}" if class_index else LESION
    elif (name := class_names.get(str(class_index))) is None:
        raise ValueError(f"the class {class_index} is not among the {len(class_names)} class names")
    else:
        label = name
    if not all(-_COORDINATE_TOLERANCE <= value <= 1 + _COORDINATE_TOLERANCE for value in values):
        raise ValueError("a coordinate is outside 0 to 1")
    if len(values) == 4:
        x, y, width, height = values
        return Shape(label, (x - width / 2, y - height / 2, x + width / 2, y + height / 2), relative=True)
    if len(values) % 2 or not 3 <= len(values) // 2 <= limits.MAX_POLYGON_POINTS:
        raise ValueError(f"{len(values)} coordinates are neither a box nor a polygon")
    xs, ys = values[::2], values[1::2]
    return Shape(label, (min(xs), min(ys), max(xs), max(ys)), (tuple(values),), relative=True)


@dataclass(frozen=True)
class YoloConfig:
    """The content of a `data.yaml`."""

    class_names: dict[str, str] = field(default_factory=dict)  # by class index
    splits: dict[str, list[str]] = field(default_factory=dict)  # the directories or list files of each split


def read_yolo_config(path: Path) -> YoloConfig:
    limits.check_file_size(path, limits.MAX_YAML_BYTES)
    try:
        content = yaml.load(path.read_text(encoding="utf-8-sig"), yaml.BaseLoader)
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} cannot be read as YAML ({error}).\nCorrect it, and save it as UTF-8.") from error
    if not isinstance(content, dict):
        return YoloConfig()
    config = YoloConfig()
    for key, value in content.items():
        if key.casefold() == "names" and isinstance(value, list | dict):
            entries = value.items() if isinstance(value, dict) else enumerate(value)
            config.class_names.update({str(index): name.strip() for index, name in entries if isinstance(name, str)})
        elif is_split_name(key) and (split := parse_split_name(key)):
            locations = value if isinstance(value, list) else [value]
            config.splits.setdefault(split, []).extend(
                location for location in locations if isinstance(location, str) and location not in ("", "null", "~")
            )
    return config
