"""A table with a probability per class, a lesion score, or a predicted class for each frame."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from mucosa.data.dataset import LESION, NORMAL, FrameSet
from mucosa.data.io.tables import Row, Table, read_table
from mucosa.errors import InputError, ResultWarning
from mucosa.evaluation.external_predictions.pairing import ExternalPredictions, ReadOptions, assign_to_frames
from mucosa.evaluation.external_predictions.table_columns import LESION_WORDS, ClassLookup, Columns, classify_columns
from mucosa.structures.findings import Classes, Findings
from mucosa.utils.text import normalize_name

_SUM_TOLERANCE = 0.02  # of rounded class probabilities
_REMEDY = (
    "Name the columns `prediction` for the predicted class, `lesion_score` for the probability of any lesion, "
    "or `p_<class>` for that of each class."
)


@dataclass(frozen=True)
class _Reading:
    """An interpretation of the table."""

    data: FrameSet
    probabilities: NDArray[np.float64]  # (rows, classes)
    has_scores: bool = True
    unused_score_column: str | None = None


def read_score_table(path: Path, data: FrameSet, options: ReadOptions) -> ExternalPredictions:
    table = read_table(path, lambda roles: "file" in roles)
    if table is None:
        raise InputError(
            f"{path} has no `file` column.\nGive it one, and a `score`, a column per class, or a `prediction`."
        )
    lookup = ClassLookup(data.classes, options.labels)
    columns = classify_columns(table, lookup)
    centres = {normalize_name(frame.centre or "") for frame in data.frames}
    named = []
    for row in table.rows:
        name, centre = row.get("file") or "", row.get("centre")
        # The centre tells equal file names apart.
        named.append((f"{centre}/{name}" if centre and normalize_name(centre) in centres else name, row))
    assignment = assign_to_frames(named, data, path)
    outputs = columns.outputs or table.header
    rows = {
        frame_id: row
        for frame_id, row in assignment.by_frame.items()
        if any(_get_cell(row, column, lookup) for column in outputs)
    }
    if not rows:
        return ExternalPredictions(data, {}, options.threshold, True, assignment.warnings)
    labels = {frame.id: frame.label or "" for frame in data.frames}
    reader = _TableReader(table, columns, list(rows.values()), [labels[frame_id] for frame_id in rows], data, lookup)
    reading = reader.read()
    warnings = list(assignment.warnings)
    if reading.unused_score_column:
        message = (
            f"The column {reading.unused_score_column!r} of {path.name} is not a lesion score, so only the predicted "
            "classes are scored."
        )
        warnings.append(ResultWarning(message, "unused_scores"))
    # Double precision keeps a score of 0.7 at a threshold of 0.7, and saturated scores distinct.
    probabilities = cast("NDArray[Any]", reading.probabilities)
    return ExternalPredictions(
        reading.data,
        {frame_id: partial(Findings, values) for frame_id, values in zip(rows, probabilities, strict=True)},
        options.threshold,
        reading.has_scores and bool(reading.data.classes.normal),
        warnings,
    )


def _get_cell(row: Row, column: str, lookup: ClassLookup) -> str:
    """Return the cell, or an empty string if it is missing. `NA` and `-` are values if a class has that name."""
    placeholder = row.placeholders.get(column, "")
    return row.cells.get(column) or (placeholder if lookup.find(placeholder) else "")


@dataclass(frozen=True)
class _TableReader:
    table: Table
    columns: Columns
    rows: Sequence[Row]
    labels: Sequence[str]  # the true class of each row
    data: FrameSet
    lookup: ClassLookup

    def read(self) -> _Reading:
        columns = self.columns
        if columns.class_probabilities and (reading := self._read_class_probabilities()):
            return reading
        if columns.lesion_score:
            return self._read_lesion_score(columns.lesion_score)
        if columns.normal_score:
            return self._to_binary_reading(1 - self._read_probabilities(columns.normal_score), columns.normal_score)
        predictions = self._decode(columns.prediction) if columns.prediction else None
        if columns.score:
            return self._read_generic_score(columns.score, predictions)
        if predictions:
            return predictions
        if columns.prediction:
            raise self._make_unknown_class_error(columns.prediction)
        others = ", ".join(title for title in self.table.header if title != self.table.roles["file"])
        raise InputError(f"{self.table.path} has no column that is certainly a prediction: it has {others}.\n{_REMEDY}")

    def _get_cells(self, column: str) -> list[str]:
        return [_get_cell(row, column, self.lookup) for row in self.rows]

    def _read_probabilities(self, column: str) -> NDArray[np.float64]:
        values = np.array([self.table.parse_number(row, column) for row in self.rows])
        if invalid := np.flatnonzero((values < 0) | (values > 1)).tolist():
            index = invalid[0]
            raise InputError(
                f"{self.table.path} line {self.rows[index].line}: {column} is {values[index]:g}, not a probability.\n"
                "Give values from 0 to 1."
            )
        return values

    def _read_class_probabilities(self) -> _Reading | None:
        """Return None if the columns are a one-hot encoding of the ground truth."""
        columns, classes = self.columns.class_probabilities, self.data.classes
        names = tuple(dict.fromkeys([*classes.names, *columns.values()]))
        probabilities = np.zeros((len(self.rows), len(names)))
        for column, name in columns.items():
            probabilities[:, names.index(name)] += self._read_probabilities(column)
        is_truth = np.array(self.labels)[:, None] == np.array(names)
        is_one_hot = bool(np.isin(probabilities, (0, 1)).all())
        if self.columns.has_bare_class_names and is_one_hot and probabilities[is_truth].all():
            return None
        totals = probabilities.sum(axis=1, keepdims=True)
        if invalid := np.flatnonzero(np.abs(totals - 1) > _SUM_TOLERANCE).tolist():
            index = invalid[0]
            raise InputError(
                f"{self.table.path} line {self.rows[index].line}: the probabilities of {', '.join(names[:10])} add up "
                f"to {totals[index, 0]:g}.\nGive a column to every class, with values that add up to 1."
            )
        data = replace(self.data, classes=Classes(names, classes.normal))
        return _Reading(data, probabilities / totals.round(9), has_scores=not is_one_hot)

    def _read_lesion_score(self, column: str) -> _Reading:
        return self._to_binary_reading(self._read_probabilities(column), column)

    def _to_binary_reading(self, scores: NDArray[np.float64], column: str) -> _Reading:
        if not self.data.classes.normal:
            raise InputError(
                f"{self.table.path} has one score for each frame, {column!r}.\nName the normal labels with --normal."
            )
        return _Reading(self.data.to_binary(), np.column_stack([1 - scores, scores]))

    def _read_generic_score(self, column: str, predictions: _Reading | None) -> _Reading:
        """Decide whether `column` is the probability of a lesion or the confidence of the predicted class."""
        scores, columns = self._read_probabilities(column), self.columns
        class_column = columns.prediction or columns.label
        class_count = max(len(self.data.classes.names), columns.probability_count)
        if class_column:
            class_count = max(class_count, len(set(map(normalize_name, self._get_cells(class_column)))))
        # The probability of the most likely class is never below that of a uniform distribution.
        may_be_confidence = bool(scores.min() >= 1 / class_count - 1e-3)

        labels = self._decode(columns.label) if columns.label and not columns.prediction else None
        if (decisions := predictions or labels) and decisions.data.classes.normal:
            is_lesion = decisions.probabilities[:, decisions.data.classes.is_lesion].any(axis=1)
            highest_normal, lowest_lesion = scores[~is_lesion].max(initial=0), scores[is_lesion].min(initial=1)
            splits_at_half = highest_normal < 0.5 <= lowest_lesion and not is_lesion.all()
            if splits_at_half or (highest_normal <= lowest_lesion and not may_be_confidence):
                return self._to_binary_reading(scores, column)
        # A `label` that contradicts the ground truth, beside what can only be its confidence, is a prediction.
        is_truth = labels is not None and self._is_truth(labels)
        if labels and not is_truth and may_be_confidence and (columns.says_confidence or scores.min() >= 0.5):
            predictions = labels
        if predictions:
            return _apply_confidences(predictions, scores, column)
        # Predicted classes that could not be decoded must at least follow from the score, as from a lesion score.
        is_unexplained = (
            class_column and not is_truth and (labels or not _is_separated(scores, self._get_cells(class_column)))
        )
        if is_unexplained and columns.prediction:
            raise self._make_unknown_class_error(columns.prediction)
        if is_unexplained or (may_be_confidence and (class_column or columns.says_confidence)):
            raise InputError(
                f"In {self.table.path}, {column!r} may be the probability of a lesion or the confidence of a predicted "
                f"class.\n{_REMEDY}"
            )
        if self._get_class_codes().get("1") in (NORMAL, *self.data.classes.normal):
            raise InputError(
                f"{self.table.path} codes a normal class as 1, so {column!r} may be its probability.\n{_REMEDY}"
            )
        return self._to_binary_reading(scores, column)

    def _is_truth(self, reading: _Reading) -> bool:
        names = reading.data.classes.names
        labels = {frame.id: frame.label for frame in reading.data.frames}
        renamed = {frame.label: labels[frame.id] for frame in self.data.frames}
        return [names[index] for index in reading.probabilities.argmax(axis=1)] == [
            renamed[label] for label in self.labels
        ]

    def _get_class_codes(self) -> Mapping[str, str]:
        """Return the class of each value of the table's own ground truth column, such as 0 and 1, if all have one."""
        labels_by_code = defaultdict(set)
        if column := self.columns.truth or self.columns.label:
            for cell, label in zip(self._get_cells(column), self.labels, strict=True):
                labels_by_code[normalize_name(cell)].add(label)
        normal, codes = set(self.data.classes.normal), {}
        for code, labels in labels_by_code.items():
            if len(labels) == 1:
                codes[code] = min(labels)
            elif normal and (labels <= normal or labels.isdisjoint(normal)):
                codes[code] = NORMAL if labels <= normal else LESION
            else:
                return {}
        return codes

    def _decode(self, column: str) -> _Reading | None:
        """Return the column's classes as one-hot probabilities, or None if a value is not a class."""
        data, codes = self.data, self._get_class_codes()
        cells = [
            cell if self.lookup.find(cell) else codes.get(normalize_name(cell), cell)
            for cell in self._get_cells(column)
        ]
        names = [self.lookup.find(cell) for cell in cells]
        if None in names and data.classes.normal:
            words = {NORMAL: False} | dict.fromkeys(LESION_WORDS, True)
            is_lesion = [
                name not in data.classes.normal if name else words.get(normalize_name(cell))
                for name, cell in zip(names, cells, strict=True)
            ]
            if None not in is_lesion:
                return _Reading(data.to_binary(), np.eye(2)[np.array(is_lesion, int)], has_scores=False)
        if None in names:
            return None
        indices = [data.classes.names.index(name or "") for name in names]
        return _Reading(data, np.eye(len(data.classes.names))[indices], has_scores=False)

    def _make_unknown_class_error(self, column: str) -> InputError:
        row, cell = next(
            pair for pair in zip(self.rows, self._get_cells(column), strict=True) if not self.lookup.find(pair[1])
        )
        return InputError(
            f"{self.table.path} line {row.line}: {column} is {cell!r}, but the labels are "
            f"{', '.join(self.data.classes.names)}.\nRename it with --label-map or, if it is the probability of a "
            "lesion, name the column `lesion_score`."
        )


def _is_separated(scores: NDArray[np.float64], cells: Sequence[str]) -> bool:
    """Return whether the rows with the same cell as the lowest-scoring row all score below the other rows."""
    is_lowest_class = np.array(cells) == cells[int(scores.argmin())]
    return bool(scores[is_lowest_class].max() <= scores[~is_lowest_class].min(initial=1))


def _apply_confidences(predictions: _Reading, confidences: NDArray[np.float64], column: str) -> _Reading:
    """Of two classes, the confidence of the predicted one gives both probabilities. Of more, it does not."""
    one_hot = predictions.probabilities
    if one_hot.shape[1] != 2 or confidences.min() < 0.5:
        return replace(predictions, unused_score_column=column)
    first, second = (confidences[one_hot[:, index] > 0] for index in range(2))
    if len(first) and len(second) and (first.max() < second.min() or second.max() < first.min()):
        # The scores of one class, cut at a threshold above 0.5, would look the same.
        return replace(predictions, unused_score_column=column)
    confidences = np.maximum(confidences, 0.5 + 1e-9)[:, None]
    return _Reading(predictions.data, np.where(one_hot > 0, confidences, 1 - confidences))
