"""The input of a layout reader, and its record of what it used."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

from mucosa.data.dataset import Frame, ProblemCollector
from mucosa.data.frame_times import load_frame_times
from mucosa.data.io.dicom import read_dicom_header
from mucosa.data.io.file_index import TABLE_SUFFIXES, DirectoryListing, PathIndex
from mucosa.data.io.tables import Sheet, Table, parse_tables, read_sheets
from mucosa.data.io.video import DamagedVideoError
from mucosa.data.io.xml import Element, read_xml
from mucosa.data.label_options import LabelOptions, get_name_key
from mucosa.data.layouts.mask_detection import MaskPairing, find_masks
from mucosa.data.layouts.pairing import ImageMatcher
from mucosa.data.naming import parse_split_name, remove_upload_prefix
from mucosa.errors import InputError
from mucosa.utils import limits
from mucosa.utils.io import read_json


class SourceTree:
    """One command-line path. It parses each file once for all layouts, and records the files that cannot be parsed."""

    def __init__(
        self,
        listing: DirectoryListing,
        image_directories: Sequence[Path] = (),
        mask_directories: Sequence[Path] = (),
        *,
        keeps_unpaired_masks: bool = False,
    ) -> None:
        self._keeps_unpaired_masks = keeps_unpaired_masks  # as frames
        self.listing, self.image_directories, self.mask_directories = listing, image_directories, mask_directories
        self.errors: dict[Path, str] = {}
        self._contents: dict[tuple[Path, str], Any] = {}
        self._video_times: dict[Path, list[float]] = {}

    @cached_property
    def selected_images(self) -> list[Path]:
        """The masks, and the frames that --images does not exclude."""
        if not self.image_directories:
            return self.listing.images
        directories = [*self.image_directories, *self.mask_directories]
        masks = set() if self.mask_directories else find_masks(self.listing, self.listing.images).files
        return [image for image in self.listing.images if image in masks or any(map(image.is_relative_to, directories))]

    @cached_property
    def masks(self) -> MaskPairing:
        is_explicit = bool(self.image_directories or self.mask_directories)
        return find_masks(self.listing, self.selected_images, self.mask_directories, any_directory=is_explicit)

    @cached_property
    def frame_images(self) -> list[Path]:
        masks = self.masks.files.difference(self.masks.unexplained if self._keeps_unpaired_masks else ())
        return [image for image in self.selected_images if image not in masks]

    @cached_property
    def matcher(self) -> ImageMatcher:
        return ImageMatcher(self.listing, self.frame_images, any_directory=bool(self.mask_directories))

    @cached_property
    def all_image_index(self) -> PathIndex[Path]:
        return PathIndex.from_paths(self.listing.images)

    @cached_property
    def frame_index(self) -> PathIndex[Path]:
        return PathIndex.from_paths(self.frame_images)

    @cached_property
    def images_by_directory(self) -> dict[Path, list[Path]]:
        groups = self.listing.group_by_directory(self.frame_images).values()
        return {images[0].parent: images for images in groups}

    @cached_property
    def video_index(self) -> PathIndex[Path]:
        """Video files, and directories of frames."""
        return PathIndex.from_paths([*self.listing.videos, *self.images_by_directory])

    @cached_property
    def dicom_patients(self) -> dict[Path, str | None]:
        """The pseudonym of each DICOM file's patient."""
        patients = {}
        for path in self.listing.dicom_kinds:
            with suppress(InputError):  # reported when the pixels are read
                patients[path] = read_dicom_header(path).patient_group
        return patients

    def read_json(self, path: Path) -> Any:
        """Return the parsed content, or None if the file is malformed."""
        return self._parse(path, _read_json_without_pixels)

    def read_lines(self, path: Path) -> list[str]:
        """Return the stripped lines that are not empty."""
        return self._parse(path, _read_lines) or []

    def read_sheets(self, path: Path) -> list[Sheet]:
        return self._parse(path, _read_all_sheets) or []

    def read_xml(self, path: Path, root_tag: str) -> Element | None:
        """Return the root element if it has `root_tag`. Only the tag is cached, since there may be a file per frame."""
        if path in self.errors or self._contents.get((path, "root_tag"), root_tag) != root_tag:
            return None
        with self.record_errors(path):
            root = read_xml(path)
            self._contents[path, "root_tag"] = root.tag
            return root if root.tag == root_tag else None
        return None

    def read_tables(self, accepts_roles: Callable[[dict[str, str]], bool], *, all_files: bool = False) -> list[Table]:
        """Return the first accepted sheet of each table file, and its further sheets that have the same header."""
        select = self.listing.filter_by_suffix if all_files else self.listing.get_annotation_files
        tables = []
        for path in select(TABLE_SUFFIXES):
            with self.record_errors(path):
                sheets = list(parse_tables(path, self.read_sheets(path), accepts_roles))
                tables += [table for table in sheets if table.header == sheets[0].header]
        return tables

    def read_frame_times(self, video: Path) -> list[float]:
        if video not in self._video_times:
            self._video_times[video] = load_frame_times(video)
        return self._video_times[video]

    @contextmanager
    def record_errors(self, path: Path) -> Iterator[None]:
        """Record an error in reading `path` and continue, so that all problems are reported together."""
        try:
            yield
        except InputError as error:
            self.errors[path] = " ".join(str(error).splitlines())
        except MemoryError:
            self.errors[path] = f"{path} does not fit into the available memory. Split it into parts."
        except OSError as error:
            self.errors[path] = f"{path} cannot be read ({error.strerror}). Check its permissions."

    def _parse[T](self, path: Path, parse: Callable[[Path], T]) -> T | None:
        key = path, parse.__name__
        if key not in self._contents:
            self._contents[key] = None
            with self.record_errors(path):
                self._contents[key] = parse(path)
        return self._contents[key]


def _read_json_without_pixels(path: Path) -> Any:
    content = read_json(path)
    if isinstance(content, dict):
        content.pop("imageData", None)  # LabelMe embeds a copy of the image
    return content


def _read_lines(path: Path) -> list[str]:
    limits.check_file_size(path, limits.MAX_TABLE_BYTES)
    return list(filter(None, map(str.strip, path.read_text(encoding="utf-8-sig", errors="replace").splitlines())))


def _read_all_sheets(path: Path) -> list[Sheet]:
    return list(read_sheets(path))


@lru_cache(maxsize=2**14)
def _get_directory_keys(directory: str) -> set[object]:
    return set(map(get_name_key, directory.split("/")))


@dataclass
class LayoutContext:
    """One layout's attempt to read one tree."""

    source: SourceTree
    options: LabelOptions
    problems: ProblemCollector = field(default_factory=ProblemCollector)
    used_files: set[Path] = field(default_factory=set)  # the masks and annotation files that the layout explains
    reason: str = ""  # the evidence for the layout, which `inspect` prints

    @property
    def tree(self) -> DirectoryListing:
        return self.source.listing

    def make_frame(self, path: Path) -> Frame:
        name = self.tree.get_relative_name(path)
        return Frame(name, path, fold=parse_split_name(name.rpartition("/")[0]))

    def find_image(
        self, name: str, annotation_file: Path, location: str, hints: Iterable[str | None] = ()
    ) -> Frame | None:
        """Return the image that `annotation_file` names. Anything but one match is recorded as a problem.

        Args:
            hints: Names, such as a patient or a split, that select among the directories with an image of that name.
        """
        index = self.source.frame_index
        images = index.find(name, annotation_file.parent) or index.find(remove_upload_prefix(name))
        for hint in filter(None, chain(hints, [annotation_file.stem])) if len(images) > 1 else []:
            images = [image for image in images if self._is_below(image, hint)] or images
        if not images:  # a frame that a file names is a frame, however much it resembles a mask
            images = self.source.all_image_index.find(name, annotation_file.parent)
            images = [
                image
                for image in images
                if image not in self.source.masks.matches and not self.source.image_directories
            ]
        return self._select_image(images, f"{location}: {name}")

    def _is_below(self, image: Path, name: str) -> bool:
        directory = self.tree.get_relative_directory(image)
        if split := parse_split_name(name):
            return parse_split_name(directory) == split
        return get_name_key(name) in _get_directory_keys(directory)

    def _select_image(self, images: Sequence[Path], location: str) -> Frame | None:
        if len(images) == 1:
            return self.make_frame(images[0])
        if images:
            message = "{n} labels match several images. Name each image with its directory, or pass --images DIR."
            candidates = " or ".join(self.tree.get_relative_name(path) for path in images[:2])
            self.problems.add("ambiguous_file", message, f"{location} may be {candidates}", fatal=True)
        else:
            message = "{n} labels name an image that does not exist, and are excluded. Add the images or delete them."
            self.problems.add("missing_image", message, location)
        return None

    def pair_with_frames(self, files: Collection[Path]) -> Iterator[tuple[Path, Frame]]:
        """Yield each per-image annotation file with its frame. --masks selects among several directories of them."""
        selected = [file for file in files if any(map(file.is_relative_to, self.source.mask_directories))] or files
        matches = self.source.matcher.match_files(selected)
        self.used_files.update(selected)
        for file in selected:
            if frame := self._select_image(matches.get(file, []), self.tree.get_relative_name(file)):
                yield file, frame

    def list_video_frames(self, path: Path) -> list[Frame]:
        """Return every frame of a video file, or of a directory of numbered frames."""
        name = self.tree.get_relative_name(path) or path.name
        if path in self.source.images_by_directory:
            return [replace(self.make_frame(file), video=name) for file in self.source.images_by_directory[path]]
        try:
            times_s = self.source.read_frame_times(path)
        except DamagedVideoError as error:
            message = "{n} videos are damaged. Copy them again, or remove them."
            self.problems.add("damaged_video", message, error, fatal=True)
            self.used_files.add(path)
            return []
        fold = self.make_frame(path).fold
        return [
            Frame(f"{name}#{index}", path, index, time_s, video=name, fold=fold) for index, time_s in enumerate(times_s)
        ]

    @contextmanager
    def report_malformed(self, path: Path, detail: str = "") -> Iterator[None]:
        """Record a ValueError, which includes an InputError, as a fatal problem of the annotation file `path`."""
        try:
            yield
        except (ValueError, OverflowError) as error:
            cause = str(error).splitlines()[0].removeprefix(f"{path} ")
            location = f"{self.tree.get_relative_name(path)} {detail}".strip()
            message = "{n} annotations are malformed. Correct them, or export them again."
            self.problems.add("bad_annotation", message, f"{location}: {cause}", fatal=True)


@dataclass(frozen=True)
class Layout:
    read: Callable[[LayoutContext], list[Frame]]  # returns no frames if the tree is not in this layout
    expected: str  # completes "--layout NAME expects ..."
    yields_to: tuple[str, ...] = ()  # layouts that win if they label all of this layout's frames
    reads_named_file: bool = True  # False if it does not apply when the user names one annotation file
    is_derived_from_masks: bool = False  # its files add nothing to masks, and are not reported as unused beside them
