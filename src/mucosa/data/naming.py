"""What the name of a directory or file says: a split, a role such as images or masks, a patient, or nothing."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal

from mucosa.utils.text import normalize_name


def _make_word_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


_SPLITS = {
    **dict.fromkeys(("train", "training", "trainval", "trainvalid"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "eval"), "val"),
    **dict.fromkeys(("test", "testing", "holdout", "heldout"), "test"),
}
IMAGE_WORDS = _make_word_set("image images img imgs original originals frame frames jpeg")
MASK_WORDS = _make_word_set(
    "mask masks gt gts ground truth truths annotation annotations ann anno annot label labels seg segs "
    "segmentation segmentations"
)
# Images with these words in their paths accompany the masks, and do not mark the area of a lesion.
AUXILIARY_WORDS = _make_word_set(
    "edge edges boundary boundaries contour contours scribble scribbles polygon polygons skeleton void instance "
    "instances object objects lumen specular border borders bbox bboxes box boxes fov weak pseudo pred preds "
    "predicted prediction predictions result results output outputs overlay overlays vis viz visualization "
    "visualizations visualisation depth"
)
ROLE_WORDS = IMAGE_WORDS | MASK_WORDS | AUXILIARY_WORDS | _make_word_set("txt xml json yolo voc class")
NORMAL_WORDS = _make_word_set("normal negative negatives neg healthy clear clean none no non background")
LESION_WORDS = _make_word_set(
    "lesion lesions polyp polyps adenoma adenomas adenomatous hyperplastic serrated neoplastic neoplasia cancer tumor "
    "tumour dysplasia barrett barretts ulcer ulcers erosion erosions erythema bleeding blood angiectasia angioectasia "
    "angiodysplasia lymphangiectasia inflammatory vascular stenosis aphtha colitis esophagitis abnormal positive "
    "pos suspicious hgd lgd"
)
_GENERAL_LESION_WORDS = _make_word_set("lesion lesions polyp polyps")
# Words for a directory that holds data, or a part of one centre's data.
_CONTAINER_WORDS = _make_word_set("data dataset datasets set sets db")
_GENERIC_WORDS = _CONTAINER_WORDS | _make_word_set(
    "all raw processed preprocessed resized cropped augmented aug export exports exported archive files default main "
    "labelled labeled unlabelled unlabeled unsorted annotated split splits subset fold folds batch part chunk new old "
    "extra final followup follow up baseline visit round phase easy hard seen unseen obj png jpg tif tiff bmp dicom "
    "videos sequences clips stills cases patients coco cvat wli nbi bli lci fice txi"
)
_SPLIT_QUALIFIERS = _make_word_set("and is in internal list lists ids names")  # generic only beside a split's name
_VOCABULARY = sorted(ROLE_WORDS | LESION_WORDS | _GENERIC_WORDS | _SPLITS.keys(), key=len, reverse=True)
_VOCABULARY_PATTERN = re.compile("|".join(_VOCABULARY))
_NNUNET_SPLITS = {"imagestr": "train", "labelstr": "train", "imagests": "test", "labelsts": "test"}

_PATIENT_PATTERN = re.compile(r"(?:patient|pat|pt|p|case|subject|subj|sub)(?:[ _.-]?(?:id|no))?[ _.#-]*[0-9]+")
_VIDEO_PATTERN = re.compile(
    r"(?:(?:video|vid|seq|sequence|clip|exam|examination|procedure|recording|series|frames|session"
    r"|(?:colono|gastro|endo)scopy)[ _.#-]*)?[0-9]|(?=[a-f]*[0-9])[0-9a-f]{8}"
)
# The frames of one lesion. `ulcer_1` may be a grade, but `ulcer_01` is not.
_NUMBERED_LESION_PATTERN = re.compile(rf"(?:polyp|lesion)[ _.#-]*[0-9]+|(?:{'|'.join(LESION_WORDS)})[ _.#-]*0[0-9]+")
_CENTRE_PATTERN = re.compile(r"(?:(?<![a-z])(?:hospital|centre|center|clinic)|^site)(?![a-z]{2})|[ _-]site[ _-]?\w")
_ROBOFLOW_PATTERN = re.compile(r"(.+?)(?:[_.](?i:jpe?g|png|bmp|tiff?|webp))?\.rf\.[0-9A-Za-z]+")
_YEAR_PATTERN = re.compile(r"(?:19|20)[0-9]{2}")

type DirectoryKind = Literal["generic", "patient", "video", "centre", "finding", "other"]


@lru_cache(maxsize=2**16)
def split_words(name: str) -> tuple[str, ...]:
    """Split `name` into lower-case words and numbers: `TestDataset2` and `testdataset_2` give the same three."""
    spaced = re.sub(r"(?i)\b(held|hold)[ _-]out\b", r"\1out", name)
    words: list[str] = []
    for token in re.findall(r"[^\W\d_]+|\d+", spaced):
        lower_case = normalize_name(token)
        known_words = _VOCABULARY_PATTERN.findall(lower_case)
        if lower_case in _NNUNET_SPLITS:
            words += [lower_case[:-2], _NNUNET_SPLITS[lower_case]]
        elif "".join(known_words) == lower_case:
            words += known_words
        else:
            words += normalize_name(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", token)).split()
    return tuple(words)


@lru_cache(maxsize=2**12)
def parse_split_name(path: str) -> str | None:
    """Return `train`, `val` or `test` if a component of the POSIX `path` names exactly one split.

    A component that says nothing else, such as `test_set`, outranks one such as `test_project`.
    """
    parts = path.split("/")
    for part in [*filter(is_split_name, reversed(parts)), *parts]:
        splits = {_SPLITS[word] for word in split_words(part) if word in _SPLITS}
        if len(splits) == 1 or splits == {"train", "val"}:
            return min(splits)
    return None


def is_split_name(name: str) -> bool:
    """Return whether `name` names a split and nothing more specific: `Test`, `train2019`, `ValDataset`."""
    return get_directory_kind(name) == "generic" and not _SPLITS.keys().isdisjoint(split_words(name))


def remove_split_words(name: str) -> str:
    """Return `kvasir` for `kvasir_test`."""
    pattern = "|".join(sorted(_SPLITS, key=len, reverse=True))
    # The `test` in `intestine` is not a word, but that in `KvasirTest` is.
    return re.sub(rf"[ _.-]*(?:(?<![A-Za-z])|(?=[A-Z]))(?i:{pattern})(?:sets?)?(?![a-z])", "", name).strip(" _.-")


@lru_cache(maxsize=2**16)
def get_directory_kind(name: str) -> DirectoryKind:
    """Classify a directory name. A `generic` name, such as `data`, `images` or `batch2`, identifies nothing."""
    text = normalize_name(name)
    words = {word for word in split_words(name) if not word.isdigit()}
    if not words.isdisjoint(_SPLITS):
        words -= _SPLIT_QUALIFIERS
    if _PATIENT_PATTERN.match(text):
        return "patient"
    if _VIDEO_PATTERN.match(text) and words.isdisjoint(_SPLITS.keys() | LESION_WORDS | NORMAL_WORDS):
        return "video"
    if _NUMBERED_LESION_PATTERN.fullmatch(text):
        return "video"
    if words and all(word in _GENERIC_WORDS or word in ROLE_WORDS or word in _SPLITS for word in words):
        return "generic"
    if _CENTRE_PATTERN.search(text):
        return "centre"
    return "other" if words.isdisjoint(LESION_WORDS | NORMAL_WORDS) else "finding"


def parse_patient_name(name: str) -> str | None:
    """Return the patient that `name` starts with: `case12` for the clip `case12_3`."""
    match = _PATIENT_PATTERN.match(normalize_name(name))
    return name[: match.end()] if match else None


def remove_upload_prefix(name: str) -> str:
    """Return `a.png` for `0a1b2c3d-a.png`, as Label Studio names an uploaded file."""
    return re.sub(r"(^|/)[0-9a-f]{8}[-_]_?(?=[^/]+$)", r"\1", name)


def parse_roboflow_source(name: str) -> str | None:
    """Return `a` for `a_jpg.rf.<hash>.jpg`, as Roboflow names each exported or augmented copy of `a.jpg`."""
    match = _ROBOFLOW_PATTERN.match(name) if ".rf." in name else None
    return match[1] if match else None


def is_year(name: str) -> bool:
    return _YEAR_PATTERN.fullmatch(name) is not None


def is_numbered_dataset(name: str) -> bool:
    """Return whether `name` is like `data1` or `dataset_2`."""
    words = split_words(name)
    return len(words) == 2 and words[0] in _CONTAINER_WORDS and words[1].isdigit() and not is_year(words[1])


def is_normal_name(label: str) -> bool:
    """Return whether `label` says in words that there is no lesion: `normal`, `no polyp`, but not `non-neoplastic`."""
    words = set(split_words(label))
    return bool(words & NORMAL_WORDS) and words & LESION_WORDS <= _GENERAL_LESION_WORDS


def is_negative_name(name: str) -> bool:
    """Return whether the directory `name` says only that its frames have no lesion: `normal_frames`, `no_polyp`."""
    words = {word for word in split_words(name) if not word.isdigit()} - _GENERIC_WORDS - ROLE_WORDS - _SPLITS.keys()
    if words & _GENERAL_LESION_WORDS:
        return words - _GENERAL_LESION_WORDS in ({"no"}, {"non"}, {"free"}, {"without"}, {"negative"})
    return bool(words) and words <= {"normal", "negative", "negatives", "neg", "healthy", "only", "mucosa"}


def count_common_parts(paths: Sequence[Sequence[str]]) -> int:
    """Return the length of the longest prefix that all `paths` share."""
    if not paths:
        return 0
    first, last = min(paths, key=tuple), max(paths, key=tuple)
    differences = (index for index, (a, b) in enumerate(zip(first, last, strict=False)) if a != b)
    return next(differences, min(len(first), len(last)))
