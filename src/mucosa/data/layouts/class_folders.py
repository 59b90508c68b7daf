"""One directory per class, optionally below splits, centres or patients, and optionally containing patients."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from mucosa.data.dataset import Frame
from mucosa.data.io.tables import normalize_header
from mucosa.data.label_options import get_name_key
from mucosa.data.layouts.context import Layout, LayoutContext
from mucosa.data.layouts.directory_origins import MAX_UNNAMED_CENTRES
from mucosa.data.naming import (
    IMAGE_WORDS,
    count_common_parts,
    get_directory_kind,
    is_split_name,
    parse_patient_name,
    parse_split_name,
    remove_split_words,
    split_words,
)

_CONTAINER_NAME = re.compile(r"unsorted|images?|imgs?|frames|stills|data|dataset|dicom|(batch|part|fold)[0-9]+")
_VERSION_WORDS = IMAGE_WORDS | {"raw", "processed", "preprocessed", "resized", "cropped", "augmented", "aug"}
_MAX_NUMBERED_CLASS = 9


@dataclass(frozen=True)
class _Split:
    name: str | None
    centre: str | None
    other_parts: list[str]


def read_frames(context: LayoutContext) -> list[Frame]:
    splits = _separate_splits(context)
    paths = {
        directory: split.other_parts
        for directory, split in splits.items()
        if split.other_parts and not any(normalize_header(part).startswith("unlabel") for part in split.other_parts)
    }
    # Archives wrap everything in a directory or two.
    wrapper_length = count_common_parts([parts[:-1] for parts in paths.values()])
    paths = {
        directory: [
            part
            for part in dict.fromkeys(parts[wrapper_length:])
            if not _CONTAINER_NAME.fullmatch(normalize_header(part))
        ]
        for directory, parts in paths.items()
    }
    paths = {directory: parts for directory, parts in paths.items() if parts}
    class_level = _find_class_level(paths, context)
    if class_level is None:
        return []

    outer_role = _get_outer_role(paths, class_level)
    frames = []
    for directory, parts in paths.items():
        level = min(class_level, len(parts) - 1)
        if level < class_level and _is_identifier(parts[level]):  # frames of a patient that were not sorted
            continue
        # A directory inside a class is a patient, unless it names a subclass or a centre.
        names = [part for part in parts[level + 1 :] if get_directory_kind(part) in ("other", "patient", "video")]
        names = [part for part in parts[:level] if get_directory_kind(part) in ("patient", "video")] + names
        outer_name = parts[0] if level and get_directory_kind(parts[0]) == "other" else None
        patient = parse_patient_name(names[0]) or names[0] if names else None
        for image in context.source.images_by_directory[directory]:
            frames.append(
                replace(
                    context.make_frame(image),
                    label=parts[level],
                    fold=splits[directory].name,
                    centre=outer_name if outer_role == "centre" else splits[directory].centre,
                    patient=context.source.dicom_patients.get(image)
                    or (outer_name if outer_role == "patient" else patient),
                )
            )
    context.reason = "no file gives labels, and the directory names can be classes"
    return frames


def _separate_splits(context: LayoutContext) -> dict[Path, _Split]:
    """Remove from each directory's path the components that name a split."""
    paths = {
        directory: list(filter(None, context.tree.get_relative_name(directory).split("/")))
        for directory in context.source.images_by_directory
    }
    wrapper_length = count_common_parts(list(paths.values()))
    # `train_ulcer` beside `test_ulcer` is a split and a class, but `urease test` is a class.
    leaves = {parts[-1] for parts in paths.values() if parts and parse_split_name(parts[-1])}
    leaf_counts = Counter(map(remove_split_words, leaves))
    splits = {}
    for directory, parts in paths.items():
        split_parts, other_parts, centre = [], [], None
        for level, part in enumerate(parts):
            is_compound = level >= wrapper_length and parse_split_name(part) is not None
            if is_split_name(part):
                split_parts.append(part)
            elif is_compound and level < len(parts) - 1 and get_directory_kind(part) != "finding":
                split_parts.append(part)
                centre = remove_split_words(part)  # as for `external_test/ulcer`
            elif is_compound and leaf_counts[remove_split_words(part)] > 1:
                split_parts.append(part)
                other_parts.append(remove_split_words(part))
            else:
                other_parts.append(part)
        splits[directory] = _Split(parse_split_name("/".join(split_parts)), centre, other_parts)
    return splits


def _get_outer_role(paths: Mapping[Path, list[str]], class_level: int) -> str | None:
    """Return what the outermost directories are: `centre`, `patient`, or None if they only group the classes."""
    pairs = {(parts[0], parts[class_level]) for parts in paths.values() if 0 < class_level < len(parts)}
    if len(pairs) == len({label for _, label in pairs}):  # as for `upper-gi/z-line` and `lower-gi/polyp`
        return None
    return "centre" if len({name for name, _ in pairs}) <= MAX_UNNAMED_CENTRES else "patient"


def _is_identifier(name: str) -> bool:
    return get_directory_kind(name) in ("patient", "video", "centre")


def _find_class_level(paths: Mapping[Path, list[str]], context: LayoutContext) -> int | None:
    """Return the depth of the directories that name classes, or None if none do."""
    levels = [
        {parts[level] for parts in paths.values() if level < len(parts)}
        for level in range(max(map(len, paths.values()), default=0))
    ]
    normal_levels = [level for level, names in enumerate(levels) if any(map(context.options.is_normal, names))]
    if len(normal_levels) == 1:
        return normal_levels[0]
    candidates = [level for level, names in enumerate(levels) if _can_be_classes(names, context)]
    candidates = [level for level in candidates if not _names_dicom_patients(paths, level, context)]
    if context.options.layout is not None and levels:
        candidates = candidates or [0]
    if len(candidates) > 1:
        finding_levels = [
            level for level in candidates if any(get_directory_kind(name) == "finding" for name in levels[level])
        ]
        candidates = finding_levels or candidates
    if len(candidates) > 1:
        message = "Directories at several depths may be the classes. Name the normal one with --normal, or add a table."
        example = next(directory for directory, parts in paths.items() if len(parts) > 1)
        context.problems.add("ambiguous_layout", message, context.tree.get_relative_name(example), fatal=True)
    elif not candidates and levels and all(name.isdecimal() for name in levels[0]) and len(levels[0]) > 1:
        message = "Numbered directories are read as videos. If they are classes, pass --layout folders."
        context.problems.add("numbered_directories", message, ", ".join(sorted(levels[0])[:5]))
    return next(iter(candidates), None)


def _names_dicom_patients(paths: Mapping[Path, list[str]], level: int, context: LayoutContext) -> bool:
    """Return whether the directories at `level` correspond one to one to the patients in the DICOM headers."""
    patients = context.source.dicom_patients
    pairs = {
        (parts[level], patients.get(image))
        for directory, parts in paths.items()
        if patients and level < len(parts)
        for image in context.source.images_by_directory[directory]
    }
    names = {name for name, _ in pairs if get_directory_kind(name) != "finding"}
    return 0 < len(pairs) == len(names) == len({patient for _, patient in pairs if patient})


def _can_be_classes(names: set[str], context: LayoutContext) -> bool:
    if any(context.options.rename(name) != name for name in names):
        return True
    if names == {str(number) for number in range(len(names))}:  # 0 and 1, or a grade such as the Mayo score
        return 1 < len(names) <= _MAX_NUMBERED_CLASS + 1
    if all(get_directory_kind(name) == "generic" and _VERSION_WORDS & {*split_words(name)} for name in names):
        return False
    for table in context.source.read_tables(lambda roles: bool(roles.keys() & {"patient", "video"}), all_files=True):
        listed_names = {get_name_key(row.get(role) or "") for row in table.rows for role in ("patient", "video")}
        if 2 * sum(get_name_key(name) in listed_names for name in names if not name.isdecimal()) > len(names):
            return False
    # A name such as `01_cecum` is a class with a number for its order.
    identifiers = [
        name for name in names if _is_identifier(name) and not re.fullmatch(r"[0-9]{1,2}[ _.-]+\D{3,}", name)
    ]
    serial_numbers = [name for name in names if re.fullmatch(r"(?i)[a-z]{0,3}[_-]?[0-9]{3,}|study[ _-]?[0-9]+", name)]
    return 2 * len({*identifiers, *serial_numbers}) < len(names)


LAYOUT = Layout(read_frames, "one directory of images per class", reads_named_file=False)
