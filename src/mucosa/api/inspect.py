"""Summarize a data set, and list its problems."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mucosa.artifacts.job_manifest import claim_output_directory
from mucosa.data.label_options import LabelMap, LabelOptions
from mucosa.data.loader import load_dataset
from mucosa.reports.dataset_summary import summarize_dataset
from mucosa.utils.io import PathLike, to_path, to_paths


def inspect(
    data: PathLike | Sequence[PathLike],
    out: PathLike | None = None,
    *,
    normal: str | Sequence[str] | None = None,
    groups: PathLike | None = None,
    label_map: LabelMap | None = None,
    layout: str | None = None,
    centre: str | Sequence[str] | None = None,
    images: PathLike | Sequence[PathLike] | None = None,
    masks: PathLike | Sequence[PathLike] | None = None,
) -> dict[str, Any]:
    """Count frames, centres and lesions, and list every problem with its files. `out` gets a page with samples."""
    label_options = LabelOptions.from_arguments(normal, groups, label_map, layout, centre, images, masks)
    dataset = load_dataset(to_paths(data), label_options, include_unlabelled=True)
    label_options.check_normal(dataset)
    summary = summarize_dataset(dataset)
    if out is not None:
        from mucosa.reports.inspection import write_inspection

        # Users inspect, correct the data and inspect again, so a new page may replace an old one.
        claim_output_directory(output_directory := to_path(out), {"command": "inspect"})
        write_inspection(output_directory, dataset, summary)
    return summary
