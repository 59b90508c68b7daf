"""Matches the findings on labelled video with its lesions, and groups them into events."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mucosa.data.ground_truth import compute_shape_box
from mucosa.inference.events import DEFAULT_FRAME_PERIOD_S, Evidence, is_confident, is_gap_exceeded
from mucosa.inference.tracking import DEFAULT_OPTIONS, assign_pairs
from mucosa.metrics.frame_result import FrameResult
from mucosa.metrics.video import (
    MatchedEvent,
    MatchedFinding,
    VideoOutcome,
    count_video_outcomes,
    summarize_video_outcomes,
)
from mucosa.structures.boxes import compute_box_iou
from mucosa.structures.findings import Classes

_MAX_SPEED = 1.0  # of a lesion, in frame diagonals per second, beyond one box diagonal
_WHOLE_FRAME = np.array([[0, 0, 1, 1]], np.float32)  # stands for a frame label, which is linked by time alone
_NO_BOXES = _WHOLE_FRAME[:0]


class _LinkedBox(NamedTuple):
    time_s: float
    xyxy: NDArray[np.float32]


def compute_video_metrics(results: Sequence[FrameResult], classes: Classes, threshold: float) -> dict[str, Any] | None:
    """Return the `video` entry of `metrics.json`, or None if `results` has no frame of a video file."""
    videos: dict[str, list[FrameResult]] = defaultdict(list)
    for result in results:
        if result.frame.video and result.frame.time_s is not None:
            videos[result.frame.video].append(result)
    if not videos or (results[0].predicted and not classes.normal):
        return None
    outcomes = [_LabelledVideo(frames, classes, threshold).count_outcomes() for frames in videos.values()]
    return summarize_video_outcomes(outcomes, np.array([frames[0].frame.group for frames in videos.values()]))


class _LabelledVideo:
    """The labelled frames of one video, in time order. They may skip frames."""

    def __init__(self, results: Sequence[FrameResult], classes: Classes, threshold: float) -> None:
        self._results = sorted(results, key=lambda result: result.frame.time_s or 0)
        self._classes, self._threshold = classes, threshold
        self._times_s = np.array([result.frame.time_s for result in self._results], float)
        intervals_s = np.diff(self._times_s) if len(results) > 1 else np.array([DEFAULT_FRAME_PERIOD_S])
        index_steps = np.diff([result.frame.index or 0 for result in self._results]) if len(results) > 1 else 1
        periods_s = intervals_s / np.maximum(index_steps, 1)
        self._row_intervals_s = np.append(intervals_s[0], intervals_s)[: len(results)]
        self._periods_s = np.append(periods_s[0], periods_s)[: len(results)]
        # A frame lasts until the next one. Where unlabelled frames follow it, it lasts a typical interval.
        typical_interval_s = np.median(intervals_s)
        durations_s = np.where(index_steps == 1, intervals_s, typical_interval_s)
        self._durations_s = np.append(durations_s, typical_interval_s)[: len(results)]

    def count_outcomes(self) -> VideoOutcome:
        lesion_ids = self._identify_lesions()
        findings_by_event: dict[Hashable, list[MatchedFinding]] = defaultdict(list)
        for row, event_ids in enumerate(self._identify_events()):
            for event_id, finding in zip(event_ids, self._match_findings(row, lesion_ids[row]), strict=True):
                if finding is not None:
                    findings_by_event[event_id].append(finding)
        events = [MatchedEvent(findings, self._find_confirmation(findings)) for findings in findings_by_event.values()]
        # Every reported box is shown to the user, but a classifier's flagged frames count only once they persist.
        if self._results[0].findings.boxes is None:
            events = [event for event in events if event.confirmation_row is not None]
        return count_video_outcomes(self._times_s, self._durations_s, lesion_ids, events)

    def _identify_lesions(self) -> list[list[Hashable]]:
        """Return an id for each lesion of each frame: the annotated id, or else one from linking."""
        boxes, annotated_ids = [], []
        for result in self._results:
            if result.truth is not None:
                boxes.append(result.truth.xyxy)
                annotated_ids.append(_get_annotated_track_ids(result))
            elif result.frame.label in self._classes.normal:
                boxes.append(_NO_BOXES)
                annotated_ids.append([])
            else:
                boxes.append(_WHOLE_FRAME)
                annotated_ids.append([result.frame.lesion_id])
        return self._link_boxes(boxes, annotated_ids)

    def _identify_events(self) -> list[list[Hashable]]:
        """Return an id for each reported finding of each frame: its track id, or else one from linking."""
        boxes: list[NDArray[np.float32]] = []
        track_ids: list[list[str | None]] = []
        for result in self._results:
            if result.findings.boxes is None:
                boxes.append(_NO_BOXES if result.predicted in self._classes.normal else _WHOLE_FRAME)
                track_ids.append([None] * len(boxes[-1]))
                continue
            reported = result.findings.boxes[result.findings.boxes.reported]
            boxes.append(reported.xyxy)
            ids = np.zeros(len(reported), int) if reported.track_ids is None else reported.track_ids
            track_ids.append([str(track_id) if track_id else None for track_id in ids])
        return self._link_boxes(boxes, track_ids)

    def _link_boxes(
        self, boxes: Sequence[NDArray[np.float32]], known_ids: Sequence[Sequence[str | None]]
    ) -> list[list[Hashable]]:
        """Complete `known_ids`. A box without one takes the id of the nearest box of the last second, or a new id."""
        active: dict[int, _LinkedBox] = {}
        new_ids, linked_ids = count(), []
        for row, (xyxy, row_ids) in enumerate(zip(boxes, known_ids, strict=True)):
            time_s, period_s = self._times_s[row], self._periods_s[row]
            active = {key: box for key, box in active.items() if not is_gap_exceeded(time_s - box.time_s, period_s)}
            indices = [index for index, known_id in enumerate(row_ids) if known_id is None]
            matches = {}
            if indices and active:
                keys = list(active)
                affinities = _compute_proximities(
                    xyxy[indices], list(active.values()), time_s, self._results[row].frame.size
                )
                matches = {indices[position]: keys[column] for position, column in assign_pairs(affinities)}
            ids: list[Hashable] = list(row_ids)
            for index in indices:
                ids[index] = key = matches[index] if index in matches else next(new_ids)
                active[key] = _LinkedBox(time_s, xyxy[index])
            linked_ids.append(ids)
        return linked_ids

    def _match_findings(self, row: int, lesion_ids: Sequence[Hashable]) -> list[MatchedFinding | None]:
        """Compare each reported finding of a frame with its lesions. A box in a crowd region gives None."""
        result = self._results[row]
        boxes = result.findings.boxes
        if boxes is None and result.predicted in self._classes.normal:
            return []
        if boxes is None or result.truth is None or result.centre_matches is None:
            finding_count = 1 if boxes is None else int(boxes.reported.sum())
            return [MatchedFinding(row, bool(lesion_ids), next(iter(lesion_ids), None))] * finding_count
        is_match = result.centre_matches[boxes.reported]
        # One box detects one lesion, also where lesions overlap.
        pairs = assign_pairs(is_match * (1 + compute_box_iou(boxes.xyxy[boxes.reported], result.truth.xyxy)))
        detected_ids = {box_index: lesion_ids[lesion_index] for box_index, lesion_index in pairs}
        is_ignored = np.zeros(len(boxes), bool) if result.in_crowd is None else result.in_crowd
        return [
            None if in_crowd else MatchedFinding(row, bool(is_match[index].any()), detected_ids.get(index))
            for index, in_crowd in enumerate(is_ignored[boxes.reported])
        ]

    def _find_confirmation(self, findings: Sequence[MatchedFinding]) -> int | None:
        """Return the row at which an event is confirmed. A tracker's events always are."""
        boxes = self._results[findings[0].row].findings.boxes
        is_tracked = boxes is not None and boxes.track_ids is not None
        evidence = Evidence(DEFAULT_OPTIONS.min_duration_s) if is_tracked else Evidence()
        for finding in findings:
            result = self._results[finding.row]
            is_conclusive = (is_tracked or boxes is None) and is_confident(result.score, self._threshold)
            evidence.add_hit(
                self._times_s[finding.row], self._row_intervals_s[finding.row], is_conclusive=is_conclusive
            )
            if evidence.is_confirmed:
                return finding.row
        return findings[-1].row if is_tracked else None


def _get_annotated_track_ids(result: FrameResult) -> list[str | None]:
    """Return the annotation's track id for each box of `result.truth`, or None where it has none."""
    assert result.truth is not None
    track_ids: list[str | None] = [None] * len(result.truth)
    shapes = [shape for shape in result.frame.annotation.shapes if shape.track_id] if result.frame.annotation else []
    if shapes and track_ids:
        xyxy = np.array([compute_shape_box(shape, result.frame.size) for shape in shapes], np.float32)
        ious = compute_box_iou(result.truth.xyxy, xyxy)
        for box_index, shape_index in assign_pairs(np.where(ious > 0.99, ious, 0)):
            track_ids[box_index] = shapes[shape_index].track_id
    return track_ids


def _compute_proximities(
    xyxy: NDArray[np.float32], earlier_boxes: Sequence[_LinkedBox], time_s: float, frame_size: tuple[int, int]
) -> NDArray[np.float64]:
    """Return (len(xyxy), len(earlier_boxes)) affinities, which are 0 where a lesion cannot have moved that far."""
    earlier_xyxy = np.array([box.xyxy for box in earlier_boxes])
    elapsed_s = time_s - np.array([box.time_s for box in earlier_boxes])
    shifts = xyxy[:, None] - earlier_xyxy
    distances = np.linalg.norm(shifts[..., :2] + shifts[..., 2:], axis=2) / 2
    diagonals = np.maximum(
        np.linalg.norm(xyxy[:, None, 2:] - xyxy[:, None, :2], axis=2),
        np.linalg.norm(earlier_xyxy[:, 2:] - earlier_xyxy[:, :2], axis=1),
    ).clip(min=1)
    max_distances = diagonals + _MAX_SPEED * np.hypot(*frame_size) * np.minimum(elapsed_s, 0.25)
    return np.where(distances <= max_distances, 1 / (1 + distances / diagonals + elapsed_s), 0)
