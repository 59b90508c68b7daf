"""The report's gallery of false negatives, false positives and poor masks."""

from __future__ import annotations

import base64
from collections import defaultdict
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mucosa.data.dataset import Frame, FrameSet
from mucosa.data.ground_truth import load_ground_truth
from mucosa.data.io.frames import map_images
from mucosa.evaluation.summary import Evaluation
from mucosa.metrics.frame_result import FrameResult
from mucosa.reports.formatting import format_count
from mucosa.reports.visualization import PREDICTION_COLOR, TRUTH_COLOR, draw_findings, encode_page_image
from mucosa.structures.findings import Image
from mucosa.utils.io import atomic_write

SAMPLE_DIRECTORY = "figures/samples"
_MAX_CARDS = 48
_CARD_SIDE = 720  # pixels, at which a click shows the image
_SAMPLE_COUNT, _SAMPLE_SIDE = 6, 360
_POOR_DICE = 0.5


@dataclass(frozen=True)
class Card:
    file: str
    centre: str
    kinds: list[str]
    caption: str
    image_uri: str


def select_worst_cases(evaluation: Evaluation, data: FrameSet) -> tuple[list[Card], dict[str, int]]:
    """Return cards for the worst errors of each kind in each centre, and the number of frames with each kind."""
    severities = _compute_error_severities(evaluation)
    queues: dict[tuple[str, str | None], list[int]] = defaultdict(list)
    for kind, severity in severities.items():
        for row in np.argsort(-severity, kind="stable")[: np.count_nonzero(severity)].tolist():
            queues[kind, evaluation.cases[row].frame.centre].append(row)
    interleaved = chain.from_iterable(zip_longest(*(queue[:_MAX_CARDS] for queue in queues.values())))
    rows_by_digest: dict[str, int] = {}  # identical frames get one card
    for candidate in interleaved:
        if candidate is not None:
            rows_by_digest.setdefault(evaluation.cases[candidate].frame.digest, candidate)
    rows = list(rows_by_digest.values())[:_MAX_CARDS]
    # Videos are decoded in order.
    rows_by_id = {evaluation.cases[row].frame.id: row for row in sorted(rows)}

    def make_card(frame: Frame, image: Image) -> Card:
        row = rows_by_id[frame.id]
        case = evaluation.cases[row]
        kinds = [kind for kind, severity in severities.items() if severity[row]]
        image_uri = encode_page_image(image, _draw_case(case, image, data), _CARD_SIDE)
        return Card(frame.id, frame.centre or "", kinds, _explain_verdict(evaluation, row), image_uri)

    frames = (evaluation.cases[row].frame for row in rows_by_id.values())
    cards = dict(zip(rows_by_id.values(), map_images(make_card, frames), strict=True))
    error_counts = {kind: int(np.count_nonzero(severity)) for kind, severity in severities.items() if severity.any()}
    return [cards[row] for row in rows], error_counts


def write_samples(directory: Path, evaluation: Evaluation, data: FrameSet) -> None:
    """Draw the lesion frames with the lowest pixel digests, which are the same for every model, for `compare`."""
    results = evaluation.results
    rows = np.lexsort((results["identity"], results.sum_per_frame("lesion") == 0))[:_SAMPLE_COUNT]
    rows_by_id = {evaluation.cases[row].frame.id: row for row in sorted(rows.tolist())}

    def write_sample(frame: Frame, image: Image) -> None:
        row = rows_by_id[frame.id]
        image_uri = encode_page_image(image, _draw_case(evaluation.cases[row], image, data), _SAMPLE_SIDE)
        with atomic_write(get_sample_file(directory, results["identity"][row])) as temporary_path:
            temporary_path.write_bytes(base64.b64decode(image_uri.partition(",")[2]))

    list(map_images(write_sample, (evaluation.cases[row].frame for row in rows_by_id.values())))


def get_sample_file(directory: Path, identity: int) -> Path:
    return directory / SAMPLE_DIRECTORY / f"{identity}.jpg"


def read_sample_uri(path: Path) -> str:
    return "data:image/jpeg;base64," + base64.b64encode(path.read_bytes()).decode()


def _draw_case(case: FrameResult, image: Image, data: FrameSet) -> Image:
    """Draw the label and the prediction. Where their lines coincide, they alternate as dashes."""
    labelled = draw_findings(image, load_ground_truth(case.frame, data.class_ids), TRUTH_COLOR)
    overlay = draw_findings(labelled, case.findings, PREDICTION_COLOR, case.contours)
    rows, columns = np.nonzero((labelled != image).any(axis=2))
    dash_length = max(2, max(image.shape) // 50)
    is_dash = (rows // dash_length + columns // dash_length) % 2 == 0
    overlay[rows[is_dash], columns[is_dash]] = labelled[rows[is_dash], columns[is_dash]]
    return overlay


def _explain_verdict(evaluation: Evaluation, row: int) -> str:
    case, results, threshold = evaluation.cases[row], evaluation.results, evaluation.threshold
    if case.predicted:
        score = f"score {case.score:.3f}"
        if evaluation.classes.normal:
            score = f"lesion {score}, {'under' if case.score < threshold else 'reaching'} the threshold {threshold:.3g}"
        return f"Labelled {case.frame.label}, but called {case.predicted} ({score})."
    sentences = []
    in_frame = results["lesion_frame"] == row
    missed_scores = results["lesion_score"][in_frame & ~results["lesion_found"]]
    if len(missed_scores):
        reason = "no box of its class is centred in it"
        if missed_scores.max() >= 0:
            reason = f"its best box, at {missed_scores.max():.3f}, is not reported (threshold {threshold:.3g})"
        sentences.append(f"{len(missed_scores)} of {format_count(int(in_frame.sum()), 'lesion')} missed: {reason}.")
    is_false_alarm = (results["box_frame"] == row) & results["box_reported"] & results.is_false_positive_box
    if len(scores := results["box_score"][is_false_alarm]):
        reason = "centred in no lesion of its class" if in_frame.any() else "in a frame without a lesion"
        sentences.append(f"{format_count(len(scores), 'false alarm')} (score {scores.max():.2f}), {reason}.")
    if case.mask_metrics and in_frame.any():
        dice = f"Dice {case.mask_metrics.dice:.3f}"
        sentences.append(f"{dice}." if sentences else f"Found, but {dice} is under {_POOR_DICE}.")
    return " ".join(sentences)


def _compute_error_severities(evaluation: Evaluation) -> dict[str, NDArray[np.float64]]:
    """For each kind of error, return a positive sort key in the frames that have it, and 0 in the others."""
    results, classes = evaluation.results, evaluation.classes
    scores = results["score"]
    if results.is_classification:
        truth, predicted = classes.is_lesion[results["truth"]], classes.is_lesion[results["predicted"]]
        is_wrong_class = (truth == predicted) & ~results.is_correct_class
        return {
            "miss": np.where(truth & ~predicted, 2 - scores, 0),
            "false alarm": np.where(~truth & predicted, 1 + scores, 0),
            "wrong class": np.where(is_wrong_class, 1 + results["probabilities"].max(axis=1), 0),
        }
    dice = np.nan_to_num(results["dice"], nan=1)
    has_miss = results.sum_per_frame("lesion", ~results["lesion_found"]) > 0
    has_false_alarm = results.false_alarm_counts > 0
    return {
        "miss": np.where(has_miss, 2 - dice, 0),
        "false alarm": np.where(has_false_alarm, 2 - dice + scores, 0),
        "poor outline": np.where(~has_miss & ~has_false_alarm & (dice < _POOR_DICE), 1 - dice, 0),
    }
