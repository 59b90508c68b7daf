"""Predictions on labelled frames as `predict` reports them, which for a video file means tracked."""

from __future__ import annotations

from bisect import bisect_left
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import groupby, takewhile
from typing import NamedTuple

from mucosa.data.dataset import Frame
from mucosa.data.io.frames import ImageReader, iterate_readers
from mucosa.data.io.video import decode_video
from mucosa.errors import InputError
from mucosa.inference.frame_record import FrameRecord
from mucosa.inference.postprocessing import MemberPrediction
from mucosa.inference.predictor import Predictor
from mucosa.inference.streaming import FrameTiming, LiveAnalyzer, attach_timing
from mucosa.inference.tracking import LOOK_AHEAD_S, track_records
from mucosa.structures.findings import Findings

# Unlabelled frames this close before a labelled frame are tracked too. Earlier ones hardly affect its findings.
_CONTEXT_S = 3.0


class ReportedFrame(NamedTuple):
    frame: Frame
    members: list[MemberPrediction]  # untracked
    findings: Findings


def predict_labelled_frames(predictor: Predictor, frames: Sequence[Frame]) -> Iterator[ReportedFrame]:
    """Yield the findings on each of `frames`, in their order."""
    is_localiser = predictor.metadata.task == "localise"

    def get_tracked_path(frame: Frame) -> object:
        return frame.path if is_localiser and frame.index is not None and frame.time_s is not None else None

    for path, group in groupby(frames, get_tracked_path):
        if path is None:
            for frame, _, members in predictor.predict_members(iterate_readers(group)):
                yield ReportedFrame(frame, members, predictor.to_findings(members))
        else:
            for ordered_frames in _split_into_ordered_runs(group):
                yield from _track_video(predictor, ordered_frames)


def _split_into_ordered_runs(frames: Iterator[Frame]) -> list[list[Frame]]:
    runs: list[list[Frame]] = []
    for frame in frames:
        if not runs or (frame.index or 0) <= (runs[-1][-1].index or 0):
            runs.append([])
        runs[-1].append(frame)
    return runs


def _track_video(predictor: Predictor, frames: Sequence[Frame]) -> Iterator[ReportedFrame]:
    labelled_frames = {frame.index: frame for frame in frames}
    analyzer = LiveAnalyzer(predictor)
    pending_members: deque[list[MemberPrediction]] = deque()

    def build_records() -> Iterator[FrameRecord]:
        for timing, prediction in predictor.predict_frames(_read_with_context(frames)):
            pending_members.append(prediction.members)
            yield analyzer.build_record(timing, prediction, predictor.to_findings(prediction.members))

    for record in track_records(build_records(), predictor.threshold):
        members = pending_members.popleft()
        if frame := labelled_frames.pop(record.index, None):
            yield ReportedFrame(frame, members, record.to_findings())
    if labelled_frames:
        raise InputError(f"{frames[0].path} has no frame {next(iter(labelled_frames))}.\nRestore the labelled video.")


def _read_with_context(frames: Sequence[Frame]) -> Iterator[tuple[FrameTiming, ImageReader]]:
    """Yield the labelled `frames` of one video, and the unlabelled frames that influence their tracks."""
    times_s = [frame.time_s or 0 for frame in frames]
    indices = {frame.index for frame in frames}
    timed_frames = attach_timing(decode_video(frames[0].path))
    for timing, decoded in takewhile(lambda item: item[0].time_s <= times_s[-1] + LOOK_AHEAD_S, timed_frames):
        position = min(bisect_left(times_s, timing.time_s - LOOK_AHEAD_S), len(times_s) - 1)
        if timing.index in indices or times_s[position] <= timing.time_s + _CONTEXT_S:
            yield timing, decoded.pixels
