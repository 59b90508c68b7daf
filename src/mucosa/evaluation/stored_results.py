"""Reading the results that `train` and `evaluate` stored, and telling which method produced them."""

from __future__ import annotations

import csv
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from mucosa.artifacts.job_manifest import JOB_FILE
from mucosa.artifacts.migrations import migrate_recipe, read_versioned_json
from mucosa.artifacts.run_directory import RunDirectory
from mucosa.errors import InputError, ResultWarning
from mucosa.metrics.results_table import ResultsTable
from mucosa.structures.findings import Classes
from mucosa.utils.io import read_json, unescape_cell
from mucosa.utils.validation import validate_json

# Format 1 stored no kinds. These phrases identify its warnings that `compare` needs.
_FORMAT_1_WARNING_KINDS = {"scores are optimistic": "optimistic", "without their labels": "seen_unlabelled"}


class TrainingRecord(BaseModel, frozen=True):
    """How a scored model was trained: `training` in `metrics.json`."""

    seed: int
    recipe: dict[str, Any]
    student: dict[str, Any] | None
    architecture: str
    centres: tuple[str, ...]
    folds: str
    inputs: dict[str, Any] | None  # digests of all that the run learned from; an export does not record them

    @classmethod
    def from_run(cls, run: RunDirectory) -> TrainingRecord:
        metadata, job_file = run.metadata, run.path / JOB_FILE
        inputs = None
        if metadata.kind == "run" and job_file.is_file():
            job = read_json(job_file)
            inputs = {key: job[key] for key in job if key not in ("command", "recipe", "seed", "folds")}
        fields = metadata.model_dump(include={"seed", "recipe", "student", "architecture", "centres", "folds"})
        return cls(**fields, inputs=inputs)

    def differs_only_in_seed(self, other: TrainingRecord) -> bool:
        if self.inputs is not None and other.inputs is not None and self.inputs != other.inputs:
            return False
        return self.seed != other.seed and self.describe_method() == other.describe_method()

    def describe_method(self) -> dict[str, Any]:
        return {
            "recipe": migrate_recipe(self.recipe) | {"name": None, "cache_gb": None},
            "student": self.student and migrate_recipe(self.student),
            "architecture": self.architecture,
            "centres": sorted(self.centres),
            "folds": self.folds,
        }


@dataclass(frozen=True)
class StoredResults:
    directory: Path
    summary: dict[str, Any]
    classes: Classes
    table: ResultsTable
    warnings: list[ResultWarning]
    training: TrainingRecord | None  # None for saved predictions, and for evaluations of format 1

    @property
    def name(self) -> str:
        """The name of the directory or, for a run's withheld frames, of the run."""
        directory = self.directory.resolve()
        return directory.name if (directory / JOB_FILE).is_file() else directory.parent.name

    @property
    def model_name(self) -> str:
        return self.summary.get("model_name", self.name)

    @property
    def seed(self) -> int | None:
        return self.training.seed if self.training else None

    def describe_method(self) -> str:
        """Return a key that is equal for the seeds of one method, and for one model on several test sets."""
        if self.training is None:
            return self.model_name
        return json.dumps([self.training.describe_method(), self.training.inputs], sort_keys=True)

    def read_centres(self) -> list[str]:
        """Return the centre of each row of `table`."""
        path = self.directory / "cases.csv"
        try:
            with path.open(encoding="utf-8", newline="") as stream:
                centres = [unescape_cell(row["centre"]) for row in csv.DictReader(stream)]
            if len(centres) != len(self.table):
                raise ValueError(f"it has {len(centres):,} rows, not {len(self.table):,}")
        except (OSError, KeyError, ValueError) as error:
            raise InputError(f"{path} cannot be read ({error}).\nRestore the file as it was written.") from error
        return centres

    @classmethod
    def read(cls, directory: Path) -> StoredResults:
        path = directory / "metrics.json"
        if not path.is_file():
            raise InputError(
                f"{directory} holds no scores.\nName the --out directory of `mucosa train` or `mucosa evaluate`."
            )
        summary = read_versioned_json(path)
        messages = summary["warnings"]
        kinds = map(_infer_warning_kind, messages) if summary["format"] == 1 else summary["warning_kinds"]
        run = RunDirectory(directory if (directory / JOB_FILE).is_file() else directory.parent)  # test/ has no job
        training = None
        if "training" in summary:
            training = validate_json(TrainingRecord, summary["training"], path)
        elif run.model_file.is_file():
            training = TrainingRecord.from_run(run)
        return cls(
            directory,
            summary,
            Classes(tuple(summary["classes"]), tuple(summary["normal"])),
            ResultsTable.read(directory),
            list(map(ResultWarning, messages, kinds)),
            training,
        )


def _infer_warning_kind(message: str) -> str:
    return next((kind for phrase, kind in _FORMAT_1_WARNING_KINDS.items() if phrase in message), "other")
