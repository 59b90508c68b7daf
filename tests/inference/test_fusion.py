import numpy as np
import pytest
from ensemble_boxes import weighted_boxes_fusion
from hypothesis import given
from hypothesis import strategies as st

from mucosa import InputError, fuse_boxes, vote_masks
from mucosa.artifacts.model_metadata import Calibration, ModelMetadata
from mucosa.inference.fusion import fuse_predictions
from mucosa.inference.postprocessing import MemberPrediction
from mucosa.structures.findings import Boxes


def make_member_boxes(rng, member_count, lesion_count):
    corners = rng.uniform(20, 700, (lesion_count, 2))
    truth = np.hstack([corners, corners + rng.uniform(40, 200, (lesion_count, 2))])
    samples = [rng.integers(lesion_count, size=rng.integers(2 * lesion_count)) for _ in range(member_count)]
    boxes = [truth[sample] + rng.uniform(-15, 15, (len(sample), 4)) for sample in samples]
    return (
        boxes,
        [rng.uniform(0.01, 1, len(sample)) for sample in samples],
        [rng.integers(1, 3, len(sample)) for sample in samples],
    )


@given(st.integers(0, 10**6), st.integers(1, 6), st.sampled_from([1, 3, 10, 150]))
def test_fuse_boxes_agrees_with_ensemble_boxes(seed, member_count, lesion_count):
    boxes, scores, labels = make_member_boxes(np.random.default_rng(seed), member_count, lesion_count)
    actual = fuse_boxes(boxes, scores, labels)
    expected = weighted_boxes_fusion(
        [xyxy / 1000 for xyxy in boxes], scores, labels, iou_thr=0.55, conf_type="box_and_model_avg"
    )
    order, expected_order = np.argsort(actual[0].sum(axis=1)), np.argsort(expected[0].sum(axis=1))
    np.testing.assert_allclose(actual[0][order], expected[0][expected_order] * 1000, atol=0.01)
    np.testing.assert_allclose(actual[1][order], expected[1][expected_order], atol=1e-5)
    np.testing.assert_array_equal(actual[2][order], expected[2][expected_order])
    assert (np.diff(actual[1]) <= 0).all()


def test_fuse_boxes_counts_each_member_once_including_those_without_boxes():
    box = [0, 0, 10, 10]
    _, scores, _ = fuse_boxes([[box, box], []], [[0.9, 0.7], []], [[1, 1], []])
    assert scores == pytest.approx([0.4])


@pytest.mark.parametrize("scores", [[[np.nan]], [[0.5, 0.5]], []])
def test_fuse_boxes_rejects_invalid_scores(scores):
    with pytest.raises(InputError):
        fuse_boxes([[[0, 0, 5, 5]]], scores, [[1]])


@given(st.integers(1, 12), st.integers(1, 20))
def test_vote_masks_counts_whole_votes(member_count, twentieths):
    masks = (np.arange(member_count)[:, None] < np.arange(member_count + 1))[:, None]
    expected = [votes * 20 >= twentieths * member_count for votes in range(member_count + 1)]
    assert vote_masks(masks, twentieths / 20)[0].tolist() == expected


def test_vote_masks_votes_per_class():
    masks = np.array([[1, 2, 1], [1, 2, 1], [1, 2, 2], [2, 0, 2], [0, 0, 0]], np.uint8)[:, None]
    assert vote_masks(masks).tolist() == [[1, 2, 0]]


def test_vote_masks_accepts_255_and_rejects_probabilities():
    assert vote_masks(np.array([[[255, 0]], [[255, 255]]], np.uint8)).tolist() == [[255, 0]]
    with pytest.raises(InputError, match="probabilities"):
        vote_masks(np.full((3, 2, 2), 0.7))


def make_metadata(output_type, vote=0.6):
    return ModelMetadata.model_construct(output_type=output_type, calibration=Calibration(), vote=vote, iou=0.55)


def make_member(xyxy, scores, labels=1):
    """Return a prediction whose masks fill their boxes."""
    boxes = Boxes.from_arrays(xyxy, scores, labels)
    return MemberPrediction((60, 60), boxes=boxes, patches=(np.full((2, 2), 255, np.uint8),) * len(boxes))


BOX, OTHER_BOX = [0, 0, 10, 10], [30, 30, 40, 40]


def test_fuse_predictions_scores_a_region_by_the_threshold_at_which_it_wins_the_vote():
    members = [make_member([BOX, OTHER_BOX], [0.9, 0.99]), make_member([BOX], 0.6), make_member([BOX], 0.1)]
    fused = fuse_predictions(members, make_metadata("map"), 0.5)
    assert fused.boxes.xyxy.tolist() == [BOX, OTHER_BOX]
    assert fused.boxes.scores == pytest.approx([0.6, 0.00033])
    assert (fused.boxes.reported.tolist(), fused.mask.sum()) == ([True, False], 100)
    assert fused.disagreement == pytest.approx(2 / 3)  # the Dice of the three pairs is 200/300, 0/200 and 0/100


@given(st.integers(0, 10**6), st.integers(2, 5), st.sampled_from([0.6, 0.75, 1]))
def test_fuse_predictions_has_one_operating_point(seed, member_count, vote):
    rng = np.random.default_rng(seed)
    members = []
    for box_count in rng.integers(5, size=member_count):
        corners = rng.integers(0, 30, (box_count, 2))
        xyxy = np.hstack([corners, corners + rng.integers(8, 30, (box_count, 2))])
        members.append(make_member(xyxy, rng.random(box_count), rng.choice([1, 1, 1, 2], box_count)))
    metadata = make_metadata("map", vote)
    reference = fuse_predictions(members, metadata, 0.5).boxes
    for threshold in [0, 0.5, *reference.scores.tolist(), *(reference.scores + 1e-4).tolist()]:
        fused = fuse_predictions(members, metadata, threshold)
        np.testing.assert_array_equal(fused.boxes.xyxy, reference.xyxy)
        np.testing.assert_array_equal(fused.boxes.scores, reference.scores)
        np.testing.assert_array_equal(fused.boxes.reported, reference.scores >= threshold)
        assert fused.mask.any() == fused.boxes.reported.any()
        if threshold > 0.001:
            masks = [member.to_findings(Calibration(), threshold).mask for member in members]
            np.testing.assert_array_equal(fused.mask, vote_masks(masks, vote))
            assert set(np.unique(fused.mask)) - {0} == set(fused.boxes.labels[fused.boxes.reported])


def test_fuse_predictions_fuses_instances_as_the_paper_and_reports_from_the_threshold():
    members = [
        make_member([BOX, OTHER_BOX], [0.9, 0.9]),
        make_member([BOX, OTHER_BOX], [0.9, 0.4]),
        make_member([], []),
    ]
    fused = fuse_predictions(members, make_metadata("instances"), 0.5)
    assert fused.boxes.scores == pytest.approx([0.6, 0.3])
    assert (fused.boxes.reported.tolist(), fused.mask.sum()) == ([True, False], 100)
    assert not fuse_predictions(members, make_metadata("instances"), 0.7).boxes.reported.any()
