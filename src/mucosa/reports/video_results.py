"""The tables that `predict` writes for a video."""

from __future__ import annotations

import heapq
from array import array
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from mucosa.inference.events import Event, EventBuilder
from mucosa.inference.frame_record import SCORE_DECIMALS, Detection, FrameRecord
from mucosa.inference.journal import VideoJournal
from mucosa.inference.tracking import track_records
from mucosa.reports.video_review import MAX_THUMBNAILS, write_review_page
from mucosa.reports.writers import build_prediction_row, to_coco_boxes, write_coco
from mucosa.structures.findings import Classes
from mucosa.utils.io import write_csv
from mucosa.utils.jsonl_log import JsonlLog, Record

_TIME_DECIMALS = 4


def write_video_results(
    output_directory: Path,
    video_name: str,
    journal: VideoJournal,
    classes: Classes,
    threshold: float,
    look_ahead_s: float,
    error_message: str | None = None,
) -> list[Event]:
    """Track the records of `journal`, write the tables and the review page, and return the events.

    Args:
        error_message: Why the video ended early, for the page to show.
    """
    event_builder, collector = EventBuilder(classes, threshold), _EventCollector()
    times_s, scores = array("d"), array("d")

    def build_rows() -> Iterator[Record]:
        for record in track_records(journal, threshold, look_ahead_s):
            collector.extend(event_builder.update(record))
            row = _build_output_record(record, video_name, classes, threshold)
            times_s.append(record.time_s)
            scores.append(row["row"]["score"])
            yield row

    # The writers read the tracked frames three times, so these go to disk instead of being tracked again.
    tracked_path = journal.path.with_name(f"{journal.path.name}-tracked")
    tracked_path.unlink(missing_ok=True)
    tracked = JsonlLog(tracked_path)
    tracked.extend(build_rows())
    collector.extend(event_builder.open_events)
    events = collector.get_ranked_events()

    write_csv(output_directory / "frames.csv", list(next(iter(tracked))["row"]), (r["row"].values() for r in tracked))
    write_coco(output_directory / "detections.json", lambda: tracked, classes.names)
    write_review_page(
        output_directory / "review.html",
        video_name,
        events,
        np.array(times_s),
        np.array(scores),
        classes,
        threshold,
        error_message,
    )
    _write_events(output_directory / "events.csv", events)
    tracked_path.unlink()
    return events


class _EventCollector:
    """Keeps every event, but the thumbnails of only the `MAX_THUMBNAILS` with the highest scores."""

    def __init__(self) -> None:
        self._events: list[Event] = []
        self._thumbnail_heap: list[tuple[float, int]] = []  # (score, negated index)

    def extend(self, events: list[Event]) -> None:
        for event in events:
            heapq.heappush(self._thumbnail_heap, (event.score, -len(self._events)))
            self._events.append(event)
            if len(self._thumbnail_heap) > MAX_THUMBNAILS:
                index = -heapq.heappop(self._thumbnail_heap)[1]
                self._events[index] = replace(self._events[index], thumbnail=None)

    def get_ranked_events(self) -> list[Event]:
        return sorted(self._events, key=lambda event: -event.score)


def _build_output_record(record: FrameRecord, video_name: str, classes: Classes, threshold: float) -> Record:
    findings = record.to_findings(with_mask=False)
    row = {"frame": record.index, "time_s": round(record.time_s, _TIME_DECIMALS), "score": None}
    row |= build_prediction_row(findings, classes, threshold)
    boxes = [] if findings.boxes is None else to_coco_boxes(findings.boxes)
    for box, detection in zip(boxes, record.detections or (), strict=True):
        box["detector_score"] = detection.detector_score
        if detection.reported:
            box["track_id"] = detection.track_id
            if rle := encode_rle(detection, record.size):
                box["segmentation"] = rle
    return {"file": f"{video_name}#{record.index}", "size": record.size, "row": row, "boxes": boxes}


def encode_rle(detection: Detection, frame_size: tuple[int, int]) -> dict[str, Any] | None:
    """Return the mask in COCO's compressed run-length encoding, in time proportional to the box's area."""
    from faster_coco_eval.core import mask as coco_mask

    if (raster := detection.rasterize_mask(frame_size)) is None:
        return None
    (rows, columns), foreground = raster
    height, width = frame_size
    # COCO scans column by column. An edge is a row whose value differs from the row above it.
    padded = cv2.copyMakeBorder(cv2.transpose(foreground.view(np.uint8)), 0, 0, 1, 1, cv2.BORDER_CONSTANT)
    edge_columns, edge_rows = np.divmod(np.flatnonzero(np.diff(padded.ravel().view(bool))), padded.shape[1])
    offsets, repeats = np.unique((edge_columns + columns.start) * height + edge_rows + rows.start, return_counts=True)
    # Two edges coincide where a run continues from the bottom of one column into the top of the next.
    offsets = offsets[(repeats == 1) & (offsets < height * width)]
    counts = np.diff(offsets, prepend=0, append=height * width)
    rle = coco_mask.frPyObjects({"size": [height, width], "counts": counts.tolist()}, height, width)
    return {"size": [height, width], "counts": rle["counts"].decode()}


def _write_events(path: Path, events: list[Event]) -> None:
    columns = ["start_s", "end_s", "peak_s", "label", "score", "start_frame", "end_frame", "track_id"]
    rows = (
        [
            *(round(time_s, _TIME_DECIMALS) for time_s in (event.start_s, event.end_s, event.peak_s)),
            event.label,
            round(event.score, SCORE_DECIMALS),
            event.start_frame,
            event.end_frame,
            event.track_id,
        ]
        for event in sorted(events, key=lambda event: (event.start_frame, event.track_id))
    )
    write_csv(path, columns, rows)
