"""`overlay.mp4`: a video's field of view with the tracked findings drawn on it."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from mucosa.data.io.video import DecodedFrame
from mucosa.data.io.video_writer import write_video
from mucosa.inference.frame_record import FrameRecord
from mucosa.reports.visualization import PREDICTION_COLOR, VideoViewBlanker, draw_findings
from mucosa.structures.findings import Boxes, Classes, Findings, Image


def write_overlay_video(
    path: Path, records: Iterable[FrameRecord], frames: Iterable[DecodedFrame], classes: Classes, threshold: float
) -> None:
    """Draw the outlines and boxes of the tracked `records` or, for a classifier, a border on flagged frames."""
    blanker = VideoViewBlanker()

    def draw_frame(record: FrameRecord, frame: DecodedFrame) -> tuple[float, Image]:
        image, findings = frame.pixels(), record.to_findings()
        if findings.probabilities is not None and findings.label(classes, threshold) not in classes.normal:
            height, width = record.size
            findings = Findings(boxes=Boxes.from_arrays([2, 2, width - 3, height - 3], findings.score(classes)))
        return record.time_s, draw_findings(blanker.blank(image, image), findings, PREDICTION_COLOR)

    # `records` comes first, so that a damaged video is not decoded beyond its last record.
    write_video(path, map(draw_frame, records, frames))
