"""The result of `inspect`, as JSON."""

from __future__ import annotations

from collections import Counter
from typing import Any

from mucosa.data.dataset import FrameSet
from mucosa.structures.lesion_sizes import SIZE_BINS, get_size_bin
from mucosa.utils.text import natural_sort_key


def summarize_dataset(data: FrameSet) -> dict[str, Any]:
    frames, class_names = data.frames, data.classes.names
    label_counts = Counter(label for frame in frames if frame.label for label in (frame.label, *frame.other_labels))
    label_counts.update(class_names[class_id - 1] for frame in frames for class_id in frame.lesion_classes)
    size_counts = Counter(get_size_bin(fraction) for frame in frames for fraction in frame.lesions)
    centre_counts = Counter(frame.centre for frame in frames)
    lesion_count = None
    if data.task == "localise":
        lesion_count = size_counts.total()
    elif data.classes.normal:
        lesion_count = sum(frame.label not in (None, *data.classes.normal) for frame in frames)
    return {
        "task": data.task,
        "layouts": [{"path": layout.source, "layout": layout.name, "reason": layout.reason} for layout in data.layouts],
        "frames": len(frames),
        "labelled": sum(frame.labelled for frame in frames),
        "lesions": lesion_count,
        "centres": {name: centre_counts[name] for name in sorted(centre_counts, key=natural_sort_key)},
        "splits": dict(Counter(frame.fold for frame in frames if frame.fold in ("train", "val", "test"))),
        "labels": {name: label_counts[name] for name in sorted({*class_names, *label_counts}, key=natural_sort_key)},
        "lesion_sizes": {name: size_counts[name] for name in SIZE_BINS if size_counts},
        "groups": len({frame.group for frame in frames}),
        "group_unit": data.group_unit,
        "problems": [
            {"kind": problem.kind, "message": problem.message, "files": list(problem.files), "fatal": problem.fatal}
            for problem in sorted(data.problems, key=lambda problem: not problem.fatal)
        ],
    }
