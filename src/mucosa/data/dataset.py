"""The data structures that every layout is read into."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mucosa.errors import InputError, ResultWarning
from mucosa.structures.findings import Classes, Task
from mucosa.utils.hashing import compute_digest

LESION = "lesion"  # the class of annotations that name no class
NORMAL = "normal"


@dataclass(frozen=True, slots=True)
class Shape:
    """One lesion as an annotation file gives it."""

    label: str
    box: tuple[float, ...]  # xyxy, or empty where it follows from the outline
    polygons: tuple[tuple[float, ...], ...] = ()  # x0, y0, x1, y1, ...
    rle: Mapping[str, Any] | None = None  # COCO's run-length encoding
    relative: bool = False  # coordinates are fractions of the frame size, not pixels
    is_crowd: bool = False  # COCO's `iscrowd`: a region in which detections are neither right nor wrong
    track_id: str | None = None  # identifies one lesion across the frames of a video


def serialize_shapes(shapes: Sequence[Shape]) -> str:
    """Return the text whose digest `job.json` stores. It is a stored format, independent of the names in `Shape`."""
    entries = [
        f"Shape(label={shape.label!r}, box={shape.box!r}, polygons={shape.polygons!r}, rle={shape.rle!r}, "
        f"relative={shape.relative!r}{', crowd=True' if shape.is_crowd else ''})"
        for shape in shapes
    ]
    return f"({entries[0]},)" if len(entries) == 1 else f"({', '.join(entries)})"


@dataclass(frozen=True, slots=True)
class Annotation:
    """The location of a frame's lesions. With no mask and no shape, the frame is a negative."""

    mask: Path | None = None
    shapes: tuple[Shape, ...] = ()
    outlined: bool = True  # false in a set that has boxes alone
    size: tuple[int, int] | None = None  # the height and width that the annotation file expects
    coco_id: str | None = None  # by which a list of COCO results names the image
    categories: tuple[tuple[str, str], ...] = ()  # the COCO (id, name) of each class
    value_names: tuple[tuple[str, str], ...] = ()  # (mask value, class name), from a file beside the masks


@dataclass(frozen=True, slots=True)
class Frame:
    id: str  # unique and stable: the POSIX path below the data's root, with `#<index>` inside a video
    path: Path  # the image, or the video
    index: int | None = None  # within the video at `path`
    time_s: float | None = None
    centre: str | None = None
    patient: str | None = None
    video: str | None = None
    fold: str | None = None  # as the data gives it
    label: str | None = None  # the frame's class
    annotation: Annotation | None = None
    lesion_id: str | None = None  # one lesion, across the frames of a video
    withheld: bool = False  # the layout reserves it for testing
    other_labels: tuple[str, ...] = ()  # further findings in the frame, besides `label`
    attributes: tuple[tuple[str, str], ...] = ()  # (header, cell) for a table's other columns, such as sex or scope
    lesion_names: tuple[str, ...] = ()  # from a column such as `polyp_id`; they group frames, and do not affect scores
    is_fold_inferred: bool = False  # from the file's name, which any declared split overrides
    source: str = ""  # the name of the command-line path that contains the frame
    is_centre_declared: bool = False  # by --centre or by the data, and not inferred from the command-line path
    enclosing_directories: tuple[str, ...] = ()  # for an inferred centre: the names of the path and its parents

    # Known once the pixels have been surveyed.
    size: tuple[int, int] = (0, 0)  # height, width
    digest: str = ""  # of the exact pixels
    perceptual_hash: bytes = b""  # survives resizing, re-encoding and mirroring
    lesions: tuple[float, ...] = ()  # each lesion's box area, as a fraction of the frame
    lesion_classes: tuple[int, ...] = ()
    annotation_digest: str = ""
    group: int = -1  # frames of one group are not independent

    @property
    def labelled(self) -> bool:
        return self.label is not None or self.annotation is not None


@dataclass(frozen=True, slots=True)
class Problem:
    kind: str
    message: str  # what is wrong, and the remedy
    files: tuple[str, ...] = ()
    fatal: bool = False  # stops training and scoring
    template: str = field(default="", compare=False, repr=False)  # `message` with `{n}` for the number of files

    def describe(self, max_files: int = 3) -> str:
        remainder = f", and {len(self.files) - max_files:,} more" if len(self.files) > max_files else ""
        return self.message + (f" ({'; '.join(self.files[:max_files])}{remainder})" if self.files else "")


@dataclass(frozen=True, slots=True)
class LayoutChoice:
    """The layout in which one command-line path was read, and the evidence for it."""

    source: str
    name: str | None  # None where the path has no labels
    reason: str


@dataclass(frozen=True, slots=True)
class FrameSet:
    frames: tuple[Frame, ...]
    task: Task | None  # None where nothing is labelled
    classes: Classes
    problems: tuple[Problem, ...] = ()
    class_ids: Mapping[str, int] = field(default_factory=dict)  # a mask's value or a shape's label -> its class, from 1
    group_unit: str = "frame"  # what a group is, in words
    layouts: tuple[LayoutChoice, ...] = ()

    def with_frames(self, frames: Iterable[Frame]) -> FrameSet:
        return replace(self, frames=tuple(frames))

    def to_binary(self) -> FrameSet:
        """Reduce the classes to lesion and normal."""
        frames = (
            replace(frame, label=NORMAL if frame.label in self.classes.normal else LESION, other_labels=())
            for frame in self.frames
        )
        return replace(self.with_frames(frames), classes=Classes((NORMAL, LESION), (NORMAL,)))

    def validate_and_select_labelled(self) -> FrameSet:
        """Return the labelled frames, or raise an InputError that lists every fatal problem."""
        if fatal := [problem.describe() for problem in self.problems if problem.fatal]:
            raise InputError("\n".join([*fatal, "`mucosa inspect` lists every file."]))
        if self.task is None:
            remedy = "Name the directory that contains both the images and their labels."
            causes = [problem.describe() for problem in self.problems if problem.kind != "unlabelled"]
            example = f", such as {self.frames[0].path}" if self.frames else ""
            summary = f"None of the {len(self.frames):,} frames has a label{example}."
            raise InputError("\n".join([summary, *causes, remedy]))
        return self.with_frames(frame for frame in self.frames if frame.labelled)

    def compute_identity(self) -> dict[str, object]:
        """Return digests that are equal for the same data, wherever it is stored."""
        labels = [(frame.label, frame.annotation_digest) for frame in self.frames], sorted(self.class_ids.items())
        # An inferred centre may be named after a parent directory, which changes when the data is moved.
        groups = [
            (frame.source if frame.source and not frame.is_centre_declared else frame.centre, frame.group)
            for frame in self.frames
        ]
        return {
            "frames": len(self.frames),
            "classes": self.classes.names,
            "normal": self.classes.normal,
            "pixels": compute_digest("".join(frame.digest for frame in self.frames).encode()),
            "labels": compute_digest(repr(labels).encode()),
            "groups": compute_digest(repr(groups).encode()),
        }

    @property
    def warnings(self) -> list[ResultWarning]:
        return [ResultWarning(problem.describe(), problem.kind) for problem in self.problems]


class ProblemCollector:
    """Collects files under each message, so that all problems are reported together."""

    def __init__(self) -> None:
        self._files: dict[tuple[str, str, bool], list[str]] = {}

    def add(self, kind: str, message: str, file: object, *, fatal: bool = False) -> None:
        """`{n}` in the message becomes the number of files."""
        self._files.setdefault((kind, message, fatal), []).append(str(file))

    def extend(self, problems: Iterable[Problem], file_prefix: str = "") -> None:
        """Add `problems`, with `file_prefix` before each file name that is not an absolute path."""
        for problem in problems:
            for file in problem.files:
                name = file if Path(file).is_absolute() else file_prefix + file
                self.add(problem.kind, problem.template or problem.message, name, fatal=problem.fatal)

    def get_problems(self) -> tuple[Problem, ...]:
        return tuple(
            Problem(kind, message.replace("{n}", f"{len(files):,}"), tuple(files), fatal, message)
            for (kind, message, fatal), files in self._files.items()
        )
