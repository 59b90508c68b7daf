import csv
import json
import shutil

import numpy as np
import pytest
from factories import CONVERGING_SETTINGS, SMOKE_SETTINGS, make_class_dataset, make_image, save_image, write_images

import mucosa
from mucosa import InputError
from mucosa.data.synthetic import CENTRE_TINTS, render_scene

# No file in a run can hold code.
DATA_SUFFIXES = (".json", ".safetensors", ".csv", "")
REPORT_SUFFIXES = (".html", ".svg", ".jpg", ".md", ".tex")


def get_value(scores, name):
    return scores["overall"][name]["value"]


def read_rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_train_reports_out_of_fold_dice(localiser, centres, tmp_path):
    out_of_fold = json.loads((localiser / "metrics.json").read_text())
    assert (out_of_fold["cases"], out_of_fold["scored_by"], out_of_fold["centre_seen"]) == (
        90,
        "members",
        dict.fromkeys(["Alder", "Birch", "Cedar"], False),
    )
    assert all(row["fold"] == row["centre"] for row in read_rows(localiser / "cases.csv"))
    moved_run = shutil.copytree(localiser, tmp_path / "moved")
    test_scores = mucosa.evaluate(moved_run, centres[3], tmp_path / "scores")
    assert (test_scores["scored_by"], list(test_scores["members"])) == ("ensemble", ["Alder", "Birch", "Cedar"])
    # So small a network does worse on the most unusual tint, by an amount that depends on the processor's rounding.
    dice_by_centre = sorted(scores["dice_lesion_frames"]["value"] for scores in out_of_fold["by_centre"].values())
    assert dice_by_centre[0] > 0.1 and dice_by_centre[1] > 0.6
    assert get_value(test_scores, "dice_lesion_frames") > 0.6
    assert {file.suffix for file in localiser.rglob("*.*")} <= {*DATA_SUFFIXES, *REPORT_SUFFIXES}


def test_train_fits_a_classifier_with_heat_maps(classifier):
    assert get_value(json.loads((classifier / "metrics.json").read_text()), "auroc") > 0.85
    findings = mucosa.load(classifier).predict(make_image(500, 2))
    assert findings.probabilities.sum() == pytest.approx(1) and findings.probabilities[1] > 0.5
    assert findings.heat.shape == (32, 32) and 0 <= findings.disagreement <= 1


def test_load_selects_the_threshold_for_a_sensitivity(classifier):
    scores = np.array([float(row["score"]) for row in read_rows(classifier / "cases.csv") if row["label"] == "polyp"])
    threshold = mucosa.load(classifier, sensitivity=0.9).threshold
    assert np.mean(scores >= threshold - 1e-6) >= 0.9 > np.mean(scores > threshold + 1e-6)


def test_train_withholds_the_test_centre(centres, tmp_path):
    ensemble = mucosa.train(centres, tmp_path / "many", recipe="fast", settings=SMOKE_SETTINGS, test_centre="damson")
    assert list(ensemble["by_centre"]) == ["Alder", "Birch", "Cedar"]
    assert (ensemble["test"]["scored_by"], ensemble["test"]["centre_seen"]) == ("ensemble", {"Damson": False})
    mucosa.train(centres, tmp_path / "one", recipe="fast", settings=SMOKE_SETTINGS, test_centre="Damson", folds="none")
    assert mucosa.compare(tmp_path / "one", tmp_path / "many")["cases"] == 30
    assert mucosa.evaluate(tmp_path / "many", centres[3], tmp_path / "scores")["cases"] == 30


def test_train_reuses_the_folds_of_another_run(classifier, class_folders, tmp_path):
    mucosa.train(class_folders, tmp_path, recipe="fast", settings=SMOKE_SETTINGS, folds=classifier, seed=5)
    assert [row["fold"] for row in read_rows(tmp_path / "cases.csv")] == [
        row["fold"] for row in read_rows(classifier / "cases.csv")
    ]


def test_train_withholds_the_test_frames_of_the_run_whose_folds_it_reuses(centres, tmp_path):
    options = {"recipe": "fast", "settings": SMOKE_SETTINGS}
    mucosa.train(centres, tmp_path / "first", test_centre="Damson", **options)
    scores = mucosa.train(centres, tmp_path / "second", folds=tmp_path / "first", **options)
    assert (list(scores["members"]), list(scores["test"]["by_centre"])) == (["Alder", "Birch", "Cedar"], ["Damson"])
    assert json.loads((tmp_path / "second/members/1/done.json").read_text())["frames"] == 60


def test_paper_classifier_is_binary_and_validates_each_epoch(class_folders, tmp_path):
    settings = {"encoder": "test_resnet", "pretrained": False, "size": 32, "epochs": 4, "fold_count": 2}
    scores = mucosa.train(class_folders, tmp_path, recipe="paper", normal="clear", settings=settings)
    record = json.loads((tmp_path / "members/1/done.json").read_text())
    assert (scores["classes"], len(record["checkpoints"]), record["frames"]) == (["normal", "lesion"], 4, 32)


def test_paper_detector_trains_on_mixed_aspect_ratios_and_fuses_its_members(tmp_path):
    for seed in range(8):
        image, mask = render_scene(np.random.default_rng(seed), CENTRE_TINTS["Alder"], 1, 64)
        rows = slice(8, 56) if seed % 2 else slice(None)
        save_image(tmp_path / f"data/images/{seed}.png", image[rows])
        save_image(tmp_path / f"data/masks/{seed}.png", mask[rows] * np.uint8(255))
    settings = {"encoder": "test_resnet", "pretrained": False, "size": 32, "max_size": 64, "batch": 4}
    settings |= {"steps": 2, "rois": 2, "checkpoints": 1, "fold_count": 2}
    scores = mucosa.train(tmp_path / "data", tmp_path / "run", recipe="paper", settings=settings)
    assert scores["cases"] == 8 and "optimistic" in scores["warning_kinds"]

    findings = mucosa.load(tmp_path / "run", threshold=0.05).predict(make_image(900)[:40])
    assert findings.mask.shape == (40, 64) and findings.disagreement is not None
    assert len(findings.boxes) and (findings.boxes.xyxy <= [64, 40, 64, 40]).all()
    with pytest.raises(InputError, match="cannot be exported"):
        mucosa.export(tmp_path / "run", tmp_path / "export")
    assert not (tmp_path / "export").exists()


def test_train_fits_several_classes_from_boxes(tmp_path):
    lines = ["file,label,xmin,ymin,xmax,ymax"]
    for seed in range(60):
        image, mask = render_scene(np.random.default_rng(seed), CENTRE_TINTS["Alder"], 1, 64)
        image[mask > 0] = image[mask > 0][:, :: -1 if seed % 2 else 1]
        save_image(tmp_path / f"data/{seed}.png", image)
        ys, xs = np.nonzero(mask)
        lines.append(f"{seed}.png,{'blue' if seed % 2 else 'red'},{xs.min()},{ys.min()},{xs.max() + 1},{ys.max() + 1}")
    (tmp_path / "data/boxes.csv").write_text("\n".join(lines))
    scores = mucosa.train(
        tmp_path / "data", tmp_path / "run", recipe="fast", settings=CONVERGING_SETTINGS | {"fold_count": 2}
    )
    assert scores["overall"]["dice"] is None
    assert all(scores["by_class"][name]["ap50"]["value"] > 0.6 for name in ("blue", "red"))


def test_train_refuses_bad_input_before_writing(tmp_path, class_folders):
    write_images(tmp_path, "one/polyp/a.png", "one/polyp/b.png", "bare/a.png")
    (tmp_path / "empty").mkdir()
    (make_class_dataset(tmp_path / "broken", 6) / "polyp/0001.png").write_text("no image")
    cases = [
        ("missing", {}, "missing does not exist"),
        ("empty", {}, "empty holds no image"),
        ("bare", {}, "has a label"),
        ("one", {}, "not a classification task"),
        ("one", {"layout": "folders"}, "Every frame has the label polyp"),
        ("broken", {}, r"0001\.png cannot be read"),
        (class_folders, {"normal": "claer"}, "The labels are clear, polyp"),
        (class_folders, {"folds": "given"}, "gives no fold"),
        (class_folders, {"only_fold": 9}, "Choose from 1, 2, 3, 4, 5"),
        (class_folders, {"encoder": "resnet17"}, "no model resnet17"),
        (class_folders, {"device": "tpu"}, "not on this machine"),
    ]
    for data, options, message in cases:
        with pytest.raises(InputError, match=message):
            mucosa.train(tmp_path / data, tmp_path / "out", recipe="fast", settings=SMOKE_SETTINGS, **options)
        assert not (tmp_path / "out").exists()
    with pytest.raises(InputError, match="other files"):
        mucosa.train(class_folders, tmp_path / "bare", recipe="fast", settings=SMOKE_SETTINGS)
    assert [file.name for file in (tmp_path / "bare").iterdir()] == ["a.png"]


def test_train_overruns_a_budget_too_short_for_scoring(centres, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("mucosa.training.trainer._REPORT_S", 1000)
    mucosa.train(centres[:3], tmp_path, recipe="fast", settings=SMOKE_SETTINGS | {"steps": None}, minutes=0.1)
    assert json.loads((tmp_path / "members/1/done.json").read_text())["steps"] > 1
    assert "use up --minutes" in capsys.readouterr().err
