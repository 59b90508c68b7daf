"""`job.json`, which ties an output directory to one job."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mucosa.artifacts.migrations import align_manifests, migrate_manifest
from mucosa.errors import InputError
from mucosa.utils.io import TEMPORARY_PREFIX, read_json, write_json

JOB_FILE = "job.json"
RUNTIME_SETTINGS = {"name", "cache_gb"}  # they do not affect the result, so the manifest omits them
_MAX_LISTED_DIFFERENCES = 5


def claim_output_directory(output_directory: Path, manifest: Mapping[str, object]) -> None:
    """Reserve `output_directory` if it is new, empty, or holds the same job. Otherwise raise, naming the difference.

    Args:
        manifest: The command and every input that determines its result, as JSON values. Digests replace paths.
    """
    expected = json.loads(json.dumps(manifest))
    try:
        # List the directory only once, since several processes may claim it at the same moment.
        names = {entry.name for entry in output_directory.iterdir()} if output_directory.exists() else set()
        if JOB_FILE not in names:
            if any(not name.startswith((TEMPORARY_PREFIX, ".DS_Store")) for name in names):
                raise InputError(
                    f"{output_directory} already holds other files.\nChoose a new or empty directory for --out."
                )
            write_json(output_directory / JOB_FILE, expected)
    except OSError as error:
        raise InputError(
            f"{output_directory} cannot be written to ({error.strerror}).\nChoose another directory for --out."
        ) from error
    stored = read_json(output_directory / JOB_FILE)
    if differences := list(_describe_differences(*align_manifests(stored, expected))):
        raise InputError(
            f"{output_directory} holds another job ({'; '.join(differences[:_MAX_LISTED_DIFFERENCES])}).\n"
            "Choose another --out, or delete this one."
        )


def get_resume_settings(output_directory: Path, command: str) -> dict[str, Any]:
    """Return the settings that were introduced after the job in `output_directory` began, with their earlier values.

    They override the recipe, so that the same command still resumes a job after a built-in recipe has gained a setting.
    """
    manifest_file = output_directory / JOB_FILE
    stored = read_json(manifest_file) if manifest_file.is_file() else None
    if not (isinstance(stored, dict) and stored.get("command") == command and isinstance(stored.get("recipe"), dict)):
        return {}
    settings = migrate_manifest(stored)["recipe"]
    return {name: settings[name] for name in settings.keys() - stored["recipe"].keys() - RUNTIME_SETTINGS}


def _describe_differences(stored: object, expected: object, key: str = "") -> Iterator[str]:
    """Yield a phrase for each differing value. An absent key equals `None`, so optional keys can be added."""
    if isinstance(stored, dict) and isinstance(expected, dict):
        names = expected | stored if stored.get("command") == expected.get("command") else ["command"]
        for name in names:
            yield from _describe_differences(stored.get(name), expected.get(name), f"{key}.{name}" if key else name)
    elif stored != expected:
        yield f"{key} was {stored!r} and is now {expected!r}"
