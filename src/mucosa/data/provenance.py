"""The record of the frames and patients that a model was trained on, which keeps them out of its scores."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from itertools import product
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from mucosa.data.dataset import Frame
from mucosa.data.grouping import normalize_identifier
from mucosa.data.perceptual_hash import PerceptualHashes, find_duplicates, join_hashes, split_hashes, stack_hashes
from mucosa.errors import InputError, ResultWarning
from mucosa.utils.io import atomic_write

_FILE_NAME = "seen.safetensors"
# Unlabelled frames are only counted, and are mostly video, so an even sample of their keypoints is enough.
_MAX_UNLABELLED_KEYPOINT_ROWS = 100_000

type _Key = tuple[str | None, ...] | str


@dataclass(frozen=True)
class TrainingProvenance:
    """Hashes of frames, and of the names of their patients and videos. `read` and `write` hold the stored names."""

    labelled_hashes: PerceptualHashes = field(default_factory=lambda: stack_hashes([]))
    unlabelled_hashes: PerceptualHashes = field(default_factory=lambda: stack_hashes([]))
    subject_hashes: NDArray[np.uint64] = field(default_factory=lambda: np.empty(0, np.uint64))
    # Format 1 hashed (the data directory's name, patient or video) and (patient or video), as two columns.
    legacy_subject_hashes: NDArray[np.uint64] = field(default_factory=lambda: np.empty((0, 2), np.uint64))

    @classmethod
    def read(cls, directory: Path) -> TrainingProvenance:
        path = directory / _FILE_NAME
        try:
            tensors = load_file(path)
            return cls(
                labelled_hashes=join_hashes(tensors["labelled"], tensors.get("labelled_keypoints")),
                unlabelled_hashes=join_hashes(tensors["unlabelled"], tensors.get("unlabelled_keypoints")),
                subject_hashes=tensors.get("subjects", np.empty(0, np.uint64)),
                legacy_subject_hashes=tensors["patients"].reshape(-1, 2),
            )
        except (OSError, SafetensorError, KeyError, ValueError) as error:
            raise InputError(f"{path} cannot be read ({error}).\nCopy the whole directory again.") from error

    def write(self, directory: Path) -> None:
        tensors = {
            **_serialize_hashes("labelled", self.labelled_hashes, len(self.labelled_hashes)),
            **_serialize_hashes("unlabelled", self.unlabelled_hashes, _MAX_UNLABELLED_KEYPOINT_ROWS),
            "subjects": np.unique(self.subject_hashes),
            "patients": np.unique(self.legacy_subject_hashes, axis=0),
        }
        with atomic_write(directory / _FILE_NAME) as temporary_path:
            save_file(tensors, temporary_path)

    def __or__(self, other: TrainingProvenance) -> TrainingProvenance:
        names = (entry.name for entry in fields(self))
        return TrainingProvenance(*(np.concatenate([getattr(self, name), getattr(other, name)]) for name in names))

    def with_labelled(self, frames: Sequence[Frame], *, include_patients: bool = True) -> TrainingProvenance:
        """Add `frames` whose labels were used and, if `include_patients`, their patients and videos."""
        keys = {key for frame in frames for key in _get_recorded_keys(frame)} if include_patients else set()
        return self | TrainingProvenance(
            labelled_hashes=stack_hashes(frame.perceptual_hash for frame in frames),
            subject_hashes=np.array([_hash_key(key) for key in keys], np.uint64),
        )

    def with_unlabelled(self, hashes: PerceptualHashes) -> TrainingProvenance:
        return self | TrainingProvenance(unlabelled_hashes=hashes)

    def find_unseen_frames(self, frames: Sequence[Frame]) -> tuple[NDArray[np.bool_], list[ResultWarning]]:
        """Return which of `frames` may be scored, and a warning for each way in which frames were seen."""
        hashes = [frame.perceptual_hash for frame in frames]
        is_copy = find_duplicates(hashes, self.labelled_hashes)
        is_seen_subject = _match_keys(frames, _get_query_keys, self.subject_hashes)
        is_seen_subject |= _match_keys(frames, _get_legacy_keys, self.legacy_subject_hashes[:, 0])
        has_seen_name = _match_keys(frames, _get_name_keys, self.subject_hashes)
        has_seen_name |= _match_keys(frames, _get_legacy_name_keys, self.legacy_subject_hashes[:, 1])
        is_unseen = ~is_copy & ~is_seen_subject
        selections = {
            "seen_frames": is_copy,
            "seen_patients": is_seen_subject & ~is_copy,
            "optimistic": is_unseen & has_seen_name,
            "seen_unlabelled": is_unseen & find_duplicates(hashes, self.unlabelled_hashes),
        }
        return is_unseen, [
            ResultWarning(_WARNINGS[kind].format(int(is_selected.sum())), kind)
            for kind, is_selected in selections.items()
            if is_selected.any()
        ]


_WARNINGS = {
    "seen_frames": "{:,} frames are left out: the model saw them, or copies of them, with their labels.",
    "seen_patients": "{:,} frames are left out: the model was trained on their patients or videos. If they come from "
    "another centre, name it with --centre.",
    "optimistic": "{:,} scored frames have a patient or video name that another centre has in the training data. If "
    "those are the same people, the scores are optimistic; give that centre's name with --centre.",
    "seen_unlabelled": "{:,} scored frames were seen in pretraining or distillation, without their labels.",
}


def _serialize_hashes(name: str, hashes: PerceptualHashes, max_keypoint_rows: int) -> dict[str, NDArray[np.uint64]]:
    """Return the distinct DCT hashes, and the keypoints of the first of them. Sorting hides the frames' order."""
    row_type = np.dtype((np.void, hashes.shape[1] * hashes.itemsize))
    distinct_rows = np.unique(np.ascontiguousarray(hashes).view(row_type)).view(hashes.dtype)
    dct_hashes, keypoints = split_hashes(distinct_rows.reshape(-1, hashes.shape[1]))
    rows = np.flatnonzero(keypoints[:, 0])
    if len(rows) > max_keypoint_rows:
        rows = rows[np.arange(max_keypoint_rows) * len(rows) // max_keypoint_rows]
    dct_hashes = np.concatenate([dct_hashes[rows], np.delete(dct_hashes, rows, axis=0)])
    return {name: dct_hashes, f"{name}_keypoints": keypoints[rows]}


def _hash_key(key: _Key) -> int:
    return int.from_bytes(hashlib.sha256(repr(key).casefold().encode()).digest()[:8], "little")


def _match_keys(
    frames: Sequence[Frame], get_keys: Callable[[Frame], Iterable[_Key]], recorded_hashes: NDArray[np.uint64]
) -> NDArray[np.bool_]:
    """Return which of `frames` have a key among `recorded_hashes`."""
    recorded = set(recorded_hashes.tolist())
    if not recorded:
        return np.zeros(len(frames), bool)
    return np.array([any(_hash_key(key) in recorded for key in get_keys(frame)) for frame in frames], bool)


def _get_parent_name(frame: Frame) -> str | None:
    """Return the name of the directory above the frame's data, if the centre is just the data directory's name.

    `hospital/new_cases` is named `new_cases`, but holds patients of the centre that `hospital/data` is named after.
    """
    names = frame.enclosing_directories
    return names[-2] if len(names) > 1 and names[-1] == frame.centre else None


def _make_keys(subjects: Iterable[tuple[str, str | None]], scopes: Iterable[tuple[str, str | None]]) -> Iterator[_Key]:
    """Yield a key for each named (kind, name) of `subjects` within each named (kind, name) of `scopes`."""
    for (subject_kind, subject), (scope_kind, scope) in product(subjects, scopes):
        if subject and scope is not None:
            yield scope_kind, normalize_identifier(scope), subject_kind, normalize_identifier(subject)


def _get_recorded_keys(frame: Frame) -> Iterator[_Key]:
    subjects = [("patient", frame.patient), ("patient video" if frame.patient else "video", frame.video)]
    if frame.patient or frame.video:
        yield from _make_keys(subjects, [("centre", frame.centre or ""), ("parent", _get_parent_name(frame))])
        yield from _get_name_keys(frame)


def _get_query_keys(frame: Frame) -> Iterator[_Key]:
    if not (frame.patient or frame.video):
        return
    # Where both sides name patients, those decide: two patients may each have a `video1`.
    subjects = [("patient", frame.patient) if frame.patient else ("patient video", frame.video), ("video", frame.video)]
    scopes = [("centre", frame.centre or ""), ("centre", _get_parent_name(frame))]
    if not frame.is_centre_declared:
        scopes.append(("parent", frame.centre))
    yield from _make_keys(subjects, scopes)


def _get_name_keys(frame: Frame) -> Iterator[_Key]:
    return _make_keys([("name", frame.patient or frame.video)], [("any centre", "")])


def _get_legacy_name_keys(frame: Frame) -> Iterator[str]:
    if name := frame.patient or frame.video:
        yield name.rpartition("/")[2]


def _get_legacy_keys(frame: Frame) -> Iterator[_Key]:
    for name in _get_legacy_name_keys(frame):
        yield frame.centre, name
        if not frame.is_centre_declared:
            yield frame.source, name
