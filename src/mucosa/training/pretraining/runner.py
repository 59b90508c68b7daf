"""A pretraining run, from a packed data set to a stored encoder."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from mucosa.artifacts.job_lifecycle import JobDirectory
from mucosa.artifacts.migrations import FORMAT_VERSION
from mucosa.artifacts.model_metadata import get_library_versions
from mucosa.data.unlabelled_dataset import UnlabelledDataset
from mucosa.models.checkpoint import StateDict, save_weights
from mucosa.models.encoders.spec import EncoderSpec
from mucosa.recipes.schema import PretrainRecipe
from mucosa.reports.notebook import DisplayableResult
from mucosa.reports.pretraining import write_pretraining_report
from mucosa.training.budget import TimeBudget, compute_max_steps
from mucosa.training.distributed import DistributedContext
from mucosa.training.history import HistoryWriter
from mucosa.training.loop import run_loop
from mucosa.training.pretraining.job import PretrainingJob
from mucosa.training.pretraining.monitor import Monitor
from mucosa.training.pretraining.network import merge_encoder_weights, split_encoder
from mucosa.training.state import TrainingState
from mucosa.utils.io import write_json

_REPORT_S = 3


def run_pretraining(
    job_directory: JobDirectory,
    encoder_spec: EncoderSpec,
    dataset: UnlabelledDataset,
    monitor: Monitor | None,
    recipe: PretrainRecipe,
    distributed: DistributedContext,
    seed: int,
    budget: TimeBudget,
) -> dict[str, Any]:
    """Pretrain, store the best encoder and the report, and return the content of `encoder.json`."""
    monitor_frames = monitor.frames if monitor else []
    provenance = encoder_spec.provenance.with_unlabelled(dataset.hashes)
    provenance = provenance.with_labelled(monitor_frames, include_patients=False)
    header = {
        "format": FORMAT_VERSION,
        "architecture": encoder_spec.architecture,
        "pixel_statistics": encoder_spec.pixel_statistics,
    }

    def save_encoder(directory: Path, tuned_weights: StateDict, metadata: dict[str, Any]) -> None:
        save_weights(
            directory / "encoder.safetensors", merge_encoder_weights(encoder_spec, recipe, seed, tuned_weights)
        )
        provenance.write(directory)
        write_json(directory / "encoder.json", metadata)

    def on_validation(state: TrainingState, tuned_weights: StateDict) -> None:
        if recipe.keep_checkpoints and distributed.is_main_process:
            save_encoder(job_directory.path / "checkpoints" / str(state.step), tuned_weights, header)

    trunk, encoder, _ = split_encoder(encoder_spec, recipe, seed)
    job = PretrainingJob(trunk, encoder, dataset, monitor, recipe, distributed, seed, on_validation)
    state = run_loop(
        job,
        recipe,
        TrainingState(compute_max_steps(recipe, len(dataset)), distributed.broadcast(budget.allocate_s(_REPORT_S))),
        distributed,
        job_directory.cache_directory / "checkpoint.safetensors",
        title="Pretraining",
        validation_count=recipe.checkpoints,
        history=HistoryWriter(job_directory.path, {0: "encoder"}, {"edcp": "edcp", "knn": "knn"}),
    )

    best_entry = state.history[job.find_best_index(state.history)]
    warnings = [f"Pretraining stopped early, because {state.stop_reason}."] if state.stop_reason else []
    if errors := dataset.errors:
        warnings.append(f"{len(errors):,} files could not be read completely: {'; '.join(errors[:3])}.")
    summary = header | {
        "method": recipe.method,
        "frames": len(dataset),
        "skipped": dataset.skipped,
        "steps": state.step,
        "seconds": state.elapsed_s,
        "kept_step": best_entry["step"],
        "improved": best_entry["step"] > 0 if monitor else None,
        "verdict": _describe_outcome(state.history[0], best_entry, has_monitor=monitor is not None),
        "monitor_frames": [frame.id for frame in monitor_frames],
        "recipe": recipe.model_dump(mode="json") | {"encoder": encoder_spec.name},
        "seed": seed,
        "versions": get_library_versions(),
        "warnings": warnings,
    }
    if distributed.is_main_process:
        write_pretraining_report(job_directory.path, summary, state.history, monitor.labels.tolist() if monitor else [])
        save_encoder(job_directory.path, job.best_weights.get_weights(), summary)
    return DisplayableResult(summary, job_directory.path)


def _describe_outcome(initial: dict[str, Any], best: dict[str, Any], *, has_monitor: bool) -> str:
    if not best["step"]:
        reason = "No checkpoint beat the starting weights on the monitor" if has_monitor else "No checkpoint was finite"
        return f"{reason}, so the starting weights are kept. This encoder is no better than the one you began with."
    outcome = f"The weights of step {best['step']:,} are kept."
    if not has_monitor:
        return f"{outcome} Without --monitor, nothing shows whether they are better."
    return (
        f"{outcome} On the monitor, EDCP went from {initial['edcp']:.4f} to {best['edcp']:.4f}, "
        f"and nearest-neighbour accuracy from {initial['knn']:.1%} to {best['knn']:.1%}. "
        "To learn whether that helps, train with and without this encoder, and `mucosa compare` the runs."
    )
