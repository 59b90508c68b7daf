"""Score a model, or any tool's predictions, against labels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mucosa.api.load import open_model
from mucosa.artifacts.job_manifest import claim_output_directory
from mucosa.artifacts.run_directory import RunDirectory
from mucosa.data.dataset import Frame, FrameSet, Problem
from mucosa.data.ground_truth import load_crowd_boxes, load_ground_truth
from mucosa.data.label_options import LabelMap, LabelOptions
from mucosa.data.loader import load_dataset
from mucosa.data.provenance import TrainingProvenance
from mucosa.errors import InputError, ResultWarning
from mucosa.evaluation.evaluator import drop_seen_frames, evaluate_model, map_labels_to_model
from mucosa.evaluation.external_predictions import read_external_predictions
from mucosa.evaluation.external_predictions.pairing import ExternalPredictions
from mucosa.evaluation.stored_results import TrainingRecord
from mucosa.evaluation.summary import Evaluation
from mucosa.inference.predictor import Predictor, resolve_threshold
from mucosa.metrics.frame_result import FrameResult, add_pranet_metrics, score_frame
from mucosa.metrics.pranet import PRANET_COLUMNS
from mucosa.reports.evaluation import write_evaluation
from mucosa.reports.notebook import DisplayableResult
from mucosa.utils.concurrency import prefetch
from mucosa.utils.hashing import compute_digest
from mucosa.utils.io import PathLike, to_path, to_paths
from mucosa.utils.progress import iterate_with_progress

_GENERIC_NAMES = {"masks", "labels", "probabilities", "predictions", "detections", "results"}


def evaluate(
    model: PathLike | Predictor,
    data: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    skip_missing: bool = False,
    protocol: str | None = None,
    threshold: float | None = None,
    sensitivity: float | None = None,
    normal: str | Sequence[str] | None = None,
    groups: PathLike | None = None,
    label_map: LabelMap | None = None,
    layout: str | None = None,
    centre: str | Sequence[str] | None = None,
    images: PathLike | Sequence[PathLike] | None = None,
    masks: PathLike | Sequence[PathLike] | None = None,
    device: str | None = None,
) -> dict[str, Any]:
    """Score a run, a loaded model or saved predictions against labels. Returns the content of `metrics.json`.

    Args:
        protocol: "pranet" adds the six metrics of PraNet's tables, under `pranet`.
    """
    if protocol not in (None, "pranet"):
        raise InputError(f"--protocol {protocol} is not supported.\nGive pranet, or omit the option.")
    output_directory = to_path(out)
    label_options = LabelOptions.from_arguments(normal, groups, label_map, layout, centre, images, masks)
    run = _get_run_directory(model)
    metadata = run.metadata if run.is_run else None
    resolve_threshold(metadata, threshold, sensitivity)  # rejects invalid options before the data is read
    dataset = load_dataset(to_paths(data), label_options).validate_and_select_labelled()
    label_options.check_normal(dataset, metadata.labels if metadata else ())
    labelled_count = len(dataset.frames)
    job = {"command": "evaluate", "data": dataset.compute_identity()}

    if metadata:
        dataset, label_warnings = map_labels_to_model(dataset, metadata)
        dataset, provenance_warnings = drop_seen_frames(dataset, TrainingProvenance.read(run.path))
        predictor = open_model(model, threshold, sensitivity, device)
        claim_output_directory(
            output_directory, job | {"threshold": predictor.threshold, "model": run.compute_identity()}
        )
        warnings = [*provenance_warnings, *label_warnings, *dataset.warnings]
        evaluation = evaluate_model(predictor, dataset, warnings, protocol)
        evaluation = replace(evaluation, training=TrainingRecord.from_run(run).model_dump(mode="json"))
    else:
        predictions = read_external_predictions(run.path, dataset, threshold, label_options)
        evaluation, dataset = _evaluate_saved_predictions(
            run.path, dataset, predictions, protocol, skip_missing=skip_missing
        )
        columns = [column for name, column in evaluation.results.columns.items() if name not in PRANET_COLUMNS.values()]
        digest = compute_digest(b"".join(column.tobytes() for column in columns))
        claim_output_directory(output_directory, job | {"threshold": evaluation.threshold, "predictions": digest})
    evaluation = replace(evaluation, model_name=_infer_model_name(run.path, dataset))
    write_evaluation(output_directory, evaluation, dataset, metadata, labelled_count)
    return DisplayableResult(evaluation.summary, output_directory)


def _infer_model_name(path: Path, dataset: FrameSet) -> str:
    """Return the last part of `path` that names neither the data nor a kind of file, as `PraNet` in `PraNet/Kvasir`."""
    path = path.resolve()
    data_names = {name.casefold() for frame in dataset.frames for name in (frame.centre or "", frame.source)}
    names = [path.stem if path.is_file() else path.name, *(parent.name for parent in path.parents[:2])]
    return next((name for name in names if name and name.casefold() not in data_names | _GENERIC_NAMES), names[0])


def _get_run_directory(model: PathLike | Predictor) -> RunDirectory:
    if not isinstance(model, Predictor):
        return RunDirectory(to_path(model))
    if model.path is None:
        raise InputError("model has no run directory, so its training frames are unknown.\nOpen it with mucosa.load.")
    return RunDirectory(model.path)


def _evaluate_saved_predictions(
    path: Path, dataset: FrameSet, predictions: ExternalPredictions, protocol: str | None, *, skip_missing: bool
) -> tuple[Evaluation, FrameSet]:
    """Return the evaluation, and the frames that it scored."""
    warnings = list(predictions.warnings)
    if missing := tuple(frame.id for frame in dataset.frames if frame.id not in predictions.findings):
        subject = "1 frame has" if len(missing) == 1 else f"{len(missing):,} frames have"
        message = Problem("missing", f"{subject} no prediction in {path.name}.", missing).describe()
        if not predictions.findings:
            raise InputError(f"{message}\nName each prediction as its frame is named.")
        if not skip_missing:
            raise InputError(
                f"{message}\nAdd their predictions, even if empty, or score the other {len(predictions.findings):,} "
                "with --skip-missing."
            )
        warnings.insert(0, ResultWarning(f"{message} They are left out.", "missing_predictions"))
    data = predictions.data.with_frames(frame for frame in predictions.data.frames if frame.id in predictions.findings)

    def score_prediction(frame: Frame) -> FrameResult:
        truth, crowds = load_ground_truth(frame, data.class_ids), load_crowd_boxes(frame, data.class_ids)
        findings = predictions.findings[frame.id]()
        result = score_frame(frame, truth, findings, data.classes, predictions.threshold, crowds=crowds)
        return add_pranet_metrics(result, truth, findings) if protocol else result

    cases = list(iterate_with_progress(prefetch(score_prediction, data.frames), "Scoring", len(data.frames)))
    if protocol and not predictions.accepts_threshold and not (path / "probabilities").is_dir():
        message = f"{path.name} holds binary masks, but published scores under PraNet's protocol use probability maps."
        warnings.append(ResultWarning(message, "binary_maps"))
    warnings += data.warnings
    return Evaluation(cases, data.classes, predictions.threshold, data.group_unit, "predictions", warnings), data
