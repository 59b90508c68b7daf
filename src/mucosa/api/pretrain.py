"""Learn an encoder from unlabelled frames."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mucosa.artifacts.job_lifecycle import open_job
from mucosa.artifacts.job_manifest import RUNTIME_SETTINGS, get_resume_settings
from mucosa.artifacts.migrations import read_versioned_json
from mucosa.artifacts.model_metadata import Preprocessing
from mucosa.data.dataset import Frame
from mucosa.data.label_options import LabelMap, LabelOptions
from mucosa.data.loader import load_dataset
from mucosa.data.perceptual_hash import PerceptualHashes, split_hashes, stack_hashes
from mucosa.data.sources import compute_sources_identity, list_sources
from mucosa.data.unlabelled_dataset import (
    PackOptions,
    UnlabelledDataset,
    hash_source_frames,
    pack_unlabelled_dataset,
)
from mucosa.errors import InputError
from mucosa.recipes.loader import collect_overrides
from mucosa.recipes.schema import PretrainRecipe
from mucosa.reports.notebook import DisplayableResult
from mucosa.utils.hashing import compute_digest
from mucosa.utils.io import PathLike, to_path, to_paths
from mucosa.utils.progress import iterate_with_progress, log_message


def pretrain(
    frames: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    method: str = "moco",
    monitor: PathLike | Sequence[PathLike] | None = None,
    exclude: PathLike | Sequence[PathLike] | None = None,
    recipe: PathLike = "default",
    encoder: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    normal: str | Sequence[str] | None = None,
    groups: PathLike | None = None,
    label_map: LabelMap | None = None,
    layout: str | None = None,
    centre: str | Sequence[str] | None = None,
    images: PathLike | Sequence[PathLike] | None = None,
    masks: PathLike | Sequence[PathLike] | None = None,
    seed: int = 0,
    device: str | None = None,
    minutes: float | None = None,
) -> dict[str, Any]:
    """Pretrain an encoder into `out`, for `train(encoder=out)`. The same call again resumes it.

    Returns:
        `encoder.json`, whose `improved` says whether any checkpoint beat the starting weights on the monitor.
    """
    start_time = time.monotonic()
    image_frames, videos = list_sources(to_paths(frames))

    from mucosa.models.device import DeviceConfig
    from mucosa.models.encoders.recipe import load_recipe_and_encoder
    from mucosa.training.budget import TimeBudget
    from mucosa.training.distributed import DistributedContext
    from mucosa.training.pretraining.job import METHODS
    from mucosa.training.pretraining.monitor import Monitor
    from mucosa.training.pretraining.network import check_encoder
    from mucosa.training.pretraining.runner import run_pretraining

    if method not in METHODS:
        raise InputError(f"There is no method {method}.\nChoose --method from {', '.join(METHODS)}.")
    overrides = get_resume_settings(to_path(out), "pretrain") | collect_overrides(settings, encoder, minutes, seed)
    overrides["method"] = method
    pretrain_recipe, encoder_spec = load_recipe_and_encoder(PretrainRecipe, recipe, ("pretrain", method), overrides)
    distributed = DistributedContext(DeviceConfig.detect(device, pretrain_recipe.precision))
    _check_recipe(pretrain_recipe, distributed.world_size)
    check_encoder(encoder_spec, pretrain_recipe, seed)
    monitor_set = None
    if monitor:
        label_options = LabelOptions.from_arguments(normal, groups, label_map, layout, centre, images, masks)
        labelled = load_dataset(to_paths(monitor), label_options).validate_and_select_labelled()
        label_options.check_normal(labelled)
        size, crop = pretrain_recipe.monitor_size or pretrain_recipe.size, pretrain_recipe.crop_to_view
        monitor_set = Monitor.sample(labelled, Preprocessing(size=size, crop_to_view=crop, remove_insets=crop), seed)
    excluded = _hash_excluded_frames(to_paths(exclude)) if exclude else stack_hashes([])

    stored_recipe = pretrain_recipe.model_dump(mode="json", exclude=RUNTIME_SETTINGS)
    manifest = {
        "command": "pretrain",
        "recipe": stored_recipe | {"encoder": encoder_spec.compute_identity()},
        "seed": seed,
        "frames": compute_sources_identity([*image_frames, *videos]),
        "excluded": compute_digest(split_hashes(excluded)[0].tobytes()),
        "monitor": monitor_set.compute_identity() if monitor_set else None,
    }
    with open_job(
        to_path(out), manifest, result_name="encoder.json", is_main_process=distributed.is_main_process
    ) as job_directory:
        if job_directory.is_finished:
            return DisplayableResult(read_versioned_json(job_directory.path / "encoder.json"), job_directory.path)
        distributed.device_config.log()
        with job_directory.release_on_input_error(), distributed.main_process_first():
            dataset = _pack_frames(image_frames, videos, excluded, pretrain_recipe, job_directory.cache_directory)
        budget = TimeBudget(start_time, pretrain_recipe.minutes)
        return run_pretraining(
            job_directory, encoder_spec, dataset, monitor_set, pretrain_recipe, distributed, seed, budget
        )


def _pack_frames(
    images: Sequence[Frame],
    videos: Sequence[Frame],
    excluded: PerceptualHashes,
    recipe: PretrainRecipe,
    directory: Path,
) -> UnlabelledDataset:
    options = PackOptions(
        round(1.5 * recipe.size / recipe.focus**0.5), recipe.crop_to_view, recipe.curate, recipe.cache_gb
    )
    dataset = UnlabelledDataset.open(directory) or pack_unlabelled_dataset(images, videos, excluded, options, directory)
    skipped = "".join(f", {count:,} {reason} skipped" for reason, count in dataset.skipped.items())
    if len(dataset) < recipe.batch:
        raise InputError(
            f"The pool has {len(dataset):,} frames{skipped}, fewer than batch={recipe.batch}.\n"
            "Add frames, or lower --set batch."
        )
    log_message(f"The pool has {len(dataset):,} frames{skipped}.")
    return dataset


def _check_recipe(recipe: PretrainRecipe, world_size: int) -> None:
    if not recipe.tuned:
        raise InputError("With tuned=0, pretraining would change no weight.\nSet tuned above 0.")
    if recipe.batch % world_size or recipe.batch < 2 * world_size:
        raise InputError(
            f"batch={recipe.batch} does not give each of {world_size} processes an equal part of 2 or more frames.\n"
            f"Set batch to a multiple of {world_size}, from {2 * world_size} up."
        )


def _hash_excluded_frames(paths: Sequence[Path]) -> PerceptualHashes:
    """An unreadable file is an error, since its copies could not be excluded."""
    errors: list[str] = []
    pending_hashes = hash_source_frames(*list_sources(paths), errors)
    hashes = stack_hashes(iterate_with_progress(pending_hashes, "Reading frames to exclude", None))
    if errors:
        raise InputError(f"{errors[0]}.\nCopy it again, or take it out of --exclude.")
    return hashes
