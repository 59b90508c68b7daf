"""Scores the trained members, and marks their run as finished."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from filelock import FileLock

from mucosa.artifacts.migrations import FORMAT_VERSION
from mucosa.artifacts.model_metadata import Calibration
from mucosa.artifacts.run_directory import RunDirectory
from mucosa.data.dataset import Frame
from mucosa.errors import ResultWarning
from mucosa.evaluation.calibration import compute_operating_points
from mucosa.evaluation.evaluator import evaluate_model
from mucosa.evaluation.out_of_fold import score_out_of_fold
from mucosa.evaluation.summary import Evaluation
from mucosa.inference.predictor import Predictor
from mucosa.reports.evaluation import write_evaluation
from mucosa.reports.notebook import DisplayableResult
from mucosa.training.plan import TrainingPlan
from mucosa.training.trainer import Trainer
from mucosa.utils.io import read_json, write_json
from mucosa.utils.progress import log_message

_SELECTED_ON_HOLDOUT = ResultWarning(
    "Each member's checkpoint was selected on the frames that score it, so these scores are optimistic.", "optimistic"
)


def finalize_members(trainer: Trainer, member_indices: Sequence[int]) -> dict[str, Any] | None:
    """Finish the run if all its members are done. Otherwise write a report on the first of `member_indices`."""
    plan, run = trainer.plan, trainer.run
    all_indices = range(len(plan.members))
    with FileLock(run.path / ".finishing"):  # members may train as separate commands
        if not run.model_file.is_file() and all(map(trainer.is_done, all_indices)):
            _finalize_run(plan, trainer.load_predictor(all_indices), run, trainer.negatives)
        if run.model_file.is_file():
            return load_metrics(run)
        member_indices = member_indices[:1]
        evaluation, _ = _score_members(plan, trainer.load_predictor(member_indices), member_indices)
        if evaluation is None:
            return None
        directory = run.get_member_directory(member_indices[0])
        write_evaluation(directory, evaluation, plan.data, plan.metadata)
    log_message(f"This member's report is in {directory}. The run is scored when its last member is done.")
    return DisplayableResult(evaluation.summary, directory)


def load_metrics(run: RunDirectory) -> dict[str, Any] | None:
    """Return a finished run's out-of-fold scores, with those on withheld frames under `test`."""
    metrics_file, test_metrics_file = run.path / "metrics.json", run.path / "test/metrics.json"
    metrics = read_json(metrics_file) if metrics_file.is_file() else {}
    if test_metrics_file.is_file():
        metrics["test"] = read_json(test_metrics_file)
    return DisplayableResult(metrics, run.path) if metrics else None


def _score_members(
    plan: TrainingPlan, predictor: Predictor, member_indices: Sequence[int]
) -> tuple[Evaluation | None, Calibration]:
    """Score each member on its holdout frames. The evaluation is None if no frame may be scored."""
    data = plan.data
    rows = [(index, data.frames[row]) for index in member_indices for row in plan.members[index].holdout_indices]
    is_unseen, seen_warnings = plan.initial_provenance.find_unseen_frames([frame for _, frame in rows])
    if not is_unseen.any():
        return None, Calibration()
    holdout_frames: dict[int, list[Frame]] = {}
    for (index, frame), is_scored in zip(rows, is_unseen, strict=True):
        if is_scored:
            holdout_frames.setdefault(index, []).append(frame)
    results, calibration = score_out_of_fold(predictor, data, holdout_frames, calibrate=plan.recipe.calibrate)
    warnings = [*plan.split.warnings, *seen_warnings, *data.warnings]
    if plan.recipe.select == "left_out":
        warnings.insert(0, _SELECTED_ON_HOLDOUT)
    seen_centres = () if plan.split.strategy == "centre" else plan.metadata.centres
    evaluation = Evaluation(
        results, data.classes, predictor.threshold, data.group_unit, "members", warnings, seen_centres
    )
    return evaluation, calibration


def _finalize_run(plan: TrainingPlan, predictor: Predictor, run: RunDirectory, negatives: Sequence[Frame]) -> None:
    data, split = plan.data, plan.split
    evaluation, calibration = _score_members(plan, predictor, range(len(plan.members)))
    operating_points = compute_operating_points(evaluation.results, data.classes) if evaluation else ()
    fitted = {"calibration": calibration, "operating_points": operating_points, "negative_count": len(negatives)}
    metadata = plan.metadata.model_copy(update=fitted)
    if evaluation:
        write_evaluation(run.path, evaluation, data, metadata)

    is_unseen, seen_warnings = plan.initial_provenance.find_unseen_frames([data.frames[row] for row in split.test])
    if is_unseen.any():
        test_data = data.with_frames(data.frames[row] for row in split.test[is_unseen])
        warnings = [*seen_warnings, *data.warnings]
        test_evaluation = evaluate_model(replace(predictor, metadata=metadata), test_data, warnings)
        write_evaluation(run.path / "test", test_evaluation, test_data, metadata, len(data.frames))

    _write_folds(plan, run)
    plan.initial_provenance.with_labelled([*plan.seen_frames, *negatives]).write(run.path)
    run.write_metadata(metadata)


def _write_folds(plan: TrainingPlan, run: RunDirectory) -> None:
    split = plan.split
    fold_names = {int(row): fold.name for fold in split.folds for row in fold.left_out}
    fold_names |= dict.fromkeys(split.test.tolist(), "test")
    rows = [
        {"file": frame.id, "digest": frame.digest, "group": frame.group, "fold": fold_names.get(row, "train")}
        for row, frame in enumerate(plan.data.frames)
    ]
    write_json(run.folds_file, {"format": FORMAT_VERSION, "strategy": split.strategy, "frames": rows}, indent=None)
