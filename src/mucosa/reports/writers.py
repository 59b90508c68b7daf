"""The files that `predict` writes for images, and the parts that it shares with video."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from mucosa.data.dataset import Frame
from mucosa.inference.frame_record import BOX_DECIMALS, SCORE_DECIMALS
from mucosa.reports.visualization import PREDICTION_COLOR, blank_outside_view, draw_findings, write_image
from mucosa.structures.findings import Boxes, Classes, Findings, Image
from mucosa.utils.io import atomic_write, write_csv
from mucosa.utils.jsonl_log import JsonlLog, Record


def make_output_names(frames: Sequence[Frame]) -> dict[str, str]:
    """Map each frame id to its path without the extension, or with it if two would otherwise collide."""
    stems = {
        frame.id: frame.id if frame.path.is_dir() else str(PurePosixPath(frame.id).with_suffix("")) for frame in frames
    }
    counts = Counter(stem.casefold() for stem in stems.values())
    return {frame_id: stem if counts[stem.casefold()] == 1 else frame_id for frame_id, stem in stems.items()}


def to_coco_boxes(boxes: Boxes) -> list[dict[str, Any]]:
    corners = boxes.xyxy.astype(float)
    xywh = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]]).round(BOX_DECIMALS).tolist()
    rows = zip(xywh, boxes.scores.tolist(), boxes.labels.tolist(), boxes.reported.tolist(), strict=True)
    return [
        {
            "category_id": label,
            "bbox": box,
            "area": round(box[2] * box[3], BOX_DECIMALS),
            "iscrowd": 0,
            "score": round(score, SCORE_DECIMALS),
            "reported": reported,
        }
        for box, score, label, reported in rows
    ]


def write_coco(path: Path, read_records: Callable[[], Iterable[Record]], class_names: Sequence[str]) -> None:
    """Write a COCO file in constant memory.

    Args:
        read_records: Called twice. Each record has `file`, `size` as (height, width), and `boxes`, which may be None.
    """

    def iterate_annotations() -> Iterator[Record]:
        for image_id, record in enumerate(read_records(), 1):
            for box in record["boxes"] or ():
                yield {"image_id": image_id} | box

    sections = {
        "categories": ({"id": category_id, "name": name} for category_id, name in enumerate(class_names, 1)),
        "images": (
            {"id": image_id, "file_name": record["file"], "height": record["size"][0], "width": record["size"][1]}
            for image_id, record in enumerate(read_records(), 1)
        ),
        "annotations": ({"id": box_id} | box for box_id, box in enumerate(iterate_annotations(), 1)),
    }
    with atomic_write(path) as temporary_path, temporary_path.open("w") as stream:
        for prefix, (section, entries) in zip("{,,", sections.items(), strict=True):
            stream.write(f'{prefix}"{section}": [')
            for index, entry in enumerate(entries):
                stream.write((",\n" if index else "\n") + json.dumps(entry))
            stream.write("]\n")
        stream.write("}\n")


def build_prediction_row(findings: Findings, classes: Classes, threshold: float) -> dict[str, Any]:
    """Return a frame's row of `predictions.csv`, without the `file` column."""
    row: dict[str, Any] = {"label": "", "score": round(findings.score(classes), SCORE_DECIMALS)}
    if findings.probabilities is not None:
        row["label"] = findings.label(classes, threshold)
        for name, probability in zip(classes.names, findings.probabilities.tolist(), strict=True):
            row[f"p_{name}"] = round(probability, SCORE_DECIMALS)
    elif findings.boxes is not None:
        reported = findings.boxes[findings.boxes.reported]
        if reported:
            row["label"] = classes.names[reported.labels[reported.scores.argmax()] - 1]
        row["lesions"] = len(reported)
    row["disagreement"] = None if findings.disagreement is None else round(findings.disagreement, SCORE_DECIMALS)
    return row


class ImageWriter:
    """Writes each frame's mask and overlay as it arrives, and the tables from the journal at the end."""

    def __init__(self, output_directory: Path, frames: Sequence[Frame], classes: Classes, threshold: float) -> None:
        self._output_directory, self._classes, self._threshold = output_directory, classes, threshold
        self._names = make_output_names(frames)

    def write_frame(self, frame: Frame, image: Image, findings: Findings) -> Record:
        """Write the frame's images, and return its journal record. The record's keys are a stored format."""
        name = self._names[frame.id]
        if findings.mask is not None:
            binary_mask = (findings.mask > 0).view(np.uint8) * np.uint8(255)
            write_image(self._output_directory / "masks" / f"{name}.png", binary_mask)
            if len(self._classes.names) > 1:
                write_image(self._output_directory / "class_masks" / f"{name}.png", findings.mask)
        if findings.probability_map is not None:
            write_image(self._output_directory / "probabilities" / f"{name}.png", findings.probability_map)
        overlay = draw_findings(blank_outside_view(image, image), findings, PREDICTION_COLOR)
        write_image(self._output_directory / "overlays" / f"{name}.jpg", overlay)
        return {
            "file": frame.id,
            "size": image.shape[:2],
            "row": build_prediction_row(findings, self._classes, self._threshold),
            "boxes": None if findings.boxes is None else to_coco_boxes(findings.boxes),
        }

    def write_tables(self, journal: JsonlLog) -> None:
        first_record = next(iter(journal))
        rows = ([record["file"], *record["row"].values()] for record in journal)
        write_csv(self._output_directory / "predictions.csv", ["file", *first_record["row"]], rows)
        if first_record["boxes"] is not None:
            write_coco(self._output_directory / "detections.json", lambda: journal, self._classes.names)
