from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from factories import make_square_mask
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from sklearn import metrics as reference

from mucosa.data.dataset import Frame
from mucosa.data.ground_truth import mask_to_findings
from mucosa.evaluation.summary import build_task_metrics
from mucosa.metrics.curves import compute_curves
from mucosa.metrics.detection import _sum_by_box, _sum_by_threshold
from mucosa.metrics.frame_result import score_frame
from mucosa.metrics.results_table import ResultsTable
from mucosa.metrics.segmentation import MASK_METRIC_NAMES, compute_mask_metrics
from mucosa.structures.findings import Boxes, Classes, Findings

SEEDS = st.integers(0, 10**6)


def make_frame(label=None, other_labels=()):
    return Frame("", Path(), label=label, other_labels=other_labels, digest="0", group=0)


def compute_values(cases, classes, weights=None):
    weights = np.ones(len(cases)) if weights is None else weights.astype(float)
    with np.errstate(invalid="ignore", divide="ignore"):
        return {
            name: metric(weights[None])[0]
            for name, metric in build_task_metrics(ResultsTable.from_frame_results(cases, classes), classes).items()
        }


def make_classification_cases(rng, classes):
    truth = np.append([0, 1, 2], rng.integers(3, size=40))
    probabilities = ((rng.multinomial(13, [1 / 3] * 3, len(truth)) + 3 * np.eye(3)[truth]) / 16).astype(
        np.float32
    )  # with ties
    cases = [
        score_frame(make_frame("abc"[y]), Findings(), Findings(p), classes, 0.5)
        for y, p in zip(truth, probabilities, strict=True)
    ]
    return truth, probabilities, cases


@given(SEEDS)
def test_lesion_against_normal_agrees_with_scikit_learn(seed):
    rng, classes = np.random.default_rng(seed), Classes(("a", "b", "c"), ("a",))
    truth, probabilities, cases = make_classification_cases(rng, classes)
    weights = rng.integers(1, 4, len(cases))
    lesion, score = (truth > 0).repeat(weights), (1 - probabilities[:, 0]).repeat(weights)
    actual, predicted = compute_values(cases, classes, weights), score >= 0.5
    assert {
        name: value for name, value in actual.items() if name not in ("ece", "macro_f1", "kappa", "mcc")
    } == pytest.approx(
        {
            "accuracy": reference.accuracy_score(lesion, predicted),
            "balanced_accuracy": reference.balanced_accuracy_score(lesion, predicted),
            "sensitivity": reference.recall_score(lesion, predicted),
            "specificity": reference.recall_score(~lesion, ~predicted),
            "f1": reference.f1_score(lesion, predicted),
            "auroc": reference.roc_auc_score(lesion, score),
        }
    )
    false_positive_rates, true_positive_rates = compute_curves(
        ResultsTable.from_frame_results(cases, classes), classes
    )["roc"].lines["lesion"]
    assert np.trapezoid(true_positive_rates, false_positive_rates) == pytest.approx(
        reference.roc_auc_score(truth > 0, 1 - probabilities[:, 0])
    )


@given(SEEDS)
def test_means_over_classes_agree_with_scikit_learn(seed):
    classes = Classes(("a", "b", "c"))
    truth, probabilities, cases = make_classification_cases(np.random.default_rng(seed), classes)
    actual, predicted = compute_values(cases, classes), probabilities.argmax(axis=1)
    assert actual["accuracy"] == pytest.approx(reference.accuracy_score(truth, predicted))
    assert actual["sensitivity"] == pytest.approx(reference.recall_score(truth, predicted, average="macro"))
    assert actual["f1"] == pytest.approx(reference.f1_score(truth, predicted, average="macro"))
    assert actual["auroc"] == pytest.approx(reference.roc_auc_score(truth, probabilities, multi_class="ovr"))
    assert actual["macro_f1"] == pytest.approx(reference.f1_score(truth, predicted, average="macro"))
    assert actual["kappa"] == pytest.approx(reference.cohen_kappa_score(truth, predicted))
    assert actual["mcc"] == pytest.approx(reference.matthews_corrcoef(truth, predicted))


def test_calibration_error_of_a_worked_example():
    classes = Classes(("clear", "polyp"), ("clear",))
    rows = [("polyp", 0.95), ("clear", 0.95), ("clear", 0.25), ("clear", 0.25)]
    cases = [
        score_frame(make_frame(label), Findings(), Findings(np.array([1 - p, p])), classes, 0.5) for label, p in rows
    ]
    assert compute_values(cases, classes)["ece"] == pytest.approx((0.45 + 0.25) / 2)


def to_coco(frames, crowd_frames=()):
    """Build a COCO data set from one `Boxes` per image, and one more per image for its crowd regions."""
    annotations = [
        {"image_id": image_id, "category_id": label, "score": score, "iscrowd": iscrowd}
        | {"bbox": [x0, y0, x1 - x0, y1 - y0], "area": (x1 - x0) * (y1 - y0)}
        for iscrowd, per_image in enumerate([frames, crowd_frames])
        for image_id, boxes in enumerate(per_image)
        for (x0, y0, x1, y1), score, label in zip(
            boxes.xyxy.tolist(), boxes.scores.tolist(), boxes.labels.tolist(), strict=True
        )
    ]
    coco = COCO()
    coco.dataset = {
        "images": [{"id": image_id} for image_id in range(len(frames))],
        "categories": [{"id": 1}, {"id": 2}],
        "annotations": [annotation | {"id": index} for index, annotation in enumerate(annotations, 1)],
    }
    coco.createIndex()
    return coco


def compute_coco_stats(scenes, area_ranges=None):
    truths, crowds, predictions = zip(*scenes, strict=True)
    evaluation = COCOeval(to_coco(truths, crowds), to_coco(predictions), "bbox")
    evaluation.params.areaRng = area_ranges or evaluation.params.areaRng
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return np.where(evaluation.stats < 0, np.nan, evaluation.stats)


def make_scene(rng, lesion_count, crowd_count):
    """Return lesions, crowd regions, and predictions near either."""
    count = lesion_count + crowd_count
    corners, sides = rng.integers(0, 80, (count, 2)), rng.choice([20, 32, 60, 150, 250], (count, 1))
    targets = Boxes.from_arrays(np.hstack([corners, corners + sides]), labels=rng.integers(1, 3, count))
    sample = rng.integers(count, size=rng.integers(6)) if count else np.zeros(0, int)
    jitter = rng.uniform(-0.15, 0.15, (len(sample), 4)) * sides[sample]
    xyxy = np.vstack([targets.xyxy[sample] + jitter, [[5, 5, 60, 70]]])
    predictions = Boxes.from_arrays(xyxy, rng.random(len(xyxy)), [*targets.labels[sample], 1])
    return targets[:lesion_count], targets[lesion_count:], predictions


def score_scenes(scenes, classes):
    return [
        score_frame(make_frame(), Findings(boxes=truth), Findings(boxes=predictions), classes, 0.5, crowds=crowds)
        for truth, crowds, predictions in scenes
    ]


@given(SEEDS)
def test_box_metrics_agree_with_pycocotools_on_any_resample(seed):
    rng, classes = np.random.default_rng(seed), Classes(("a", "b"))
    scenes = [make_scene(rng, count, rng.choice([0, 0, 1, 2])) for count in [2, *rng.integers(4, size=7)]]
    weights = np.append(1, rng.integers(3, size=7))
    actual = compute_values(score_scenes(scenes, classes), classes, weights)
    resample = [scene for scene, weight in zip(scenes, weights, strict=True) for _ in range(weight)]
    names = ("map", "ap50", "ap_small", "ap_medium", "ap_large")
    expected = compute_coco_stats(resample)[[0, 1, 3, 4, 5]]
    np.testing.assert_allclose([actual[name] for name in names], expected, atol=1e-9)
    challenge = compute_coco_stats(resample, [[0, 1e10], [0, 100**2], [100**2, 200**2], [200**2, 1e10]])
    assert actual["endocv_detection"] == pytest.approx(np.nanmean(challenge[[0, 3, 4, 5]]))


@given(SEEDS)
def test_froc_passes_through_the_headline_operating_point(seed):
    rng, classes = np.random.default_rng(seed), Classes(("a", "b"))
    scenes = [make_scene(rng, 2, rng.integers(2)) for _ in range(8)]
    scenes = [(truth, crowds, replace(boxes, reported=boxes.scores >= 0.5)) for truth, crowds, boxes in scenes]
    cases = score_scenes(scenes, classes)
    actual = compute_values(cases, classes)
    curve = compute_curves(ResultsTable.from_frame_results(cases, classes), classes)["froc"].lines["lesions"]
    assert (actual["false_alarms_per_frame"], actual["lesion_sensitivity"]) in zip(*curve, strict=True)


@given(SEEDS)
def test_mask_metrics_agree_with_scikit_learn(seed):
    truth, predicted = (np.random.default_rng(seed).random((2, 12, 12)) < 0.4).astype(np.uint8)
    a, b = truth.ravel(), predicted.ravel()
    scores = [reference.f1_score, reference.jaccard_score, lambda a, b: reference.fbeta_score(a, b, beta=2)]
    scores += [reference.precision_score, reference.recall_score, reference.accuracy_score]
    assert compute_mask_metrics(truth, predicted)[:6] == pytest.approx([score(a, b) for score in scores])


def test_empty_masks_follow_the_challenges_rules():
    def get_scores(truth, predicted):
        scores = dict(zip(MASK_METRIC_NAMES, compute_mask_metrics(truth, predicted), strict=True))
        return [scores[name] for name in ("dice", "precision", "recall", "boundary_f1")]

    assert get_scores(make_square_mask(0), make_square_mask(0)) == [1, 1, 1, 1]
    assert get_scores(make_square_mask(1), make_square_mask(0)) == [0, 1, 0, 0]
    assert get_scores(make_square_mask(0), make_square_mask(1)) == [0, 0, 1, 0]


def test_boundaries_match_within_the_tolerance():
    assert compute_mask_metrics(make_square_mask(1), np.roll(make_square_mask(1), 1, 0))[-1] == 1
    assert compute_mask_metrics(make_square_mask(1), np.roll(make_square_mask(1), 25, 0))[-1] == 0


def test_detection_metrics_of_a_worked_example():
    truth, nothing = Boxes.from_arrays([[0, 0, 10, 10], [50, 50, 60, 60]]), Boxes.from_arrays([])
    predictions = Boxes.from_arrays(
        [[1, 1, 9, 9], [2, 2, 8, 8], [20, 20, 30, 30], [50, 50, 60, 60]], reported=[True, True, True, False]
    )
    classes = Classes(("a",))
    actual = compute_values(score_scenes([(truth, None, predictions), (nothing, None, nothing)], classes), classes)
    names = ("lesion_sensitivity", "false_alarms_per_frame", "empty_frame_specificity", "detection_precision")
    assert [actual[name] for name in names] == pytest.approx([0.5, 0.5, 1, 2 / 3])
    assert np.isnan(actual["dice"])


def test_precision_predicted_frames_does_not_reward_a_miss():
    truth, classes = mask_to_findings(make_square_mask(1)), Classes(("a",))
    masks = [make_square_mask(0), np.roll(make_square_mask(1), 10, axis=1)]
    actual = compute_values(
        [score_frame(make_frame(), truth, mask_to_findings(mask), classes, 0.5) for mask in masks], classes
    )
    assert (actual["precision"], actual["precision_predicted_frames"]) == (0.75, 0.5)


def test_score_frame_ignores_predictions_inside_a_crowd_region():
    mask, classes = make_square_mask(1), Classes(("a",))
    mask[45:50, 45:50] = 1
    truth, crowds = mask_to_findings(make_square_mask(1)), Boxes.from_arrays([[42, 42, 64, 64]])
    actual = compute_values(
        [score_frame(make_frame(), truth, mask_to_findings(mask), classes, 0.5, crowds=crowds)], classes
    )
    assert [actual[name] for name in ("dice", "map", "false_alarms_per_frame")] == [1, 1, 0]


def test_a_prediction_of_any_of_a_frames_labels_is_correct():
    classes, one_hot = Classes(("a", "b", "c")), np.eye(3, dtype=np.float32)
    rows = [("a", ("b",), 1), ("a", (), 0), ("b", (), 1), ("c", ("a",), 1)]
    cases = [
        score_frame(make_frame(label, other_labels), Findings(), Findings(one_hot[predicted]), classes, 0.5)
        for label, other_labels, predicted in rows
    ]
    actual = compute_values(cases, classes)
    assert (actual["accuracy"], actual["sensitivity"]) == pytest.approx((0.75, (0.5 + 1 + 0) / 3))


@pytest.mark.parametrize("lesion_total", [700, 1000, 1337])
def test_average_precision_sums_agree_by_box_and_by_threshold(lesion_total):
    rng = np.random.default_rng(lesion_total)
    true_positives = rng.poisson(1, (20, 500)).cumsum(axis=1)
    precisions = true_positives / np.maximum(true_positives + rng.poisson(1, (20, 500)).cumsum(axis=1), 1)
    arguments = precisions, true_positives, np.full((20, 1), lesion_total)
    assert _sum_by_threshold(*arguments) == pytest.approx(_sum_by_box(*arguments))
