"""Frame-by-frame analysis of a video or a live stream, without look-ahead."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass, replace
from itertools import chain, islice
from numbers import Real
from typing import TYPE_CHECKING

from mucosa.errors import InputError
from mucosa.inference.events import Event, EventBuilder
from mucosa.inference.frame_record import FrameRecord, extract_detections
from mucosa.inference.motion import Motion, MotionEstimator
from mucosa.inference.tracking import DEFAULT_OPTIONS, Tracker
from mucosa.structures.findings import Findings

if TYPE_CHECKING:
    from mucosa.data.io.video import DecodedFrame
    from mucosa.inference.predictor import FramePrediction, ImageLike, Predictor

_MAX_FPS = 10_000
_SINGLE_FRAME_PERIOD_S = 1.0


@dataclass(frozen=True, slots=True)
class FrameTiming:
    index: int
    time_s: float
    period_s: float  # the interval since the previous frame


@dataclass(frozen=True, slots=True)
class TrackedFrame:
    """The result of `Predictor.track` for one frame."""

    index: int
    time_s: float
    findings: Findings
    events: list[Event]  # those that have finished since the previous frame
    open_events: list[Event]  # those in progress, up to this frame


class LiveAnalyzer:
    """Turns each frame's prediction into a record, and follows tracks and events as the frames arrive."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor
        self._tracker = Tracker(predictor.threshold, look_ahead_s=0)
        self.motion_estimator = MotionEstimator()
        self.event_builder = EventBuilder(predictor.classes, predictor.threshold)

    def build_record(self, timing: FrameTiming, prediction: FramePrediction, findings: Findings) -> FrameRecord:
        """Return the untracked record of the next frame. `findings` is the fusion of `prediction`."""
        min_mask_score = DEFAULT_OPTIONS.weak_score_ratio * self._predictor.threshold
        detections = extract_detections(findings, prediction.members, min_mask_score)
        motion = Motion()
        if detections is not None:
            motion = self.motion_estimator.update(timing.index, timing.time_s, prediction.image, prediction.view)
        height, width = prediction.image.shape[:2]
        return FrameRecord(
            index=timing.index,
            time_s=timing.time_s,
            period_s=timing.period_s,
            size=(height, width),
            detections=detections,
            probabilities=findings.probabilities,
            disagreement=findings.disagreement,
            motion=motion,
        )

    def track_record(self, record: FrameRecord) -> tuple[FrameRecord, list[Event]]:
        """Return the tracked form of the next untracked `record`, and the events that have finished."""
        (tracked_record,) = self._tracker.update(record)
        return tracked_record, self.event_builder.update(tracked_record)


def check_fps(fps: float, name: str) -> None:
    if not isinstance(fps, Real) or not 0 < fps < _MAX_FPS:
        raise InputError(f"{name} is {fps!r}, which is not a frame rate.\nGive the frames per second, such as 25.")


def check_supports_video(predictor: Predictor) -> None:
    if predictor.metadata.task == "classify" and not predictor.classes.normal:
        raise InputError("This model has no normal class, so every frame would be an event.\nTrain it with --normal.")


def attach_timing(frames: Iterable[DecodedFrame]) -> Iterator[tuple[FrameTiming, DecodedFrame]]:
    """Pair each frame with its timing. The first frame takes the period of the second."""
    iterator = iter(frames)
    previous_frame = next(iterator, None)
    if previous_frame is None:
        return
    next_frames = list(islice(iterator, 1))
    period_s = next_frames[0].time_s - previous_frame.time_s if next_frames else _SINGLE_FRAME_PERIOD_S
    yield FrameTiming(previous_frame.index, previous_frame.time_s, period_s), previous_frame
    for frame in chain(next_frames, iterator):
        yield FrameTiming(frame.index, frame.time_s, frame.time_s - previous_frame.time_s), frame
        previous_frame = frame


def track_frames(predictor: Predictor, frames: Iterable[ImageLike], fps: float) -> Iterator[TrackedFrame]:
    """Implement `Predictor.track`. Each result is yielded before the next frame is requested."""
    analyzer = LiveAnalyzer(predictor)
    frame_count = len(frames) if isinstance(frames, Sized) else None
    result = None
    try:
        for index, image in enumerate(frames):
            prediction = predictor.predict_frame(image, f"Frame {index}")
            findings = predictor.to_findings(prediction.members)
            record = analyzer.build_record(FrameTiming(index, index / fps, 1 / fps), prediction, findings)
            record, events = analyzer.track_record(record)
            findings = replace(record.to_findings(), heat=findings.heat)
            result = TrackedFrame(index, record.time_s, findings, events, analyzer.event_builder.open_events)
            if index + 1 == frame_count:
                result = replace(result, events=events + result.open_events, open_events=[])
            yield result
    finally:
        # The end of an iterator is known only after its last result was yielded.
        if result is not None:
            result.events.extend(result.open_events)
