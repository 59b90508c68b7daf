"""Loads a recipe together with the encoder that it names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from mucosa.models.encoders.families import create_meta_model
from mucosa.models.encoders.spec import EncoderSpec
from mucosa.recipes.loader import load_recipe
from mucosa.recipes.schema import BaseRecipe
from mucosa.utils.io import PathLike


def load_recipe_and_encoder[R: BaseRecipe](
    schema: type[R], recipe: PathLike, sections: Sequence[str], overrides: Mapping[str, Any]
) -> tuple[R, EncoderSpec]:
    """Apply the recipe's subtables for the kind of encoder that it names. See `load_recipe` for the arguments."""
    base_recipe = load_recipe(schema, recipe, sections, overrides)
    encoder = EncoderSpec.resolve(base_recipe.encoder, base_recipe.pretrained)
    strides = {info["reduction"] for info in getattr(create_meta_model(encoder.architecture), "feature_info", ())}
    variant = f"patch{min(strides)}" if len(strides) == 1 else "hierarchical"
    return load_recipe(schema, recipe, sections, {**overrides, "encoder": base_recipe.encoder}, variant), encoder
