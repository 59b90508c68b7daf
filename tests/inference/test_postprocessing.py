import numpy as np
import pytest
from scipy.special import expit, softmax

from mucosa.artifacts.model_metadata import Calibration, Preprocessing
from mucosa.data.preprocessing import CropTransform, preprocess_image
from mucosa.evaluation.calibration import fit_platt_scaling, fit_temperature
from mucosa.inference.postprocessing import MemberPrediction, compute_probability_map, postprocess_outputs
from mucosa.structures.findings import Boxes

TRANSFORM = CropTransform((300, 500), (100, 50, 420, 210), (64, 64))


def test_postprocess_outputs_maps_regions_to_frame_pixels():
    logits = np.full((3, 32, 32), -8, np.float32)
    logits[[0, 2], 4:12, 8:16] = 8
    logits[0, 20:28, 20:28] = -1
    prediction = postprocess_outputs({"map": logits}, TRANSFORM, "map")
    findings = prediction.to_findings(Calibration(), 0.5)
    assert findings.boxes.reported.tolist() == [True, False]
    assert findings.boxes.xyxy[0].tolist() == [180, 70, 260, 110]
    assert findings.mask.shape == (300, 500)
    assert np.count_nonzero(findings.mask[70:110, 180:260] == 2) == np.count_nonzero(findings.mask) > 0.97 * 80 * 40
    assert prediction.to_findings(Calibration(), 0.2).mask[170, 340]


def test_postprocess_outputs_pastes_instance_masks_into_their_boxes():
    raw = {"boxes": [[16, 8, 32, 24]], "scores": [0.9], "labels": [1], "masks": np.ones((1, 28, 28))}
    mask = postprocess_outputs(raw, TRANSFORM, "instances").to_findings(Calibration(), 0.5).mask
    assert mask[70:110, 180:260].sum() == mask.sum() == 80 * 40


@pytest.mark.parametrize("size", [(4, 4), (16, 64), (512, 1024)])
def test_postprocess_outputs_accepts_a_map_of_any_size(size):
    logits = np.full((1, *size), -8, np.float16)
    logits[0, : size[0] // 2, size[1] // 2 :] = 8
    prediction = postprocess_outputs({"map": logits, "logits": np.zeros(2)}, TRANSFORM, "map")
    assert prediction.boxes.xyxy.tolist() == [[260, 50, 420, 130]]


def test_postprocess_outputs_accepts_logits_without_heat():
    prediction = postprocess_outputs({"logits": np.log([1, 3], dtype=np.float32)}, TRANSFORM, "logits")
    findings = prediction.to_findings(Calibration(), 0.5)
    assert findings.heat is None and findings.probabilities == pytest.approx([0.25, 0.75])


def test_fit_temperature_undoes_overconfidence():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (4000, 3))
    truth = rng.multinomial(1, softmax(logits, axis=1)).argmax(axis=1)
    assert fit_temperature([MemberPrediction((1, 1), 4 * row) for row in logits], truth).slope == pytest.approx(
        0.25, rel=0.08
    )


def test_fit_platt_scaling_recovers_the_true_calibration():
    rng = np.random.default_rng(0)
    logits, box = rng.normal(0, 2, 4000), [[0, 0, 9, 9]]
    truths = [Boxes.from_arrays(box if is_lesion else []) for is_lesion in rng.random(4000) < expit(0.5 * logits - 1)]
    fit = fit_platt_scaling(
        [MemberPrediction((9, 9), boxes=Boxes.from_arrays(box, expit(logit))) for logit in logits], truths
    )
    assert (fit.slope, fit.bias) == pytest.approx((0.5, -1), abs=0.1)


def test_compute_probability_map_scales_each_instance_by_its_score():
    _, transform = preprocess_image(
        np.zeros((32, 32, 3), np.uint8), Preprocessing(size=32, crop_to_view=False, remove_insets=False)
    )
    raw = {
        "boxes": [[0, 0, 10, 10], [5, 5, 20, 20]],
        "scores": [0.8, 0.4],
        "labels": [1, 1],
        "masks": np.ones((2, 4, 4)),
    }
    probability_map = compute_probability_map(raw, transform, postprocess_outputs(raw, transform, "instances"))
    assert probability_map[[7, 15, 25], [7, 15, 25]].tolist() == [204, 102, 0]
