"""Pairing of per-image files, such as masks and XML files, with their images.

The files of one directory follow one naming rule. Of the rules below, the one that pairs the most images is used, and
of equal rules the strictest. An image is a candidate only if its directory corresponds to the file's.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from mucosa.data.io.file_index import IMAGE_SUFFIXES, DirectoryListing
from mucosa.data.naming import IMAGE_WORDS, MASK_WORDS, ROLE_WORDS, parse_split_name, remove_upload_prefix, split_words
from mucosa.utils.text import normalize_name

type Matches = dict[Path, list[Path]]  # the candidate images of each file; several mean that the file is ambiguous

_SEPARATORS = re.compile(r"[ _.()\[\]-]+")
_STEM_ROLE_WORDS = IMAGE_WORDS | MASK_WORDS
_NUMBERED_PART = re.compile(r"[0-9](?:.*[0-9])?")
_LEADING_ZEROS = re.compile(r"(?<![0-9])0+(?=[0-9])")


def get_stem(path: Path) -> str:
    """Return the normalized stem, also of a name with two extensions such as `a.jpg.json`."""
    return _get_name_stem(path.name)


@lru_cache(maxsize=2**16)
def _get_name_stem(name: str) -> str:
    stem, _, extension = normalize_name(name).rpartition(".")
    if not stem or extension.isdigit():  # a DICOM file may be named by its UID, without an extension
        return normalize_name(name)
    inner_stem, dot, suffix = stem.rpartition(".")
    return inner_stem if dot + suffix in IMAGE_SUFFIXES or suffix == "dcm" else stem


def split_stem(stem: str) -> list[str]:
    return [token for token in _SEPARATORS.split(stem) if token]


def _remove_role_words(stem: str) -> str:
    return " ".join(token for token in split_stem(stem) if token not in _STEM_ROLE_WORDS)


def _remove_channel_number(stem: str) -> str:
    return _remove_role_words(stem.removesuffix("_0000"))


def _remove_last_token(stem: str) -> str | None:
    return _remove_role_words(stem).rpartition(" ")[0] or None


def _remove_first_token(stem: str) -> str | None:
    first_token, _, remainder = _remove_role_words(stem).partition(" ")
    return remainder if remainder and first_token.isalpha() else None  # `video2_5` is not the mask of `5`


def _get_numbered_part(stem: str) -> str | None:
    match = _NUMBERED_PART.search(stem)
    return _LEADING_ZEROS.sub("", match[0]) if match else None


def _contains_other(stem: str, image_stem: str) -> bool:
    stem, image_stem = _LEADING_ZEROS.sub("", stem), _LEADING_ZEROS.sub("", image_stem)
    return stem in image_stem or image_stem in stem


@dataclass(frozen=True)
class _NamingRule:
    get_file_key: Callable[[str], str | None]
    get_image_key: Callable[[str], str | None]
    accepts_stems: Callable[[str, str], bool] | None = None
    min_file_fraction: float = 0  # of the files that the rule must pair
    is_bijective: bool = False  # the rule must pair every file and every image of the directories


_RULES = (
    _NamingRule(str, str),  # a.png: a.jpg
    _NamingRule(_remove_role_words, _remove_role_words),  # a_mask.png: a.jpg or a_image.jpg
    _NamingRule(_remove_role_words, _remove_channel_number),  # a.png: a_0000.png
    _NamingRule(remove_upload_prefix, str, None, 0.5),  # 0a1b2c3d-a.txt: a.jpg
    _NamingRule(_get_numbered_part, _get_numbered_part, _contains_other, 0.5),  # p1.tif: 1.tif
    _NamingRule(_remove_last_token, _remove_role_words, None, 0.5),  # a_polyp.png: a.jpg
    _NamingRule(_remove_first_token, _remove_role_words, None, 0.5),  # polyp_a.png: a.jpg
    _NamingRule(_get_numbered_part, _get_numbered_part, is_bijective=True),  # m1.png: f1.jpg
)


class ImageMatcher:
    """Finds the image of each per-image file, in time linear in the number of files."""

    def __init__(self, tree: DirectoryListing, images: Iterable[Path], *, any_directory: bool = False) -> None:
        """Index `images`. With `any_directory`, a file whose directory corresponds to none is matched against all."""
        self._tree, self._any_directory = tree, any_directory
        self._images = tree.group_by_directory(images)
        self._indices: dict[tuple[str, Callable[[str], str | None]], dict[str | None, list[Path]]] = {}
        self._by_word: dict[str | None, list[str]] = defaultdict(list)
        self._by_rarest_word: dict[str | None, list[str]] = defaultdict(list)
        self._by_sibling_key: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for directory in self._images:
            for word in (None, *set(_get_identifying_words(directory))):
                self._by_word[word].append(directory)
            for key in _get_sibling_keys(directory):
                self._by_sibling_key[key].append(directory)
        for directory in self._images:
            self._by_rarest_word[self._get_rarest_word(directory)].append(directory)

    def match_files(self, files: Iterable[Path]) -> Matches:
        """Match `files`, directory by directory. Files without a candidate are omitted."""
        matches: Matches = {}
        for directory, siblings in self._tree.group_by_directory(files).items():
            stems = {file: get_stem(file) for file in siblings}
            best_matches: Matches = {}
            # A farther directory is tried only for files that the nearer ones mostly fail to explain.
            for image_directories in self._rank_directories(directory):
                best_matches = self._apply_best_rule(stems, image_directories) | best_matches
                if len(best_matches) == len(siblings):
                    break
                is_twin = _get_identifying_words(image_directories[0]) == _get_identifying_words(directory)
                if is_twin and 2 * len(best_matches) >= len(siblings):
                    break
            matches |= {file: best_matches[file] for file in siblings if file in best_matches}  # in a stable order
        return matches

    def _get_rarest_word(self, directory: str) -> str | None:
        words = _get_identifying_words(directory)
        return min(words, key=lambda word: len(self._by_word.get(word, ())), default=None)

    def _rank_directories(self, directory: str) -> Iterator[list[str]]:
        """Yield the image directories that correspond to `directory`, in groups of equal distance, nearest first."""
        words = _get_identifying_words(directory)
        counts = Counter(words)
        candidates = list(self._by_word.get(self._get_rarest_word(directory), ()))
        for word in (None, *counts):
            candidates += self._by_rarest_word.get(word, ())
        distances: dict[str, tuple[int, bool, bool]] = {}
        for candidate in dict.fromkeys(candidates):
            # A mask in `seq1/` is not that of an image in `seq2/`: one directory's words must contain the other's.
            other_counts = Counter(other_words := _get_identifying_words(candidate))
            if counts <= other_counts or other_counts <= counts:
                distances[candidate] = abs(len(words) - len(other_words)), words != other_words, candidate != directory
        groups = defaultdict(list)
        for candidate, distance in distances.items():
            groups[distance].append(candidate)
        yield from (groups[distance] for distance in sorted(groups))
        siblings = (sibling for key in _get_sibling_keys(directory) for sibling in self._by_sibling_key.get(key, ()))
        others = self._images if self._any_directory and not distances else siblings
        if remaining := [other for other in dict.fromkeys(others) if other not in distances]:
            yield remaining

    def _apply_best_rule(self, stems: dict[Path, str], directories: Sequence[str]) -> Matches:
        best_matches: Matches = {}
        best_count = 0
        image_count = sum(len(self._images[directory]) for directory in directories)
        for rule in _RULES:
            matches = self._apply_rule(rule, stems, directories)
            count = len({images[0] for images in matches.values()})
            is_valid = len(matches) >= rule.min_file_fraction * len(stems)
            if rule.is_bijective:
                is_valid = count == len(stems) == image_count > 1
            # A rule that pairs no further image wins only if it pairs far more files, as for one mask per class.
            if is_valid and (count > best_count or (count == best_count and len(matches) > 2 * len(best_matches))):
                best_matches, best_count = matches, count
            if best_count == len(stems):
                break
        return best_matches

    def _apply_rule(self, rule: _NamingRule, stems: dict[Path, str], directories: Sequence[str]) -> Matches:
        files_by_key = defaultdict(list)
        for file, stem in stems.items():
            if (key := rule.get_file_key(stem)) is not None:
                files_by_key[key].append(file)
        matches: Matches = {}
        for directory in directories:
            index = self._get_index(directory, rule.get_image_key)
            for shared_key in index.keys() & files_by_key.keys():
                files, images = files_by_key[shared_key or ""], index[shared_key]
                if len(files) * len(images) > 10_000:  # the key identifies nothing
                    continue
                for file in files:
                    for image in images:
                        if rule.accepts_stems is None or rule.accepts_stems(stems[file], get_stem(image)):
                            matches.setdefault(file, []).append(image)
        return matches

    def _get_index(self, directory: str, get_key: Callable[[str], str | None]) -> dict[str | None, list[Path]]:
        if (directory, get_key) not in self._indices:
            index: dict[str | None, list[Path]] = {}
            for image in self._images[directory]:
                index.setdefault(get_key(get_stem(image)), []).append(image)
            self._indices[directory, get_key] = index
        return self._indices[directory, get_key]


@lru_cache(maxsize=2**16)
def _get_identifying_words(directory: str) -> tuple[str, ...]:
    """Return the words that `directory` shares with its twin: `c`, `1` for both `images_C1` and `masks_C1`."""
    parts = dict.fromkeys(split_words(part) for part in directory.split("/"))  # archives double a directory
    return tuple(word for words in parts for word in words if word not in ROLE_WORDS)


def _get_sibling_keys(directory: str) -> list[tuple[str, ...]]:
    """Return keys that two paths share if they differ in one component, but not in its numbers or split."""
    parts = list(dict.fromkeys(normalize_name(directory).split("/")))
    keys = []
    for index, part in enumerate(parts):
        wildcard = f"*{parse_split_name(part)} {re.findall('[0-9]+', part)}"
        # Below a directory such as `images`, names identify sequences, and must be equal.
        if all(ROLE_WORDS.isdisjoint(split_words(ancestor)) for ancestor in parts[:index]):
            keys.append((*parts[:index], wildcard, *parts[index + 1 :]))
    return keys
