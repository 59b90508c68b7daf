"""All frame results as flat arrays, from which every metric, curve and comparison is computed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from mucosa.artifacts.migrations import read_versioned_json
from mucosa.errors import InputError
from mucosa.metrics.frame_result import FrameResult
from mucosa.metrics.matching import AREA_RANGES, assign_area_ranges
from mucosa.metrics.pranet import PRANET_COLUMNS
from mucosa.metrics.segmentation import MASK_METRIC_NAMES
from mucosa.structures.findings import Boxes, Classes
from mucosa.utils.io import atomic_write

type Columns = dict[str, NDArray[Any]]

_FILE_NAME = "cases.safetensors"
_ENTITIES = ("box", "lesion")


@dataclass(frozen=True)
class ResultsTable:
    """Columns have one row per frame, except `box_*` (per predicted box) and `lesion_*` (per true lesion).

    The column names are stored in `cases.safetensors`.
    """

    columns: Columns

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self.columns[name]

    def __len__(self) -> int:
        return len(self["group"])

    @property
    def is_classification(self) -> bool:
        return "probabilities" in self.columns

    @classmethod
    def from_frame_results(cls, cases: Sequence[FrameResult], classes: Classes) -> ResultsTable:
        columns = {
            "group": np.array([case.frame.group for case in cases]),
            "score": np.array([case.score for case in cases]),
            "identity": np.array([int(case.frame.digest[:15], 16) for case in cases]),
        }
        build_columns = _build_classification_columns if cases[0].predicted else _build_localisation_columns
        return cls(columns | build_columns(cases, classes))

    def take(self, rows: NDArray[np.intp]) -> ResultsTable:
        """Select the frames at the distinct indices `rows`, with their boxes and lesions."""
        new_rows = np.full(len(self), -1)
        new_rows[rows] = np.arange(len(rows))
        entities = () if self.is_classification else _ENTITIES
        kept = {entity: new_rows[self[f"{entity}_frame"]] >= 0 for entity in entities}
        columns = {name: column[kept.get(name.partition("_")[0], rows)] for name, column in self.columns.items()}
        return ResultsTable(columns | {f"{entity}_frame": new_rows[columns[f"{entity}_frame"]] for entity in entities})

    def get_frame_metric(self, name: str) -> NDArray[Any]:
        """Return a metric's value in each frame. It is NaN in results stored before the metric existed."""
        return self.columns.get(name, np.full(len(self), np.nan))

    def sum_per_frame(self, entity: str, values: NDArray[Any] | None = None) -> NDArray[Any]:
        """Sum `values` over each frame's boxes (`entity="box"`) or lesions (`"lesion"`). By default, count them."""
        return np.bincount(self[f"{entity}_frame"], values, len(self))

    @property
    def is_false_positive_box(self) -> NDArray[np.bool_]:
        """Whether each box is a false alarm at any threshold that reports it."""
        return ~self["box_points"] & ~self["box_in_crowd"]

    @property
    def false_alarm_counts(self) -> NDArray[Any]:
        return self.sum_per_frame("box", self["box_reported"] & self.is_false_positive_box)

    @property
    def is_correct_class(self) -> NDArray[np.bool_]:
        """Whether the predicted class is one of the frame's labels."""
        return self["has_class"][np.arange(len(self)), self["predicted"]]

    def number_groups(self, groups: NDArray[Any] | None = None) -> NDArray[np.intp]:
        """Renumber `groups` by their frames' pixels, so that names and order of files do not affect resampling."""
        group_indices = np.unique(self["group"] if groups is None else groups, return_inverse=True)[1]
        checksums = np.zeros(group_indices.max() + 1, np.uint64)
        np.add.at(checksums, group_indices, self["identity"].astype(np.uint64))
        return np.argsort(np.argsort(checksums, kind="stable"))[group_indices]

    def write(self, directory: Path) -> None:
        with atomic_write(directory / _FILE_NAME) as temporary_path:
            save_file({name: np.ascontiguousarray(column) for name, column in self.columns.items()}, temporary_path)

    @classmethod
    def read(cls, directory: Path) -> ResultsTable:
        """Read `cases.safetensors`, whose format is that of the `metrics.json` beside it."""
        format_version = read_versioned_json(directory / "metrics.json")["format"]
        path = directory / _FILE_NAME
        try:
            columns = load_file(path)
        except (OSError, SafetensorError) as error:
            raise InputError(f"{path} cannot be read ({error}).\nCopy the whole directory again.") from error
        return cls(_migrate_format_1(columns) if format_version == 1 else columns)


def _migrate_format_1(stored: Columns) -> Columns:
    """Format 1 stacked the mask metrics and the area ranges in these orders, and had no crowds or second labels."""
    columns = dict(stored)
    if "probabilities" in columns:
        return columns | {"has_class": columns["truth"][:, None] == np.arange(columns["probabilities"].shape[1])}
    metric_names = ("dice", "jaccard", "f2", "precision", "recall", "accuracy", "boundary_f1")
    columns |= zip(metric_names, columns.pop("overlaps").T, strict=True)
    states, in_ranges = columns.pop("box_states"), columns.pop("lesion_sizes")
    for index, name in enumerate(("all", "small", "medium", "large", "endocv_small", "endocv_medium", "endocv_large")):
        columns[f"box_states_{name}"], columns[f"lesion_size_{name}"] = states[:, index], in_ranges[:, index]
    return columns | {"has_crowd": np.zeros(len(columns["group"]), bool), "box_in_crowd": np.zeros(len(states), bool)}


def _build_classification_columns(cases: Sequence[FrameResult], classes: Classes) -> Columns:
    indices = {name: index for index, name in enumerate(classes.names)}
    truth = np.array([indices[case.frame.label or ""] for case in cases])
    has_class = truth[:, None] == np.arange(len(classes.names))
    for row, case in enumerate(cases):
        for label in case.frame.other_labels:
            if label in indices:
                has_class[row, indices[label]] = True
    return {
        "truth": truth,
        "has_class": has_class,
        "predicted": np.array([indices[case.predicted or ""] for case in cases]),
        "probabilities": np.array([case.findings.probabilities for case in cases]),
    }


def _build_localisation_columns(cases: Sequence[FrameResult], classes: Classes) -> Columns:
    predictions = [case.findings.boxes or Boxes.from_arrays([]) for case in cases]
    truths = [case.truth or Boxes.from_arrays([]) for case in cases]
    centre_matches = [case.centre_matches for case in cases if case.centre_matches is not None]
    rows = np.arange(len(cases))
    mask_metrics = np.array([case.mask_metrics or [np.nan] * len(MASK_METRIC_NAMES) for case in cases])
    has_mask = np.array([bool(case.contours) for case in cases])
    states = np.concatenate([case.states for case in cases if case.states is not None])
    in_ranges = assign_area_ranges(np.concatenate([truth.xyxy for truth in truths]))
    in_crowd = [
        np.zeros(len(boxes), bool) if case.in_crowd is None else case.in_crowd
        for case, boxes in zip(cases, predictions, strict=True)
    ]
    box_counts, lesion_counts = (np.array([len(boxes) for boxes in frames]) for frames in (predictions, truths))
    box_frames = rows.repeat(box_counts)
    scores = np.concatenate([boxes.scores for boxes in predictions])
    is_reported = np.concatenate([boxes.reported for boxes in predictions])
    matched_boxes, matched_lesions = _index_matches(centre_matches, box_counts, lesion_counts)
    lesion_scores = np.full(lesion_counts.sum(), -1, scores.dtype)
    np.maximum.at(lesion_scores, matched_lesions, scores[matched_boxes])
    columns = dict(zip(MASK_METRIC_NAMES, mask_metrics.T, strict=True))
    if cases[0].pranet_metrics:
        columns |= zip(PRANET_COLUMNS.values(), np.array([case.pranet_metrics for case in cases]).T, strict=True)
    return columns | {
        "precision_predicted_frames": np.where(has_mask, columns["precision"], np.nan),
        "class_dice": np.array([case.class_dice or [np.nan] * len(classes.names) for case in cases]),
        "marked": has_mask | np.isin(rows, box_frames[is_reported]),
        "has_crowd": np.array([case.in_crowd is not None for case in cases]),
        "box_frame": box_frames,
        "box_score": scores,
        "box_label": np.concatenate([boxes.labels for boxes in predictions]),
        "box_reported": is_reported,
        "box_points": np.bincount(matched_boxes, minlength=len(scores)) > 0,  # centred in a lesion
        "box_in_crowd": np.concatenate(in_crowd),
        **{f"box_states_{name}": states[:, index] for index, name in enumerate(AREA_RANGES)},
        "lesion_frame": rows.repeat(lesion_counts),
        "lesion_label": np.concatenate([truth.labels for truth in truths]),
        **{f"lesion_size_{name}": in_ranges[:, index] for index, name in enumerate(AREA_RANGES)},
        "lesion_found": np.bincount(matched_lesions, is_reported[matched_boxes], len(lesion_scores)) > 0,
        "lesion_score": lesion_scores,  # the highest score of a box that is centred in the lesion, or -1
    }


def _index_matches(
    matches: Sequence[NDArray[np.bool_]], box_counts: NDArray[np.intp], lesion_counts: NDArray[np.intp]
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the table's box row and lesion row for each true entry of the frames' (boxes, lesions) `matches`."""
    pair_starts, box_starts, lesion_starts = (
        np.cumulative_sum(counts, include_initial=True)
        for counts in (box_counts * lesion_counts, box_counts, lesion_counts)
    )
    pairs = np.flatnonzero(np.concatenate(matches, axis=None))
    frames = np.searchsorted(pair_starts, pairs, "right") - 1
    boxes, lesions = np.divmod(pairs - pair_starts[frames], lesion_counts[frames])
    return box_starts[frames] + boxes, lesion_starts[frames] + lesions
