"""Train one member per fold, and score them."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from mucosa.artifacts.job_lifecycle import open_job
from mucosa.artifacts.job_manifest import get_resume_settings
from mucosa.artifacts.run_directory import RunDirectory
from mucosa.data.label_options import LabelMap, LabelOptions
from mucosa.data.loader import load_dataset
from mucosa.data.sources import compute_sources_identity
from mucosa.data.splits import FOLD_STRATEGIES, make_split
from mucosa.errors import InputError
from mucosa.recipes.loader import collect_overrides, find_recipe_file
from mucosa.utils.io import PathLike, to_path, to_paths
from mucosa.utils.progress import log_message

if TYPE_CHECKING:
    from mucosa.models.builder import UserModule


def train(
    data: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    recipe: PathLike = "default",
    encoder: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    folds: PathLike | None = None,
    only_fold: str | int | None = None,
    test_centre: str | None = None,
    negatives: PathLike | Sequence[PathLike] | None = None,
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
    module: UserModule | None = None,
) -> dict[str, Any] | None:
    """Train an ensemble into `out`. The same call again resumes it.

    Args:
        negatives: Images and videos that hold no lesion. Every member trains on them, and none is scored on them.
        module: A network of your own, or a function that builds one, to train in place of the recipe's encoder and
            head. See `docs/python.md` for its input and output.

    Returns:
        The out-of-fold `metrics.json`, with the scores on withheld frames under `test`. With `only_fold`, it is that
        member's until the last member is done. It is None if no frame was left to score.
    """
    start_time = time.monotonic()
    find_recipe_file(recipe)
    overrides = collect_overrides(settings, encoder, minutes, seed)
    label_options = LabelOptions.from_arguments(normal, groups, label_map, layout, centre, images, masks)
    dataset = load_dataset(to_paths(data), label_options).validate_and_select_labelled()
    label_options.check_normal(dataset)
    assert dataset.task

    from mucosa.models.builder import ModelSpec
    from mucosa.models.device import DeviceConfig
    from mucosa.models.registry import create_training_builder, load_training_recipe
    from mucosa.training.budget import TimeBudget
    from mucosa.training.distributed import DistributedContext
    from mucosa.training.finalization import finalize_members, load_metrics
    from mucosa.training.labels import resolve_classes
    from mucosa.training.members import plan_members
    from mucosa.training.negatives import find_negative_sources, load_negatives
    from mucosa.training.plan import TrainingPlan
    from mucosa.training.trainer import Trainer

    run = RunDirectory(to_path(out))
    overrides = get_resume_settings(run.path, "train") | overrides
    train_recipe, encoder_spec = load_training_recipe(recipe, ("train", dataset.task), overrides, module)
    strategy = str(folds) if folds in FOLD_STRATEGIES else None
    stored_folds = RunDirectory(to_path(folds)).read_folds() if folds is not None and not strategy else None
    split = make_split(
        dataset,
        stored_folds.fold_by_digest if stored_folds else strategy,
        run_strategy=stored_folds.strategy if stored_folds else None,
        fold_count=train_recipe.fold_count,
        seed=seed,
        test_centre=test_centre,
        withhold_videos=train_recipe.withhold_sequences,
    )
    task = dataset.task
    dataset, label_classes = resolve_classes(dataset, train_recipe)
    members = plan_members(dataset.frames, split, train_recipe, seed)
    distributed = DistributedContext(DeviceConfig.detect(device, train_recipe.precision))
    if train_recipe.batch < distributed.world_size:
        raise InputError(
            f"batch={train_recipe.batch} is smaller than the {distributed.world_size} processes that share it.\n"
            "Raise --set batch, or start fewer processes."
        )
    model_spec = ModelSpec(encoder_spec, train_recipe, task, len(dataset.classes.names), seed, module)
    plan = TrainingPlan(dataset, label_classes, split, members, create_training_builder(model_spec))
    member_indices = plan.select_members(only_fold)
    manifest = plan.build_manifest()
    negative_sources = None
    if negatives:
        negative_sources = find_negative_sources(to_paths(negatives), dataset, label_options)
        manifest["negatives"] = compute_sources_identity([*negative_sources.images, *negative_sources.videos])

    with open_job(
        run.path,
        manifest,
        result_name=run.model_file.name,
        is_exclusive=False,
        is_main_process=distributed.is_main_process,
    ) as job_directory:
        if job_directory.is_finished:
            return load_metrics(run)
        distributed.device_config.log()
        if distributed.is_main_process:
            for warning in (*dataset.warnings, *split.warnings):
                log_message(f"Note: {warning}")
        negative_frames = []
        if negative_sources:
            with job_directory.release_on_input_error(), distributed.main_process_first():
                negative_frames = load_negatives(negative_sources, dataset, run.cache_directory)
        trainer = Trainer(plan, run, distributed, negative_frames)
        trainer.train(member_indices, TimeBudget(start_time, train_recipe.minutes))
        return finalize_members(trainer, member_indices) if distributed.is_main_process else None
