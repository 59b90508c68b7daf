"""Finding the predictions for each of several test sets in a `results/<set>/` tree."""

from __future__ import annotations

import re
from pathlib import Path

from mucosa.artifacts.job_manifest import JOB_FILE
from mucosa.data.dataset import FrameSet
from mucosa.data.io.file_index import TABLE_SUFFIXES
from mucosa.errors import InputError
from mucosa.utils.text import normalize_name


def list_entries(directory: Path) -> list[Path]:
    """Return the entries of `directory`, without hidden files and the leftovers of archivers and editors."""
    return [entry for entry in sorted(directory.iterdir()) if not entry.name.startswith((".", "~$", "__MACOSX"))]


def find_paths_by_centre(path: Path, data: FrameSet) -> dict[str, Path]:
    """Return the directory or file in `path` that is named after each centre of `data`, where there is one."""
    if not path.is_dir() or (path / JOB_FILE).is_file():
        return {}
    entries = list_entries(path)
    words_by_entry = {
        entry: _split_set_name(entry.name if entry.is_dir() else entry.stem)
        for entry in entries
        if entry.is_dir() or entry.suffix.lower() in {".json", *TABLE_SUFFIXES}
    }
    words_by_centre = {centre: _split_set_name(centre) for centre in {frame.centre for frame in data.frames} if centre}
    paths = {}
    for centre, centre_words in sorted(words_by_centre.items()):
        matches = [entry for entry, words in words_by_entry.items() if words == centre_words]
        # Authors abbreviate, as in ETIS for ETIS-LaribPolypDB and Kvasir for Kvasir-SEG.
        matches = matches or [
            entry
            for entry, words in words_by_entry.items()
            if entry.is_dir()
            and [centre] == [name for name, other in words_by_centre.items() if _is_prefix(words, other)]
        ]
        if matches := [entry for entry in matches if entry.is_dir()] or matches:
            if len(matches) > 1:
                raise InputError(f"Both {matches[0]} and {matches[1]} are named after the set {centre}.\nKeep one.")
            paths[centre] = matches[0]
    if not paths and len(entries) == 1 and not entries[0].is_symlink():  # results/<model>/<set>/
        return find_paths_by_centre(entries[0], data)
    return paths


def _split_set_name(name: str) -> list[str]:
    words = re.findall(r"[^\W\d_]+|\d+", normalize_name(name))
    return words[:-1] if len(words) > 1 and words[-1] in ("pred", "preds", "predictions", "results") else words


def _is_prefix(first: list[str], second: list[str]) -> bool:
    """Return whether either list of words begins with the other."""
    return bool(first and second) and all(a == b for a, b in zip(first, second, strict=False))
