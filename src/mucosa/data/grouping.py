"""Grouping frames that are not independent: those of one patient, video, lesion or inferred sequence, and copies."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from mucosa.data.dataset import Frame
from mucosa.data.naming import parse_roboflow_source
from mucosa.data.sequences import Appearances, infer_sequences
from mucosa.utils.graph import label_components
from mucosa.utils.text import natural_sort_key, normalize_name

_MIN_RESTART_FRACTION = 0.8  # of a centre's videos that share a lesion name, for the numbers to restart in each video
_FIRST_NAME_PATTERN = re.compile("[^0-9]*0*[01]|a?")  # of a normalized numbering; 0 is normalized to the empty string


def normalize_identifier(name: str) -> str:
    """Return `name` without differences in case, or the leading zeros that a spreadsheet drops from a number."""
    name = normalize_name(name)
    return name.lstrip("0") if name.isdecimal() else name


def find_groups(
    frames: Sequence[Frame], appearances: Appearances, copy_labels: NDArray[np.intp]
) -> tuple[NDArray[np.intp], str]:
    """Return each frame's group, and the name of the unit that a group stands for.

    Args:
        copy_labels: Equal for copies of one frame, as `label_duplicates` returns them.
    """
    first_indices: dict[object, int] = {}
    edges = []
    unnamed_indices_by_centre = defaultdict(list)
    for index, (frame, copy_label) in enumerate(zip(frames, copy_labels.tolist(), strict=True)):
        keys: list[object] = [copy_label]
        for kind, name in (("patient", frame.patient), ("video", frame.video)):
            if name:  # it belongs to its centre: two hospitals may each have a patient 1
                keys.append((kind, normalize_name(frame.centre or ""), normalize_identifier(name)))
        edges += [(index, first_indices.setdefault(key, index)) for key in keys]
        if not (frame.patient or frame.video):
            unnamed_indices_by_centre[frame.centre].append(index)
    lesion_keys = list(_iterate_lesion_keys(frames))
    for index, key in [*lesion_keys, *_iterate_source_keys(frames)]:
        edges.append((index, first_indices.setdefault(key, index)))

    units = []
    if any(frame.patient for frame in frames):
        units.append("patient")
    if any(frame.video for frame in frames) and not all(frame.patient for frame in frames):
        units.append("video")
    if lesion_keys:
        units.append("lesion")
    for indices in unnamed_indices_by_centre.values():
        sequence_edges = _link_sequences(frames, appearances, indices)
        edges += sequence_edges
        if sequence_edges:
            units.append("inferred run of related frames")
        elif not all(frames[index].lesion_names for index in indices):
            units.append("frame")
    return label_components(len(frames), np.array(edges, np.intp).reshape(-1, 2)), " or ".join(dict.fromkeys(units))


def _iterate_lesion_keys(frames: Sequence[Frame]) -> Iterator[tuple[int, object]]:
    """Yield (frame index, key) for each named lesion. A patient's group already contains the patient's lesions."""
    entries = [
        (index, frame.centre, frame.video, normalize_identifier(name))
        for index, frame in enumerate(frames)
        if not frame.patient
        for name in frame.lesion_names
    ]
    video_lesions = {(centre, video, name) for _, centre, video, name in entries if video}
    video_counts = Counter(centre for centre, _ in {entry[:2] for entry in video_lesions})
    restarting_centres = {
        centre
        for (centre, name), video_count in Counter((centre, name) for centre, _, name in video_lesions).items()
        if video_count >= _MIN_RESTART_FRACTION * video_counts[centre] and _FIRST_NAME_PATTERN.fullmatch(name)
    }
    for index, centre, video, name in entries:
        if not (video and centre in restarting_centres):
            yield index, ("lesion", centre, name)


def _iterate_source_keys(frames: Sequence[Frame]) -> Iterator[tuple[int, object]]:
    """Yield (frame index, key) for each copy that Roboflow names after its source frame, and for that frame."""
    sources = [parse_roboflow_source(frame.path.name) for frame in frames]
    if source_names := set(sources) - {None}:
        for index, (frame, source) in enumerate(zip(frames, sources, strict=True)):
            if (name := source or frame.path.stem) in source_names:
                yield index, ("source", frame.centre, frame.label, name)  # each class may have its own `1.jpg`


def _link_sequences(frames: Sequence[Frame], appearances: Appearances, indices: list[int]) -> list[tuple[int, int]]:
    """Return an edge between each two files of `indices` that are adjacent in one inferred sequence."""
    # Class directories scatter a video's frames, and distinct file names restore their order.
    names = {index: frames[index].path.name for index in indices}
    if len(set(names.values())) < len(indices):
        names = {index: frames[index].id for index in indices}
    order = sorted(indices, key=lambda index: natural_sort_key(names[index]))
    sequences = infer_sequences(appearances[order], [frames[index].label or "" for index in order])
    return [(order[position], order[position + 1]) for position in np.flatnonzero(sequences[1:] == sequences[:-1])]
