"""The centre and the split that a command-line path stands for, and the identity of videos across paths."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from mucosa.data.dataset import Frame
from mucosa.data.io.file_index import DirectoryListing
from mucosa.data.naming import (
    count_common_parts,
    get_directory_kind,
    is_numbered_dataset,
    is_split_name,
    is_year,
    parse_split_name,
    remove_split_words,
    split_words,
)
from mucosa.data.sources import make_unique_names
from mucosa.errors import InputError

_DEFAULT_CENTRE = "data"
_SYSTEM_DIRECTORIES = {"tmp", "mnt", "media", "home", "users", "scratch", "downloads", "desktop", "documents"}
_ENCLOSING_DIRECTORY_COUNT = 3


@dataclass(frozen=True)
class SourceOrigin:
    """What one command-line path says about all frames below it."""

    name: str
    centre: str
    is_centre_declared: bool  # by --centre
    split: str | None
    enclosing_directories: tuple[str, ...]

    def apply(self, frame: Frame, id_prefix: str) -> Frame:
        is_declared = self.is_centre_declared or frame.centre is not None
        fold = None if self.split and frame.is_fold_inferred else frame.fold
        return replace(
            frame,
            id=id_prefix + frame.id,
            centre=self.centre if self.is_centre_declared else frame.centre or self.centre,
            fold="test" if self.split == "test" and fold not in ("train", "val") else fold or self.split,
            source=self.name,
            is_centre_declared=is_declared,
            enclosing_directories=() if is_declared else self.enclosing_directories,
        )


def find_source_origins(trees: Mapping[str, DirectoryListing], declared_centres: Sequence[str]) -> list[SourceOrigin]:
    """Return the origin of each tree. `declared_centres` are the values of --centre."""
    if len(declared_centres) not in (0, 1, len(trees)) or not all(map(str.strip, declared_centres)):
        raise InputError(
            f"--centre has the values {list(declared_centres)}, but there are {len(trees)} DATA paths.\n"
            "Give one name for all paths, or one for each, in the same order."
        )
    root_counts = Counter(tree.root for tree in trees.values())
    common_length = count_common_parts([tree.root.parts for tree in trees.values()])
    splits, centre_paths = [], []
    for tree in trees.values():
        parts = list(tree.root.parts)
        start = min(common_length, len(parts) - 1)  # a directory above all paths, such as `~/test`, is not a split
        if tree.annotation_file and root_counts[tree.root] > 1:  # as for `train.json test.json`
            parts.append(tree.annotation_file.stem)
        other_paths = [other.root.parts for other in trees.values() if other is not tree]
        split_parts = [parts[index] for index in range(start, len(parts)) if _is_split_part(parts, index, other_paths)]
        splits.append(parse_split_name("/".join(split_parts)))
        parts[start:] = [
            remove_split_words(part) or _DEFAULT_CENTRE if part in split_parts else part for part in parts[start:]
        ]
        centre_paths.append(_get_centre_path(parts, len(trees) > 1))

    distinct_paths = list(dict.fromkeys(centre_paths))
    names = dict(zip(distinct_paths, make_unique_names(distinct_paths) or trees, strict=False))
    centres = (
        list(declared_centres) * (len(trees) // len(declared_centres))
        if declared_centres
        else [names[path] for path in centre_paths]
    )
    return [
        SourceOrigin(name, centre, bool(declared_centres), split, tree.root.parts[1:][-_ENCLOSING_DIRECTORY_COUNT:])
        for (name, tree), centre, split in zip(trees.items(), centres, splits, strict=True)
    ]


def _is_split_part(parts: Sequence[str], index: int, other_paths: Sequence[Sequence[str]]) -> bool:
    """Return whether `parts[index]` declares a split of the path `parts`.

    Among several paths, `kvasir_test` does so as the last specific component, or beside a directory such as
    `kvasir_train`. A single path, or an ancestor such as `test_project`, may contain the word by chance.
    """
    name = parts[index]
    if is_split_name(name):
        return True
    if not (other_paths and parse_split_name(name)):
        return False
    if all(get_directory_kind(part) == "generic" for part in parts[index + 1 :]):
        return True
    siblings = {path[index] for path in other_paths if len(path) > index and list(path[:index]) == list(parts[:index])}
    return remove_split_words(name).casefold() in {remove_split_words(other).casefold() for other in siblings - {name}}


def _get_centre_path(parts: Sequence[str], is_one_of_several: bool) -> tuple[str, ...]:
    """Return the components of an absolute path that identify a centre: `hospital_a` for `hospital_a/data/test`."""
    anchor, *names = parts
    identifying: list[str] = []
    for depth, name in enumerate(names, 1):
        # A long name is specific even if each of its words is generic.
        word_count = sum(not word.isdigit() for word in split_words(name))
        is_generic = is_split_name(name) or is_year(name) or (get_directory_kind(name) == "generic" and word_count <= 2)
        if name.casefold() in _SYSTEM_DIRECTORIES or Path(*parts[: depth + 1]) == Path.home():
            identifying.append(_DEFAULT_CENTRE)
        elif not is_generic or (is_one_of_several and is_numbered_dataset(name)):
            identifying.append(name)
    return (anchor, *identifying) if identifying else (_DEFAULT_CENTRE,)


def qualify_video_names(frames: list[Frame]) -> list[Frame]:
    """Give different names to different videos of one centre that several splits or paths call the same.

    Two videos of one name are different if they have frames of the same name; otherwise they may be one video whose
    frames were divided between splits. Directories that are only numbered start again in each split.
    """
    locations: dict[tuple[object, ...], set[tuple[str, str | None]]] = defaultdict(set)
    for frame in frames:
        if frame.video:
            locations[frame.centre, frame.video, frame.path.name, frame.index].add((frame.source, frame.fold))
    repeated_videos = {key[:2] for key, members in locations.items() if len(members) > 1}

    def qualify_name(frame: Frame) -> Frame:
        if frame.video is None:
            return frame
        if (frame.centre, frame.video) in repeated_videos:
            return replace(frame, video=f"{frame.source}/{frame.fold or ''}/{frame.video}")
        if frame.fold in ("val", "test") and frame.video.isdecimal() and frame.video == frame.path.parent.name:
            is_split_directory = parse_split_name("/".join(frame.path.parts[-4:-2])) == frame.fold
            return replace(frame, video=f"{frame.fold}/{frame.video}") if is_split_directory else frame
        return frame

    return list(map(qualify_name, frames))
