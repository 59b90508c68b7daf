"""Scoring each member on the frames that it left out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mucosa.artifacts.model_metadata import Calibration
from mucosa.data.dataset import Frame, FrameSet
from mucosa.data.ground_truth import load_crowd_boxes, load_ground_truth
from mucosa.data.io.frames import iterate_readers
from mucosa.evaluation.calibration import fit_platt_scaling, fit_temperature
from mucosa.inference.postprocessing import MemberPrediction
from mucosa.inference.predictor import Predictor
from mucosa.metrics.frame_result import FrameResult, score_frame
from mucosa.structures.findings import Boxes
from mucosa.utils.concurrency import prefetch
from mucosa.utils.progress import iterate_with_progress


class _OutOfFoldPrediction(NamedTuple):
    member_index: int
    frame: Frame
    prediction: MemberPrediction


def score_out_of_fold(
    predictor: Predictor, data: FrameSet, left_out: Mapping[int, Sequence[Frame]], *, calibrate: bool
) -> tuple[list[FrameResult], Calibration]:
    """Return the results, each calibrated without its own fold's labels, and the calibration fitted on all folds.

    Args:
        left_out: The frames to score, by member index.
    """
    stream = (
        _OutOfFoldPrediction(member_index, frame, predictions[0])
        for member_index, frames in left_out.items()
        for frame, _, predictions in predictor.predict_members(iterate_readers(frames), [member_index])
    )
    entries = list(iterate_with_progress(stream, "Scoring left-out frames", sum(map(len, left_out.values()))))
    calibrations: dict[int | None, Calibration] = dict.fromkeys([None, *left_out], Calibration())
    if calibrate:
        calibrations = _fit_calibrations(entries, data, list(calibrations))

    def score_entry(entry: _OutOfFoldPrediction) -> FrameResult:
        return score_frame(
            entry.frame,
            load_ground_truth(entry.frame, data.class_ids),
            entry.prediction.to_findings(calibrations[entry.member_index], predictor.threshold),
            data.classes,
            predictor.threshold,
            predictor.metadata.members[entry.member_index],
            load_crowd_boxes(entry.frame, data.class_ids),
        )

    frame_rows = {frame.id: row for row, frame in enumerate(data.frames)}
    entries.sort(key=lambda entry: frame_rows[entry.frame.id])
    return list(prefetch(score_entry, entries)), calibrations[None]


def _fit_calibrations(
    entries: Sequence[_OutOfFoldPrediction], data: FrameSet, excluded_members: Sequence[int | None]
) -> dict[int | None, Calibration]:
    """Fit one calibration without the entries of each of `excluded_members`. None excludes nothing."""
    truths = list(
        prefetch(lambda entry: load_ground_truth(entry.frame, data.class_ids).boxes or Boxes.from_arrays([]), entries)
    )
    calibrations = {}
    for excluded in excluded_members:
        rows = [row for row, entry in enumerate(entries) if entry.member_index != excluded]
        predictions = [entries[row].prediction for row in rows]
        if data.task == "localise":
            calibrations[excluded] = fit_platt_scaling(predictions, [truths[row] for row in rows])
        else:
            class_indices = [data.classes.names.index(entries[row].frame.label or "") for row in rows]
            calibrations[excluded] = fit_temperature(predictions, np.array(class_indices))
    return calibrations
