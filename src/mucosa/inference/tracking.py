"""Links the detections of successive frames into one track per lesion.

Association follows ByteTrack (Zhang et al., 2022) in letting sub-threshold detections extend a track, and C-BIoU
(Yang et al., 2023) in matching enlarged boxes. Optical flow replaces the Kalman filter, since a scope moves in jerks.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from mucosa.inference.events import MAX_EVENT_GAP_S, Evidence, is_confident, is_gap_exceeded
from mucosa.inference.frame_record import SCORE_DECIMALS, Detection, FrameRecord
from mucosa.structures.boxes import compute_box_areas, compute_box_iou

LOOK_AHEAD_S = 1.0  # for files; a stream has none


@dataclass(frozen=True)
class TrackingOptions:
    """`benchmarks/tracking.py` measures these."""

    min_duration_s: float = 0.15  # of detections that reach the threshold, to confirm a track
    weak_score_ratio: float = 0.4  # of the threshold: the lowest score that extends a track
    box_margin: float = 0.3  # of a box's size, added on each side for matching
    min_iou: float = 0.15  # between enlarged boxes
    tentative_timeout_s: float = 0.2  # without a detection, for a track that is not confirmed
    weak_timeout_s: float = 1.0  # without a detection that reaches the threshold
    max_interpolation_s: float = 0.3  # between two detections, for the frames in between to get a box
    max_extrapolation_s: float = 0.09  # after the last detection, in a stream
    support_window_s: float = 0.3  # on each side of a frame, over which a track's scores are averaged
    support_ratio: float = 0.7  # of the threshold: the mean score at which a weak or carried box is reported


DEFAULT_OPTIONS = TrackingOptions()


@dataclass
class _TrackPoint:
    """A track in one frame."""

    time_s: float
    xyxy: NDArray[np.float64]
    detection: Detection  # the latest one
    detection_index: int | None  # in the frame's record; None if the track was not detected
    is_visible: bool  # detected, interpolated or extrapolated


@dataclass(eq=False)
class _Track:
    scene_id: int
    point: _TrackPoint
    detection_time_s: float
    evidence: Evidence
    strong_detection_time_s: float = -math.inf
    missed_points: list[_TrackPoint] = field(default_factory=list)  # since the latest detection
    scores: deque[tuple[float, float]] = field(default_factory=deque)  # recent (time_s, score); 0 for a miss
    track_id: int = 0  # assigned on confirmation


class Tracker:
    """Reports the boxes of confirmed tracks, and no others. A classifier's records pass through unchanged.

    Track ids do not depend on `look_ahead_s`. Scores are adjusted so that a box is reported exactly if its score
    reaches `threshold`.

    Args:
        look_ahead_s: The delay of the output. It lets a track be reported before its confirmation, and a gap be
            interpolated. With 0, a lost track is briefly extrapolated instead.
    """

    def __init__(self, threshold: float, look_ahead_s: float, options: TrackingOptions = DEFAULT_OPTIONS) -> None:
        self._threshold, self._look_ahead_s, self._options = threshold, look_ahead_s, options
        self._tracks: list[_Track] = []
        self._track_count = 0
        self._pending: deque[tuple[FrameRecord, dict[_Track, _TrackPoint]]] = deque()

    def update(self, record: FrameRecord) -> list[FrameRecord]:
        """Add the next frame, and return the tracked frames that are at least `look_ahead_s` old."""
        if record.detections is None:
            return [record]
        self._tracks = [track for track in self._tracks if not self._is_expired(track, record)]
        for track in self._tracks:
            is_in_scene = track.scene_id == record.motion.scene_id
            xyxy = record.motion.move_box(track.point.xyxy) if is_in_scene else track.point.xyxy
            is_recent = record.time_s - track.detection_time_s <= self._options.max_extrapolation_s
            is_extrapolated = is_in_scene and is_recent and not self._look_ahead_s
            track.point = _TrackPoint(record.time_s, xyxy, track.point.detection, None, is_extrapolated)

        min_score = self._options.weak_score_ratio * self._threshold
        candidates = {
            index: detection
            for index, detection in enumerate(record.detections)
            if detection.reported or detection.score >= min_score
        }
        matches = self._match_detections(candidates, record.motion.scene_id)
        for index, detection in candidates.items():
            point = _TrackPoint(record.time_s, detection.xyxy, detection, index, is_visible=True)
            if index not in matches:
                matches[index] = _Track(
                    record.motion.scene_id, point, record.time_s, Evidence(self._options.min_duration_s)
                )
                self._tracks.append(matches[index])
            self._extend_track(matches[index], point, record.period_s)
        for track in self._tracks:
            if track.scene_id == record.motion.scene_id:
                self._update_history(track, record)

        self._pending.append((record, {track: track.point for track in self._tracks}))
        return self._pop_frames(record.time_s - self._look_ahead_s)

    def flush(self) -> list[FrameRecord]:
        """Return the remaining frames, at the end of the video."""
        return self._pop_frames(math.inf)

    def _is_expired(self, track: _Track, record: FrameRecord) -> bool:
        elapsed_s = record.time_s - track.detection_time_s
        if not track.track_id:
            return is_gap_exceeded(elapsed_s, record.period_s, self._options.tentative_timeout_s)
        weak_duration_s = record.time_s - track.strong_detection_time_s
        return is_gap_exceeded(elapsed_s, record.period_s, MAX_EVENT_GAP_S) or is_gap_exceeded(
            weak_duration_s, record.period_s, self._options.weak_timeout_s
        )

    def _match_detections(self, detections: dict[int, Detection], scene_id: int) -> dict[int, _Track]:
        """Assign detections to tracks, preferring confirmed tracks and detections that reach the threshold."""
        tracks = [track for track in self._tracks if track.scene_id == scene_id]
        if not tracks or not detections:
            return {}
        ious = compute_box_iou(
            self._enlarge_boxes([detection.xyxy for detection in detections.values()]),
            self._enlarge_boxes([track.point.xyxy for track in tracks]),
        )
        detection_weights = np.array([[2 if detection.reported else 1] for detection in detections.values()])
        track_weights = np.array([2 if track.track_id else 1 for track in tracks])
        affinities = np.where(ious >= self._options.min_iou, ious * detection_weights * track_weights, 0)
        indices = list(detections)
        return {indices[row]: tracks[column] for row, column in assign_pairs(affinities)}

    def _enlarge_boxes(self, boxes: Sequence[NDArray[np.float64]]) -> NDArray[np.float32]:
        xyxy = np.array(boxes, np.float32)
        margins = (xyxy[:, 2:] - xyxy[:, :2]) * np.float32(self._options.box_margin)
        return xyxy + np.hstack([-margins, margins])

    def _extend_track(self, track: _Track, point: _TrackPoint, period_s: float) -> None:
        gap_s = point.time_s - track.detection_time_s
        if gap_s <= self._options.max_interpolation_s:
            # Spread the flow's accumulated error over the gap.
            residual = point.xyxy - track.point.xyxy
            for missed_point in track.missed_points:
                missed_point.xyxy = (
                    missed_point.xyxy + residual * (missed_point.time_s - track.detection_time_s) / gap_s
                )
                missed_point.is_visible = True
        track.point, track.detection_time_s, track.missed_points = point, point.time_s, []
        if point.detection.reported:
            track.strong_detection_time_s = point.time_s
            # At threshold 0 no score could mark a box as unreported.
            is_conclusive = is_confident(point.detection.score, self._threshold) or self._threshold == 0
            track.evidence.add_hit(point.time_s, period_s, is_conclusive=is_conclusive)
        if track.evidence.is_confirmed and not track.track_id:
            self._track_count += 1
            track.track_id = self._track_count

    def _update_history(self, track: _Track, record: FrameRecord) -> None:
        if track.point.detection_index is not None:
            track.scores.append((record.time_s, track.point.detection.score))
        else:
            track.missed_points.append(track.point)
            # An overexposed frame has no flow, and is no evidence against the lesion.
            if record.motion.flow is not None:
                track.scores.append((record.time_s, 0))
        while (
            track.scores
            and track.scores[0][0] < record.time_s - self._look_ahead_s - 2 * self._options.support_window_s
        ):
            track.scores.popleft()

    def _is_reported(self, track: _Track, point: _TrackPoint) -> bool:
        if not (track.track_id and point.is_visible):
            return False
        if point.detection_index is not None and point.detection.reported:
            return True
        start_s = point.time_s - self._options.support_window_s
        end_s = min(point.time_s + self._options.support_window_s, track.detection_time_s)
        scores = [score for time_s, score in track.scores if start_s <= time_s <= end_s]
        return bool(scores) and sum(scores) / len(scores) >= self._options.support_ratio * self._threshold

    def _pop_frames(self, max_time_s: float) -> list[FrameRecord]:
        records = []
        while self._pending and self._pending[0][0].time_s <= max_time_s:
            records.append(self._build_tracked_record(*self._pending.popleft()))
        return records

    def _build_tracked_record(self, record: FrameRecord, points: dict[_Track, _TrackPoint]) -> FrameRecord:
        assert record.detections is not None
        visible_points = {track.track_id: point for track, point in points.items() if self._is_reported(track, point)}
        track_ids = {point.detection_index: track_id for track_id, point in visible_points.items()}
        detections = [
            self._rescore_detection(detection, track_ids.get(index, 0))
            for index, detection in enumerate(record.detections)
        ]
        for track_id, point in visible_points.items():
            if point.detection_index is None and (xyxy := _clip_to_view(point.xyxy, record)) is not None:
                detections.append(self._rescore_detection(replace(point.detection, xyxy=xyxy, score=0.0), track_id))
        return replace(record, detections=tuple(sorted(detections, key=lambda detection: -detection.score)))

    def _rescore_detection(self, detection: Detection, track_id: int) -> Detection:
        scale = 10**SCORE_DECIMALS
        min_reported_score = math.ceil(round(self._threshold * scale, 3)) / scale
        if track_id:
            score = max(detection.score, min_reported_score)
        else:
            score = min(detection.score, round(min_reported_score - 1 / scale, SCORE_DECIMALS))
        return replace(detection, score=score, reported=track_id > 0, track_id=track_id, detector_score=detection.score)


def track_records(
    records: Iterable[FrameRecord],
    threshold: float,
    look_ahead_s: float = LOOK_AHEAD_S,
    options: TrackingOptions = DEFAULT_OPTIONS,
) -> Iterator[FrameRecord]:
    """Yield one tracked record for each of a video's `records`, in constant memory."""
    tracker = Tracker(threshold, look_ahead_s, options)
    for record in records:
        yield from tracker.update(record)
    yield from tracker.flush()


def assign_pairs(affinities: NDArray[np.float64]) -> list[tuple[int, int]]:
    """Return the one-to-one (row, column) pairs with the highest total affinity. Zero forbids a pair."""
    rows, columns = np.nonzero(affinities)
    # Most frames have no conflict, and importing the solver takes a third of a second.
    if len(set(rows)) < len(rows) or len(set(columns)) < len(columns):
        from scipy.optimize import linear_sum_assignment

        rows, columns = linear_sum_assignment(affinities, maximize=True)
    return [(int(row), int(column)) for row, column in zip(rows, columns, strict=True) if affinities[row, column]]


def _clip_to_view(xyxy: NDArray[np.float64], record: FrameRecord) -> NDArray[np.float64] | None:
    """Return the box clipped to the field of view, or None if most of it lies outside."""
    x0, y0, x1, y1 = record.motion.view or (0, 0, record.size[1], record.size[0])
    clipped = xyxy.clip((x0, y0, x0, y0), (x1, y1, x1, y1))
    area, clipped_area = compute_box_areas(np.array([xyxy, clipped], np.float32))
    return clipped if clipped_area > area / 2 else None
