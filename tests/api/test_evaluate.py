import csv
import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from factories import make_class_dataset, make_image, make_square_mask, save_image, write_images

import mucosa
from mucosa import InputError
from mucosa.data.io.images import read_image


def get_values(scores):
    return {name: estimate and estimate["value"] for name, estimate in scores["overall"].items()}


def test_evaluate_excludes_renamed_resized_and_re_encoded_training_frames(localiser, centres, tmp_path):
    mixed = shutil.copytree(centres[3], tmp_path / "mixed")
    for index in range(5):
        for kind, suffix, interpolation in (("images", "jpg", cv2.INTER_CUBIC), ("masks", "png", cv2.INTER_NEAREST)):
            pixels = cv2.resize(
                read_image(centres[0] / f"{kind}/{index:03}.{suffix}"), (100, 90), interpolation=interpolation
            )
            save_image(mixed / f"{kind}/new{index}.{suffix}", pixels)
    scores = mucosa.evaluate(localiser, mixed, tmp_path / "out")
    assert scores["cases"] == 30 and scores["warnings"][0].startswith("5 frames are left out")
    with pytest.raises(InputError, match="none can be scored"):
        mucosa.evaluate(localiser, centres[0], tmp_path / "none")


def test_evaluate_rejects_an_unknown_label_until_it_is_mapped(classifier, tmp_path):
    data = make_class_dataset(tmp_path / "data", 6, first=900)
    (data / "polyp").rename(data / "adenoma")
    with pytest.raises(InputError, match="does not know the labels adenoma"):
        mucosa.evaluate(classifier, data, tmp_path / "out")
    (tmp_path / "map.csv").write_text("from;to\nAdenoma;polyp")
    assert mucosa.evaluate(classifier, data, tmp_path / "out", label_map=tmp_path / "map.csv")["cases"] == 6


def test_evaluate_merges_lesion_classes_for_a_model_of_one(localiser, tmp_path):
    write_images(tmp_path / "data", "images/a.png")
    save_image(tmp_path / "data/masks/a.png", make_square_mask())
    scores = mucosa.evaluate(localiser, tmp_path / "data", tmp_path / "out", label_map={"255": "adenoma"})
    assert scores["warning_kinds"][0] == "merged_classes" and "adenoma" in scores["warnings"][0]


def test_evaluate_scores_saved_predictions_as_the_model_at_their_threshold(localiser, centres, tmp_path):
    model = mucosa.load(localiser, threshold=0.3)
    expected = get_values(mucosa.evaluate(model, centres[3], tmp_path / "model"))
    predictions = mucosa.predict(model, centres[3], tmp_path / "predictions")
    scores = mucosa.evaluate(predictions, centres[3], tmp_path / "saved")
    assert scores["threshold"] == 0.3 and get_values(scores) == pytest.approx(expected, abs=2e-3)
    with pytest.raises(InputError, match="cannot apply"):
        mucosa.evaluate(predictions, centres[3], tmp_path / "masks", threshold=0.95)

    expected = get_values(mucosa.evaluate(model, centres[3], tmp_path / "strict", threshold=0.95))
    actual = get_values(
        mucosa.evaluate(predictions / "detections.json", centres[3], tmp_path / "boxes", threshold=0.95)
    )
    for name in ("ap50", "lesion_sensitivity", "false_alarms_per_frame", "empty_frame_specificity"):
        assert actual[name] == pytest.approx(expected[name])
    with (tmp_path / "strict/cases.csv").open() as stream:
        for row in csv.DictReader(stream):
            assert (float(row["score"]) >= 0.95) == (row["found"] != "0" or row["false_alarms"] != "0")


def test_evaluate_scores_a_classifiers_saved_table_at_its_threshold(tmp_path):
    stored = Path(__file__).parents[1] / "stored/format-1"
    model, data = mucosa.load(stored / "resnet-linear", threshold=0.45), stored / "data/classes"
    expected = mucosa.evaluate(model, data, tmp_path / "model", normal="clear")
    actual = mucosa.evaluate(mucosa.predict(model, data, tmp_path / "table"), data, tmp_path / "saved", normal="clear")
    assert actual["threshold"] == 0.45 and get_values(actual) == pytest.approx(get_values(expected), abs=1e-4)


def write_scrambled_case(directory, kind, seed):
    """Write the same 24 frames of 8 patients and their predictions. `seed` picks names, order and letter case."""
    content_rng, rng = np.random.default_rng(0), np.random.default_rng(seed)
    file_numbers, patient_numbers = rng.permutation(24), rng.permutation(8)
    recase = [str.lower, str.upper, str.title][seed % 3]
    labels, rows, results = [], [], []
    for index in range(24):
        stem, has_lesion = recase(f"frame{file_numbers[index]}"), index % 3 > 0
        save_image(directory / f"data/images/{stem}.png", make_image(index))
        label = recase("polyp" if has_lesion else "clear")
        if kind != "table":
            save_image(directory / f"data/masks/{stem}.png", make_square_mask(255 * has_lesion))
            label = f"masks/{stem}.png"
        labels.append(f"images/{stem}.png,{label},{recase('patient')}{patient_numbers[index // 3]}")
        # Few distinct scores, so that many are tied.
        shifts, scores = content_rng.choice([0, 2, 22], 2).tolist(), content_rng.choice([0.3, 0.9], 2).tolist()
        rows.append(f"{stem.swapcase()},{scores[0]}")
        results += [
            {"image_id": stem.swapcase(), "bbox": [20 + shift, 10, 20, 20], "score": score}
            for shift, score in zip(shifts, scores, strict=True)
        ]
        save_image(directory / f"maps/{stem.swapcase()}.png", np.roll(make_square_mask(), shifts[0], axis=1))
    for entries in (labels, rows, results):
        rng.shuffle(entries)
    header = recase(f"file,{'label' if kind == 'table' else 'mask'},patient")
    (directory / "data/labels.csv").write_text("\n".join([header, *labels]))
    (directory / "table.csv").write_text("\n".join([recase("file,score"), *rows]))
    (directory / "boxes.json").write_text(json.dumps(results))
    return next(directory.glob(f"{kind}*"))


@pytest.mark.parametrize("kind", ["table", "boxes", "maps"])
def test_evaluate_does_not_depend_on_names_order_or_letter_case(tmp_path, kind):
    summaries = []
    for seed in range(3):
        directory = tmp_path / str(seed)
        predictions = write_scrambled_case(directory, kind, seed)
        normal = "clear" if kind == "table" else None
        summaries.append(mucosa.evaluate(predictions, directory / "data", directory / "out", normal=normal))
    assert [summary["groups"] for summary in summaries] == [8, 8, 8]
    for name, expected in summaries[0]["overall"].items():
        assert [summary["overall"][name] for summary in summaries[1:]] == [pytest.approx(expected)] * 2, name
