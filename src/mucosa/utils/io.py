"""Atomic file writes, lock files, and JSON and CSV input and output."""

from __future__ import annotations

import csv
import json
import os
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from mucosa.errors import InputError
from mucosa.utils import limits

type PathLike = str | os.PathLike[str]

TEMPORARY_PREFIX = ".partial-"
_FORMULA_PATTERN = re.compile(r"'*[=+\-@\t\r]")


def to_path(path: PathLike) -> Path:
    return Path(path).expanduser()


def to_paths(paths: PathLike | Iterable[PathLike]) -> list[Path]:
    """Convert one path, or an iterable of paths, to a list."""
    return [to_path(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]


@contextmanager
def acquire_locks(lock_files: Iterable[Path], resource_name: str) -> Iterator[None]:
    """Hold `lock_files`, or raise at once if another process does. The OS releases them however the process ends."""
    from filelock import FileLock, Timeout

    with ExitStack() as stack:
        try:
            for lock_file in lock_files:
                stack.enter_context(FileLock(lock_file, timeout=0))
        except Timeout as error:
            raise InputError(f"Another command is writing {resource_name}.\nWait for it, or stop it.") from error
        yield


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, and rename it to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{TEMPORARY_PREFIX}{os.getpid()}-{threading.get_native_id()}-{path.name}")
    try:
        # A new file gets the mode that the umask allows. Some writers replace the file with one of mode 0600.
        temporary_path.touch()
        mode = temporary_path.stat().st_mode
        yield temporary_path
        if temporary_path.stat().st_mode != mode:
            temporary_path.chmod(mode)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, content: object, *, indent: int | None = 2) -> None:
    write_text(path, json.dumps(content, indent=indent, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    if path.is_file():
        limits.check_file_size(path, limits.MAX_JSON_BYTES)
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} cannot be read as JSON ({error}).\nRestore the file, or export it again.") from error


def escape_cell(cell: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA_PATTERN.match(cell) else cell


def unescape_cell(cell: str) -> str:
    """Invert `escape_cell`."""
    return cell[1:] if cell.startswith("'") and _FORMULA_PATTERN.match(cell) else cell


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    with (
        atomic_write(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as stream,
    ):
        writer = csv.writer(stream)
        writer.writerow(map(escape_cell, header))
        writer.writerows(map(escape_cell, row) for row in rows)
