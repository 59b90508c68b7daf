"""What a training job will do. It is complete and checked before anything is trained or written."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from mucosa.artifacts.job_manifest import RUNTIME_SETTINGS
from mucosa.artifacts.migrations import FORMAT_VERSION
from mucosa.artifacts.model_metadata import ModelMetadata, Preprocessing, get_library_versions
from mucosa.data.dataset import Frame, FrameSet
from mucosa.data.provenance import TrainingProvenance
from mucosa.data.splits import Split
from mucosa.models.builder import EnsembleBuilder
from mucosa.recipes.schema import TrainRecipe
from mucosa.training.members import MemberRole, MemberSpec
from mucosa.utils.hashing import compute_digest


def make_preprocessing(recipe: TrainRecipe, *, is_training: bool) -> Preprocessing:
    remove_insets = recipe.remove_insets == "always" or (is_training and recipe.remove_insets == "training")
    return Preprocessing(
        size=recipe.size, max_size=recipe.max_size, crop_to_view=recipe.crop_to_view, remove_insets=remove_insets
    )


@dataclass(frozen=True)
class TrainingPlan:
    data: FrameSet
    label_classes: Mapping[str, str]  # each original label -> its class
    split: Split
    members: Sequence[MemberSpec]
    builder: EnsembleBuilder

    @property
    def recipe(self) -> TrainRecipe:
        return self.builder.spec.recipe

    @property
    def seed(self) -> int:
        return self.builder.spec.seed

    @property
    def initial_provenance(self) -> TrainingProvenance:
        """The frames that shaped the initial weights."""
        return self.builder.spec.encoder.provenance

    @cached_property
    def seen_frames(self) -> list[Frame]:
        """The frames whose labels shape the model: its weights, its checkpoints or its calibration."""
        indices = np.concatenate([part for fold in self.split.folds for part in (fold.train, fold.left_out)])
        return [self.data.frames[index] for index in np.unique(indices)]

    @cached_property
    def metadata(self) -> ModelMetadata:
        spec = self.builder.spec
        return ModelMetadata(
            task=spec.task,
            output_type=self.builder.output_type,
            classes=self.data.classes,
            labels=dict(self.label_classes),
            members=tuple(member.name for member in self.members if member.role is MemberRole.ENSEMBLE),
            fold_members=tuple(member.name for member in self.members if member.role is MemberRole.CROSS_VALIDATION),
            folds=self.split.strategy,
            centres=tuple(dict.fromkeys(frame.centre or "" for frame in self.seen_frames)),
            preprocessing=make_preprocessing(self.recipe, is_training=False),
            vote=self.recipe.vote,
            iou=self.recipe.iou,
            recipe=self.recipe.model_dump(mode="json") | {"encoder": spec.encoder.name},
            architecture=spec.encoder.architecture,
            pixel_statistics=spec.encoder.pixel_statistics,
            seed=self.seed,
            versions=get_library_versions(),
        )

    def select_members(self, only_fold: str | int | None) -> list[int]:
        """Return the indices of the members that a command trains, once those that they start from are done."""
        if only_fold is None:
            return list(range(len(self.members)))
        final_indices = [index for index, member in enumerate(self.members) if member.initial_members]
        return [len(final_indices) + self.split.find_fold_index(str(only_fold)), *final_indices]

    def build_manifest(self) -> dict[str, Any]:
        """Return the content of `job.json`: every input that determines the result."""
        folds = [(fold.name, fold.train.tolist(), fold.left_out.tolist()) for fold in self.split.folds]
        recipe = self.recipe.model_dump(mode="json", exclude=RUNTIME_SETTINGS)
        return {
            "format": FORMAT_VERSION,
            "command": "train",
            "recipe": recipe | {"encoder": self.builder.compute_identity()},
            "seed": self.seed,
            "data": self.data.compute_identity(),
            "folds": {"strategy": self.split.strategy, "digest": compute_digest(repr(folds).encode())},
        }
