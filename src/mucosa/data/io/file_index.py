"""The files below a path, and lookup by the name that a table or annotation file gives a file."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from mucosa.artifacts.job_manifest import JOB_FILE
from mucosa.data.io.dicom import DICOM_SUFFIXES, is_dicom_file, read_dicom_header
from mucosa.data.naming import count_common_parts, get_directory_kind
from mucosa.errors import InputError
from mucosa.utils import limits
from mucosa.utils.io import read_json
from mucosa.utils.text import natural_sort_key, normalize_name

IMAGE_SUFFIXES = frozenset({".jpg", ".jpeg", ".jfif", ".png", ".tif", ".tiff", ".bmp", ".webp"})
VIDEO_SUFFIXES = frozenset(
    {".mp4", ".avi", ".mov", ".mkv", ".mpg", ".mpeg", ".m4v", ".webm", ".wmv", ".ts", ".mts", ".mxf"}
)
TABLE_SUFFIXES = frozenset({".csv", ".tsv", ".xlsx", ".xlsm", ".xls", ".ods"})
ANNOTATION_SUFFIXES = TABLE_SUFFIXES | {".json", ".xml", ".yaml", ".yml", ".txt"}
# Frames and annotations in these formats cannot be read, and are counted.
UNSUPPORTED_SUFFIXES = frozenset(
    {".gif", ".heic", ".avif", ".jp2", ".ppm", ".pgm", ".flv", ".vob", ".m2ts"}
    | {".npy", ".npz", ".mat", ".nii", ".gz", ".nrrd", ".mha", ".h5", ".jsonl", ".ndjson", ".parquet", ".xlsb"}
)
_ULTRALYTICS_TASKS = {"detect", "segment", "classify", "obb"}
_MEDIA_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES | frozenset(DICOM_SUFFIXES)
_NON_DICOM_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES | ANNOTATION_SUFFIXES


@dataclass(frozen=True)
class DirectoryListing:
    root: Path
    files: tuple[Path, ...]  # in natural order
    annotation_file: Path | None = None  # if the user named one, and not a directory

    @classmethod
    def scan(cls, path: Path) -> DirectoryListing:
        """List a directory, a single image or video, or the directory that an annotation file describes."""
        if not path.exists():
            raise InputError(f"{path} does not exist.\nCheck the path.")
        path = Path(os.path.abspath(path))  # noqa: PTH100 - a link keeps the name that the user gave it
        if path.is_dir():
            return cls(path, tuple(map(Path, sorted(_walk_directory(str(path)), key=natural_sort_key))))
        if path.suffix.lower() not in ANNOTATION_SUFFIXES:
            return cls(path.parent, (path,))
        listing = cls.scan(path.parent)
        if not (listing.images or listing.videos) and get_directory_kind(path.parent.name) == "generic":
            listing = cls.scan(path.parent.parent)  # as for `annotations/train.json`
        return cls(listing.root, listing.files, path)

    def filter_by_suffix(self, suffixes: Collection[str]) -> list[Path]:
        return [file for file, suffix in zip(self.files, self._suffixes, strict=True) if suffix in suffixes]

    def get_annotation_files(self, suffixes: Collection[str]) -> list[Path]:
        """Return the files with `suffixes`, restricted to `annotation_file` if the user named one."""
        return [file for file in self.filter_by_suffix(suffixes) if self.annotation_file in (None, file)]

    @cached_property
    def _suffixes(self) -> list[str]:
        return [file.suffix.lower() for file in self.files]

    @cached_property
    def dicom_kinds(self) -> dict[Path, str]:
        """`image`, `video` or `other` for each DICOM file."""
        kinds: dict[Path, str] = {}
        for file, suffix in zip(self.files, self._suffixes, strict=True):
            if suffix not in _NON_DICOM_SUFFIXES and is_dicom_file(file):
                kinds[file] = "image"  # a malformed file is reported when its pixels are read
                with suppress(InputError):
                    kinds[file] = read_dicom_header(file).kind
        return kinds

    @cached_property
    def images(self) -> list[Path]:
        return self._filter_media(IMAGE_SUFFIXES, "image")

    @cached_property
    def videos(self) -> list[Path]:
        return self._filter_media(VIDEO_SUFFIXES, "video")

    def _filter_media(self, suffixes: Collection[str], dicom_kind: str) -> list[Path]:
        return [
            file
            for file, suffix in zip(self.files, self._suffixes, strict=True)
            if suffix in suffixes or self.dicom_kinds.get(file) == dicom_kind
        ]

    @cached_property
    def _root_prefix(self) -> str:
        return self.root.as_posix().rstrip("/") + "/"

    def get_relative_name(self, path: Path) -> str:
        """Return the POSIX path relative to the root, which is empty for the root itself."""
        name = str(path) if os.sep == "/" else path.as_posix()  # `str` is cached
        if name.startswith(self._root_prefix):
            return name[len(self._root_prefix) :]
        return "" if path == self.root else Path(os.path.relpath(path, self.root)).as_posix()

    def get_relative_directory(self, path: Path) -> str:
        return self.get_relative_name(path).rpartition("/")[0]

    def group_by_directory(self, files: Iterable[Path]) -> dict[str, list[Path]]:
        """Group `files` by their directory's relative name."""
        groups = defaultdict(list)
        for file in files:
            groups[self.get_relative_directory(file)].append(file)
        return dict(groups)


def _walk_directory(directory: str, ancestors: tuple[str, ...] = ()) -> Iterator[str]:
    real_path = os.path.realpath(directory)
    if real_path in ancestors:
        return
    if len(ancestors) > limits.MAX_DIRECTORY_DEPTH:
        raise InputError(
            f"{directory} is more than {limits.MAX_DIRECTORY_DEPTH} directories deep.\nName a deeper directory."
        )
    try:
        entries = list(os.scandir(directory))
    except OSError as error:
        raise InputError(f"{directory} cannot be listed ({error.strerror}).\nCheck its permissions.") from error
    for entry in entries:
        if entry.name.startswith((".", "~$")) or entry.name == "__MACOSX":
            continue
        if not entry.is_dir():
            yield entry.path
        elif not _is_output_directory(Path(entry.path)):
            yield from _walk_directory(entry.path, (*ancestors, real_path))


def _is_output_directory(directory: Path) -> bool:
    """Return whether Mucosa or Ultralytics wrote `directory`, whose masks and overlays are not frames."""
    if directory.name in _ULTRALYTICS_TASKS and directory.parent.name == "runs":
        return True
    with suppress(InputError):
        content = read_json(directory / JOB_FILE) if (directory / JOB_FILE).is_file() else None
        return isinstance(content, dict) and "command" in content
    return False


class PathIndex[T]:
    """Lookup by a path as people write one: any case or slash, more or fewer directories, or no extension."""

    def __init__(self, named_items: Iterable[tuple[str, T]]) -> None:
        # By stem, then by parent directory name, so that a stem which every video repeats is found in constant time.
        self._entries: dict[str, dict[str | None, list[tuple[list[str], T]]]] = {}
        self._directory_names: set[str | None] = set()
        for name, item in named_items:
            parts = _split_path(name)
            parent = parts[-2] if len(parts) > 1 else None
            self._directory_names.add(parent)
            self._entries.setdefault(_get_lookup_key(parts[-1]), {}).setdefault(parent, []).append((parts, item))

    @staticmethod
    def from_paths(paths: Iterable[Path]) -> PathIndex[Path]:
        return PathIndex((str(path), path) for path in paths)

    def find(self, name: str, beside: Path | None = None) -> list[T]:
        """Return every best match. Several mean that `name` is ambiguous.

        Args:
            beside: The directory of the file that gave the name. Of equal matches, those below it win.
        """
        query = _split_path(name)
        stem = _remove_media_suffix(query[-1])
        by_parent = self._entries.get(_get_lookup_key(query[-1]), {})
        base = _split_path(str(beside)) if beside and len(by_parent) > 1 else []
        if base and len(query) == 1:  # the best possible match, found without ranking every directory's namesake
            neighbours = [item for parts, item in by_parent.get(base[-1], ()) if parts == base + query]
            if neighbours:
                return neighbours
        if len(query) > 1 and query[-2] in self._directory_names:
            # A known directory must match, or `p2/1.png` would resolve to `p1/1.png` when it is itself missing.
            entries = by_parent.get(query[-2], []) + by_parent.get(None, [])
        else:
            entries = [entry for siblings in by_parent.values() for entry in siblings]
        candidates = [
            (parts, item)
            for parts, item in entries
            if _remove_media_suffix(parts[-1]) == stem or parts[-1].isdigit() or query[-1].isdigit()
        ]
        if len(candidates) < 2:
            return [item for _, item in candidates]
        base = _split_path(str(beside)) if beside else []
        ranks = [
            (
                count_common_parts([parts[-2::-1], query[-2::-1]]),
                parts[-1] == query[-1],
                _remove_media_suffix(parts[-1]) == stem,
                parts[:-1] == base + query[:-1],
                parts[: len(base)] == base,
                count_common_parts([parts, base]),
            )
            for parts, _ in candidates
        ]
        best_rank = max(ranks)
        return [item for rank, (_, item) in zip(ranks, candidates, strict=True) if rank == best_rank]


def _split_path(name: str) -> list[str]:
    return [part for part in normalize_name(name).replace("\\", "/").split("/") if part not in ("", ".")] or [""]


def _remove_media_suffix(name: str) -> str:
    stem, dot, suffix = name.rpartition(".")
    return stem if dot + suffix in _MEDIA_SUFFIXES else name


def _get_lookup_key(name: str) -> str:
    # Spreadsheets turn 00142 into 142.
    stem = _remove_media_suffix(name)
    return stem.lstrip("0") if stem.isdigit() else stem
