"""`review.html`, on which a user accepts or rejects a video's events."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mucosa.inference.events import DEFAULT_FRAME_PERIOD_S, Event
from mucosa.inference.frame_record import FrameRecord
from mucosa.reports.html import write_page
from mucosa.reports.visualization import PREDICTION_COLOR, draw_findings, encode_page_image
from mucosa.structures.findings import Classes, Findings, Image
from mucosa.structures.images import shrink_image
from mucosa.utils.hashing import compute_digest

MAX_THUMBNAILS = 500
_THUMBNAIL_SIZE = 440
_DRAWING_SIZE = 960  # large enough for a view that fills half of the screen
_TIMELINE_POINT_COUNT = 1200


def render_thumbnail(image: Image, findings: Findings, tracked_record: FrameRecord, track_id: int) -> str:
    """Return a data URI of the field of view, with only that track drawn on it, or with a classifier's heat."""
    image = shrink_image(image, _DRAWING_SIZE)
    if tracked_record.detections is not None:
        scale = len(image) / tracked_record.size[0]
        detections = tuple(
            replace(detection, xyxy=detection.xyxy * scale)
            for detection in tracked_record.detections
            if detection.track_id == track_id
        )
        findings = replace(tracked_record, size=(image.shape[0], image.shape[1]), detections=detections).to_findings()
    return encode_page_image(image, draw_findings(image, findings, PREDICTION_COLOR), _THUMBNAIL_SIZE)


def write_review_page(
    path: Path,
    video_name: str,
    events: Sequence[Event],
    times_s: NDArray[np.float64],
    scores: NDArray[np.float64],
    classes: Classes,
    threshold: float,
    error_message: str | None,
) -> None:
    """Write the page, with `events` in the order given. `times_s` and `scores` have one entry per frame."""
    period_s = float(np.median(np.diff(times_s))) if len(times_s) > 1 else DEFAULT_FRAME_PERIOD_S
    bin_starts = np.unique(np.searchsorted(times_s, np.linspace(0, times_s[-1], _TIMELINE_POINT_COUNT, endpoint=False)))
    is_in_event = np.zeros(len(times_s), bool)
    for event in events:
        is_in_event[times_s.searchsorted(event.start_s) : times_s.searchsorted(event.end_s, "right")] = True
    # Browsers share one storage among all local files, so the key identifies the video and the model's events.
    identity = [(event.track_id, event.start_frame, event.end_frame, f"{event.score:.6f}") for event in events]
    write_page(
        path,
        "review.html",
        video_name=video_name,
        storage_key=f"mucosa-review-{compute_digest(ascii((video_name, identity)).encode() + scores.tobytes())}",
        frame_count=len(times_s),
        duration_s=times_s[-1] + period_s,
        event_fraction=is_in_event.mean(),
        timeline=zip(
            times_s[bin_starts].round(3).tolist(),
            np.maximum.reduceat(scores, bin_starts).round(3).tolist(),
            strict=True,
        ),
        events=events,
        labels=[label for label in classes.names if label not in classes.normal],
        normal_label=next(iter(classes.normal), "normal"),
        threshold=threshold,
        error_message=error_message,
    )
