"""Known facts of the public data sets. These tests skip where the sets are absent."""

import json
import shutil
from collections import Counter

import pytest
from factories import get_problems_by_kind, load_all_frames

import mucosa
from mucosa.data.splits import compute_neighbour_label_accuracy, make_split


def test_evaluate_reproduces_the_scores_of_pranet_at_threshold_one_half(public, tmp_path):
    metrics = mucosa.evaluate(
        public / "PraNet-predictions/CVC-ColonDB", public / "CVC-ColonDB", tmp_path, skip_missing=True
    )
    actual = [metrics["cases"], *(metrics["overall"][name]["value"] for name in ("dice", "jaccard"))]
    assert actual == pytest.approx([359, 0.7123, 0.6444], abs=5e-5)
    assert any(warning.startswith("34 frames repeat") for warning in metrics["warnings"])


def test_make_split_prevents_copying_the_labels_of_neighbours_in_crohnipi(public):
    data = load_all_frames(public / "CrohnIPI", normal="N")
    assert len(get_problems_by_kind(data)["unlabelled"].files) == 14
    data = data.validate_and_select_labelled()
    assert len(data.frames) == 3484
    assert len({frame.group for frame in data.frames}) >= 50
    assert compute_neighbour_label_accuracy(data, make_split(data, "given").folds) == pytest.approx(0.925, abs=1e-3)
    assert compute_neighbour_label_accuracy(data, make_split(data).folds) < 0.8


def test_inspect_finds_the_centres_repeats_and_insets_of_polypgen(public):
    summary = mucosa.inspect(public / "PolypGen")
    assert summary["centres"] == {"C1": 256, "C2": 301, "C3": 457, "C4": 227, "C5": 208}
    counts = {problem["kind"]: Counter(file[5:7] for file in problem["files"]) for problem in summary["problems"]}
    assert counts["inset"]["C4"] >= 210 and not counts["inset"]["C1"]
    assert counts["repeated_frames"]["C2"] and counts["repeated_frames"]["C5"]


def test_load_dataset_finds_the_boxes_of_kvasir_in_its_jpeg_masks_and_no_sequences(public):
    boxes = json.loads((public / "Kvasir-SEG/kavsir_bboxes.json").read_text())
    frames = load_all_frames(public / "Kvasir-SEG").frames
    assert sum(len(frame.lesions) == len(boxes[frame.path.stem]["bbox"]) for frame in frames) >= 990
    assert len({frame.group for frame in frames}) >= 970


@pytest.mark.parametrize("first_number", [1, 4, 7])
def test_load_dataset_groups_every_ninth_frame_of_colondb_into_at_most_its_15_videos(first_number, public, tmp_path):
    for directory, suffix in (("images", "jpg"), ("masks", "png")):
        (tmp_path / directory).mkdir()
        for number in range(first_number, 380, 9):
            shutil.copy(public / f"CVC-ColonDB/{directory}/{number}.{suffix}", tmp_path / directory)
    assert len({frame.group for frame in load_all_frames(tmp_path).frames}) <= 15
