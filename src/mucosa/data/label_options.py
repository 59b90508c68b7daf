"""The options that control how labels are read, such as --normal, --label-map, --groups and --layout."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from difflib import SequenceMatcher
from pathlib import Path

from mucosa.data.dataset import LESION, Frame, FrameSet, ProblemCollector
from mucosa.data.io.file_index import TABLE_SUFFIXES, PathIndex
from mucosa.data.io.masks import BACKGROUND
from mucosa.data.io.tables import normalize_header, read_sheets, read_table
from mucosa.errors import InputError
from mucosa.utils.io import PathLike, read_json, to_paths
from mucosa.utils.text import normalize_name

type LabelMap = PathLike | Mapping[str, str | None]

_MIN_SIMILARITY = 0.8  # of a misspelling to its label: one wrong letter in five
_HEADER_PATTERN = re.compile("(old|new|from|to|source|target|original|mapped|maskvalue|value)?(label|class|name)?")


@dataclass(frozen=True)
class LabelOptions:
    normal: tuple[str, ...] = ()
    renames: Mapping[str, str | None] = field(default_factory=dict)  # None ignores a label
    groups: str | None = None
    layout: str | None = None
    centres: tuple[str, ...] = ()
    image_directories: tuple[Path, ...] = ()
    mask_directories: tuple[Path, ...] = ()

    @classmethod
    def from_arguments(
        cls,
        normal: str | Sequence[str] | None = None,
        groups: PathLike | None = None,
        label_map: LabelMap | None = None,
        layout: str | None = None,
        centre: str | Sequence[str] | None = None,
        images: PathLike | Sequence[PathLike] | None = None,
        masks: PathLike | Sequence[PathLike] | None = None,
    ) -> LabelOptions:
        return cls(
            (normal,) if isinstance(normal, str) else tuple(map(str, normal or ())),
            _read_label_map(label_map),
            None if groups is None else str(groups),
            layout,
            (centre,) if isinstance(centre, str) else tuple(centre or ()),
            tuple(to_paths(images or ())),
            tuple(to_paths(masks or ())),
        )

    def rename(self, label: str) -> str | None:
        return self.renames.get(normalize_name(label), label)

    def is_normal(self, label: str) -> bool:
        return any(normalize_name(name) == normalize_name(self.rename(label) or "") for name in self.normal)

    def check_normal(self, data: FrameSet, known: Iterable[str] = ()) -> None:
        """Raise if --normal names none of the labels of `data` or `known`, since every frame would be a lesion."""
        labels = list(dict.fromkeys([*data.classes.names, *known]))
        unknown = [name for name in self.normal if normalize_name(name) not in map(normalize_name, labels)]
        if unknown and data.task == "classify":
            raise InputError(
                f"No frame has the label {unknown[0]} that --normal names.\nThe labels are {', '.join(labels)}."
            )

    def report_unmatched_rows(self, labels: Iterable[str], problems: ProblemCollector) -> None:
        """Report each row of the label map that matches none of `labels`. A probable misspelling is fatal."""
        labels_by_key = {normalize_name(label): label for label in sorted(labels)}
        unmapped_keys = [key for key in labels_by_key if key not in self.renames]
        for key in self.renames:
            if key in labels_by_key or key in (BACKGROUND, LESION):
                continue
            if similar_key := next((other for other in unmapped_keys if _is_misspelling(key, other)), None):
                message = "{n} rows of --label-map nearly match a label. Correct them, or add a row for that label."
                detail = f"{key}: the data has {labels_by_key[similar_key]}"
                problems.add("misspelled_label", message, detail, fatal=True)
            else:
                problems.add("unused_label_map", "{n} rows of --label-map match no label, and change nothing.", key)

    def assign_groups(self, frames: list[Frame], problems: ProblemCollector) -> list[Frame]:
        """Give every frame the patient that the table or pattern in `groups` names."""
        if self.groups is None:
            return frames
        is_table = Path(self.groups).suffix.lower() in TABLE_SUFFIXES
        patients = _read_groups(Path(self.groups), frames) if is_table else _match_groups(self.groups, frames)
        for frame, patient in zip(frames, patients, strict=True):
            if patient is None and frame.labelled:
                message = "--groups gives no single group to {n} frames. Let it cover every one."
                problems.add("no_group", message, frame.id, fatal=True)
        return [replace(frame, patient=patient) for frame, patient in zip(frames, patients, strict=True)]


def unify_spellings(names: Iterable[str | None]) -> dict[str | None, str | None]:
    """Map names that differ only in how they were typed to their most common spelling."""
    counts = Counter(name for name in names if name is not None)
    spellings: dict[object, str] = {}
    ordered_names = sorted(counts, key=lambda name: (-counts[name], name))
    return {None: None} | {name: spellings.setdefault(get_name_key(name), name) for name in ordered_names}


def get_name_key(name: str) -> object:
    """Return a key that is equal for all spellings of `name`."""
    text = " ".join(normalize_name(name).split()).rstrip(".\0")
    # Patient 007 comes back from a spreadsheet as 7, or as 7.00E+00.
    return Decimal(text) if re.fullmatch(r"[0-9]+(\.0+|(\.[0-9]+)?e\+[0-9]{1,2})?", text) else text


def _is_misspelling(name: str, label: str) -> bool:
    """Return whether `name` is `label` with a typing error. `grade 1` and `grade 2` are different labels."""
    name, label = normalize_header(name), normalize_header(label)
    if not name or re.findall("[0-9]+", name) != re.findall("[0-9]+", label):
        return False
    return sorted(name) == sorted(label) or SequenceMatcher(None, name, label).ratio() >= _MIN_SIMILARITY


def _read_label_map(source: LabelMap | None) -> dict[str, str | None]:
    pairs: list[tuple[object, object]]
    if source is None or isinstance(source, Mapping):
        pairs = list((source or {}).items())
    elif Path(source).suffix.lower() == ".json":
        content = read_json(Path(source))
        pairs = list(content.items()) if isinstance(content, dict) else []
    else:
        pairs = []
        old_column = 0
        for row in (row for sheet in read_sheets(Path(source)) for row in sheet.grid if any(row)):
            cells = [*filter(None, row), ""]
            if _is_header(cells):
                old_column = 1 if normalize_header(cells[0]).startswith(("new", "to", "target", "mapped")) else 0
            elif len(cells) == 2:
                pairs.append((cells[0], None))
            else:
                pairs.append((cells[old_column], cells[1 - old_column]))
    renames: dict[str, str | None] = {}
    for old_name, new_name in pairs:
        name = None if new_name is None or normalize_name(str(new_name)) in ("", "ignore") else str(new_name).strip()
        if renames.setdefault(normalize_name(str(old_name)), name) != name:
            raise InputError(f"The label map {source} gives {old_name!r} two new names.\nKeep one.")
    if source and not renames:
        raise InputError(f"{source} maps no label.\nGive each row a label, then its new name or `ignore`.")
    return renames


def _is_header(row: Sequence[str]) -> bool:
    titles = [normalize_header(cell) for cell in row[:2]]
    return all(title and _HEADER_PATTERN.fullmatch(title) for title in titles)


def _match_groups(pattern: str, frames: list[Frame]) -> list[str | None]:
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise InputError(f"--groups {pattern!r} is neither a table nor a regular expression ({error}).") from error
    matches = (compiled.search(frame.path.name) or compiled.search(frame.id) for frame in frames)
    return [match and (match[min(1, compiled.groups)] or None) for match in matches]


def _read_groups(path: Path, frames: list[Frame]) -> list[str | None]:
    def select_roles(roles: Mapping[str, str]) -> list[str]:
        """Return the roles of the column that names the frames, and of the one that groups them."""
        present = list({roles[role]: role for role in ("file", "video", "group", "patient") if role in roles}.values())
        return [present[0], present[-1]] if len(present) > 1 else []

    table = read_table(path, lambda roles: bool(select_roles(roles)))
    if table is None:
        raise InputError(f"{path} names no groups.\nGive it a `file` column, and a `patient`, `video` or `group` one.")
    key_role, group_role = select_roles(table.roles)
    index = PathIndex((row.get(key_role) or "", row.get(group_role)) for row in table.rows)
    candidates = (set(index.find(str(frame.path)) or index.find(frame.video or "?")) for frame in frames)
    return [groups.pop() if len(groups) == 1 else None for groups in candidates]
