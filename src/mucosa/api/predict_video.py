"""The video and camera parts of `predict`."""

from __future__ import annotations

import signal
import threading
import time
from array import array
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import count, islice, takewhile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mucosa.data.dataset import Frame
from mucosa.data.io.camera import Camera
from mucosa.data.io.frames import ImageReader
from mucosa.data.io.video import DecodedFrame, read_duration_s
from mucosa.errors import InputError
from mucosa.inference.events import DEFAULT_FRAME_PERIOD_S
from mucosa.inference.frame_record import FrameRecord
from mucosa.inference.journal import VideoJournal
from mucosa.inference.motion import REFERENCE_TIMEOUT_S, Motion
from mucosa.inference.predictor import FramePrediction, Predictor
from mucosa.inference.streaming import FrameTiming, LiveAnalyzer, attach_timing
from mucosa.inference.tracking import LOOK_AHEAD_S, track_records
from mucosa.reports.overlay_video import write_overlay_video
from mucosa.reports.video_results import write_video_results
from mucosa.reports.video_review import render_thumbnail
from mucosa.utils.io import write_json
from mucosa.utils.progress import log_message, show_progress


def predict_video(
    predictor: Predictor,
    video: Frame,
    decode_frames: Callable[[], Iterator[DecodedFrame]],
    journal_path: Path,
    output_directory: Path,
    *,
    overlay_video: bool,
) -> list[str]:
    """Journal the frames that are not yet journaled, then track and write them all. Return any decoding error."""
    classes, threshold = predictor.classes, predictor.threshold
    journal, analyzer = VideoJournal(journal_path, classes), LiveAnalyzer(predictor)
    errors: list[str] = []

    def decode_until_error() -> Iterator[DecodedFrame]:
        with show_progress(video.id, read_duration_s(video.path) if video.path.is_file() else None) as update_progress:
            try:
                for frame in decode_frames():
                    update_progress(frame.time_s)
                    yield frame
            except InputError as error:
                errors.append(str(error))

    frames = attach_timing(decode_until_error())
    _restore_analyzer(analyzer, journal, frames)
    readers: Iterator[tuple[FrameTiming, ImageReader]] = ((timing, frame.pixels) for timing, frame in frames)
    # A frame whose pixels cannot be read ends the video, so that the journal's lines stay aligned with the frames.
    predictions = takewhile(
        lambda item: item[0].index == len(journal), predictor.predict_frames(readers, errors=errors)
    )
    journal.extend(_analyze_frame(predictor, analyzer, timing, prediction) for timing, prediction in predictions)
    if len(journal):
        error_message = errors[0].replace(str(video.path), video.id) if errors else None
        write_video_results(output_directory, video.id, journal, classes, threshold, LOOK_AHEAD_S, error_message)
        if overlay_video:
            records = track_records(journal, threshold)
            write_overlay_video(output_directory / "overlay.mp4", records, decode_frames(), classes, threshold)
    return errors


def _restore_analyzer(
    analyzer: LiveAnalyzer, journal: VideoJournal, frames: Iterator[tuple[FrameTiming, DecodedFrame]]
) -> None:
    """Replay `journal` into `analyzer`, and advance `frames` past the journaled frames."""
    recent_frames: deque[tuple[DecodedFrame, Motion]] = deque()
    for record, (_, frame) in zip(journal, islice(frames, len(journal)), strict=False):
        analyzer.track_record(record)
        recent_frames.append((frame, record.motion))
        while recent_frames[0][0].time_s < frame.time_s - REFERENCE_TIMEOUT_S:
            recent_frames.popleft()
    for frame, motion in recent_frames:
        analyzer.motion_estimator.restore(frame.time_s, frame.pixels(), motion)


def _analyze_frame(
    predictor: Predictor, analyzer: LiveAnalyzer, timing: FrameTiming, prediction: FramePrediction
) -> FrameRecord:
    """Return the untracked record, with a thumbnail for each event whose highest score so far is in this frame."""
    findings = predictor.to_findings(prediction.members)
    record = analyzer.build_record(timing, prediction, findings)
    tracked_record, _ = analyzer.track_record(record)
    thumbnails = {
        track_id: render_thumbnail(prediction.image, findings, tracked_record, track_id)
        for track_id in analyzer.event_builder.peak_track_ids
    }
    return replace(record, thumbnails=thumbnails)


def predict_camera(predictor: Predictor, device: Path, journal_directory: Path, output_directory: Path) -> list[str]:
    """Analyze `device` until SIGINT, SIGTERM or its end, and write the results. Return any device error."""
    name, journal = _open_camera_session(predictor, journal_directory, output_directory)
    camera, analyzer = Camera(device), LiveAnalyzer(predictor)
    latencies_s, errors = array("f"), []

    def analyze_frames() -> Iterator[FrameRecord]:
        previous_time_s, last_track_id = None, 0
        for captured in camera:
            frame = captured.frame
            period_s = DEFAULT_FRAME_PERIOD_S if previous_time_s is None else frame.time_s - previous_time_s
            timing, previous_time_s = FrameTiming(frame.index, frame.time_s, period_s), frame.time_s
            record = _analyze_frame(predictor, analyzer, timing, predictor.predict_frame(frame.pixels()))
            latencies_s.append(time.monotonic() - captured.capture_time_s)
            for event in sorted(analyzer.event_builder.open_events, key=lambda event: event.track_id):
                if event.track_id > last_track_id:
                    last_track_id = event.track_id
                    log_message(
                        f"{frame.time_s:.2f} s: {event.label} (track {event.track_id}, score {event.score:.2f})"
                    )
            yield record

    log_message(f"Reading {device}. Press Ctrl-C to stop and write the results.")
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, signal_number, signal.signal(signal_number, lambda *_: camera.stop()))
        try:
            journal.extend(analyze_frames())
        except InputError as error:
            errors.append(str(error))
    if len(journal):
        _write_latency(output_directory / name / "latency.json", np.array(latencies_s), camera.frame_count)
        _write_camera_results(predictor, journal, output_directory / name, errors[0] if errors else None)
    return errors


def _open_camera_session(
    predictor: Predictor, journal_directory: Path, output_directory: Path
) -> tuple[str, VideoJournal]:
    """Return an unused session name and its journal, after writing the results of any killed session."""
    names = ("camera" if number == 1 else f"camera-{number}" for number in count(1))
    while True:
        name = next(names)
        if (output_directory / name / "events.csv").exists():
            continue
        journal = VideoJournal(journal_directory / name, predictor.classes)
        if not len(journal):
            return name, journal
        _write_camera_results(predictor, journal, output_directory / name, "The command was killed")


def _write_camera_results(
    predictor: Predictor, journal: VideoJournal, directory: Path, error_message: str | None
) -> None:
    # Without look-ahead, the files hold what was reported live.
    write_video_results(directory, directory.name, journal, predictor.classes, predictor.threshold, 0, error_message)


def _write_latency(path: Path, latencies_s: NDArray[np.float32], frame_count: int) -> None:
    median, p95, maximum = (round(1000 * value, 1) for value in np.percentile(latencies_s, [50, 95, 100]).tolist())
    dropped_count = frame_count - len(latencies_s)
    latency_ms = {"median": median, "p95": p95, "max": maximum}
    write_json(path, {"frames": frame_count, "dropped_frames": dropped_count, "latency_ms": latency_ms})
    log_message(
        f"Analyzed {len(latencies_s):,} frames and dropped {dropped_count:,}. "
        f"Latency from decoded frame to findings: median {median} ms, 95th percentile {p95} ms."
    )
