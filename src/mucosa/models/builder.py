"""The interface that builds an ensemble: one shared trunk, and any number of members on it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from torch import Tensor, nn

from mucosa.artifacts.model_metadata import OutputType
from mucosa.models.base import MemberModel, Outputs
from mucosa.models.checkpoint import fork_seeded_rng
from mucosa.models.encoders.spec import EncoderSpec
from mucosa.models.trial import run_trial
from mucosa.models.trunk import Trunk
from mucosa.recipes.schema import TrainRecipe
from mucosa.structures.findings import Task

type UserModule = nn.Module | Callable[[], nn.Module]


@dataclass(frozen=True)
class ModelSpec:
    encoder: EncoderSpec
    recipe: TrainRecipe
    task: Task
    class_count: int
    seed: int = 0
    module: UserModule | None = None  # only for head="module"


class EnsembleBuilder(ABC):
    """Subclasses set `trunk` and `output_type`, and are listed in `registry.BUILDERS`."""

    keeps_aspect_ratio: ClassVar[bool] = False  # whether the members take frames of any shape, as `max_size` needs
    trunk: Trunk
    output_type: OutputType

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec

    def build_member(self, seed: Sequence[int]) -> MemberModel:
        """Return a member whose new weights depend only on `seed`."""
        with fork_seeded_rng(seed):
            return self.create_member()

    @abstractmethod
    def create_member(self) -> MemberModel:
        """Return a new member, drawing its new weights from the global generator."""

    def check_trainable(self) -> None:
        """Raise unless a member runs at the recipe's training and prediction sizes."""
        recipe, member = self.spec.recipe, self.build_member([self.spec.seed])
        self.trunk.eval()

        def forward(pixels: Tensor, is_training: bool) -> Outputs:
            return self.run_trial_pass(member.train(is_training), pixels)

        # On a shared trunk, a member may get a single row of a batch.
        row_count = 1 if len(self.trunk.stages) else min(2, recipe.batch)
        shapes = {f"size={recipe.size}": (row_count, recipe.size, recipe.size)}
        if recipe.augment == "strong" and recipe.train_size and recipe.train_size < recipe.size:
            shapes = {f"train_size={recipe.train_size}": (row_count, recipe.train_size, recipe.train_size)}
            shapes[f"size={recipe.size}"] = (1, recipe.size, recipe.size)
        if recipe.max_size:
            shapes[f"max_size={recipe.max_size}"] = (1, recipe.size // 2, recipe.size)
        for position, (setting, shape) in enumerate(shapes.items()):
            subject = f'{self.spec.encoder.name} with head="{recipe.head}" cannot run at {setting}'
            run_trial(partial(forward, is_training=position == 0), shape, subject, self.get_size_remedy())

    def run_trial_pass(self, member: MemberModel, pixels: Tensor) -> Outputs:
        return member(self.trunk(pixels))

    def get_size_remedy(self) -> str:
        return (
            f"Use --set size={self.spec.encoder.native_size} --set train_size=none --set max_size=none for its "
            "native size, or choose another encoder."
        )

    def compute_identity(self) -> str:
        """Return a string that changes if the initial weights do."""
        return self.spec.encoder.compute_identity()
