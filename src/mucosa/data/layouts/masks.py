"""Images with mask files, in twin directories or side by side."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from mucosa.data.dataset import LESION, Annotation, Frame, Shape
from mucosa.data.ground_truth import MIN_REGION_FRACTION
from mucosa.data.io.masks import read_mask
from mucosa.data.layouts.context import Layout, LayoutContext
from mucosa.data.layouts.geometry import make_mask_shape
from mucosa.data.layouts.mask_classes import find_value_names
from mucosa.data.layouts.pairing import get_stem, split_stem
from mucosa.data.naming import AUXILIARY_WORDS, LESION_WORDS, MASK_WORDS, ROLE_WORDS, split_words
from mucosa.structures.masks import find_regions
from mucosa.utils.text import normalize_name

_MASK_SUFFIX = re.compile(r"[ _.-](mask|gt|seg|segmentation)$")


@dataclass(frozen=True, slots=True)
class _Pair:
    mask: Path
    image: Path
    words: tuple[str, ...]  # those in the mask's path that are not in the image's

    @property
    def class_name(self) -> str:
        return " ".join(word for word in self.words if word not in ROLE_WORDS and not word.isdigit())


def get_mask_stem(path: Path) -> str:
    """Return the stem without a suffix such as `_mask`. One PolypGen name has a stray bracket."""
    return _MASK_SUFFIX.sub("", re.sub(r"[\[\]]", "", normalize_name(path.stem)))


def read_frames(context: LayoutContext, excluded_images: Collection[Path] = ()) -> list[Frame]:
    tree, pairing = context.tree, context.source.masks
    pairs, ambiguous_masks = [], []
    for mask, candidates in pairing.matches.items():
        images = [image for image in candidates if image not in excluded_images]
        if images:
            pair = _Pair(mask, images[0], _get_extra_words(mask, images[0], context))
            if len(images) == 1:
                pairs.append(pair)
            elif AUXILIARY_WORDS.isdisjoint(pair.words):
                ambiguous_masks.append(mask)
    pairs = _select_lesion_masks(pairs, context)
    if not pairs and not ambiguous_masks:
        return []

    pairs_by_image = defaultdict(list)
    for pair in pairs:
        pairs_by_image[pair.image].append(pair)
    class_names = {pair.class_name for pair in {pair.words: pair for pair in pairs}.values()}
    is_per_class = (
        len(class_names) > 1
        and all(class_names)
        and any(word in LESION_WORDS for name in class_names for word in name.split())
    )
    get_value_names = find_value_names(context)
    frames = []
    for image, image_pairs in pairs_by_image.items():
        if is_per_class or _are_instances(image_pairs):
            annotation = _merge_masks(image_pairs, is_per_class, context)
        else:
            annotation = Annotation(mask=image_pairs[0].mask, value_names=get_value_names(image_pairs[0].mask))
            if len(image_pairs) > 1:
                ambiguous_masks += [pair.mask for pair in image_pairs]
        frames.append(replace(context.make_frame(image), annotation=annotation))

    _report_channel_files(pairs, context)
    mask_directories = {tree.get_relative_directory(pair.mask) for pair in pairs}
    orphans = [mask for mask in pairing.orphans if tree.get_relative_directory(mask) in mask_directories]
    for mask in orphans:
        message = "{n} masks have no image, and are excluded. Name each mask as its image is named."
        context.problems.add("mask_without_image", message, tree.get_relative_name(mask))
    for mask in ambiguous_masks:
        message = "{n} masks cannot be paired one to one with images. Select them with --images DIR and --masks DIR."
        context.problems.add("ambiguous_mask", message, tree.get_relative_name(mask), fatal=True)
    context.used_files.update(orphans, ambiguous_masks, (pair.mask for pair in pairs))
    if pairs:
        mask_name, image_name = (tree.get_relative_name(path) for path in (pairs[0].mask, pairs[0].image))
        context.reason = f"{len(pairs):,} masks pair with images by name, such as {mask_name} with {image_name}"
    return frames


def _report_channel_files(pairs: Sequence[_Pair], context: LayoutContext) -> None:
    """Report frames that nnU-Net stores as one file per channel, since the first channel alone is not the frame."""
    for pair in pairs:
        stem = get_stem(pair.image)
        if stem == f"{get_stem(pair.mask)}_0000" and pair.image.with_stem(f"{pair.image.stem[:-1]}1").exists():
            message = "{n} frames are stored as one file per channel. Save each as one RGB image."
            context.problems.add("ambiguous_mask", message, context.tree.get_relative_name(pair.image), fatal=True)


def _get_extra_words(mask: Path, image: Path, context: LayoutContext) -> tuple[str, ...]:
    mask_name, image_name = map(context.tree.get_relative_directory, (mask, image))
    mask_stem, image_stem = get_stem(mask), get_stem(image)
    if mask_stem.startswith(f"{image_stem}_") or mask_stem == image_stem:  # all files then share one cache entry
        return _subtract_words(mask_name, mask_stem[len(image_stem) :], image_name, "")
    return _subtract_words(mask_name, mask_stem, image_name, image_stem)


@lru_cache(maxsize=1024)
def _subtract_words(mask_directory: str, mask_stem: str, image_directory: str, image_stem: str) -> tuple[str, ...]:
    def count_words(directory: str, stem: str) -> Counter[str]:
        return Counter(word for part in (*dict.fromkeys(directory.split("/")), stem) for word in split_words(part))

    return tuple(count_words(mask_directory, mask_stem) - count_words(image_directory, image_stem))


def _select_lesion_masks(pairs: list[_Pair], context: LayoutContext) -> list[_Pair]:
    """Exclude auxiliary masks, and masks without a mask word in directories of images that have such masks."""
    if directories := context.source.mask_directories:
        pairs = [pair for pair in pairs if any(map(pair.mask.is_relative_to, directories))]
        return [pair for pair in pairs if AUXILIARY_WORDS.isdisjoint(pair.words)] or pairs
    pairs = [pair for pair in pairs if AUXILIARY_WORDS.isdisjoint(pair.words)]
    named_pairs = [pair for pair in pairs if not MASK_WORDS.isdisjoint(pair.words)]
    other_pairs = [pair for pair in pairs if MASK_WORDS.isdisjoint(pair.words)]
    covered_directories = {pair.image.parent for pair in named_pairs} if other_pairs else set()
    return named_pairs + [pair for pair in other_pairs if pair.image.parent not in covered_directories]


def _are_instances(pairs: Sequence[_Pair]) -> bool:
    """Return whether the masks of one image are numbered lesions, as in `a_mask.png` and `a_mask_1.png`."""
    if len(pairs) < 2:
        return False
    last_tokens = {split_stem(get_stem(pair.mask))[-1] for pair in pairs}
    is_numbered = len(last_tokens) == len(pairs) and all(token.isdigit() or token == "mask" for token in last_tokens)
    return is_numbered and len({(pair.mask.parent, pair.class_name) for pair in pairs}) == 1 and not pairs[0].class_name


def _merge_masks(pairs: Sequence[_Pair], is_per_class: bool, context: LayoutContext) -> Annotation:
    """Convert several binary masks of one image to one shape per connected region."""
    shapes: list[Shape] = []
    size = None
    for pair in pairs:
        with context.report_malformed(pair.mask):
            mask = read_mask(pair.mask)[0] > 0
            size = len(mask), mask.shape[1]
            regions, boxes, areas = find_regions(mask)
            for index, ((x0, y0, x1, y1), area) in enumerate(zip(boxes.tolist(), areas, strict=True), 1):
                if area > MIN_REGION_FRACTION * mask.size:
                    label = pair.class_name if is_per_class else LESION
                    shapes.append(make_mask_shape(label, regions[y0:y1, x0:x1] == index, x0, y0, size))
    return Annotation(shapes=tuple(shapes), size=size)


LAYOUT = Layout(
    read_frames,
    "mask images whose names match those of the frames, such as masks/a.png or a_mask.png for images/a.jpg",
    yields_to=("polypgen",),
    reads_named_file=False,
)
