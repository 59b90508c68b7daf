"""Video metrics: a video's events against its lesions."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mucosa.metrics.bootstrap import estimate_intervals
from mucosa.metrics.weighted import weighted_ratio


@dataclass(frozen=True, slots=True)
class MatchedFinding:
    """A reported box, or a flagged frame, compared with the ground truth."""

    row: int  # the position among the video's labelled frames
    is_correct: bool
    lesion_id: Hashable | None = None  # the lesion that it detects; None for an error or a duplicate


@dataclass(frozen=True, slots=True)
class MatchedEvent:
    findings: Sequence[MatchedFinding]  # in time order
    confirmation_row: int | None  # where a live system would raise the alarm; None if the findings never persist

    @property
    def is_false_alarm(self) -> bool:
        return 2 * sum(finding.is_correct for finding in self.findings) < len(self.findings)


@dataclass(frozen=True, slots=True)
class VideoOutcome:
    lesion_count: int
    detected_lesion_count: int
    total_delay_s: float
    event_count: int
    false_alarm_count: int
    duration_s: float
    event_duration_s: float


def count_video_outcomes(
    times_s: NDArray[np.float64],
    durations_s: NDArray[np.float64],
    lesion_ids: Sequence[Sequence[Hashable]],
    events: Sequence[MatchedEvent],
) -> VideoOutcome:
    """Count one video's outcomes. The first three arguments have one entry per labelled frame.

    A lesion is detected by a confirmed event that is not a false alarm, or by findings on at least half of its frames.
    """
    frame_counts = Counter(lesion_id for row_ids in lesion_ids for lesion_id in row_ids)
    first_rows = {lesion_id: row for row in reversed(range(len(lesion_ids))) for lesion_id in lesion_ids[row]}
    hit_rows: dict[Hashable, list[int]] = defaultdict(list)
    alarm_rows: dict[Hashable, list[int]] = defaultdict(list)
    is_in_event = np.zeros(len(times_s), bool)
    for event in events:
        is_in_event[event.findings[0].row : event.findings[-1].row + 1] = True
        confirmation_row = None if event.is_false_alarm else event.confirmation_row
        for finding in event.findings:
            if finding.lesion_id is not None:
                hit_rows[finding.lesion_id].append(finding.row)
                if confirmation_row is not None:
                    alarm_rows[finding.lesion_id].append(max(finding.row, confirmation_row))
    for lesion_id, rows in hit_rows.items():
        if lesion_id not in alarm_rows and 2 * len(rows) >= frame_counts[lesion_id]:
            alarm_rows[lesion_id] = rows
    return VideoOutcome(
        lesion_count=len(frame_counts),
        detected_lesion_count=len(alarm_rows),
        total_delay_s=sum(times_s[min(rows)] - times_s[first_rows[key]] for key, rows in alarm_rows.items()),
        event_count=len(events),
        false_alarm_count=sum(event.is_false_alarm for event in events),
        duration_s=float(durations_s.sum()),
        event_duration_s=float(durations_s[is_in_event].sum()),
    )


def summarize_video_outcomes(outcomes: Sequence[VideoOutcome], groups: NDArray[np.int64]) -> dict[str, Any]:
    """Return the `video` entry of `metrics.json`. `groups` holds each video's bootstrap group."""
    lesion_counts = [outcome.lesion_count for outcome in outcomes]
    detected_counts = [outcome.detected_lesion_count for outcome in outcomes]
    minutes = [outcome.duration_s / 60 for outcome in outcomes]
    metrics = {
        "lesion_sensitivity": weighted_ratio(detected_counts, lesion_counts),
        "false_alarms_per_minute": weighted_ratio([outcome.false_alarm_count for outcome in outcomes], minutes),
        "delay_s": weighted_ratio([outcome.total_delay_s for outcome in outcomes], detected_counts),
        "share_to_read": weighted_ratio([outcome.event_duration_s / 60 for outcome in outcomes], minutes),
    }
    return {
        "videos": len(outcomes),
        "lesions": sum(lesion_counts),
        "events": sum(outcome.event_count for outcome in outcomes),
        "minutes": sum(minutes),
        "metrics": estimate_intervals(metrics, groups),
    }
