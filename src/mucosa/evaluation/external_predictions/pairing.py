"""The types that every reader of saved predictions shares, and the assignment of predictions to frames."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from mucosa.data.dataset import LESION, Frame, FrameSet
from mucosa.data.io.file_index import PathIndex
from mucosa.data.label_options import LabelOptions
from mucosa.errors import InputError, ResultWarning
from mucosa.inference.predictor import DEFAULT_THRESHOLD
from mucosa.structures.findings import Classes, Findings
from mucosa.utils.text import normalize_name


@dataclass(frozen=True)
class ReadOptions:
    requested_threshold: float | None
    saved_threshold: float | None  # where Mucosa wrote the predictions
    labels: LabelOptions

    @property
    def default_threshold(self) -> float:
        return DEFAULT_THRESHOLD if self.saved_threshold is None else self.saved_threshold

    @property
    def threshold(self) -> float:
        return self.default_threshold if self.requested_threshold is None else self.requested_threshold


@dataclass(frozen=True)
class ExternalPredictions:
    data: FrameSet  # with the classes that the predictions distinguish
    findings: dict[str, Callable[[], Findings]]  # a loader for each frame id that has a prediction
    threshold: float
    accepts_threshold: bool  # False if the predictions were thresholded before they were saved
    warnings: list[ResultWarning]
    class_ids_by_category: Mapping[str, int] = field(default_factory=dict)  # for boxes


@dataclass(frozen=True)
class Assignment[T]:
    by_frame: dict[str, T]
    warnings: list[ResultWarning]


class FrameIndex:
    """Finds frames by the names that other tools give them."""

    def __init__(self, data: FrameSet) -> None:
        self._paths = PathIndex(
            (frame.id if frame.index is not None else str(frame.path), frame) for frame in data.frames
        )

    def find(self, name: str) -> list[Frame]:
        """Return the best matches. Several mean that `name` is ambiguous."""
        frames = self._paths.find(name)
        if len(frames) < 2:
            return frames
        # `Kvasir/1.png` means `Kvasir/images/1.png`.
        directories = _split_path(name)[:-1]
        counts = [
            sum(directory in _split_path(f"{frame.centre}/{frame.id}") for directory in directories) for frame in frames
        ]
        return [frame for frame, count in zip(frames, counts, strict=True) if count == max(counts)]


def _split_path(name: str) -> list[str]:
    return normalize_name(name).replace("\\", "/").split("/")


def assign_to_frames[T](named: Iterable[tuple[str, T]], data: FrameSet, source: Path) -> Assignment[T]:
    """Assign each (name, prediction) to the one frame that the name identifies."""
    index = FrameIndex(data)
    by_frame: dict[str, T] = {}
    unmatched_count = 0
    for name, prediction in named:
        frames = index.find(name)
        if len(frames) > 1:
            raise InputError(
                f"In {source}, {name} may mean {frames[0].id} or {frames[1].id}.\n"
                "Keep the data's directories in the names."
            )
        if not frames:
            unmatched_count += 1
        elif by_frame.setdefault(frames[0].id, prediction) is not prediction:
            raise InputError(f"{source} has several predictions for {frames[0].id}.\nKeep one.")
    return Assignment(by_frame, warn_of_unmatched(unmatched_count, source))


def warn_of_unmatched(count: int, source: Path) -> list[ResultWarning]:
    message = f"{count:,} predictions in {source.name} belong to no labelled frame, and are not scored."
    if count == 1:
        message = f"1 prediction in {source.name} belongs to no labelled frame, and is not scored."
    return [ResultWarning(message, "unmatched_predictions")] if count else []


def merge_lesion_classes(data: FrameSet) -> tuple[FrameSet, list[ResultWarning]]:
    if len(data.classes.names) == 1:
        return data, []
    merged = replace(data, classes=Classes((LESION,)), class_ids=dict.fromkeys(data.class_ids, 1))
    message = f"The predictions have one lesion class, so {', '.join(data.classes.names)} count as one."
    return merged, [ResultWarning(message, "merged_classes")] if data.classes.names else []
