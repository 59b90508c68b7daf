"""Centres, patients and videos that directory names give, for frames whose files do not declare them."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from mucosa.data.dataset import Frame
from mucosa.data.naming import (
    IMAGE_WORDS,
    ROLE_WORDS,
    count_common_parts,
    get_directory_kind,
    parse_patient_name,
    parse_split_name,
    remove_split_words,
    split_words,
)
from mucosa.utils.text import normalize_name

MAX_UNNAMED_CENTRES = 12  # more directories that each hold `images/` are patients
_MIN_CODE_COUNT = 3
# SUN numbers its negative cases from 1 again. Elsewhere, `normal/case1` and `polyp/case1` are one patient.
_SUN_NEGATIVE_PATTERN = re.compile(r"(?i)sun[ _-]?(database)?[ _-]negative")


@dataclass(frozen=True)
class _Origin:
    centre: str | None = None
    patient: str | None = None
    video: str | None = None


@dataclass(frozen=True)
class _Component:
    """One directory name in the path of a frame."""

    name: str
    holds_image_directory: bool  # as does `Kvasir` in `Kvasir/images`, which makes it a data set of its own


def apply_directory_origins(frames: list[Frame]) -> list[Frame]:
    """Fill in the centre, patient and video of each frame from its directories, where they are not yet known."""
    directories = [frame.id.rpartition("/")[0] for frame in frames]
    frames_by_directory = defaultdict(list)
    for frame, directory in zip(frames, directories, strict=True):
        frames_by_directory[directory].append(frame)
    paths = _list_components(frames_by_directory)

    # Codes such as `A17` are videos if there are several, but `images_C1` and two such names may be anything.
    codes = {part.name for parts in paths.values() for part in parts if _is_code(part.name)}
    codes = codes if len(codes) >= _MIN_CODE_COUNT else set()
    codes |= _find_unexplained_names(paths, frames_by_directory)
    origins = {directory: _parse_components(parts, codes, ("other",)) for directory, parts in paths.items()}
    if any(origin.centre for origin in origins.values()):  # beside other sets, `ETIS-LaribPolypDB` is not a class
        origins = {
            directory: _parse_components(parts, codes, ("other", "finding")) for directory, parts in paths.items()
        }
    centres = {origin.centre for origin in origins.values() if origin.centre}
    if all(get_directory_kind(centre) != "centre" for centre in centres):
        if any(frame.patient for frame in frames):  # a guessed centre must not divide a declared patient
            origins = {directory: replace(origin, centre=None) for directory, origin in origins.items()}
        elif len(centres) > MAX_UNNAMED_CENTRES:
            origins = {
                directory: _Origin(None, origin.patient or origin.centre, origin.video)
                for directory, origin in origins.items()
            }
    frames = [_apply_origin(frame, origins[directory]) for frame, directory in zip(frames, directories, strict=True)]
    return _apply_file_name_patients(frames)


def _list_components(frames_by_directory: Mapping[str, list[Frame]]) -> dict[str, list[_Component]]:
    """Return the components of each directory, without those that name a class or that all labelled frames share."""
    labelled = [name for name, frames in frames_by_directory.items() if any(frame.labelled for frame in frames)]
    main_paths = [directory.split("/") for directory in labelled or frames_by_directory]
    wrapper = main_paths[0][: count_common_parts(main_paths)] if main_paths else []
    name_label_pairs = {
        (directory.rpartition("/")[2], normalize_name(frame.label))
        for directory, frames in frames_by_directory.items()
        for frame in frames
        if frame.label
    }
    names, labels = ({pair[index] for pair in name_label_pairs} for index in (0, 1))
    class_names = labels | (
        set(map(normalize_name, names)) if len(name_label_pairs) == len(names) == len(labels) else set()
    )

    paths = {}
    for directory, frames in frames_by_directory.items():
        parts = directory.split("/")
        wrapper_length, image_level = count_common_parts([parts, wrapper]), _find_image_level(parts, frames)
        paths[directory] = [
            _Component(part, level < image_level)
            for level, part in enumerate(parts)
            if part and normalize_name(part) not in class_names
            if level >= wrapper_length or get_directory_kind(part) == "patient"
        ]
    return paths


def _find_unexplained_names(
    paths: Mapping[str, list[_Component]], frames_by_directory: Mapping[str, list[Frame]]
) -> set[str]:
    """Return the names of several directories of annotated frames that may be patients, such as `images/smith`."""
    names = {
        parts[-1].name
        for directory, parts in paths.items()
        if parts and any(frame.annotation for frame in frames_by_directory[directory])
    }
    names = {name for name in names if get_directory_kind(name) != "generic"}
    are_unexplained = all(
        get_directory_kind(name) == "other" and ROLE_WORDS.isdisjoint(split_words(name)) for name in names
    )
    return names if are_unexplained and len(names) >= _MIN_CODE_COUNT else set()


def _find_image_level(parts: Sequence[str], frames: Sequence[Frame]) -> int:
    """Return the index in `parts` of the directory that is named for images, or that has a twin with masks."""
    levels = [level for level, part in enumerate(parts) if not IMAGE_WORDS.isdisjoint(split_words(part))]
    if not levels and frames[0].annotation and (mask := frames[0].annotation.mask):
        image_parts = frames[0].path.parent.parts
        own_part_count = len(image_parts) - count_common_parts([image_parts, mask.parent.parts])
        return len(parts) - own_part_count if own_part_count else 0
    return max(levels, default=0)


def _is_code(name: str) -> bool:
    has_digit = any(map(str.isdigit, name))
    return has_digit and get_directory_kind(name) == "other" and ROLE_WORDS.isdisjoint(split_words(name))


def _parse_components(parts: Sequence[_Component], codes: set[str], dataset_kinds: Sequence[str]) -> _Origin:
    centre, patient, is_video = None, None, False
    video_parts: list[str] = []
    for part in parts:
        kind = get_directory_kind(part.name)
        if kind == "generic":
            continue
        if not (centre or video_parts) and (kind == "centre" or (kind in dataset_kinds and part.holds_image_directory)):
            centre = remove_split_words(part.name) if parse_split_name(part.name) else part.name
            continue
        video_parts.append(part.name)
        if kind == "patient" and patient is None:
            patient = parse_patient_name(part.name)
            is_video |= patient != part.name
            if any(_SUN_NEGATIVE_PATTERN.match(other.name) for other in parts):
                patient = f"negative {patient}"
        elif kind == "video" or part.name in codes:
            is_video = True
    return _Origin(centre, patient, "/".join(dict.fromkeys(video_parts)) if is_video else None)


def _apply_origin(frame: Frame, origin: _Origin) -> Frame:
    if origin == _Origin():
        return frame
    has_group = frame.patient is not None or frame.video is not None
    return replace(
        frame,
        centre=frame.centre or origin.centre,
        patient=frame.patient or origin.patient,
        video=frame.video if has_group else origin.video,
    )


def _apply_file_name_patients(frames: list[Frame]) -> list[Frame]:
    """Use names such as `patient3_017.jpg`, if every labelled frame has one and patients have several frames."""
    patients = []
    for frame in frames:
        patient = parse_patient_name(frame.path.name) if frame.labelled else None
        if frame.labelled and (frame.patient or patient is None):
            return frames
        patients.append(patient)
    counts = Counter(filter(None, patients))
    if len(counts) < 2 or counts.total() < 1.5 * len(counts):
        return frames
    return [replace(frame, patient=patient or frame.patient) for frame, patient in zip(frames, patients, strict=True)]
