import pytest
from layout_factories import (
    BOX,
    IMAGE,
    MASK,
    get_boxes,
    load_tree,
    make_coco,
    make_images,
    make_voc,
    write_tree,
)

import mucosa
from mucosa import InputError
from mucosa.data.layouts import LAYOUTS


def test_inspect_names_the_layout_and_its_evidence(tmp_path):
    (entry,) = mucosa.inspect(write_tree(tmp_path, {"images/a.png": IMAGE, "masks/a.png": MASK}))["layouts"]
    assert entry["layout"] == "masks"
    assert "masks/a.png with images/a.png" in entry["reason"]


def test_layout_option_selects_between_two_layouts(tmp_path):
    files = {"masks/a.png": MASK, "coco.json": make_coco({"bbox": [1, 1, 5, 5]})}
    write_tree(tmp_path, make_images("images/a.png", "images/b.png") | files)
    with pytest.raises(InputError, match="--layout masks or --layout coco"):
        load_tree(tmp_path)
    assert get_boxes(load_tree(tmp_path, layout="masks")) == {"images/a.png": [BOX]}
    for data in (load_tree(tmp_path / "coco.json"), load_tree(tmp_path, layout="coco")):
        assert get_boxes(data) == {"images/a.png": [[1, 1, 6, 6]], "images/b.png": []}


def test_load_dataset_combines_layouts_that_label_different_frames(tmp_path):
    files = {"A/images/a.png": IMAGE, "A/masks/a.png": MASK, "B/b.png": IMAGE, "B/b.xml": make_voc(BOX)}
    assert get_boxes(load_tree(write_tree(tmp_path, files))) == {"A/images/a.png": [BOX], "B/b.png": [BOX]}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout_option_says_what_the_layout_expects(tmp_path, name):
    with pytest.raises(InputError, match=f"--layout {name} expects") as error:
        load_tree(write_tree(tmp_path, make_images("a.png")), layout=name)
    assert LAYOUTS[name].expected in str(error.value)


@pytest.mark.parametrize(
    "files",
    [
        {"t.csv": "file,pathology\na.png,ulcer\nb.png,clear"},
        {"via.json": {"a.png123": {"filename": "a.png", "regions": []}}},
        {"left/a.txt": "12 15 20 20"},
        {"left/a.xml": "<regions/>"},
    ],
)
def test_load_dataset_takes_no_classes_from_directories_beside_unread_annotations(tmp_path, files):
    write_tree(tmp_path, make_images("left/a.png", "right/b.png") | files)
    with pytest.raises(InputError, match="--layout folders"):
        load_tree(tmp_path).validate_and_select_labelled()
    assert load_tree(tmp_path, layout="folders").validate_and_select_labelled().classes.names == ("left", "right")


@pytest.mark.parametrize(
    ("directories", "task"),
    [
        (["polyp"], None),
        (["1", "2", "3"], None),
        (["case1", "case2"], None),
        (["2024-01-05", "2024-01-06"], None),
        (["0", "1"], "classify"),
        (["Mayo 0", "Mayo 1"], "classify"),
        (["0_normal", "1_cecum"], "classify"),
    ],
)
def test_load_dataset_takes_only_plausible_classes_from_directories(tmp_path, directories, task):
    write_tree(tmp_path, make_images(*(f"{directory}/a.png" for directory in directories)))
    assert load_tree(tmp_path).task == task
    assert load_tree(tmp_path, layout="folders").classes.names == tuple(directories)
