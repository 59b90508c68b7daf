"""Separation of a tree's images into frames and masks, by their pixels and their names."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
import PIL.Image

from mucosa.data.io.file_index import DirectoryListing
from mucosa.data.io.images import open_image
from mucosa.data.layouts.pairing import ImageMatcher, Matches, get_stem, split_stem
from mucosa.data.naming import AUXILIARY_WORDS, IMAGE_WORDS, MASK_WORDS, split_words
from mucosa.errors import InputError

type Appearance = Literal["colour_photo", "grey_photo", "mask", "blank"]

_SAMPLE_COUNT = 5
_SAMPLE_SIDE = 64
_MIN_UNPAIRED_COUNT = 3  # fewer unpaired files with no mask word in their path may be dark frames
_ROLE_WORDS = IMAGE_WORDS | MASK_WORDS | AUXILIARY_WORDS
_CLASS_WORDS = {"lumen", "specular", "object", "objects"}  # photographs under these names are frames of a class
_BOUNDARY = re.compile(r"(?<=[^ _.-])(?=[ _.-])|(?<=[0-9])(?=[a-z])")
_PREFIX = re.compile(r"[a-z]+[ _.-]*")


@dataclass
class MaskPairing:
    """The images of a tree that are not frames."""

    matches: Matches = field(default_factory=dict)  # mask-like images, with their candidate frames
    orphans: list[Path] = field(default_factory=list)  # without a frame, though other masks of their kind have one
    unexplained: list[Path] = field(default_factory=list)  # mask-like, and no naming rule pairs them with frames
    previews: list[Path] = field(default_factory=list)  # frames with the annotation drawn on them, and the like

    @property
    def files(self) -> set[Path]:
        return {*self.matches, *self.orphans, *self.unexplained, *self.previews}


@dataclass(frozen=True)
class _ImageGroup:
    """Images of one directory with the same extension and affix, which are all frames or all masks."""

    files: list[Path]
    has_mask_name: bool
    has_auxiliary_name: bool
    has_preview_name: bool
    appearance: Appearance


def find_masks(
    tree: DirectoryListing,
    images: Sequence[Path],
    mask_directories: Sequence[Path] = (),
    *,
    any_directory: bool = False,
) -> MaskPairing:
    """Find the mask-like `images` and pair them with the others. All below `mask_directories` are masks."""
    groups = list(_group_images(tree, images, mask_directories))
    has_photos = any(group.appearance.endswith("photo") for group in groups)
    candidates: list[_ImageGroup] = []
    possible_previews: list[_ImageGroup] = []
    frames: list[_ImageGroup] = []
    for group in groups:
        if group.appearance == "colour_photo":
            (possible_previews if group.has_mask_name or group.has_preview_name else frames).append(group)
        elif group.has_mask_name or (has_photos and (group.has_auxiliary_name or group.appearance != "grey_photo")):
            candidates.append(group)
        else:
            frames.append(group)

    pairing = MaskPairing()
    frame_files = [file for group in frames for file in group.files]
    matcher = ImageMatcher(tree, frame_files)
    for group in possible_previews:
        is_preview = 2 * len(matcher.match_files(group.files)) > len(group.files)
        (pairing.previews if is_preview else frame_files).extend(group.files)
    if possible_previews or any_directory:
        matcher = ImageMatcher(tree, frame_files, any_directory=any_directory)
    for group in candidates:
        matches = matcher.match_files(group.files)
        if not group.has_mask_name and group.appearance != "mask" and len(matches) < len(group.files):
            continue  # blank or grey frames
        if matches:
            pairing.matches |= matches
            pairing.orphans += [file for file in group.files if file not in matches]
            continue
        is_mask_by_pixels = group.appearance == "mask" and len(group.files) >= _MIN_UNPAIRED_COUNT
        if is_mask_by_pixels or (group.has_mask_name and frame_files):
            pairing.unexplained += group.files
    return pairing


def _group_images(
    tree: DirectoryListing, images: Sequence[Path], mask_directories: Sequence[Path]
) -> Iterator[_ImageGroup]:
    groups: dict[tuple[str, str, str], list[Path]] = defaultdict(list)
    for directory, files in tree.group_by_directory(images).items():
        stems = {file: get_stem(file) for file in files}
        known_stems = set(stems.values())
        for file, stem in stems.items():
            if file in tree.dicom_kinds:  # its name may be a UID, whose last number is not an extension
                groups[directory, "", ""].append(file)
            else:
                groups[directory, _get_affix(stem, known_stems), file.suffix.lower()].append(file)
    for (directory, affix, _), files in groups.items():
        if any(files[0].is_relative_to(mask_directory) for mask_directory in mask_directories):
            yield _ImageGroup(files, True, False, False, "mask")
            continue
        # The innermost role decides: `masks_v2/images/` holds frames, and `images/a_mask.png` is a mask.
        roles = (set(split_words(part)) & _ROLE_WORDS for part in (affix, *reversed(directory.split("/"))))
        words = next(filter(None, roles), set[str]())
        is_single_group = len(groups) == 1 and words.isdisjoint(MASK_WORDS)
        yield _ImageGroup(
            files,
            has_mask_name=bool(words & MASK_WORDS) and (words.isdisjoint(IMAGE_WORDS) or "mask" in split_words(affix)),
            has_auxiliary_name=bool(words & AUXILIARY_WORDS),
            has_preview_name=bool(words & AUXILIARY_WORDS - _CLASS_WORDS),
            appearance="colour_photo" if is_single_group else _classify_group(files),
        )


def _get_affix(stem: str, known_stems: set[str]) -> str:
    """Return the role words of `stem`, or the letters that it adds to another stem of its directory."""
    for boundary in reversed(list(_BOUNDARY.finditer(stem))):
        suffix = stem[boundary.start() :]
        if stem[: boundary.start()] in known_stems and any(map(str.isalpha, suffix)):
            return re.sub("[0-9]+", "", suffix)
    prefix = _PREFIX.match(stem)
    if prefix and stem[prefix.end() :] in known_stems:
        return prefix[0]
    tokens = (token.rstrip("0123456789") for token in split_stem(stem))
    return " ".join(token for token in tokens if token in _ROLE_WORDS)


def _classify_group(files: Sequence[Path]) -> Appearance:
    """Classify evenly spaced samples. One photograph shows that the group does not consist of masks."""
    group_appearance: Appearance = "blank"
    for index in np.unique(np.linspace(0, len(files) - 1, _SAMPLE_COUNT).astype(int)):
        appearance = classify_image(files[index])
        if appearance.endswith("photo"):
            return appearance
        if appearance == "mask":
            group_appearance = appearance
    return group_appearance


def classify_image(path: Path) -> Appearance:
    """Return `mask` for a few flat values on black or white, and `blank` for a single value or an unreadable file."""
    try:
        image = open_image(path)
    except InputError:
        return "blank"
    image = image.resize((_SAMPLE_SIDE, _SAMPLE_SIDE), PIL.Image.Resampling.NEAREST)
    has_colour_mode = image.mode not in ("1", "L", "P", "F") and not image.mode.startswith("I")
    pixels = np.asarray(image.convert("RGB") if has_colour_mode else image).reshape(_SAMPLE_SIDE**2, -1)
    pixels = pixels.astype(np.int64)
    packed = pixels @ (256 ** np.arange(pixels.shape[1]))
    values, counts = np.unique(packed, return_counts=True)
    if len(values) == 1:
        return "blank"
    has_background = not has_colour_mode or values[0] == 0 or values[-1] == 0xFFFFFF
    if has_background and np.sort(counts)[-8:].sum() >= 0.98 * len(packed):
        return "mask"
    # JPEG adds noise around each value, and smoothing adds intermediate values along the edges.
    is_saturated = ((pixels < 24) | (pixels > 231)).all(axis=1)
    if image.mode != "P" and is_saturated.mean() >= 0.93:
        return "mask" if pixels.max() > 127 else "blank"
    is_colourful = (np.ptp(pixels, axis=1) > 12) & ~is_saturated
    is_textured = np.sort(counts)[-8:].sum() < 0.8 * len(packed)
    return "colour_photo" if is_colourful.mean() > 0.2 and is_textured else "grey_photo"
