"""Validation of parsed JSON against a schema."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from mucosa.errors import InputError


def validate_json[T](schema: type[T], content: object, path: Path) -> T:
    """Validate `content`, parsed from `path`, or raise an InputError that names the first invalid location."""
    try:
        return _get_adapter(schema).validate_python(content)  # type: ignore[arg-type]
    except ValidationError as error:
        first_error = error.errors()[0]
        location = ".".join(map(str, first_error["loc"][:3]))
        raise InputError(
            f"{path} is malformed at {location}: {first_error['msg']}.\nCorrect it, or export it again."
        ) from error


@cache
def _get_adapter(schema: type) -> TypeAdapter[Any]:
    return TypeAdapter(schema)
