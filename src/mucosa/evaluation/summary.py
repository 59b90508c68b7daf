"""The content of `metrics.json`: every metric, overall and for each slice of the cases."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from mucosa.artifacts.migrations import FORMAT_VERSION
from mucosa.errors import ResultWarning
from mucosa.evaluation.patients import summarize_patients
from mucosa.evaluation.subgroups import select_subgroup_columns
from mucosa.evaluation.video import compute_video_metrics
from mucosa.metrics import classification, detection
from mucosa.metrics.bootstrap import Estimates, estimate_intervals
from mucosa.metrics.frame_result import FrameResult
from mucosa.metrics.results_table import ResultsTable
from mucosa.metrics.weighted import Metric
from mucosa.structures.findings import Classes
from mucosa.structures.lesion_sizes import SIZE_BINS, get_size_bin
from mucosa.utils.concurrency import prefetch
from mucosa.utils.progress import iterate_with_progress
from mucosa.utils.text import natural_sort_key

HEADLINE_METRICS = {
    "classify": ["accuracy", "sensitivity", "specificity", "f1", "auroc", "ece"],
    "localise": [
        "dice",
        "dice_lesion_frames",
        "empty_frame_specificity",
        "map",
        "lesion_sensitivity",
        "false_alarms_per_frame",
    ],
}
_FEW_GROUPS = 10


def build_task_metrics(results: ResultsTable, classes: Classes) -> dict[str, Metric]:
    return (classification if results.is_classification else detection).build_metrics(results, classes)


def build_headline_metrics(results: ResultsTable, classes: Classes) -> dict[str, Metric]:
    metrics = build_task_metrics(results, classes)
    return {name: metrics[name] for name in HEADLINE_METRICS["classify" if results.is_classification else "localise"]}


def serialize_warnings(warnings: Sequence[str]) -> dict[str, list[str]]:
    """Return the parallel lists `warnings` and `warning_kinds`. A plain string has the kind `other`."""
    kinds = [warning.kind if isinstance(warning, ResultWarning) else "other" for warning in warnings]
    return {"warnings": list(warnings), "warning_kinds": kinds}


@dataclass(frozen=True)
class Evaluation:
    cases: Sequence[FrameResult]
    classes: Classes
    threshold: float
    group_unit: str
    # The source of the findings: each frame's out-of-fold member, a whole model, or saved predictions.
    scored_by: Literal["members", "ensemble", "model", "predictions"]
    warnings: Sequence[str] = ()
    trained_centres: Sequence[str] | None = None  # None where they are unknown
    members: Mapping[str, Sequence[FrameResult]] = field(default_factory=dict)
    training: Mapping[str, Any] | None = None  # a serialized `TrainingRecord`; a run's own results need none
    model_name: str | None = None  # a run's own results need none either

    @cached_property
    def results(self) -> ResultsTable:
        return ResultsTable.from_frame_results(self.cases, self.classes)

    @cached_property
    def summary(self) -> dict[str, Any]:
        slices = self._build_slices()
        group_count = len(np.unique(self.results["group"]))
        trained_centres = self.trained_centres
        video = compute_video_metrics(self._renumber_video_groups(), self.classes, self.threshold)
        return {
            "format": FORMAT_VERSION,
            "task": "classify" if self.results.is_classification else "localise",
            "cases": len(self.results),
            "scored_by": self.scored_by,
            "threshold": self.threshold,
            "classes": list(self.classes.names),
            "normal": list(self.classes.normal),
            "interval_unit": self.group_unit,
            "groups": group_count,
            **self._estimate_metrics(slices),
            "centre_seen": {
                name: None if trained_centres is None else name in trained_centres for name in slices["by_centre"]
            },
            "counts": {key: {name: len(table) for name, table in tables.items()} for key, tables in slices.items()},
            **self._summarize_subgroups(),
            **({"model_name": self.model_name} if self.model_name else {}),
            **({"video": video} if video else {}),
            **({"training": self.training} if self.training else {}),
            **serialize_warnings(self._collect_warnings(group_count)),
        }

    def _build_slices(self) -> dict[str, dict[str, ResultsTable]]:
        frames = [case.frame for case in self.cases]
        members = {name: ResultsTable.from_frame_results(cases, self.classes) for name, cases in self.members.items()}
        size_bins = (get_size_bin(max(frame.lesions)) if frame.lesions else None for frame in frames)
        return {
            "by_centre": self._split_results(frame.centre for frame in frames),
            "members": members or self._split_results(case.fold for case in self.cases),
            "by_size": self._split_results(size_bins, SIZE_BINS),
        }

    def _split_results(self, keys: Iterable[str | None], order: Iterable[str] | None = None) -> dict[str, ResultsTable]:
        """Split the results by one key per frame, dropping the frames whose key is None."""
        rows: dict[str, list[int]] = defaultdict(list)
        for row, key in enumerate(keys):
            if key is not None:
                rows[key].append(row)
        names = order or sorted(rows, key=natural_sort_key)
        return {name: self.results.take(np.array(rows[name])) for name in names if name in rows}

    def _estimate_metrics(self, slices: Mapping[str, Mapping[str, ResultsTable]]) -> dict[str, Any]:
        results, classes = self.results, self.classes
        jobs = {("overall", ""): (build_task_metrics(results, classes), results)}
        for key, tables in slices.items():
            jobs |= {(key, name): (build_task_metrics(table, classes), table) for name, table in tables.items()}
        if len(classes.names) > 1:
            task = classification if results.is_classification else detection
            for index, name in enumerate(classes.names):
                jobs["by_class", name] = task.build_class_metrics(results, classes, index), results
        scores: dict[str, dict[str, Estimates]] = {key: {} for key in ("overall", *slices, "by_class")}
        stream = prefetch(lambda job: estimate_intervals(job[0], job[1].number_groups()), jobs.values())
        for (key, name), estimates in zip(jobs, iterate_with_progress(stream, "Intervals", len(jobs)), strict=True):
            scores[key][name] = estimates
        estimated: dict[str, Any] = scores | {"overall": scores["overall"][""]}
        if pranet_metrics := detection.build_pranet_metrics(results):
            estimated["pranet"] = estimate_intervals(pranet_metrics, results.number_groups())
            estimated["pranet_by_centre"] = {
                name: estimate_intervals(detection.build_pranet_metrics(table), table.number_groups())
                for name, table in slices["by_centre"].items()
            }
        return estimated

    def _summarize_subgroups(self) -> dict[str, Any]:
        """Return `patients` and `by_column`, where the data has them. Neither holds a patient's id."""
        frames = [case.frame for case in self.cases]
        subgroups: dict[str, Any] = {}
        if patients := summarize_patients(self.results, self.classes, frames):
            subgroups["patients"] = patients
        for column, keys in select_subgroup_columns(frames, self.classes).items():
            subgroups.setdefault("by_column", {})[column] = {
                name: {
                    "frames": len(table),
                    "metrics": estimate_intervals(build_headline_metrics(table, self.classes), table.number_groups()),
                }
                for name, table in self._split_results(keys).items()
            }
        return subgroups

    def _renumber_video_groups(self) -> list[FrameResult]:
        groups = self.results.number_groups().tolist()
        return [
            replace(case, frame=replace(case.frame, group=group)) if case.frame.video else case
            for case, group in zip(self.cases, groups, strict=True)
        ]

    def _collect_warnings(self, group_count: int) -> list[str]:
        warnings = list(self.warnings)
        if group_count < _FEW_GROUPS:
            message = f"The frames form only {group_count} independent groups, so the intervals are approximate."
            if group_count == 1:
                message = "The frames form a single group, so there are no intervals."
            warnings.append(ResultWarning(message, "few_groups"))
        if self.results.is_classification and not self.classes.normal:
            message = "No class is named by --normal, so sensitivity, specificity, F1 and AUROC are means over classes."
            warnings.append(ResultWarning(message, "no_normal_class"))
        return warnings
