"""Rebuilds the networks of a stored run."""

from __future__ import annotations

from collections.abc import Sequence

from mucosa.artifacts.run_directory import RunDirectory
from mucosa.errors import InputError
from mucosa.models.base import MemberModel
from mucosa.models.builder import EnsembleBuilder, ModelSpec, UserModule
from mucosa.models.checkpoint import load_weights
from mucosa.models.encoders.spec import EncoderSpec
from mucosa.models.registry import create_builder
from mucosa.models.trunk import Trunk
from mucosa.recipes.schema import TrainRecipe
from mucosa.utils.validation import validate_json


def load_members(run: RunDirectory, builder: EnsembleBuilder, indices: Sequence[int]) -> dict[int, MemberModel]:
    members = {index: builder.build_member([0]) for index in indices}
    for index, member in members.items():
        load_weights(member, run.get_weights_file(index))
    return members


def load_ensemble(
    run: RunDirectory, indices: Sequence[int] | None = None, module: UserModule | None = None
) -> tuple[Trunk, dict[int, MemberModel]]:
    """Return a finished run's trunk and members, by default all that prediction uses, in fp32 on the CPU."""
    metadata = run.metadata
    # The stored weights replace the initial ones, whose file may be gone.
    recipe = validate_json(TrainRecipe, metadata.recipe | {"detector_weights": None}, run.model_file)
    if module is not None and recipe.head != "module":
        raise InputError(f"{run.path} was trained on {recipe.encoder}, not on a module.\nLeave out module=.")
    encoder = EncoderSpec(metadata.architecture, pixel_statistics=metadata.pixel_statistics)
    builder = create_builder(ModelSpec(encoder, recipe, metadata.task, len(metadata.classes.names), module=module))
    load_weights(builder.trunk, run.trunk_file)
    return builder.trunk, load_members(run, builder, indices or range(len(metadata.members)))
