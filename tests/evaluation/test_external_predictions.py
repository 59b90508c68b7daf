import json
import shutil
from contextlib import suppress

import cv2
import numpy as np
import pytest
from factories import load_all_frames, make_class_dataset, make_image, make_square_mask, save_image, write_images
from hypothesis import given
from hypothesis import strategies as st

import mucosa
from mucosa import InputError
from mucosa.data.label_options import LabelOptions
from mucosa.evaluation.external_predictions import read_external_predictions


def get_values(scores, *names):
    return [scores["overall"][name] and scores["overall"][name]["value"] for name in names]


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


# Tables. The frames 0 and 2 are clear, and 1 and 3 show a polyp.


@pytest.fixture(scope="module")
def class_data(tmp_path_factory):
    return make_class_dataset(tmp_path_factory.mktemp("class_data") / "data", 4)


def write_table(directory, header, *rows):
    return write_file(
        directory / "scores.csv", "\n".join([f"file,{header}", *(f"{n},{row}" for n, row in enumerate(rows))])
    )


# Each calls frame 2 a polyp, and ranks the frames perfectly if it has scores.
TABLES = [
    (True, "score", "0.1", "0.9", "0.7", "0.8"),
    (True, "Probability", "10%", "90%", "70%", "80%"),
    (True, "clear,polyp", ".9,.1", ".1,.9", ".3,.7", ".2,.8"),
    (True, "clear,polyp,prob_clear,prob_polyp", "1,0,.9,.1", "0,1,.1,.9", "1,0,.3,.7", "0,1,.2,.8"),
    (True, "p_polyp", "0.1", "0.9", "0.7", "0.8"),
    (True, "P(clear)", "0.9", "0.1", "0.3", "0.2"),
    (True, "label,score", "clear,.1", "polyp,.9", "clear,.7", "polyp,.8"),
    (True, "label,score", "0,.1", "1,.9", "0,.7", "1,.8"),
    (True, "pred,prob", "0,.1", "1,.9", "1,.7", "1,.8"),
    (True, "prediction,score", "clear,.1", "polyp,.9", "polyp,.7", "polyp,.8"),
    (True, "prediction,confidence", "clear,.9", "polyp,.9", "polyp,.7", "polyp,.8"),
    (True, "predictedClass,score", "clear,.9", "polyp,.9", "polyp,.7", "polyp,.8"),
    (True, "label,confidence", "clear,.9", "polyp,.9", "polyp,.7", "polyp,.8"),
    (True, "y_true,y_pred,max_prob", "1,1,.9", "0,0,.9", "1,0,.7", "0,0,.8"),
    (False, "prediction,prob", "clear,.9", "polyp,.1", "polyp,.3", "polyp,.2"),
    (False, "label,y_pred", "clear,clear", "polyp,Polyp", "clear,polyp", "polyp,polyp"),
    (False, "prediction", "normal", "lesion", "lesion", "lesion"),
    (False, "clear,polyp,predicted_class", "1,0,clear", "0,1,polyp", "1,0,polyp", "0,1,polyp"),
]


@pytest.mark.parametrize("table", TABLES, ids=lambda table: table[1])
def test_evaluate_reads_tables_of_predictions(class_data, tmp_path, table):
    has_scores, *lines = table
    scores = mucosa.evaluate(write_table(tmp_path, *lines), class_data, tmp_path / "out", normal="clear")
    assert get_values(scores, "accuracy", "sensitivity", "specificity") == [0.75, 1, 0.5]
    assert get_values(scores, "auroc") == [1 if has_scores else None]


@pytest.mark.parametrize(
    "table",
    [
        ("certainly a prediction: it has label, result", "label,result", *["clear,polyp", "polyp,clear"] * 2),
        ("certainly a prediction", "label", *["clear", "polyp"] * 2),
        ("certainly a prediction", "clear,polyp", *["1,0", "0,1"] * 2),
        ("confidence of a predicted class", "label,score", *["clear,.9", "polyp,.8"] * 2),
        ("confidence of a predicted class", "confidence", *[".9", ".8"] * 2),
        ("confidence of a predicted class", "pred,prob", *["0,.9", "1,.8"] * 2),
        ("confidence of a predicted class", "label,score", "clear,.9", "polyp,.3", "polyp,.2", "clear,.4"),
        ("pred is 'ulcer'", "pred,conf", "clear,.9", "ulcer,.2", "ulcer,.9", "clear,.4"),
        ("codes a normal class as 1", "y_true,prob", *["1,.9", "0,.2"] * 2),
        ("both 'pred_a' and 'pred_b'", "pred_a,pred_b", *["clear,polyp"] * 4),
        ("pred is '0', but the labels are", "pred", *["0", "1"] * 2),
        ("score is 3.5, not a probability", "score", *["3.5", "-2"] * 2),
    ],
    ids=lambda table: table[1],
)
def test_evaluate_rejects_ambiguous_tables(class_data, tmp_path, table):
    with pytest.raises(InputError, match=table[0]):
        mucosa.evaluate(write_table(tmp_path, *table[1:]), class_data, tmp_path / "out", normal="clear")


def test_evaluate_reads_lesion_scores_beside_binary_ground_truth(tmp_path):
    write_images(tmp_path / "data", "clear/0.png", "polyp/1.png", "ulcer/2.png")
    table = write_table(tmp_path, "label,score", "0,.3", "1,.2", "1,.8")
    scores = mucosa.evaluate(table, tmp_path / "data", tmp_path / "out", normal="clear")
    assert get_values(scores, "sensitivity", "specificity", "auroc") == [0.5, 1, 0.5]


def test_evaluate_applies_the_threshold_to_a_table_or_rejects_it(class_data, tmp_path):
    table = write_table(tmp_path, "score", "0.1", "0.9", "0.6", "0.7")
    scores = mucosa.evaluate(table, class_data, tmp_path / "out", normal="clear", threshold=0.7)
    assert get_values(scores, "accuracy") == [1]
    table = write_table(tmp_path, "prediction", *["polyp"] * 4)
    with pytest.raises(InputError, match=r"--threshold 0\.7 cannot apply"):
        mucosa.evaluate(table, class_data, tmp_path / "other", normal="clear", threshold=0.7)


def test_evaluate_does_not_take_a_confidence_among_three_classes_for_a_lesion_score(tmp_path):
    write_images(tmp_path / "data", "clear/0.png", "polyp/1.png", "ulcer/2.png")
    table = write_table(tmp_path, "prediction,score", "clear,.9", "polyp,.4", "ulcer,.8")
    scores = mucosa.evaluate(table, tmp_path / "data", tmp_path / "out", normal="clear")
    assert get_values(scores, "accuracy", "auroc") == [1, None] and "unused_scores" in scores["warning_kinds"]


# Masks and maps.


@pytest.fixture(scope="module")
def mask_data(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mask_data") / "data"
    write_images(directory, "images/a.png", "images/b.png")
    save_image(directory / "masks/a.png", make_square_mask())
    save_image(directory / "masks/b.png", make_square_mask(0))
    return directory


def save_map(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npy":
        np.save(path, values)
    else:
        save_image(path, values, quality=95)


SHIFTED = np.roll(make_square_mask(1), 10, axis=1)
GRADIENT = cv2.GaussianBlur(SHIFTED * np.uint8(255), (0, 0), 4)
MAPS = {
    "a.png": SHIFTED * np.uint8(255),
    "a_mask.png": SHIFTED,
    "a_mask.jpg": SHIFTED * np.uint8(255),
    "images/a.tif": (SHIFTED * 0.4 + 0.2).astype(np.float32),
    "A.png": SHIFTED * np.uint8(100) + np.uint8(60),
    "16-bit/a.png": SHIFTED.astype(np.uint16) * 60000,
    "large/a.png": SHIFTED.repeat(2, 0).repeat(2, 1) * np.uint8(255),
    "red/a.png": SHIFTED[..., None] * np.array([128, 0, 0], np.uint8),
    "alpha/a.png": np.dstack([np.full((64, 64, 3), 255, np.uint8), SHIFTED * np.uint8(200)]),
    "a.npy": SHIFTED * 0.7,
}


@pytest.mark.parametrize("name", MAPS)
def test_evaluate_reads_masks_and_probability_maps(mask_data, tmp_path, name):
    save_map(tmp_path / "maps" / name, MAPS[name])
    with pytest.raises(InputError, match=r"(?s)1 frame has no prediction.*--skip-missing"):
        mucosa.evaluate(tmp_path / "maps", mask_data, tmp_path / "out")
    scores = mucosa.evaluate(tmp_path / "maps", mask_data, tmp_path / "out", skip_missing=True)
    assert get_values(scores, "dice", "jaccard") == pytest.approx([0.5, 1 / 3])


def apply_colour_map(values, colour_map):
    return cv2.applyColorMap(values, colour_map)[..., ::-1]


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("a.png", apply_colour_map(SHIFTED * np.uint8(255), cv2.COLORMAP_VIRIDIS), "colour-mapped"),
        ("a.png", apply_colour_map(GRADIENT, cv2.COLORMAP_HOT), "colour-mapped"),
        ("a.png", apply_colour_map(GRADIENT, cv2.COLORMAP_BONE), "colour-mapped"),
        ("a.jpg", apply_colour_map(GRADIENT, cv2.COLORMAP_JET), "colour-mapped"),
        ("a.jpg", apply_colour_map(GRADIENT, cv2.COLORMAP_INFERNO), "colour-mapped"),
        ("a.jpg", make_image(0), "overlay"),
        ("a.png", SHIFTED * np.uint8(76), "may mean a lesion"),
        ("a.npy", GRADIENT / 20, "not logits"),
        ("a.npy", GRADIENT / 20 - 5, "not logits"),
        ("a.npy", np.zeros((2, 64, 64)), "one probability per pixel"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_evaluate_rejects_maps_that_are_not_probabilities(mask_data, tmp_path, name, values, message):
    save_map(tmp_path / "maps" / name, values)
    with pytest.raises(InputError, match=message):
        mucosa.evaluate(tmp_path / "maps", mask_data, tmp_path / "out", skip_missing=True)


def test_evaluate_applies_the_threshold_to_maps_and_to_saved_flags(mask_data, tmp_path):
    save_map(tmp_path / "maps/a.npy", make_square_mask(1) * 0.6)
    result = {"image_id": "a", "bbox": [20, 10, 20, 20], "score": 0.6, "reported": True}
    for source in (tmp_path / "maps", write_file(tmp_path / "detections.json", [result])):
        for threshold, expected in ((0.6, 1), (0.9, 0)):
            out = tmp_path / f"out-{source.stem}-{threshold}"
            scores = mucosa.evaluate(source, mask_data, out, skip_missing=True, threshold=threshold)
            assert get_values(scores, "lesion_sensitivity") == [expected]


def test_evaluate_keeps_the_classes_of_masks(tmp_path):
    truth = make_square_mask(1) + np.roll(make_square_mask(2), 30, axis=0)
    write_images(tmp_path / "data", "images/a.png")
    save_image(tmp_path / "data/masks/a.png", truth)
    save_image(tmp_path / "indices/a.png", truth)
    # The output of predict, from a model that numbers the classes the other way round.
    save_image(tmp_path / "saved/masks/images/a.png", (truth > 0) * np.uint8(255))
    save_image(tmp_path / "saved/class_masks/images/a.png", np.array([0, 2, 1], np.uint8)[truth])
    detections = {
        "images": [{"id": 1, "file_name": "images/a.png"}],
        "categories": [{"id": 1, "name": "ulcer"}, {"id": 2, "name": "polyp"}],
        "annotations": [
            {"image_id": 1, "category_id": category_id, "bbox": [20, top, 20, 20], "score": 0.4, "reported": True}
            for category_id, top in ((2, 10), (1, 40))
        ],
    }
    write_file(tmp_path / "saved/detections.json", detections)
    for name in ("indices", "saved"):
        scores = mucosa.evaluate(
            tmp_path / name, tmp_path / "data", tmp_path / f"out-{name}", label_map={"1": "polyp", "2": "ulcer"}
        )
        assert scores["classes"] == ["polyp", "ulcer"] and get_values(scores, "dice", "lesion_sensitivity") == [1, 1]


def test_evaluate_reads_a_directory_of_results_for_each_test_set(tmp_path):
    for index, name in enumerate(["CVC-300", "CVC-ColonDB", "ETIS-LaribPolypDB"]):
        mask = np.roll(make_square_mask(), 15 * index, axis=0)
        save_image(tmp_path / "data" / name / "images/1.png", make_image(index))
        save_image(tmp_path / "data" / name / "masks/1.png", mask)
        save_image(tmp_path / "results/PraNet" / name.removesuffix("-LaribPolypDB").lower() / "1.png", mask)
    sets = sorted((tmp_path / "data").iterdir())
    scores = mucosa.evaluate(tmp_path / "results", sets, tmp_path / "all")
    assert [row["dice"]["value"] for row in scores["by_centre"].values()] == [1, 1, 1]
    assert get_values(mucosa.evaluate(tmp_path / "results", sets[1], tmp_path / "one"), "dice") == [1]
    shutil.rmtree(tmp_path / "results/PraNet/cvc-300")
    with pytest.raises(InputError, match="1 frame has no prediction"):
        mucosa.evaluate(tmp_path / "results", sets, tmp_path / "missing")


# Boxes. Frame n has one lesion, of class n % 2, except the last.

FRAME_COUNT, CLASS_NAMES = 16, ["polyp", "ulcer"]
LESIONS = [(n, n % 2, [4 + 12 * (n % 4), 4 + 12 * (n // 4), 10, 8]) for n in range(FRAME_COUNT - 1)]


def format_yolo_line(class_index, box):
    x, y, width, height = box
    return f"{class_index} {(x + width / 2) / 64} {(y + height / 2) / 64} {width / 64} {height / 64}"


def get_corners(box):
    x, y, width, height = box
    return [x, y, x + width, y, x + width, y + height, x, y + height]


@pytest.fixture(scope="module")
def yolo_data(tmp_path_factory):
    directory = tmp_path_factory.mktemp("yolo_data") / "data"
    write_images(directory / "images/val", *(f"{n}.png" for n in range(FRAME_COUNT)))
    for n, class_index, box in LESIONS:
        write_file(directory / f"labels/val/{n}.txt", format_yolo_line(class_index, box))
    write_file(directory / "data.yaml", {"val": "images/val", "names": CLASS_NAMES})
    return directory


def write_coco_data(directory, extra_annotations=()):
    """The id of frame n is n + 1, and those of the classes are 3 and 8."""
    write_images(directory, *(f"{n}.png" for n in range(FRAME_COUNT)))
    content = {
        "images": [{"id": n + 1, "file_name": f"{n}.png"} for n in range(FRAME_COUNT)],
        "categories": [{"id": 3, "name": "polyp"}, {"id": 8, "name": "ulcer"}],
        "annotations": [*make_results(1, [3, 8], None), *extra_annotations],
    }
    return write_file(directory / "coco.json", content).parent


@pytest.fixture(scope="module")
def coco_data(tmp_path_factory):
    return write_coco_data(tmp_path_factory.mktemp("coco_data") / "data")


def make_results(id_offset, category_ids, score=0.9):
    return [
        {"image_id": n + id_offset, "category_id": category_ids[class_index], "bbox": box}
        | ({"score": score} if score else {})
        for n, class_index, box in LESIONS
    ]


def assert_perfect(scores):
    assert scores["cases"] == FRAME_COUNT and scores["classes"] == CLASS_NAMES
    assert get_values(scores, "map", "lesion_sensitivity", "false_alarms_per_frame") == pytest.approx([1, 1, 0])


YOLO_FILES = {
    "box": lambda index, box: format_yolo_line(index, box),
    "box and confidence": lambda index, box: f"{format_yolo_line(index, box)} 0.9\n{index} 0.9 0.9 0.1 0.1 0.3\n",
    "tracked": lambda index, box: f"{format_yolo_line(index, box)} 0.9 {index + 1}",
    "polygon": lambda index, box: " ".join(map(str, [index, *np.divide(get_corners(box), 64), 0.9])),
    "json": lambda index, box: [
        {"name": CLASS_NAMES[index], "class": index, "confidence": 0.9}
        | {"box": {"x1": box[0], "y1": box[1], "x2": box[0] + box[2], "y2": box[1] + box[3]}}
    ],
}


@pytest.mark.parametrize("kind", YOLO_FILES)
def test_evaluate_reads_ultralytics_files(yolo_data, tmp_path, kind):
    for n, class_index, box in LESIONS:
        write_file(
            tmp_path / f"predict/labels/{n}.{'json' if kind == 'json' else 'txt'}", YOLO_FILES[kind](class_index, box)
        )
    if kind != "json":
        write_images(tmp_path / "predict", "0.jpg")  # a rendered prediction
    assert_perfect(mucosa.evaluate(tmp_path / "predict", yolo_data, tmp_path / "out"))


def test_evaluate_maps_yolo_indices_to_coco_categories_or_to_a_class_list(coco_data, tmp_path):
    for n, class_index, box in LESIONS:
        write_file(tmp_path / f"ordered/{n}.txt", format_yolo_line(class_index, box))
        write_file(tmp_path / f"reversed/{n}.txt", format_yolo_line(1 - class_index, box))
    write_file(tmp_path / "reversed/classes.txt", "Ulcer\nPolyp\n")
    for name in ("ordered", "reversed"):
        assert_perfect(mucosa.evaluate(tmp_path / name, coco_data, tmp_path / f"out-{name}"))


@pytest.mark.parametrize("first_category_id", [0, 1])
def test_evaluate_reads_ultralytics_json_of_either_category_numbering(yolo_data, tmp_path, first_category_id):
    results = make_results(0, [first_category_id, first_category_id + 1])
    assert_perfect(mucosa.evaluate(write_file(tmp_path / "predictions.json", results), yolo_data, tmp_path / "out"))


def test_evaluate_rejects_an_ambiguous_category_numbering(yolo_data, tmp_path):
    results = make_results(0, [1, 1])
    with pytest.raises(InputError, match="from 0 or from 1"):
        mucosa.evaluate(write_file(tmp_path / "old.json", results), yolo_data, tmp_path / "out")
    results = [result | {"file_name": f"{result['image_id']}.png"} for result in results]
    scores = mucosa.evaluate(write_file(tmp_path / "new.json", results), yolo_data, tmp_path / "out")
    assert [row["lesion_sensitivity"]["value"] for row in scores["by_class"].values()] == [1, 0]


@pytest.mark.parametrize("id_offset", [0, 1], ids=["file stems", "label ids"])
def test_evaluate_checks_image_ids_against_label_ids_and_file_stems(coco_data, tmp_path, id_offset):
    results = make_results(id_offset, [3, 8])
    assert_perfect(mucosa.evaluate(write_file(tmp_path / "all.json", results), coco_data, tmp_path / "out"))
    with pytest.raises(InputError, match="fit both"):
        mucosa.evaluate(write_file(tmp_path / "few.json", results[2:4]), coco_data, tmp_path / "few")


def test_evaluate_ignores_coco_crowd_regions(tmp_path):
    crowd = {"image_id": FRAME_COUNT, "category_id": 3, "bbox": [0, 0, 60, 60], "iscrowd": 1}
    results = [*make_results(1, [3, 8]), crowd | {"bbox": [5, 5, 10, 10], "score": 0.99}]
    data = write_coco_data(tmp_path / "data", [crowd])
    assert_perfect(mucosa.evaluate(write_file(tmp_path / "results.json", results), data, tmp_path / "out"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y, width, height: {"bbox": [x, y, x + width, y + height]}, "far beyond their frames"),
        (lambda *box: {"bbox": [value / 64 for value in box]}, "at most two pixels"),
        (lambda *box: {"score": 90}, "score 90"),
        (lambda *box: {"bbox": None, "box": box}, "no `bbox`"),
        (lambda *box: {"category_id": box[0]}, "has the categories"),
    ],
)
def test_evaluate_rejects_results_in_another_convention(yolo_data, tmp_path, change, message):
    results = [result | change(*result["bbox"]) for result in make_results(0, [0, 1])]
    with pytest.raises(InputError, match=message):
        mucosa.evaluate(write_file(tmp_path / "results.json", results), yolo_data, tmp_path / "out")


def test_evaluate_does_not_take_an_unpredicted_split_for_misses(yolo_data, tmp_path):
    data = shutil.copytree(yolo_data, tmp_path / "data")
    write_images(data / "images/train", *(f"t{n}.png" for n in range(4)), first=100)
    for n in range(4):
        write_file(data / f"labels/train/t{n}.txt", "0 0.5 0.5 0.2 0.2")
    with pytest.raises(InputError, match="4 frames have no prediction"):
        mucosa.evaluate(yolo_data / "labels/val", data, tmp_path / "out")
    assert_perfect(mucosa.evaluate(yolo_data / "labels/val", data, tmp_path / "out", skip_missing=True))


# Fuzzing: every input gives findings or an InputError.

NUMBERS = st.sampled_from([0, 1, 2, 3, -1, 0.5, 0.25, 20, 10**30, 1e308, float("nan"), float("inf")])
VALUES = st.recursive(
    NUMBERS | st.sampled_from(["0", "polyp", "", "²", None, True]), lambda items: st.lists(items, max_size=6)
)
RESULTS = st.fixed_dictionaries(
    {"image_id": st.integers(0, 17) | VALUES},
    optional={
        "bbox": st.lists(NUMBERS, min_size=4, max_size=4),
        "segmentation": st.lists(st.lists(NUMBERS, min_size=6, max_size=7), max_size=1)
        | st.fixed_dictionaries({"size": st.just([64, 64]) | VALUES, "counts": st.text("01ab", max_size=5) | VALUES}),
        "category_id": st.integers(0, 9),
        "score": NUMBERS,
    },
)
CELLS = st.sampled_from(["", "0", "1", "0.5", "0.9", "clear", "polyp", "lesion", "NA", "x", "1e999"])
HEADERS = st.sampled_from(
    ["score", "confidence", "pred", "label", "y_true", "clear", "polyp", "p_clear", "p_polyp", "p_x"]
)


@pytest.fixture(scope="module")
def read_fuzzed(tmp_path_factory, class_data, yolo_data, coco_data):
    datasets = {".csv": load_all_frames(class_data, normal="clear"), ".txt": load_all_frames(yolo_data)}
    datasets[".json"] = load_all_frames(coco_data)

    def read_file(name, content):
        path = write_file(tmp_path_factory.mktemp("fuzzed") / name, content)
        with suppress(InputError):
            predictions = read_external_predictions(path.parent, datasets[path.suffix], None, LabelOptions())
            for load_findings in predictions.findings.values():
                findings = load_findings()
                assert 0 <= findings.score(predictions.data.classes) <= 1
                assert findings.boxes is None or np.isfinite(findings.boxes.xyxy).all()

    return read_file


@given(st.lists(RESULTS, max_size=2) | VALUES)
def test_read_external_predictions_survives_malformed_json(read_fuzzed, content):
    read_fuzzed("results.json", content)


@given(st.lists(st.lists(NUMBERS | st.just("x"), min_size=4, max_size=9), max_size=2))
def test_read_external_predictions_survives_malformed_yolo_lines(read_fuzzed, lines):
    read_fuzzed("1.txt", "\n".join(" ".join(map(str, line)) for line in lines))


@given(st.lists(HEADERS, min_size=1, max_size=3), st.lists(st.lists(CELLS, min_size=3, max_size=3), max_size=4))
def test_read_external_predictions_survives_malformed_tables(read_fuzzed, header, rows):
    lines = [["file", *header], *([str(n), *row] for n, row in enumerate(rows))]
    read_fuzzed("scores.csv", "\n".join(map(",".join, lines)))


@pytest.mark.parametrize("name", ["p{}.png", "{}_pred.png"])
def test_evaluate_pairs_maps_named_as_the_label_or_with_a_suffix(name, tmp_path):
    rows = ["file,mask"]
    for index in range(3):
        mask = np.roll(make_square_mask(), 10 * index, axis=0)
        save_image(tmp_path / f"data/images/{index}.png", make_image(index))
        save_image(tmp_path / f"data/truth/p{index}.png", mask)
        save_image(tmp_path / "maps" / name.format(index), mask)
        rows.append(f"images/{index}.png,truth/p{index}.png")
    (tmp_path / "data/labels.csv").write_text("\n".join(rows))
    assert mucosa.evaluate(tmp_path / "maps", tmp_path / "data", tmp_path / "out")["overall"]["dice"]["value"] == 1
