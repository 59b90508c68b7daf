"""From the labels and mask values in the files to the classes of a data set."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from mucosa.data.dataset import LESION, NORMAL, Frame, ProblemCollector
from mucosa.data.io.masks import BACKGROUND, WHITE
from mucosa.data.label_options import LabelOptions, unify_spellings
from mucosa.data.validation import FrameStatistics
from mucosa.structures.findings import Classes
from mucosa.utils import limits
from mucosa.utils.text import natural_sort_key, normalize_name

_BACKGROUND_NAMES = {"background", "bg", "ignore", "void", "unlabeled", "unlabelled"}
_MAX_CLASS_INDEX = 63
_MIN_WHITE_VALUE = 201
_MAX_BORDER_FRACTION = 0.9  # of a mask's border that lesions cover; more means that the mask is inverted


def resolve_frame_labels(frames: list[Frame], options: LabelOptions, problems: ProblemCollector) -> list[Frame]:
    """Apply the label map, merge spellings, choose each frame's class, and count the unlabelled frames.

    The class of a frame with several findings is the rarest of them, so that a common finding hides no rare one.
    """
    file_labels = [(frame.label, *frame.other_labels) if frame.label else () for frame in frames]
    label_counts = Counter(label for labels in file_labels for label in labels)
    renamed = {label: options.rename(label) for label in label_counts}
    spellings = unify_spellings(renamed[label] for label in label_counts.elements())
    class_counts = Counter(spellings[renamed[label]] for label in label_counts.elements())
    normal_names = {*map(normalize_name, options.normal), NORMAL}
    has_labels = any(frame.labelled for frame in frames)
    resolved = []
    for frame, labels in zip(frames, file_labels, strict=True):
        names = sorted(
            {name for label in labels if (name := spellings[renamed[label]])},
            key=lambda name: (class_counts[name], normalize_name(name)),
        )
        if labels and not names:
            problems.add("ignored", "--label-map ignores the labels of {n} frames, which are excluded.", frame.id)
        elif len({normalize_name(name) in normal_names for name in names}) > 1:
            message = "{n} frames are labelled both normal and a lesion, and are excluded. Keep one label for each."
            problems.add("several_labels", message, frame.id)
            names = []
        elif len(names) > 1:
            message = "{n} frames have several findings. All are counted; each frame is trained as its rarest."
            problems.add("several_findings", message, frame.id)
        elif has_labels and not frame.labelled:
            problems.add("unlabelled", "{n} frames have no label, and are neither trained on nor scored.", frame.id)
        if tuple(names) != labels:
            frame = replace(frame, label=next(iter(names), None), other_labels=tuple(names[1:]))
        resolved.append(frame)
    return resolved


def collect_frame_classes(frames: Sequence[Frame], options: LabelOptions) -> Classes:
    names = tuple(sorted({frame.label for frame in frames if frame.label}, key=natural_sort_key))
    normal_names = {normalize_name(name) for name in options.normal}
    return Classes(names, tuple(name for name in names if normalize_name(name) in normal_names))


def _is_background_name(name: str) -> bool:
    return normalize_name(name).strip("_") in _BACKGROUND_NAMES


def names_zero_as_lesion(frames: Sequence[Frame], options: LabelOptions) -> bool:
    """Return whether the label map, or a file beside the masks, says that the mask value 0 may be a lesion."""
    tables = {frame.annotation.value_names for frame in frames if frame.annotation}
    return BACKGROUND in options.renames or any(
        any(value != BACKGROUND and normalize_name(name).strip("_") == "background" for value, name in table)
        and BACKGROUND in dict(table)
        for table in tables
    )


def apply_value_names(statistics: FrameStatistics, options: LabelOptions) -> FrameStatistics:
    """Replace mask values with the class names that a file gives them, except those that the label map names."""
    annotation = statistics.frame.annotation
    if annotation is None or not annotation.value_names:
        return statistics
    names = {value: name for value, name in annotation.value_names if value not in options.renames}
    if all(name != BACKGROUND for name, _ in statistics.lesions):
        names.pop(BACKGROUND, None)
    return replace(
        statistics,
        frame=replace(statistics.frame, annotation=replace(annotation, value_names=tuple(names.items()))),
        lesions=tuple((names.get(value, value), fraction) for value, fraction in statistics.lesions),
        values=tuple(value for value in statistics.values if value not in names),
    )


def collect_lesion_classes(
    statistics: Sequence[FrameStatistics], options: LabelOptions, problems: ProblemCollector
) -> tuple[Classes, dict[str, int]]:
    """Return the lesion classes, and the class id of each mask value and shape label."""
    values = {value for entry in statistics for value in entry.values}
    labels = {name for entry in statistics for name, _ in entry.lesions} - values
    labels |= {shape.label for entry in statistics if entry.frame.annotation for shape in entry.frame.annotation.shapes}
    class_names = {key: options.rename(key) for key in values | labels}
    unnamed_values = {value for value in values if normalize_name(value) not in options.renames}

    mixed = next((entry for entry in statistics if len(unnamed_values.intersection(entry.values)) > 1), None)
    are_indices = all(value.isdigit() and int(value) <= _MAX_CLASS_INDEX for value in unnamed_values - {WHITE})
    are_binary = all(value == "1" or (value.isdigit() and int(value) >= _MIN_WHITE_VALUE) for value in unnamed_values)
    if mixed and WHITE in unnamed_values and are_indices:
        message = "Masks hold class numbers beside 255, which may be a class or a border. Name each with --label-map."
        problems.add("ambiguous_mask", message, f"{mixed.frame.id}: {', '.join(mixed.values)}", fatal=True)
    elif len(unnamed_values) == 1 or (are_binary and not mixed):
        class_names |= dict.fromkeys(unnamed_values, options.rename(LESION))

    if BACKGROUND in options.renames and values:
        class_names[BACKGROUND] = options.rename(BACKGROUND)
    _check_mask_polarity(statistics, class_names, problems)

    lesion_names = {
        key: name
        for key, name in class_names.items()
        if name and not _is_background_name(name) and not options.is_normal(key)
    }
    spellings = unify_spellings(sorted(lesion_names.values()))
    names = tuple(sorted(set(filter(None, spellings.values())), key=natural_sort_key))
    if len(names) > limits.MAX_CLASSES:
        message = f"There are {len(names):,} lesion classes, and the limit is {limits.MAX_CLASSES}."
        problems.add("too_many_classes", f"{message} Merge them with --label-map.", ", ".join(names[:5]), fatal=True)
    class_ids = {name: class_id for class_id, name in enumerate(names, 1)}
    return Classes(names), {key: class_ids[spellings[name] or ""] for key, name in lesion_names.items()}


def _check_mask_polarity(
    statistics: Sequence[FrameStatistics], class_names: Mapping[str, str | None], problems: ProblemCollector
) -> None:
    """Report each centre in which lesions would cover the borders of the masks."""
    zero_name = class_names.get(BACKGROUND)
    is_zero_lesion = bool(zero_name and not _is_background_name(zero_name))
    entries_by_centre = defaultdict(list)
    for entry in statistics:
        if entry.values:
            entries_by_centre[entry.frame.centre, entry.frame.source].append(entry)
    for (centre, _), entries in entries_by_centre.items():
        names = [class_names[value] for value in {value for entry in entries for value in entry.values}]
        are_lesions = [bool(name and not _is_background_name(name)) for name in names]
        if is_zero_lesion and not any(are_lesions):
            fractions = [1 - entry.border_fraction for entry in entries]
        elif all(are_lesions) and not is_zero_lesion:
            fractions = [entry.border_fraction for entry in entries]
        else:
            continue
        if np.median(fractions) > _MAX_BORDER_FRACTION:
            message = (
                f"Lesions cover the borders of {{n}} masks of centre {centre}, so they seem inverted. Invert them or, "
                "if all centres' masks are alike, name the background value with --label-map."
            )
            for entry, fraction in zip(entries, fractions, strict=True):
                if fraction > _MAX_BORDER_FRACTION:
                    problems.add("ambiguous_mask", message, entry.frame.id, fatal=True)
