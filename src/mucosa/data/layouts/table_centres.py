"""Centres of a tree in which several directories each have their own label table."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from mucosa.data.dataset import Frame
from mucosa.data.io.file_index import TABLE_SUFFIXES
from mucosa.data.layouts.context import LayoutContext
from mucosa.data.layouts.directory_origins import MAX_UNNAMED_CENTRES
from mucosa.data.naming import get_directory_kind, remove_split_words, split_words
from mucosa.data.sources import make_unique_names

_MAX_TABLE_COUNT = 500  # more tables are one per video or per image

type _Components = tuple[str, ...]


def apply_table_centres(frames: list[Frame], context: LayoutContext) -> list[Frame]:
    """Make a centre of each directory that has its own table, since each table numbers its own patients."""
    # A COCO or Label Studio file may number patients too. Per-image JSON files do not delimit a data set.
    suffixes = TABLE_SUFFIXES | {".json"} if any(frame.patient for frame in frames) else TABLE_SUFFIXES
    tables = [path for path in context.used_files if path.suffix.lower() in suffixes]
    if not 2 <= len(tables) < min(len(frames), _MAX_TABLE_COUNT) or all(frame.centre for frame in frames):
        return frames
    directories = [tuple(frame.id.split("/")[:-1]) for frame in frames]
    prefixes = {directory[:length] for directory in set(directories) for length in range(len(directory) + 1)}
    table_scopes = {path: _find_table_scope(path, prefixes, context) for path in tables}
    scopes = set(table_scopes.values()) - {()}
    frame_scopes = {directory: _get_enclosing_scope(directory, scopes) for directory in set(directories)}
    frames_by_scope = defaultdict(list)
    for frame, directory in zip(frames, directories, strict=True):
        if frame.labelled and frame_scopes[directory]:
            frames_by_scope[frame_scopes[directory]].append(frame)
    if not _are_centres(frames_by_scope):
        return frames
    patient_tables = context.source.read_tables(lambda roles: "patient" in roles, all_files=True)
    if any(table_scopes.get(table.path) == () for table in patient_tables):  # it numbers patients across directories
        return frames
    names = make_unique_names(list(frames_by_scope)) or []
    centres = dict(zip(frames_by_scope, names, strict=False))
    return [
        replace(frame, centre=frame.centre or centres.get(frame_scopes[directory]))
        for frame, directory in zip(frames, directories, strict=True)
    ]


def _get_specific_components(directory: _Components) -> _Components:
    """Return the components that may name a centre, up to the first that does so explicitly."""
    components = []
    for name in directory:
        kind = get_directory_kind(name)
        if kind in ("other", "centre"):
            components.append(remove_split_words(name))
        if kind == "centre":
            break
    return tuple(components)


def _find_table_scope(table: Path, frame_directories: Collection[_Components], context: LayoutContext) -> _Components:
    """Return the specific components of the directory that `table` is named after, or else lies in."""
    directory = tuple(context.tree.get_relative_name(table).split("/")[:-1])
    while directory not in frame_directories:  # as for `alder/metadata/labels.csv`
        directory = directory[:-1]
    words = set(split_words(table.stem))
    namesakes = [
        child
        for child in frame_directories
        if child and child[:-1] == directory and words.issuperset(split_words(child[-1]))
    ]
    return _get_specific_components(max(namesakes, key=lambda child: (len(child[-1]), child), default=directory))


def _get_enclosing_scope(directory: _Components, scopes: Collection[_Components]) -> _Components:
    components = _get_specific_components(directory)
    return next((components[:length] for length in range(len(components) + 1) if components[:length] in scopes), ())


def _are_centres(frames_by_scope: dict[_Components, list[Frame]]) -> bool:
    """Return False where the directories are more probably classes, patients or videos."""

    def has_one_value_each(field: str) -> bool:
        value_sets = ({getattr(frame, field) for frame in frames} for frames in frames_by_scope.values())
        return all(len(values) == 1 and None not in values for values in value_sets)

    if not 2 <= len(frames_by_scope) <= MAX_UNNAMED_CENTRES or any(map(has_one_value_each, ("patient", "video"))):
        return False
    labels = {frame.label for frames in frames_by_scope.values() for frame in frames}
    if len(labels) > 1 and has_one_value_each("label"):
        return False
    has_patients = any(frame.patient for frames in frames_by_scope.values() for frame in frames)
    return has_patients or not any(character.isdigit() for scope in frames_by_scope for character in scope[-1])
