"""A run or export on disk: JSON and safetensors in one movable directory. `docs/formats.md` describes each file."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from mucosa.artifacts.job_lifecycle import CACHE_DIRECTORY
from mucosa.artifacts.job_manifest import JOB_FILE
from mucosa.artifacts.migrations import migrate_model_metadata, read_versioned_json
from mucosa.artifacts.model_metadata import ModelMetadata
from mucosa.errors import InputError
from mucosa.utils.hashing import compute_digest
from mucosa.utils.io import read_json, write_json
from mucosa.utils.validation import validate_json


class StoredFolds(NamedTuple):
    fold_by_digest: dict[str, str]  # empty for a frame that was excluded as a relative of a test frame
    strategy: str


@dataclass(frozen=True)
class RunDirectory:
    path: Path

    @property
    def model_file(self) -> Path:
        """Written last, so that an unfinished run cannot be loaded."""
        return self.path / "model.json"

    @property
    def trunk_file(self) -> Path:
        return self.path / "trunk.safetensors"

    @property
    def graph_file(self) -> Path:
        return self.path / "model.onnx"

    @property
    def folds_file(self) -> Path:
        return self.path / "folds.json"

    @property
    def cache_directory(self) -> Path:
        return self.path / CACHE_DIRECTORY

    def get_member_directory(self, index: int) -> Path:
        # Numbered, because a member's name is the user's text and may not be a valid file name.
        return self.path / "members" / str(index + 1)

    def get_weights_file(self, index: int) -> Path:
        return self.get_member_directory(index) / "weights.safetensors"

    def get_done_file(self, index: int) -> Path:
        """Written after the member's weights."""
        return self.get_member_directory(index) / "done.json"

    @property
    def is_run(self) -> bool:
        """Whether the directory is a run or export, finished or not, rather than another tool's predictions."""
        return self.model_file.is_file() or is_unfinished(self.path)

    def compute_identity(self) -> str:
        return compute_digest(self.model_file.read_bytes() + (self.path / "seen.safetensors").read_bytes())

    @cached_property
    def metadata(self) -> ModelMetadata:
        if not self.model_file.is_file():
            if (self.path / "encoder.json").is_file():
                raise InputError(f"{self.path} is an encoder, which has no head.\nPass it to train --encoder.")
            if is_unfinished(self.path):
                raise InputError(f"{self.path} is unfinished.\nRun the command that began it again, to continue.")
            raise InputError(f"{self.path} is not a trained model.\nName the --out directory of `mucosa train`.")
        content = migrate_model_metadata(read_versioned_json(self.model_file))
        return validate_json(ModelMetadata, content, self.model_file)

    def write_metadata(self, metadata: ModelMetadata) -> None:
        """Write `model.json`, which marks the run as finished."""
        write_json(self.model_file, metadata.model_dump(mode="json"))

    def read_folds(self) -> StoredFolds:
        if not self.folds_file.is_file():
            raise InputError(
                f"--folds {self.path} is not a run.\nChoose centre, given, group, none, or a run's directory."
            )
        content = read_versioned_json(self.folds_file)
        test_rows = [row for row in content["frames"] if row["fold"] == "test"]
        test_groups = {row["group"] for row in test_rows}
        folds = {row["digest"]: "" if row["group"] in test_groups else row["fold"] for row in content["frames"]}
        return StoredFolds(folds | {row["digest"]: "test" for row in test_rows}, content["strategy"])


def is_unfinished(path: Path) -> bool:
    manifest_file = path / JOB_FILE
    return manifest_file.is_file() and read_json(manifest_file).get("command") in ("train", "pretrain", "export")
