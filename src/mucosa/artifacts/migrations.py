"""The format version of stored files, and the migrations that bring older files up to it in memory.

Stored files are never rewritten. `tests/stored/` holds examples of each released version.
"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mucosa.errors import InputError
from mucosa.utils.io import read_json

FORMAT_VERSION = 2


def read_versioned_json(path: Path) -> dict[str, Any]:
    """Read a JSON file that has a `format` key, and refuse one from a later release."""
    content = read_json(path)
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise InputError(f"{path} was not written by Mucosa.\nName a directory that one of its commands made.")
    if content["format"] > FORMAT_VERSION:
        raise InputError(
            f"{path} has format {content['format']}, but this Mucosa reads up to {FORMAT_VERSION}.\nUpgrade to open it."
        )
    return content


def migrate_recipe(stored: Mapping[str, Any], *, is_pretraining: bool = False) -> dict[str, Any]:
    """Add the settings that were introduced after a recipe was stored.

    Each gets its schema default, which must therefore reproduce the behaviour from before the setting existed.
    """
    from pydantic_core import to_jsonable_python

    from mucosa.recipes.schema import PretrainRecipe, TrainRecipe

    fields = (PretrainRecipe if is_pretraining else TrainRecipe).model_fields
    defaults = {name: to_jsonable_python(field.default) for name, field in fields.items() if not field.is_required()}
    return defaults | dict(stored)


def migrate_model_metadata(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Bring the content of a `model.json` up to date."""
    metadata = dict(stored)
    for key in ("recipe", "student"):
        if isinstance(metadata.get(key), dict):
            metadata[key] = migrate_recipe(metadata[key])
    if metadata["format"] < 2 and isinstance(recipe := metadata.get("student") or metadata.get("recipe"), dict):
        metadata["output_type"] = {"dense": "map", "mask_rcnn": "instances"}.get(recipe.get("head", ""), "logits")
    return metadata | {"format": FORMAT_VERSION}


def migrate_manifest(manifest: Any) -> Any:
    """Bring the content of a `job.json` up to date."""
    if isinstance(manifest, dict) and isinstance(manifest.get("recipe"), dict):
        recipe = migrate_recipe(manifest["recipe"], is_pretraining=manifest.get("command") == "pretrain")
        return manifest | {"recipe": recipe}
    return manifest


def align_manifests(stored: Any, expected: dict[str, Any]) -> tuple[Any, Any]:
    """Return a stored `job.json` and a new one in the form in which equal jobs have equal content."""
    stored, expected = migrate_manifest(stored), migrate_manifest(expected)
    if isinstance(stored, dict) and "format" in expected:
        # Format 1 found fewer related frames. Where that changes what a member trains on, the folds' digest differs.
        if "format" not in stored and isinstance(stored.get("data"), dict):
            stored = stored | {"data": stored["data"] | {"groups": expected["data"]["groups"]}}
        stored = stored | {"format": expected["format"]}
    return stored, expected
