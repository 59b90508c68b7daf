"""The stored form of `FrameRecord`. Its keys are a stored format, independent of the Python names."""

from __future__ import annotations

import base64
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from mucosa.inference.events import DEFAULT_FRAME_PERIOD_S
from mucosa.inference.frame_record import BOX_DECIMALS, Detection, FrameRecord
from mucosa.inference.motion import Motion
from mucosa.structures.findings import Classes
from mucosa.utils.jsonl_log import JsonlLog, Record


class VideoJournal:
    """The untracked records of one video, from which an interrupted job resumes.

    Format 1 lacks `period_s`, `motion`, `thumbnails` and each box's `mask`. Its `picture` is not read.
    """

    def __init__(self, path: Path, classes: Classes) -> None:
        self.path = path
        self._log = JsonlLog(path)
        self._probability_keys = [f"p_{name}" for name in classes.names]

    def __len__(self) -> int:
        return len(self._log)

    def __iter__(self) -> Iterator[FrameRecord]:
        return map(self._deserialize_record, self._log)

    def extend(self, records: Iterator[FrameRecord]) -> None:
        self._log.extend(map(self._serialize_record, records))

    def _serialize_record(self, record: FrameRecord) -> Record:
        row = {"disagreement": record.disagreement}
        if record.probabilities is not None:
            row |= zip(self._probability_keys, record.probabilities.tolist(), strict=True)
        flow = None if record.motion.flow is None else record.motion.flow.tolist()
        return {
            "frame": record.index,
            "time_s": record.time_s,
            "period_s": record.period_s,
            "size": record.size,
            "row": row,
            "boxes": None if record.detections is None else list(map(_serialize_detection, record.detections)),
            "motion": {"scene": record.motion.scene_id, "view": record.motion.view, "flow": flow},
            "thumbnails": list(record.thumbnails.items()),
        }

    def _deserialize_record(self, stored: Record) -> FrameRecord:
        detections = probabilities = None
        if stored["boxes"] is None:
            probabilities = np.array([stored["row"][key] for key in self._probability_keys], np.float32)
        else:
            detections = tuple(map(_deserialize_detection, stored["boxes"]))
        motion = stored.get("motion", {"scene": 0, "view": None, "flow": None})
        flow = None if motion["flow"] is None else np.array(motion["flow"], np.int32)
        mean_period_s = stored["time_s"] / stored["frame"] if stored["frame"] else DEFAULT_FRAME_PERIOD_S
        return FrameRecord(
            index=stored["frame"],
            time_s=stored["time_s"],
            period_s=stored.get("period_s", mean_period_s),
            size=tuple(stored["size"]),
            detections=detections,
            probabilities=probabilities,
            disagreement=stored["row"]["disagreement"],
            motion=Motion(motion["scene"], motion["view"] and tuple(motion["view"]), flow),
            thumbnails=dict(stored.get("thumbnails", ())),
        )


def _serialize_detection(detection: Detection) -> dict[str, Any]:
    x0, y0, x1, y1 = detection.xyxy.tolist()
    stored: dict[str, Any] = {
        "bbox": [x0, y0, round(x1 - x0, BOX_DECIMALS), round(y1 - y0, BOX_DECIMALS)],
        "score": detection.score,
        "category_id": detection.label,
        "reported": detection.reported,
    }
    if detection.mask is not None:
        png = cv2.imencode(".png", detection.mask, [cv2.IMWRITE_PNG_BILEVEL, 1])[1]
        stored["mask"] = base64.b64encode(png.tobytes()).decode()
    return stored


def _deserialize_detection(stored: dict[str, Any]) -> Detection:
    x, y, width, height = stored["bbox"]
    mask = None
    if "mask" in stored:
        png = np.frombuffer(base64.b64decode(stored["mask"]), np.uint8)
        mask = np.asarray(cv2.imdecode(png, cv2.IMREAD_GRAYSCALE), np.uint8)
    xyxy = np.array([x, y, x + width, y + height], float).round(BOX_DECIMALS)
    return Detection(xyxy, stored["score"], stored["category_id"], stored["reported"], mask)
