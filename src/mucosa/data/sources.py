"""The images and videos below the paths that a user names, whatever their labels."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from mucosa.data.dataset import Frame
from mucosa.data.io.file_index import DirectoryListing
from mucosa.data.layouts.mask_detection import find_masks
from mucosa.errors import InputError
from mucosa.utils.hashing import compute_digest


def scan_directories(paths: Sequence[Path]) -> dict[str, DirectoryListing]:
    """List each path, keyed by its directory's name and as many parents as make the keys unique."""
    if not paths:
        raise InputError("No data was named.\nName a directory or a file.")
    trees = [DirectoryListing.scan(path) for path in paths]
    for path, tree in zip(paths, trees, strict=True):
        if not (tree.images or tree.videos):
            raise InputError(f"{path} holds no image or video.\nName a directory of frames, with any archive unpacked.")
    targets = [
        tree.annotation_file or (tree.files[0] if path.is_file() else tree.root)
        for path, tree in zip(paths, trees, strict=True)
    ]
    target_counts = Counter(targets)
    for target in targets:
        if target_counts[target] > 1 or any(parent in target_counts for parent in target.parents):
            raise InputError(f"{target} is named twice, or lies inside another of the paths.\nName it once.")
    names = make_unique_names([tree.root.parts for tree in trees]) or make_unique_names(
        [path.parts for path in targets]
    )
    if names is None:
        raise InputError("Two of the paths cannot be told apart by name.\nRename one.")
    return dict(zip(names, trees, strict=True))


def make_unique_names(paths: Sequence[Sequence[str]]) -> list[str] | None:
    """Name each path by the fewest trailing components that differ between all of them, or return None."""
    for depth in range(1, max(map(len, paths)) + 1):
        names = ["-".join(parts[-depth:]) for parts in paths]
        if len(set(names)) == len(names):
            return names
    return None


def list_sources(paths: Sequence[Path]) -> tuple[list[Frame], list[Frame]]:
    """Return the images, without the masks that pair with them, and the videos, with one entry per file."""
    trees = scan_directories(paths)
    has_one_root = len({tree.root for tree in trees.values()}) == 1
    single_file_names = Counter(tree.files[0].name for tree in trees.values() if len(tree.files) == 1)
    images, videos = [], []
    for name, tree in trees.items():
        pairing = find_masks(tree, tree.images)
        masks = {*pairing.matches, *pairing.orphans}
        has_unique_name = len(tree.files) == 1 and single_file_names[tree.files[0].name] == 1
        prefix = "" if has_one_root or has_unique_name else f"{name}/"
        images += [Frame(prefix + tree.get_relative_name(path), path) for path in tree.images if path not in masks]
        videos += [Frame(prefix + tree.get_relative_name(path), path) for path in tree.videos]
    return images, videos


def compute_sources_identity(sources: Sequence[Frame]) -> dict[str, object]:
    """Return a digest of the files' names, sizes and middle bytes, which avoids reading hours of video."""

    def compute_signature(frame: Frame) -> bytes:
        with suppress(OSError), frame.path.open("rb") as stream:
            size = frame.path.stat().st_size
            stream.seek(size // 2)
            return f"{frame.id} {size} {compute_digest(stream.read(4096))}".encode()
        return frame.id.encode()

    return {"files": len(sources), "digest": compute_digest(b"".join(map(compute_signature, sources)))}
