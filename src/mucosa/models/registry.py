"""The model that each value of the recipe's `head` stands for."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from mucosa.errors import InputError
from mucosa.models.builder import EnsembleBuilder, ModelSpec, UserModule
from mucosa.models.encoder_decoder import EncoderDecoderBuilder
from mucosa.models.encoders.recipe import load_recipe_and_encoder
from mucosa.models.encoders.spec import EncoderSpec
from mucosa.models.user_module import UserModuleBuilder, load_module_recipe
from mucosa.recipes.schema import TrainRecipe
from mucosa.structures.findings import Task
from mucosa.utils.io import PathLike


class BuilderEntry(NamedTuple):
    tasks: tuple[Task, ...]
    create: Callable[[ModelSpec], EnsembleBuilder]


def _create_mask_rcnn_builder(spec: ModelSpec) -> EnsembleBuilder:
    from mucosa.models.mask_rcnn import MaskRcnnBuilder

    return MaskRcnnBuilder(spec)


BUILDERS = {
    "attention": BuilderEntry(("classify",), EncoderDecoderBuilder),
    "linear": BuilderEntry(("classify",), EncoderDecoderBuilder),
    "dense": BuilderEntry(("localise",), EncoderDecoderBuilder),
    "mask_rcnn": BuilderEntry(("localise",), _create_mask_rcnn_builder),
    "module": BuilderEntry(("classify", "localise"), UserModuleBuilder),
}


def create_builder(spec: ModelSpec) -> EnsembleBuilder:
    """Return the builder for `spec.recipe.head`."""
    recipe = spec.recipe
    if spec.task not in BUILDERS[recipe.head].tasks:
        heads = " or ".join(name for name, entry in BUILDERS.items() if spec.task in entry.tasks and name != "module")
        raise InputError(f'head="{recipe.head}" cannot {spec.task}.\nSet head to {heads}.')
    builder = BUILDERS[recipe.head].create(spec)
    if recipe.max_size and not builder.keeps_aspect_ratio:
        raise InputError(
            f'max_size={recipe.max_size} requires head="mask_rcnn", got head="{recipe.head}".\n'
            "Remove max_size or set head=mask_rcnn."
        )
    return builder


def load_training_recipe(
    recipe: PathLike, sections: Sequence[str], overrides: Mapping[str, Any], module: UserModule | None = None
) -> tuple[TrainRecipe, EncoderSpec]:
    """Load a recipe and resolve its encoder, which a user's `module` replaces. See `load_recipe`."""
    if module is not None:
        return load_module_recipe(recipe, sections, overrides, module)
    return load_recipe_and_encoder(TrainRecipe, recipe, sections, overrides)


def create_training_builder(spec: ModelSpec) -> EnsembleBuilder:
    """Return the builder for a new job, or raise if its model cannot train. Nothing has been written yet."""
    builder = create_builder(spec)
    builder.check_trainable()
    return builder
