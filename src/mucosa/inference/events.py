"""Events: the time spans in which a lesion is reported."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from mucosa.inference.frame_record import FrameRecord
from mucosa.structures.findings import Classes, Findings

MAX_EVENT_GAP_S = 1.0  # a lesion that is lost for no longer than this continues its event
DEFAULT_FRAME_PERIOD_S = 0.04
_MIN_DURATION_S = 0.09  # three frames at 25 or 30 fps, with a margin for timestamp jitter
_MAX_HIT_COUNT = 100
_CAPSULE_FRAME_PERIOD_S = 0.15  # at 6 fps and below, a lesion often appears in one frame only
_CONFIDENT_FRACTION = 0.8  # of the way from the threshold to 1


@dataclass(frozen=True, slots=True)
class Event:
    """One lesion, from its first reported frame to its last. `score` and `label` are those of the peak frame."""

    track_id: int
    label: str
    score: float
    start_frame: int
    end_frame: int  # inclusive
    peak_frame: int
    start_s: float
    end_s: float
    peak_s: float
    thumbnail: str | None = field(default=None, repr=False)  # a data URI, for the review page


def is_gap_exceeded(elapsed_s: float, period_s: float, max_gap_s: float = MAX_EVENT_GAP_S) -> bool:
    """Return whether `elapsed_s` exceeds `max_gap_s`. Consecutive frames, `period_s` apart, never do."""
    return elapsed_s > max(max_gap_s, period_s) + 1e-6


class Evidence:
    """Decides when the reported findings of one candidate lesion confirm it.

    They must cover `min_duration_s`, with more hits than misses. At a capsule's frame rate one frame does.
    """

    def __init__(self, min_duration_s: float = _MIN_DURATION_S) -> None:
        self._min_duration_s = min_duration_s
        self._hit_times_s: deque[float] = deque(maxlen=_MAX_HIT_COUNT)
        self.is_confirmed = False

    def add_hit(self, time_s: float, period_s: float, *, is_conclusive: bool = False) -> None:
        """Count a reported finding. One that `is_conclusive` confirms the lesion by itself."""
        self._hit_times_s.append(time_s)
        if is_conclusive or period_s >= _CAPSULE_FRAME_PERIOD_S:
            self.is_confirmed = True
            return
        min_hit_count = min(max(2, math.ceil(self._min_duration_s / max(period_s, 1e-6))), _MAX_HIT_COUNT)
        if len(self._hit_times_s) >= min_hit_count:
            window_s = time_s - self._hit_times_s[-min_hit_count]
            self.is_confirmed |= window_s < (2 * min_hit_count - 1.5) * period_s


def is_confident(score: float, threshold: float) -> bool:
    """Return whether `score` is high enough for a single frame to be an event: 0.9 at `threshold=0.5`."""
    return score >= threshold + _CONFIDENT_FRACTION * (1 - threshold)


@dataclass(frozen=True, slots=True)
class _Observation:
    track_id: int  # 0 for a classifier
    label: str
    score: float


@dataclass
class _OpenEvent:
    event: Event
    evidence: Evidence = field(default_factory=Evidence)


class EventBuilder:
    """Groups tracked frames into events: one per track or, for a classifier, per confirmed run of flagged frames."""

    def __init__(self, classes: Classes, threshold: float) -> None:
        self._classes, self._threshold = classes, threshold
        self._open_events: dict[int, _OpenEvent] = {}
        self._classifier_event_count = 0
        self.peak_track_ids: list[int] = []  # the tracks whose highest score so far is in the latest frame

    @property
    def open_events(self) -> list[Event]:
        """The confirmed events that have not finished."""
        return [entry.event for entry in self._open_events.values() if entry.evidence.is_confirmed]

    def update(self, record: FrameRecord) -> list[Event]:
        """Add the next frame, and return the events that have finished."""
        finished_events = []
        for track_id, entry in list(self._open_events.items()):
            if is_gap_exceeded(record.time_s - entry.event.end_s, record.period_s):
                del self._open_events[track_id]
                if entry.evidence.is_confirmed:
                    finished_events.append(entry.event)
        self.peak_track_ids = []
        for observation in self._get_observations(record):
            self._add_observation(record, observation)
        return finished_events

    def _get_observations(self, record: FrameRecord) -> Iterable[_Observation]:
        if record.detections is not None:
            return [
                _Observation(detection.track_id, self._classes.names[detection.label - 1], detection.score)
                for detection in record.detections
                if detection.reported
            ]
        findings = Findings(record.probabilities)
        label = findings.label(self._classes, self._threshold)
        return [] if label in self._classes.normal else [_Observation(0, label, findings.score(self._classes))]

    def _add_observation(self, record: FrameRecord, observation: _Observation) -> None:
        track_id, index, time_s = observation.track_id, record.index, record.time_s
        if track_id not in self._open_events:
            event = Event(track_id, observation.label, -math.inf, index, index, index, time_s, time_s, time_s)
            self._open_events[track_id] = _OpenEvent(event)
        entry = self._open_events[track_id]
        thumbnail = record.thumbnails.get(track_id, entry.event.thumbnail)
        event = replace(entry.event, end_frame=index, end_s=time_s, thumbnail=thumbnail)
        if observation.score > event.score:
            event = replace(event, label=observation.label, score=observation.score, peak_frame=index, peak_s=time_s)
            self.peak_track_ids.append(track_id)
        # The tracker reports only confirmed tracks.
        is_conclusive = track_id > 0 or is_confident(observation.score, self._threshold)
        entry.evidence.add_hit(time_s, record.period_s, is_conclusive=is_conclusive)
        if entry.evidence.is_confirmed and event.track_id == 0:
            self._classifier_event_count += 1
            event = replace(event, track_id=self._classifier_event_count)
        entry.event = event
