"""Centres, patients, videos and splits that files declare, in whichever layout the labels are."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from mucosa.data.dataset import Frame
from mucosa.data.io.file_index import TABLE_SUFFIXES, PathIndex
from mucosa.data.io.tables import Row, Table, find_roles
from mucosa.data.io.yolo import read_yolo_config
from mucosa.data.label_options import get_name_key
from mucosa.data.layouts.context import LayoutContext
from mucosa.data.naming import get_directory_kind, is_normal_name, is_split_name, parse_split_name
from mucosa.utils.text import normalize_name

_ORIGIN_ROLES = {"centre", "patient", "video", "fold"}
_SPLIT_PRIORITY = {"val": 0, "train": 1, "test": 2}  # for a frame that is listed in several splits
_MIN_SPLIT_NAME_FRACTION = 0.9  # of a centre's files, so that a stray file does not cancel the splits


def apply_row_origin(frame: Frame, table: Table, row: Row, label_columns: Collection[str] = ()) -> Frame:
    """Return `frame` with the origin that `row` gives. Its cells outside `label_columns` become attributes."""
    attributes = {
        title: cell
        for title, cell in row.cells.items()
        if title not in label_columns and title not in table.roles.values()
    }
    # HyperKvasir calls its file column "Video file".
    video = row.get("video") if table.roles.get("video") != table.roles.get("file") else None
    fold = row.get("fold")
    split = table.get_split(row)
    fold = (parse_split_name(fold) or fold) if fold else split
    sheet_centre = table.sheet_name if get_directory_kind(table.sheet_name) == "centre" else None
    return replace(
        frame,
        centre=row.get("centre") or sheet_centre or frame.centre,
        patient=row.get("patient") or frame.patient,
        video=frame.video or video,
        fold="test" if "test" in (split, frame.fold) else fold or frame.fold,
        attributes=tuple((dict(frame.attributes) | attributes).items()),
        lesion_names=_add_lesion_names(frame, row),
    )


def _add_lesion_names(frame: Frame, row: Row) -> tuple[str, ...]:
    if not (cell := row.get("lesion_id")):
        return frame.lesion_names
    names = (name.strip("[]'\" ") for name in re.split("[;,|]", cell))
    return tuple(dict.fromkeys([*frame.lesion_names, *filter(None, names)]))


def remove_lesion_placeholders(frames: list[Frame], context: LayoutContext) -> list[Frame]:
    """Remove the lesion names that stand for no lesion: `none`, -1, and 0 in a frame that is labelled normal."""

    def remove_placeholders(frame: Frame) -> Frame:
        if frame.annotation:
            is_normal = not (frame.annotation.shapes or frame.annotation.mask)
        else:
            is_normal = context.options.is_normal(frame.label or "") or is_normal_name(frame.label or "")
        names = (name for name in frame.lesion_names if name != "-1" and not is_normal_name(name))
        return replace(frame, lesion_names=tuple(name for name in names if name != "0" or not is_normal))

    return [remove_placeholders(frame) if frame.lesion_names else frame for frame in frames]


def apply_field_origin(frame: Frame, fields: Mapping[str, object]) -> Frame:
    """Return `frame` with the origin that the further `fields` of a JSON object give, such as `patient_id`."""
    cells = {key: str(value) for key, value in fields.items() if isinstance(value, str | int) and value != ""}
    row = Row(0, cells, find_field_roles(tuple(cells)))
    split = parse_split_name(row.get("fold") or "")
    return replace(
        frame,
        centre=row.get("centre") or frame.centre,
        patient=row.get("patient") or frame.patient,
        video=frame.video or row.get("video"),
        fold="test" if split == "test" else frame.fold or split,
        lesion_names=_add_lesion_names(frame, row),
    )


@lru_cache(maxsize=64)
def find_field_roles(keys: tuple[str, ...]) -> dict[str, str]:
    return find_roles([key for key in keys if key.casefold() != "site"])  # it may be the position in the gut


def find_row_image(table: Table, row: Row, context: LayoutContext) -> Frame | None:
    # A class or centre number must not select the directory of a patient with that number.
    names = [name for name in (row.get("centre"), row.get("label"), table.sheet_name) if name and not name.isdecimal()]
    hints = [row.get("patient"), row.get("video"), table.get_split(row), *names]
    return context.find_image(row.get("file") or "(no name)", table.path, table.get_location(row), hints)


def report_missing_origins(table: Table, context: LayoutContext) -> None:
    """Report each row without a centre or patient where others have one, as when merged cells are saved as CSV."""
    rows = [row for row in table.rows if row.get("file") and (row.get("label") or "label" not in table.roles)]
    centres_with_patients = {row.get("centre") for row in rows if row.get("patient")}
    has_centres = not context.options.centres and any(row.get("centre") for row in rows)
    for row in rows:
        if has_centres and not row.get("centre"):
            message = "{n} rows name no centre, though others do. Fill in every row, or pass --centre."
            context.problems.add("no_centre", message, table.get_location(row), fatal=True)
        has_group = row.get("patient") or row.get("video") or context.options.groups
        if not has_group and row.get("centre") in centres_with_patients:
            message = "{n} rows name no patient, though others do, so a patient may span folds. Fill in every row."
            context.problems.add("no_group", message, table.get_location(row), fatal=True)


def apply_file_tables(frames: list[Frame], context: LayoutContext) -> list[Frame]:
    """Apply each table that has a `file` column and gives origins, unless it gave the labels too."""
    rows_by_path: dict[Path, list[tuple[Table, Row]]] = {}
    videos = PathIndex.from_paths(context.tree.videos)
    for table in context.source.read_tables(lambda roles: "file" in roles and "start" not in roles, all_files=True):
        has_origins = table.roles.keys() & {*_ORIGIN_ROLES, "lesion_id"} or table.split_column
        if table.path in context.used_files or not (has_origins or table.roles.keys() == {"file"}):
            continue
        if "score" in table.roles:  # a model's output, whose folds are those of another run
            continue
        names = [row.get("file") or "" for row in table.rows]
        if not any(context.source.frame_index.find(name) or videos.find(name) for name in names):
            continue
        if has_origins and "label" not in table.roles:
            context.used_files.add(table.path)
            report_missing_origins(table, context)
        for name, row in zip(names, table.rows, strict=True):
            matches = videos.find(name, table.path.parent) or context.source.frame_index.find(name, table.path.parent)
            if len(matches) == 1:
                rows_by_path.setdefault(matches[0], []).append((table, row))
            elif has_origins and (frame := find_row_image(table, row, context)):
                rows_by_path.setdefault(frame.path, []).append((table, row))
    return [_apply_rows(frame, rows_by_path.get(frame.path, [])) for frame in frames] if rows_by_path else frames


def apply_group_tables(frames: list[Frame], context: LayoutContext) -> list[Frame]:
    """Apply each table that has one row per video or per patient."""

    def accepts_roles(roles: dict[str, str]) -> bool:
        has_frames = roles.get("file") not in (None, roles.get("video")) or "start" in roles or "frame_number" in roles
        return not has_frames and bool(roles.keys() & {"video", "patient"})

    tables = context.source.read_tables(accepts_roles, all_files=True)
    for table in sorted(tables, key=lambda table: "video" not in table.roles):
        role = "video" if "video" in table.roles else "patient"
        rows = PathIndex((row.get(role) or "", row) for row in table.rows)
        rows_by_name: dict[str | None, list[tuple[Table, Row]]] = {None: []}
        for name in {getattr(frame, role) for frame in frames} - {None}:
            matches = rows.find(name)
            origins = {tuple(get_name_key(row.get(key) or "") for key in sorted(_ORIGIN_ROLES)) for row in matches}
            rows_by_name[name] = [(table, _get_common_cells(matches))] if len(origins) == 1 else []
        if any(rows_by_name.values()):
            context.used_files.add(table.path)
            frames = [_apply_rows(frame, rows_by_name[getattr(frame, role)]) for frame in frames]
    return frames


def _get_common_cells(rows: list[Row]) -> Row:
    """Return the first row without the attributes in which `rows` differ, as do the sizes of a patient's lesions."""
    first = rows[0]
    cells = {
        title: cell
        for title, cell in first.cells.items()
        if title in first.roles.values() or all(row.cells.get(title) == cell for row in rows)
    }
    return replace(first, cells=cells)


def _apply_rows(frame: Frame, rows: list[tuple[Table, Row]]) -> Frame:
    for table, row in rows:
        frame = apply_row_origin(frame, table, row)
    return frame


def apply_dicom_patients(frames: list[Frame], context: LayoutContext) -> list[Frame]:
    patients = context.source.dicom_patients
    if not patients:
        return frames
    return [replace(frame, patient=frame.patient or patients.get(frame.path)) for frame in frames]


def apply_split_lists(frames: list[Frame], context: LayoutContext) -> list[Frame]:
    """Apply the splits of `data.yaml`, and of lists of images such as `test.txt`."""
    splits: dict[Path, str] = {}
    for split, images in _find_splits(context):
        for image in images:
            splits[image] = max(split, splits.get(image, split), key=_SPLIT_PRIORITY.__getitem__)

    def apply_split(frame: Frame) -> Frame:
        split = splits.get(frame.path)
        return replace(frame, fold=split) if split == "test" or (split and frame.fold is None) else frame

    return list(map(apply_split, frames)) if splits else frames


def apply_file_name_splits(frames: list[Frame]) -> list[Frame]:
    """Use names such as `train_001.png` and `test_001.png`, if they partition a centre and no fold is declared."""
    if any(frame.fold for frame in frames):
        return frames
    # Without their digits, most names are equal, and are parsed once.
    splits = {frame.path: parse_split_name(re.sub("[0-9]+", "0", frame.path.stem)) for frame in frames}
    has_labels = any(frame.labelled for frame in frames)
    paths_by_centre = defaultdict(set)
    for frame in frames:
        if frame.labelled or not has_labels:
            paths_by_centre[frame.centre].add(frame.path)
    partitioned_centres = set()
    for centre, paths in paths_by_centre.items():
        named_splits = [splits[path] for path in paths if splits[path]]
        if len(set(named_splits)) > 1 and len(named_splits) >= _MIN_SPLIT_NAME_FRACTION * len(paths):
            partitioned_centres.add(centre)
    return [
        replace(frame, fold=splits[frame.path], is_fold_inferred=True) if frame.centre in partitioned_centres else frame
        for frame in frames
    ]


def _find_splits(context: LayoutContext) -> Iterator[tuple[str, list[Path]]]:
    tree = context.tree
    for path in tree.filter_by_suffix(TABLE_SUFFIXES | {".txt"}):
        split = parse_split_name(path.stem)
        if not split or path in context.used_files or context.source.frame_index.find(path.stem):
            continue
        # A table such as `urease_test.csv` is not a split.
        if (is_split_name(path.stem) or path.suffix.lower() == ".txt") and (images := _read_image_list(path, context)):
            context.used_files.add(path)
            yield split, images
    for path in tree.filter_by_suffix({".json"}):
        # If the user chose the labels, another JSON file is not parsed, so that a malformed one stops nothing.
        is_chosen = tree.annotation_file is not None or context.options.layout is not None
        if path not in context.used_files and (not is_chosen or "split" in path.stem.casefold()):
            yield from _read_json_splits(path, context)
    configs = tree.filter_by_suffix({".yaml", ".yml"})
    for path in [tree.annotation_file] if tree.annotation_file in configs else configs:
        with context.source.record_errors(path):
            yield from _read_config_splits(path, context)


def _read_json_splits(path: Path, context: LayoutContext) -> Iterator[tuple[str, list[Path]]]:
    """Read an object such as `{"train": ["a.png"], "test": ["b.png"]}`."""
    content = context.source.read_json(path)
    for key, names in content.items() if isinstance(content, dict) else []:
        split = parse_split_name(key) if isinstance(names, list) and is_split_name(key) else None
        if split and (images := _find_listed_images(([str(name)] for name in names), split, path, context)):
            context.used_files.add(path)
            yield split, images


def _read_config_splits(path: Path, context: LayoutContext) -> Iterator[tuple[str, list[Path]]]:
    listed_images: set[Path] = set()
    missing_locations = []
    for split, locations in read_yolo_config(path).splits.items():
        for location in locations:
            if images := _resolve_location(location, path, context):
                context.used_files.add(path)
                listed_images.update(images)
                yield split, images
            elif split == "test":
                missing_locations.append(location)
    for location in missing_locations:
        # Exports declare a test split even if it is empty. It matters only if some images may belong to it.
        images = [image for image in context.source.frame_images if image.is_relative_to(path.parent)]
        is_fatal = not listed_images.issuperset(images or context.source.frame_images)
        message = "{n} test splits name no image in the data. Correct the path, or delete the entry."
        context.problems.add(
            "missing_split", message, f"{context.tree.get_relative_name(path)}: {location}", fatal=is_fatal
        )


def _read_image_list(path: Path, context: LayoutContext) -> list[Path]:
    """Return the images that a file lists, one per line or row. An entry may also be a directory of frames."""
    if path.suffix.lower() in TABLE_SUFFIXES:
        rows = [row for sheet in context.source.read_sheets(path) for row in sheet.grid]
        entries = [
            [cell for cell in row[:1] + [cell for cell in row[1:] if not cell.isdigit()] if cell] for row in rows
        ]
    else:
        entries = [[line, line.split()[0]] for line in context.source.read_lines(path)]
    return _find_listed_images(entries, parse_split_name(path.stem), path, context)


def _find_listed_images(
    entries: Iterable[list[str]], split: str | None, path: Path, context: LayoutContext
) -> list[Path]:
    """Return the images that the file `path` lists for `split`. Each entry holds alternative names."""
    images: list[Path] = []
    for names in entries:
        for name in names:
            matches = context.source.frame_index.find(name, path.parent)
            if len(matches) > 1:  # `test.txt` lists `1.png`, and both `train/` and `test/` have one
                matches = [image for image in matches if context.make_frame(image).fold in (split, None)]
            if not matches and name == names[0] and get_directory_kind(name) != "generic":
                for video in context.source.video_index.find(name, path.parent):
                    matches += context.source.images_by_directory.get(video, [video])
            if matches:
                images += matches
                break
    return images


def _resolve_location(location: str, config: Path, context: LayoutContext) -> list[Path]:
    """Return the images of a directory or list file. `location` may be a path on the machine that wrote `config`."""
    parts = [part for part in normalize_name(location).replace("\\", "/").split("/") if part not in ("", ".", "..")]
    is_list_file = Path(location).suffix.lower() in TABLE_SUFFIXES | {".txt"}
    candidates = (
        context.tree.filter_by_suffix({Path(location).suffix.lower()})
        if is_list_file
        else context.source.images_by_directory
    )
    # The file may lie in a directory of its own, such as `cfg/`.
    base = config.parent if any(path.is_relative_to(config.parent) for path in candidates) else context.tree.root
    names = {
        path: f"/{normalize_name(path.relative_to(base).as_posix())}/"
        for path in candidates
        if path.is_relative_to(base)
    }
    # The longest tail of the path that exists wins. A tail such as `images` alone would match every split.
    for start in range(len(parts)):
        tail = parts[start:]
        if (
            start
            and not is_list_file
            and all(get_directory_kind(part) == "generic" and not is_split_name(part) for part in tail)
        ):
            break
        pattern = f"/{'/'.join(tail)}/"
        matches = [path for path, name in names.items() if name.startswith(pattern)]
        matches = matches or [path for path, name in names.items() if pattern in name]
        if matches and is_list_file:
            context.used_files.add(matches[0])
            return _read_image_list(matches[0], context)
        if matches:
            return [image for directory in matches for image in context.source.images_by_directory[directory]]
    return []
