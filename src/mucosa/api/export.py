"""Write a run as ONNX."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from mucosa.artifacts.job_lifecycle import open_job
from mucosa.artifacts.job_manifest import get_resume_settings
from mucosa.artifacts.run_directory import RunDirectory
from mucosa.data.sources import compute_sources_identity, list_sources
from mucosa.errors import InputError
from mucosa.recipes.loader import collect_overrides
from mucosa.utils.io import PathLike, to_path, to_paths

if TYPE_CHECKING:
    from mucosa.models.builder import UserModule


def export(
    run: PathLike,
    out: PathLike,
    *,
    data: PathLike | Sequence[PathLike] | None = None,
    realtime: bool = False,
    settings: Mapping[str, Any] | None = None,
    seed: int = 0,
    minutes: float | None = None,
    device: str | None = None,
    module: UserModule | None = None,
) -> dict[str, Any]:
    """Export a run, verified against it on `data` or on generated frames. Returns what the verification measured.

    Args:
        realtime: First distil the ensemble into one small model, on the frames and videos in `data`. `settings`,
            `seed` and `minutes` apply to the distillation.
        module: As for `load`.
    """
    start_time, source, target = time.monotonic(), RunDirectory(to_path(run)), RunDirectory(to_path(out))
    if source.metadata.kind == "export":
        raise InputError(f"{source.path} is an export already.\nName the run that it came from.")
    if realtime and not data:
        raise InputError("--realtime needs --data.\nName the images or videos to distil on.")
    if not realtime and (settings or minutes):
        raise InputError("--set and --minutes apply only to distillation.\nAdd --realtime, or leave them out.")
    image_frames, videos = list_sources(to_paths(data)) if data else ([], [])
    manifest: dict[str, Any] = {"command": "export", "run": source.compute_identity()}

    from mucosa.exporting.distillation import Distillation
    from mucosa.exporting.onnx_export import RunExporter
    from mucosa.models.registry import load_training_recipe
    from mucosa.training.budget import TimeBudget

    exporter: Distillation | RunExporter
    if realtime:
        overrides = get_resume_settings(target.path, "export") | collect_overrides(settings, None, minutes, seed)
        recipe, encoder = load_training_recipe("default", ("distil", source.metadata.task), overrides)
        exporter = Distillation(source, module, recipe, encoder, seed, device)
        manifest |= {
            "recipe": recipe.model_dump(mode="json", exclude={"cache_gb"}),
            "seed": seed,
            "frames": compute_sources_identity([*image_frames, *videos]),
        }
    else:
        exporter = RunExporter(source, module)
    with open_job(target.path, manifest, result_name=target.model_file.name) as job_directory:
        if job_directory.is_finished:
            return target.metadata.checks
        if isinstance(exporter, Distillation):
            exporter.export(job_directory, image_frames, videos, TimeBudget(start_time, recipe.minutes))
        else:
            exporter.export(target, image_frames, videos)
    return target.metadata.checks
