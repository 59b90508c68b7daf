import pytest
from layout_factories import BOX, IMAGE, MASK, get_boxes, load_tree, make_images, write_tree

from mucosa import InputError


def load_cell(directory, title, cell, other_label="normal"):
    table = f"file\tlabel\t{title}\na.png\tpolyp\t{cell}\nb.png\t{other_label}\t[]"
    return load_tree(write_tree(directory, make_images("a.png", "b.png") | {"t.tsv": table}))


@pytest.mark.parametrize(
    ("title", "cell", "expected_boxes"),
    [
        ("bbox", "[20, 10, 20, 20]", [BOX]),  # as corners, it has no width
        ("Bounding Box", "(30, 10, 50, 30)", [[30, 10, 50, 30]]),  # with a width of 50, it exceeds the frame
        ("bbox_xyxy", "20 10 40 30", [BOX]),
        ("bbox (x, y, w, h)", "20;10;40;30", [[20, 10, 60, 40]]),
        ("bbox_cxcywh", "[30.0, 20.0, 20.0, 20.0]", [BOX]),
        ("box_yxyx", "[10, 20, 30, 40]", [BOX]),
        ("bbox", "[0.75, 0.5, 0.5, 0.25]", [[32, 24, 64, 40]]),
        ("boxes", "[[20, 10, 20, 20], [1, 2, 3, 4]]", [BOX, [1, 2, 4, 6]]),
        ("bbox", "{'xmin': 20, 'ymin': 10, 'xmax': 40, 'ymax': 30}", [BOX]),
        ("bbox", "[np.int64(20), np.int64(10), np.int64(20), np.int64(20)]", [BOX]),
    ],
)
def test_load_dataset_reads_a_box_column(tmp_path, title, cell, expected_boxes):
    boxes = get_boxes(load_cell(tmp_path, title, cell))
    assert (sorted(boxes["a.png"]), boxes["b.png"]) == (sorted(expected_boxes), [])


@pytest.mark.parametrize(
    ("title", "cell", "message"),
    [
        ("bbox", "[20, 10, 40, 30]", "xyxy and xywh alike.*bbox_xyxy"),
        ("bbox", "[50, 10, 40, 30]", "none of xyxy, xywh"),
        ("bbox_xywh", "[0.4, 0.4, 0.2, 0.2]", "xywh and cxcywh alike"),
        ("bbox", "[20", "line 2.*not four numbers"),
        ("bbox", "[1, 1, 9, 1, 9, 9, 1, 9]", "not four numbers"),
        ("bbox", "{'w': 20, 'h': 10, 'x': 4, 'y': 3}", "not four numbers"),
    ],
)
def test_load_dataset_stops_at_an_ambiguous_or_malformed_box_column(tmp_path, title, cell, message):
    with pytest.raises(InputError, match=message):
        load_cell(tmp_path, title, cell).validate_and_select_labelled()


@pytest.mark.parametrize("cell", ["[20, 10, 40, 30]", "[1, 2, 3]"])
def test_load_dataset_needs_no_convention_for_boxes_that_are_not_used(tmp_path, cell):
    data = load_cell(tmp_path / "classes", "bbox", cell, other_label="ulcer")
    assert data.validate_and_select_labelled().task == "classify"
    files = {"images/a.png": IMAGE, "masks/a.png": MASK, "t.csv": 'file,bbox\na.png,"[1, 1, 9, 9]"'}
    assert get_boxes(load_tree(write_tree(tmp_path / "set", files))) == {"images/a.png": [BOX]}


def test_load_dataset_reads_a_box_column_without_labels(tmp_path):
    files = make_images("a.png") | {"t.csv": 'file,bbox\na.png,"[20, 10, 20, 20]"'}
    assert get_boxes(load_tree(write_tree(tmp_path, files))) == {"a.png": [BOX]}
