"""Compares an export with the model that it came from."""

from __future__ import annotations

import time
from collections.abc import Sequence

import numpy as np

from mucosa.errors import InputError
from mucosa.inference.predictor import Backend, Predictor
from mucosa.structures.findings import Classes, Findings, Image

_MAX_RELATIVE_DIFFERENCE = 2e-3  # of the largest output
_MIN_TIMING_COUNT = 20


def check_outputs_match(original: Backend, exported: Backend, images: Sequence[Image], member_count: int) -> float:
    """Return the largest relative difference of the raw outputs on preprocessed `images`, or raise if it is large."""
    differences = []
    member_indices = range(member_count)
    for frame_outputs in zip(original(images, member_indices), exported(images, member_indices), strict=True):
        for expected, actual in zip(*frame_outputs, strict=True):
            differences += [
                np.abs(expected[key] - actual[key]).max() / max(np.abs(expected[key]).max(), 1) for key in expected
            ]
    max_difference = float(np.max(differences))
    if not max_difference <= _MAX_RELATIVE_DIFFERENCE:  # also true for NaN
        raise InputError(
            f"The ONNX graph differs from the run by {max_difference:.2g}, so nothing was exported.\n"
            "Use the run itself."
        )
    return max_difference


def compute_agreement(first: Findings, second: Findings, classes: Classes) -> float:
    """Return the Dice between two masks, or 1 if two classifiers make the same decision and 0 if not."""
    if first.mask is not None and second.mask is not None:
        total = np.count_nonzero(first.mask) + np.count_nonzero(second.mask)
        return 2 * np.count_nonzero((first.mask == second.mask) & (first.mask > 0)) / total if total else 1.0
    first_label, second_label = first.label(classes, 0.5), second.label(classes, 0.5)
    if classes.normal:
        return float((first_label in classes.normal) == (second_label in classes.normal))
    return float(first_label == second_label)


def measure_latency_ms(predictor: Predictor, images: Sequence[Image]) -> float:
    """Return the median time from one frame's pixels to its findings."""
    durations = []
    for index in range(max(len(images), _MIN_TIMING_COUNT)):
        start_time = time.perf_counter()
        predictor.predict(images[index % len(images)])
        durations.append(time.perf_counter() - start_time)
    return 1000 * float(np.median(durations))
