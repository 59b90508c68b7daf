import json
from pathlib import Path

import numpy as np
import pytest
from factories import make_square_mask

import mucosa
from mucosa.metrics.pranet import compute_pranet_metrics

STORED = Path(__file__).parents[1] / "stored/format-1"


def test_compute_pranet_metrics_matches_a_worked_example():
    truth = make_square_mask()  # 400 of 4,096 pixels; the threshold 0 marks all of them
    expected_dice, expected_iou = (255 + 800 / 4496) / 256, (255 + 400 / 4096) / 256
    expected_e = (255 + 0.25) / 256 * 4096 / 4095
    for probability_map in (truth, truth // 5 + 20):  # a map is stretched to its own range
        assert compute_pranet_metrics(truth, probability_map) == pytest.approx(
            (expected_dice, expected_iou, 1, 1, expected_e, 0)
        )


def test_compute_pranet_metrics_scores_an_empty_label():
    metrics = compute_pranet_metrics(np.zeros((64, 64), np.uint8), make_square_mask())
    assert (metrics.mean_dice, metrics.weighted_f) == (0, 0)
    assert (metrics.s_measure, metrics.mae) == pytest.approx((1 - 400 / 4096, 400 / 4096))


def test_evaluate_reproduces_pranets_scores_on_colondb(public, tmp_path):
    maps, data = public / "PraNet-predictions/CVC-ColonDB", public / "CVC-ColonDB"
    summary = mucosa.evaluate(maps, data, tmp_path, protocol="pranet", skip_missing=True)
    values = [estimate["value"] for estimate in summary["pranet"].values()]
    assert values == pytest.approx([0.709, 0.640, 0.696, 0.819, 0.843, 0.045], abs=0.001)


def test_evaluate_scores_the_maps_that_predict_writes(tmp_path):
    model, data = "export", STORED / "data/outlines"
    expected = mucosa.evaluate(STORED / model, data, tmp_path / "direct", protocol="pranet")["pranet"]
    mucosa.predict(STORED / model, data / "images", tmp_path / "saved")
    assert (
        "binary_maps"
        in mucosa.evaluate(tmp_path / "saved", data, tmp_path / "masks", protocol="pranet")["warning_kinds"]
    )
    mucosa.predict(STORED / model, data / "images", tmp_path / "saved", probabilities=True)
    for index, path in enumerate([tmp_path / "saved", tmp_path / "saved/probabilities"]):
        mucosa.evaluate(path, data, tmp_path / str(index), protocol="pranet")
        assert json.loads((tmp_path / str(index) / "metrics.json").read_text())["pranet"] == expected
    assert expected["weighted_f"]["value"] > 0.2


@pytest.mark.parametrize(("model", "data"), [("run", "boxes"), ("resnet-linear", "classes")])
def test_evaluate_refuses_the_protocol_without_masks(model, data, tmp_path):
    with pytest.raises(mucosa.InputError, match="masks"):
        mucosa.evaluate(STORED / model, STORED / "data" / data, tmp_path, protocol="pranet")
