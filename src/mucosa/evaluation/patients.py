"""Results in which each patient counts once, however many frames they have."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mucosa.data.dataset import Frame
from mucosa.metrics.bootstrap import estimate_intervals
from mucosa.metrics.results_table import ResultsTable
from mucosa.metrics.weighted import weighted_mean
from mucosa.structures.findings import Classes

type _Ratio = tuple[NDArray[Any], NDArray[Any]]  # each frame's numerator and denominator
type _PatientKey = tuple[str | None, str]  # centre, patient


def summarize_patients(results: ResultsTable, classes: Classes, frames: Sequence[Frame]) -> dict[str, Any] | None:
    """Return `patients` of `metrics.json`: the mean over patients of each one's scores. None without patients."""
    rows_by_patient = _group_rows(frames)
    if not rows_by_patient:
        return None
    scores = _compute_scores(results, classes, rows_by_patient)
    groups = results.number_groups()[[rows[0] for rows in rows_by_patient.values()]]
    metrics = {name: weighted_mean(values) for name, values in scores.items()}
    return {"count": len(rows_by_patient), "metrics": estimate_intervals(metrics, groups)}


def score_each_patient(results: ResultsTable, classes: Classes, frames: Sequence[Frame]) -> dict[str, list[Any]]:
    """Return the columns of `tables/by_patient.csv`."""
    rows_by_patient = _group_rows(frames)
    columns: dict[str, list[Any]] = {
        "patient": [patient for _, patient in rows_by_patient],
        "centre": [centre for centre, _ in rows_by_patient],
        "frames": [len(rows) for rows in rows_by_patient.values()],
    }
    for name, values in _compute_scores(results, classes, rows_by_patient).items():
        columns[name] = [None if np.isnan(value) else value for value in values.round(6).tolist()]
    return columns


def _group_rows(frames: Sequence[Frame]) -> dict[_PatientKey, list[int]]:
    """One id in two unrelated groups of frames is two patients, as when each centre numbers its own."""
    rows: dict[_PatientKey, list[int]] = {}
    centres: dict[tuple[int, str], str | None] = {}
    for row, frame in enumerate(frames):
        if frame.patient:
            centre = centres.setdefault((frame.group, frame.patient), frame.centre)
            rows.setdefault((centre, frame.patient), []).append(row)
    return rows


def _compute_scores(
    results: ResultsTable, classes: Classes, rows_by_patient: dict[_PatientKey, list[int]]
) -> dict[str, NDArray[np.float64]]:
    """Return each metric's value for each patient, or NaN."""
    rows = np.concatenate(list(rows_by_patient.values()))
    patient_indices = np.arange(len(rows_by_patient)).repeat([len(entry) for entry in rows_by_patient.values()])
    scores = {}
    for name, ratio in _build_ratios(results, classes).items():
        numerators, denominators = (np.bincount(patient_indices, values[rows]) for values in ratio)
        scores[name] = numerators / np.where(denominators > 0, denominators, np.nan)
    if results.is_classification and not classes.normal:
        return scores
    names = ("sensitivity", "specificity")
    if not results.is_classification:
        names = ("lesion_sensitivity", "empty_frame_specificity")
    sensitivity, specificity = (scores[name] for name in names)
    has_lesion = ~np.isnan(sensitivity)
    return scores | {
        "patient_sensitivity": np.where(has_lesion, sensitivity > 0, np.nan),
        "patient_specificity": np.where(has_lesion | np.isnan(specificity), np.nan, specificity == 1),
    }


def _build_ratios(results: ResultsTable, classes: Classes) -> dict[str, _Ratio]:
    ones = np.ones(len(results))
    if results.is_classification:
        if not classes.normal:
            return {"accuracy": (results.is_correct_class, ones)}
        truth, predicted = classes.is_lesion[results["truth"]], classes.is_lesion[results["predicted"]]
        return {
            "accuracy": (truth == predicted, ones),
            "sensitivity": (truth & predicted, truth),
            "specificity": (~truth & ~predicted, ~truth),
        }
    lesion_counts = results.sum_per_frame("lesion")
    has_dice = ~np.isnan(results["dice"]) & (lesion_counts > 0)
    is_empty = (lesion_counts == 0) & ~results["has_crowd"]
    return {
        "dice_lesion_frames": (np.where(has_dice, results["dice"], 0), has_dice),
        "lesion_sensitivity": (results.sum_per_frame("lesion", results["lesion_found"]), lesion_counts),
        "empty_frame_specificity": (is_empty & ~results["marked"], is_empty),
        "false_alarms_per_frame": (results.false_alarm_counts, ones),
    }
