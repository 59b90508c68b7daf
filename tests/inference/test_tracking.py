import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mucosa.inference.frame_record import Detection, FrameRecord
from mucosa.inference.motion import Motion
from mucosa.inference.tracking import assign_pairs, track_records

VIEW = (0, 0, 400, 400)


def make_record(index, *boxes, fps=25, scene_id=0, shift=0, threshold=0.5):
    """Each box is (x, score), 20 pixels square. The scene moves right by `shift` pixels."""
    detections = tuple(
        Detection(np.array([x, 100, x + 20, 120], float), score, 1, score >= threshold) for x, score in boxes
    )
    motion = Motion(scene_id, VIEW, np.full((8, 8, 2), (shift, 0), np.int32))
    return FrameRecord(index, index / fps, 1 / fps, VIEW[2:], detections, motion=motion)


def get_track_ids(records):
    return [sorted(detection.track_id for detection in record.detections if detection.reported) for record in records]


def track_pattern(pattern, look_ahead_s=1.0, fps=25):
    """Track one position, where `#` is a detection, `w` a weak one and `.` none. Return each frame's track id."""
    boxes = {"#": [(100, 0.7)], "w": [(100, 0.4)], ".": []}
    records = [make_record(index, *boxes[mark], fps=fps) for index, mark in enumerate(pattern)]
    return "".join(str(ids[0]) if ids else "." for ids in get_track_ids(track_records(records, 0.5, look_ahead_s)))


@pytest.mark.parametrize(
    ("pattern", "from_file", "from_stream"),
    [
        ("..#......#......#..", "...................", "..................."),
        ("wwwwww", "......", "......"),
        ("####ww#", "1111111", "...1111"),
        ("####..##", "11111111", "...11111"),
        ("####.....", "1111.....", "...111..."),
        ("####" + "." * 20 + "#", "1111" + "." * 20 + "1", "...111" + "." * 18 + "1"),
        ("####" + "." * 30 + "####", "1111" + "." * 30 + "2222", "...111" + "." * 31 + "2"),
    ],
)
def test_track_records_reports_confirmed_tracks_only(pattern, from_file, from_stream):
    assert track_pattern(pattern) == from_file
    assert track_pattern(pattern, look_ahead_s=0) == from_stream


def test_track_records_links_consecutive_frames_at_any_frame_rate():
    assert track_pattern(".##..#..", fps=0.5) == ".11..2.."


def test_track_records_ends_a_track_that_stays_weak():
    assert track_pattern("####" + "w" * 60) == "1" * 29 + "." * 35


def test_track_records_does_not_fill_the_gaps_of_a_sporadic_track():
    assert track_pattern("####" + ".....#" * 4).endswith(".....1" * 3)


def test_track_records_follows_the_flow_and_interpolates_a_gap():
    records = [make_record(n, *[(50 * n, 0.7)] * (n != 4), shift=44) for n in range(7)]
    tracked = list(track_records(records, 0.5))
    assert get_track_ids(tracked) == [[1]] * 7
    np.testing.assert_allclose(tracked[4].detections[0].xyxy, [200, 100, 220, 120])


def test_track_records_starts_a_new_track_at_a_scene_cut():
    records = [make_record(n, (100, 0.95), scene_id=n // 3) for n in range(6)]
    for look_ahead_s in (0, 1):
        assert get_track_ids(track_records(records, 0.5, look_ahead_s)) == [[1]] * 3 + [[2]] * 3


def test_assign_pairs_maximizes_the_total_and_skips_forbidden_pairs():
    assert assign_pairs(np.array([[0.9, 0.8, 0], [0.7, 0, 0], [0, 0, 0]])) == [(0, 1), (1, 0)]


@given(
    st.lists(
        st.lists(st.tuples(st.integers(0, 80), st.integers(0, 100).map(lambda n: n / 100)), max_size=3), max_size=25
    ),
    st.sampled_from([0, 0.05, 0.4312347, 0.5, 1]),
    st.sampled_from([0, 1]),
)
def test_track_records_keeps_one_operating_point_and_unique_ids(frames, threshold, look_ahead_s):
    records = [make_record(index, *boxes, threshold=threshold) for index, boxes in enumerate(frames)]
    tracked = list(track_records(records, threshold, look_ahead_s))
    assert [record.index for record in tracked] == list(range(len(frames)))
    for record, track_ids in zip(tracked, get_track_ids(tracked), strict=True):
        assert len(set(track_ids)) == len(track_ids)
        for detection in record.detections:
            assert detection.reported == (detection.score >= threshold) == (detection.track_id > 0)
