"""Scoring a model on labelled frames that it has not seen."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Literal

import numpy as np

from mucosa.artifacts.model_metadata import ModelMetadata
from mucosa.data.dataset import FrameSet
from mucosa.data.ground_truth import load_crowd_boxes, load_ground_truth
from mucosa.data.provenance import TrainingProvenance
from mucosa.errors import InputError, ResultWarning
from mucosa.evaluation.summary import Evaluation
from mucosa.evaluation.tracked_predictions import predict_labelled_frames
from mucosa.inference.fusion import fuse_probability_maps
from mucosa.inference.predictor import Predictor
from mucosa.metrics.frame_result import FrameResult, add_pranet_metrics, score_frame
from mucosa.structures.findings import Classes, Findings
from mucosa.utils.progress import iterate_with_progress
from mucosa.utils.text import normalize_name


def map_labels_to_model(data: FrameSet, metadata: ModelMetadata) -> tuple[FrameSet, list[ResultWarning]]:
    """Give `data` the model's classes. The warnings say how that changed the labels."""
    if data.task == "classify" and metadata.task == "localise" and data.classes.normal:
        message = "The labels give no positions, so a frame counts as a lesion if anything is found in it."
        return data.to_binary(), [ResultWarning(message, "frame_labels")]
    if data.task != metadata.task:
        outputs = {"classify": "a class for each frame", "localise": "masks or boxes"}
        raise InputError(
            f"The model gives {outputs[metadata.task]}, but the data has {outputs[data.task or 'classify']}.\n"
            "Choose data of the model's task or, to score masks against frame labels, give --normal."
        )
    classes, warnings = metadata.classes, []
    model_labels = {name: name for name in classes.names} | metadata.labels
    class_names = {normalize_name(label): name for label, name in model_labels.items()}
    if unknown := [name for name in data.classes.names if normalize_name(name) not in class_names]:
        if data.task != "localise" or len(classes.names) > 1:
            raise InputError(
                f"The model does not know the labels {', '.join(unknown[:10])}. It knows {', '.join(metadata.labels)}."
                "\nRename or ignore them with --label-map."
            )
        message = f"The model has one lesion class, {classes.names[0]}, and takes {', '.join(unknown)} as that."
        warnings.append(ResultWarning(message, "merged_classes"))
        class_names |= dict.fromkeys(map(normalize_name, unknown), classes.names[0])

    def get_class_name(label: str) -> str:
        return class_names.get(normalize_name(label), label)

    if data.classes.normal:
        normal = {*map(get_class_name, data.classes.normal), *classes.normal}
        classes = Classes(classes.names, tuple(name for name in classes.names if name in normal))
    frames = tuple(
        replace(frame, label=get_class_name(frame.label), other_labels=tuple(map(get_class_name, frame.other_labels)))
        if frame.label
        else frame
        for frame in data.frames
    )
    class_ids = {
        value: classes.names.index(get_class_name(data.classes.names[class_id - 1])) + 1
        for value, class_id in data.class_ids.items()
    }
    return replace(data, frames=frames, classes=classes, class_ids=class_ids), warnings


def drop_seen_frames(data: FrameSet, provenance: TrainingProvenance) -> tuple[FrameSet, Sequence[str]]:
    is_unseen, warnings = provenance.find_unseen_frames(data.frames)
    if not is_unseen.any():
        raise InputError(
            f"The model was trained on all {len(is_unseen):,} of these frames, or on their patients, so none can be "
            "scored.\nUse other data. The run's own report.html has its out-of-fold scores."
        )
    return data.with_frames(compress(data.frames, is_unseen)), warnings


def evaluate_model(
    predictor: Predictor, data: FrameSet, warnings: Sequence[str], protocol: str | None = None
) -> Evaluation:
    """Score the ensemble, and each member alone. `data` must have the model's classes."""
    if protocol:
        predictor = predictor.with_probability_maps()
    metadata, threshold = predictor.metadata, predictor.threshold
    cases: list[FrameResult] = []
    member_cases: dict[str, list[FrameResult]] = {name: [] for name in metadata.members if len(metadata.members) > 1}
    stream = predict_labelled_frames(predictor, data.frames)
    for frame, predictions, fused in iterate_with_progress(stream, "Scoring", len(data.frames)):
        truth, crowds = load_ground_truth(frame, data.class_ids), load_crowd_boxes(frame, data.class_ids)
        outputs = [(cases, fused)]
        for results, prediction in zip(member_cases.values(), predictions, strict=False):
            outputs.append((results, replace(prediction.to_findings(metadata.calibration, threshold), heat=None)))
        for results, findings in outputs:
            scored = (
                _to_binary_findings(findings, data.classes) if frame.label and findings.boxes is not None else findings
            )
            results.append(score_frame(frame, truth, scored, data.classes, threshold, crowds=crowds))
        if protocol:  # tracked findings have no map
            cases[-1] = add_pranet_metrics(
                cases[-1], truth, Findings(probability_map=fuse_probability_maps(predictions))
            )
    scored_by: Literal["ensemble", "model"] = "ensemble" if member_cases else "model"
    return Evaluation(
        cases, data.classes, threshold, data.group_unit, scored_by, warnings, metadata.centres, member_cases
    )


def _to_binary_findings(findings: Findings, classes: Classes) -> Findings:
    """Return the probabilities of normal and lesion, from the highest box score. The boxes keep their tracks."""
    score = findings.score(classes)
    return Findings(np.array([1 - score, score], np.float32), findings.boxes, disagreement=findings.disagreement)
