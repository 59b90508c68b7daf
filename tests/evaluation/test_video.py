import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from video_factories import make_frame, make_predictor, read_rows, write_clip

import mucosa
from mucosa.data.dataset import Annotation, Frame, Shape
from mucosa.data.io.video import decode_video
from mucosa.evaluation.tracked_predictions import predict_labelled_frames
from mucosa.evaluation.video import compute_video_metrics
from mucosa.metrics.frame_result import score_frame
from mucosa.structures.findings import Boxes, Classes, Findings

LEFT, RIGHT = (5, 5, 30, 30), (60, 60, 90, 90)


def get_values(summary):
    metrics = {name: estimate and estimate["value"] for name, estimate in summary["metrics"].items()}
    return metrics | {"lesions": summary["lesions"], "events": summary["events"]}


def score_labels(truth, predictions, fps):
    """`L` marks a lesion, `#` a flagged frame, and `!` a confident one."""
    classes, scores = Classes((".", "L"), (".",)), {".": 0.1, "#": 0.7, "!": 0.99}
    results = []
    for index, (label, mark) in enumerate(zip(truth, predictions, strict=True)):
        frame = Frame("", Path(), index, index / fps, video="v", label=label)
        findings = Findings(np.array([1 - scores[mark], scores[mark]]))
        results.append(score_frame(frame, Findings(), findings, classes, 0.5))
    return get_values(compute_video_metrics(results, classes, 0.5))


def score_boxes(truth, predictions, track_ids=None):
    classes, results = Classes(("lesion",)), []
    for index, (true_boxes, boxes) in enumerate(zip(truth, predictions, strict=True)):
        frame = Frame("", Path(), index, index / 25, video="v", size=(96, 96))
        if track_ids:
            shapes = tuple(Shape("lesion", box, track_id=track_ids[index]) for box in true_boxes)
            frame = replace(frame, annotation=Annotation(shapes=shapes))
        findings = Findings(boxes=Boxes.from_arrays(boxes, 0.9))
        results.append(score_frame(frame, Findings(boxes=Boxes.from_arrays(true_boxes)), findings, classes, 0.5))
    return get_values(compute_video_metrics(results, classes, 0.5))


def test_compute_video_metrics_matches_a_worked_example():
    expected = {"lesion_sensitivity": 0.5, "false_alarms_per_minute": 6, "delay_s": 1, "share_to_read": 0.25}
    scores = score_labels("..LLLLL.......LL....", "....###...##........", fps=2)
    assert scores == pytest.approx(expected | {"lesions": 2, "events": 2})


@pytest.mark.parametrize(("mark", "fps", "expected"), [("#", 2, 1), ("!", 30, 1), ("#", 30, 0)])
def test_compute_video_metrics_counts_a_single_frame_finding_as_predict_does(mark, fps, expected):
    scores = score_labels("....L....", f"....{mark}....", fps)
    assert scores["events"] == scores["lesion_sensitivity"] == expected


def test_compute_video_metrics_counts_a_false_alarm_when_every_frame_is_flagged():
    assert score_labels("........LL", "##########", fps=2)["false_alarms_per_minute"] == pytest.approx(12)


@pytest.mark.parametrize("truth", [[[LEFT, RIGHT]] * 20, [[LEFT]] * 10 + [[RIGHT]] * 10, [[LEFT, (8, 8, 40, 40)]] * 20])
def test_compute_video_metrics_counts_each_lesion(truth):
    scores = score_boxes(truth, [[LEFT] if LEFT in boxes else [] for boxes in truth])
    assert (scores["lesions"], scores["lesion_sensitivity"], scores["false_alarms_per_minute"]) == (2, 0.5, 0)


def test_compute_video_metrics_follows_a_moving_lesion_and_annotated_track_ids():
    truth = [[(10 * step, 5, 10 * step + 9, 25)] for step in range(8)]
    assert score_boxes(truth, truth)["lesions"] == 1
    assert score_boxes(truth, truth, track_ids="aaaabbbb")["lesions"] == 2


def test_compute_video_metrics_does_not_reward_rare_hits_among_false_boxes():
    scores = score_boxes([[LEFT]] * 100, [[RIGHT, LEFT] if index % 20 == 0 else [RIGHT] for index in range(100)])
    assert (scores["lesion_sensitivity"], scores["false_alarms_per_minute"]) == (0, pytest.approx(15))


@given(st.lists(st.tuples(*[st.lists(st.sampled_from([LEFT, RIGHT]), unique=True)] * 2), min_size=1, max_size=12))
def test_compute_video_metrics_ignores_box_order_and_accepts_exact_boxes(frames):
    truth, predictions = zip(*frames, strict=True)
    reordered = ([boxes[::-1] for boxes in video] for video in (truth, predictions))
    assert score_boxes(truth, predictions) == score_boxes(*reordered)
    exact = score_boxes(truth, truth)
    assert exact["false_alarms_per_minute"] == 0
    assert exact["lesion_sensitivity"] == (1 if any(truth) else None)


def test_predict_labelled_frames_tracks_through_unlabelled_frames_as_predict_does(tmp_path):
    scores = [0] * 100 + [0.8, 0.8, 0.8, 0, 0.8, 0.35, 0.8] + [0] * 60
    clip = write_clip(tmp_path / "clip.mp4", [make_frame((60, 60, score)) for score in scores])
    rows = read_rows(mucosa.predict(make_predictor(), clip, tmp_path / "out") / "clip/frames.csv")
    frames = [Frame("", clip, frame.index, frame.time_s) for frame in decode_video(clip) if frame.index in (103, 105)]

    model = make_predictor()
    results = list(predict_labelled_frames(model, frames))
    assert [result.findings.boxes.track_ids.tolist() for result in results] == [[1], [1]]
    assert [result.findings.score(model.classes) for result in results] == [float(rows[n]["score"]) for n in (103, 105)]
    assert model.backend.frame_count < 110


def test_evaluate_scores_a_model_on_video_as_it_scores_its_saved_predictions(request, tmp_path):
    frames = [make_frame((20, 20, 0.8 * (index != 4)), (100, 30, 0.6 * (index == 6))) for index in range(10)]
    clip = write_clip(tmp_path / "data/clip.mp4", frames)
    boxes = [{"bbox": [10, 10, 31, 31]}, {"bbox": [80, 80, 100, 100]}]
    (tmp_path / "data/clip_boxes.json").write_text(json.dumps({"frames": [boxes] * 10}))
    saved = mucosa.predict(make_predictor(), clip, tmp_path / "saved") / "clip/detections.json"
    # `evaluate` reads a model's provenance from its directory.
    predictor = replace(make_predictor(), path=request.config.rootpath / "tests/stored/format-1/export")
    for name, model in (("a", predictor), ("b", saved)):
        summary = mucosa.evaluate(model, tmp_path / "data", tmp_path / name)
        assert summary["overall"]["lesion_sensitivity"]["value"] == 0.5
        scores = get_values(summary["video"])
        assert (scores["events"], scores["lesion_sensitivity"], scores["false_alarms_per_minute"]) == (1, 0.5, 0)
