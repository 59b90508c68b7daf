"""From a recipe's name or file, and the user's overrides, to validated settings."""

from __future__ import annotations

import tomllib
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from mucosa.errors import InputError
from mucosa.recipes.schema import BaseRecipe
from mucosa.utils import limits
from mucosa.utils.io import PathLike

_BUILT_IN_DIRECTORY = Path(__file__).parent
_BUDGET_KEYS = ("epochs", "steps", "minutes")
_VARIANTS = {"hierarchical", "patch16", "module"}
_SECTIONS = {"train", "classify", "localise", "pretrain", "byol", "moco", "barlow", "distil", *_VARIANTS}


def load_recipe[R: BaseRecipe](
    schema: type[R],
    recipe: PathLike,
    sections: Sequence[str],
    overrides: Mapping[str, Any],
    variant: str | None = None,
) -> R:
    """Merge a recipe's nested tables from the outermost in, then their `variant` subtables, then `overrides`.

    Args:
        sections: The path to the innermost table, such as `("train", "classify")`.
        variant: The kind of network, such as `"hierarchical"`.
    """
    path = find_recipe_file(recipe)
    limits.check_file_size(path, 2**20)
    try:
        tables = [tomllib.loads(path.read_text(encoding="utf-8-sig"))]
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML ({error}).\nCorrect that line.") from error
    for section in sections:
        tables.append(_get_subtable(tables[-1], section, path))
    if variant:
        tables += [_get_subtable(table, variant, path) for table in tables]
    settings: dict[str, Any] = {"name": path.stem}
    for table in tables:
        _merge_settings(settings, {key: value for key, value in table.items() if key not in _SECTIONS})
    _merge_settings(settings, overrides)
    try:
        return schema(**settings)
    except ValidationError as error:
        messages = [_describe_error(details, list(schema.model_fields)) for details in error.errors()]
        raise InputError("\n".join([f"The recipe {path.stem} is not valid.", *messages])) from error


def collect_overrides(
    settings: Mapping[str, Any] | None, encoder: PathLike | None, minutes: float | None, seed: int
) -> dict[str, Any]:
    """Return `settings` with the options that `pretrain` and `train` share."""
    if seed < 0:
        raise InputError(f"--seed {seed} is negative.\nGive a whole number from 0 up.")
    options = {"encoder": None if encoder is None else str(encoder), "minutes": minutes}
    return dict(settings or {}) | {key: value for key, value in options.items() if value is not None}


def find_recipe_file(recipe: PathLike) -> Path:
    built_in = {path.stem: path for path in _BUILT_IN_DIRECTORY.glob("*.toml")}
    path = built_in.get(str(recipe), Path(recipe))
    if not path.is_file():
        raise InputError(f"There is no recipe {recipe}.\nChoose {', '.join(sorted(built_in))}, or name a TOML file.")
    return path


def parse_settings(assignments: Sequence[str]) -> dict[str, Any]:
    """Read `key=value` pairs. A value is TOML, `none`, or plain text."""
    settings = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise InputError(f"--set {assignment} gives no value.\nWrite it as key=value.")
        try:
            settings[key] = tomllib.loads(f"value = {text}")["value"]
        except (ValueError, RecursionError):
            settings[key] = None if text.casefold() == "none" and key != "augment" else text
    return settings


def _get_subtable(table: Mapping[str, Any], name: str, path: Path) -> dict[str, Any]:
    subtable = table.get(name, {})
    if not isinstance(subtable, dict):
        raise InputError(f"In {path}, {name} is a value.\nWrite it as a table, [{name}].")
    return subtable


def _merge_settings(settings: dict[str, Any], overrides: Mapping[str, Any]) -> None:
    # A budget replaces the previous one: minutes=90 does not mean "90 minutes or 30 epochs".
    if any(overrides.get(key) is not None for key in _BUDGET_KEYS):
        settings.update(dict.fromkeys(_BUDGET_KEYS))
    settings.update(overrides)


def _describe_error(details: Mapping[str, Any], known_keys: list[str]) -> str:
    key = str(details["loc"][0]) if details["loc"] else "budget"
    if details["type"] == "extra_forbidden":
        suggestion = "".join(f" Try {match}." for match in get_close_matches(key, known_keys, 1))
        return f"{key}: there is no such setting.{suggestion}"
    return f"{key}: {details['msg']}."
