"""The readers of boxes and outlines: COCO, YOLO, Pascal VOC, LabelMe, CVAT, Label Studio and text files."""

import base64
import io

import numpy as np
import PIL.Image
import pytest
from factories import get_labels, make_square_mask
from layout_factories import (
    BOX,
    BRUSH,
    COMPRESSED_COUNTS,
    YOLO_LINE,
    get_boxes,
    get_problem_files,
    get_truths,
    load_tree,
    make_coco,
    make_cvat,
    make_images,
    make_label_studio,
    make_labelme,
    make_voc,
    write_tree,
)

from mucosa import InputError
from mucosa.data.ground_truth import load_crowd_boxes

IMAGES = make_images("images/a.png", "images/b.png")
RUN_LENGTHS = np.diff(np.flatnonzero(np.diff(make_square_mask(1).ravel("F"), prepend=2, append=2))).tolist()
RLE = {"size": [64, 64], "counts": RUN_LENGTHS}
VERTICES = [[20, 10], [40, 10], [40, 30], [20, 30]]
RECTANGLE = {"x": 31.25, "y": 15.625, "width": 31.25, "height": 31.25}


def encode_png(pixels):
    PIL.Image.fromarray(pixels).save(stream := io.BytesIO(), "PNG")
    return base64.b64encode(stream.getvalue()).decode()


BOX_FILES = {
    "coco": {"c.json": make_coco({"bbox": [20, 10, 20, 20], "segmentation": []})},
    "yolo": {"labels/a.txt": YOLO_LINE + "\r\n", "labels/b.txt": ""},
    "yolo beside the images": {"images/a.txt": YOLO_LINE, "images/b.txt": "", "images/classes.txt": "polyp"},
    "voc": {"Annotations/a.xml": make_voc(BOX), "Annotations/b.xml": make_voc()},
    "labelme": {
        "images/a.json": make_labelme({"shape_type": "rectangle", "points": [[40, 10], [20, 30]]}),
        "images/b.json": make_labelme(),
    },
    "cvat": {"annotations.xml": make_cvat('<box label="polyp" xtl="20" ytl="10" xbr="40" ybr="30"/>')},
    "cvat rotated": {
        "annotations.xml": make_cvat('<box label="x" xtl="20" ytl="10" xbr="40" ybr="30" rotation="90"/>')
    },
    "labelstudio": {"export.json": make_label_studio(RECTANGLE | {"rectanglelabels": ["polyp"]})},
    "labelstudio with separate labels": {
        "export.json": make_label_studio(RECTANGLE, RECTANGLE | {"labels": ["polyp"]})
    },
    "labelstudio rotated": {"export.json": make_label_studio(RECTANGLE | {"x": 62.5, "rotation": 90})},
    "labelstudio minimal": {
        "export.json": [
            {"image": "a.png", "annotation_id": 1, "label": [RECTANGLE]},
            {"image": "b.png", "annotation_id": 2},
        ]
    },
    "boxes with a count": {"Annotations/a.txt": "1\n20 10 40 30", "Annotations/b.txt": "0"},
    "boxes with a class": {"bbox/a.txt": "polyp 20 10 40 30", "bbox/b.txt": ""},
    "boxes in a list": {"annotation_txt/case1.txt": "a.png 20,10,40,30,0\nb.png 0,0,0,0,1"},
}
OUTLINE_FILES = {
    "coco polygon": {"c.json": make_coco({"bbox": [20, 10, 20, 20], "segmentation": [np.ravel(VERTICES).tolist()]})},
    "coco compressed": {"c.json": make_coco({"segmentation": RLE | {"counts": COMPRESSED_COUNTS}})},
    "coco brush": {"c.json": make_coco({"bbox": [20, 10, 20, 20], "iscrowd": 1, "segmentation": RLE})},
    "yolo polygon": {"labels/a.txt": "0 " + " ".join(map(str, np.ravel(VERTICES) / 64)), "labels/b.txt": ""},
    "labelme polygon": {"json/a.json": make_labelme({"points": VERTICES}), "json/b.json": make_labelme()},
    "labelme mask": {
        "json/a.json": make_labelme(
            {"shape_type": "mask", "points": [[18, 10], [39, 29]], "mask": encode_png(make_square_mask()[10:30, 18:40])}
        ),
        "json/b.json": make_labelme(),
    },
    "cvat polygon": {"annotations.xml": make_cvat('<polygon label="polyp" points="20,10;40,10;40,30;20,30"/>')},
    "cvat mask": {
        "annotations.xml": make_cvat('<mask label="polyp" rle="40, 400" left="20" top="8" width="20" height="22"/>')
    },
    "labelstudio polygon": {"export.json": make_label_studio({"points": (np.array(VERTICES) / 0.64).tolist()})},
    "labelstudio brush": {"export.json": make_label_studio({"format": "rle", "rle": BRUSH, "brushlabels": ["polyp"]})},
}


@pytest.mark.parametrize("name", BOX_FILES | OUTLINE_FILES)
def test_load_dataset_puts_shapes_on_the_right_pixels(tmp_path, name):
    data = load_tree(write_tree(tmp_path, IMAGES | (BOX_FILES | OUTLINE_FILES)[name]))
    assert (data.layouts[0].name, data.problems) == (name.split()[0], ())
    assert get_boxes(data) == {"images/a.png": [BOX], "images/b.png": []}
    mask = get_truths(data)["images/a.png"].mask
    assert (mask == make_square_mask(1)).all() if name in OUTLINE_FILES else mask is None


@pytest.mark.parametrize(
    "files",
    [
        {"images/a.json": make_labelme({"shape_type": "circle", "points": [[30, 20], [36, 28]]})},
        {"annotations.xml": make_cvat('<ellipse label="polyp" cx="30" cy="20" rx="10" ry="10"/>')},
        {"export.json": make_label_studio({"x": 46.875, "y": 31.25, "radiusX": 15.625, "radiusY": 15.625})},
    ],
)
def test_load_dataset_rasterizes_circles(tmp_path, files):
    data = load_tree(write_tree(tmp_path, IMAGES | files))
    assert get_boxes(data)["images/a.png"] == [BOX]
    assert get_truths(data)["images/a.png"].mask.sum() == pytest.approx(np.pi * 100, rel=0.02)


@pytest.mark.parametrize(
    "files",
    [
        {"images/a.xml": make_voc(BOX)},
        {
            "images/a.json": make_labelme({"points": VERTICES}),
            "images/b.json": make_labelme({"shape_type": "point", "points": [[1, 1]]}),
        },
        {
            "annotations.xml": make_cvat('<polygon points="1,1;9,1;9,9"/>').replace(
                '"64"/></annotations>', '"64"><tag label="polyp"/></image></annotations>'
            )
        },
        {
            "export.json": [
                make_label_studio(RECTANGLE)[0],
                {"data": {"image": "b.png"}, "annotations": [{"was_cancelled": True}]},
            ]
        },
    ],
)
def test_load_dataset_keeps_unannotated_frames_distinct_from_negatives(tmp_path, files):
    assert get_problem_files(load_tree(write_tree(tmp_path, IMAGES | files)))["unlabelled"] == ("images/b.png",)


@pytest.mark.parametrize(
    "files",
    [
        {"images/a.json": make_labelme() | {"flags": {"ulcer": True, "normal": False}}},
        {"annotations.xml": make_cvat('<tag label="ulcer"/>')},
        {"export.json": make_label_studio({"choices": ["ulcer"]})},
    ],
)
def test_load_dataset_reads_tags_as_classes(tmp_path, files):
    assert get_labels(load_tree(write_tree(tmp_path, IMAGES | files))) == {
        "images/a.png": "ulcer",
        "images/b.png": None,
    }


@pytest.mark.parametrize(
    ("second", "crowd_count"),
    [
        ({"bbox": [20, 10, 20, 20], "iscrowd": 1}, 1),
        ({"bbox": [20, 10, 20, 20], "iscrowd": 1, "segmentation": RLE}, 1),
        ({"bbox": [20, 10, 20, 20], "iscrowd": 1, "segmentation": RLE, "attributes": {"occluded": False}}, 0),
    ],
)
def test_load_dataset_distinguishes_crowd_regions_from_brush_masks(tmp_path, second, crowd_count):
    data = load_tree(write_tree(tmp_path, IMAGES | {"c.json": make_coco({"bbox": [1, 1, 5, 5], "iscrowd": 0}, second)}))
    assert len(get_boxes(data)["images/a.png"]) == 2 - crowd_count
    assert load_crowd_boxes(data.frames[0], data.class_ids).xyxy.tolist() == [BOX] * crowd_count


def test_load_dataset_reads_only_the_reported_boxes_of_detections(tmp_path):
    content = make_coco({"bbox": [20, 10, 20, 20], "reported": True}, {"bbox": [1, 1, 5, 5], "reported": False})
    assert get_boxes(load_tree(write_tree(tmp_path, IMAGES | {"detections.json": content})))["images/a.png"] == [BOX]


@pytest.mark.parametrize(
    "files",
    [
        {"data.yaml": "names:\n  0: ulcer\n  1: polyp"},
        {"obj.names": "ulcer\npolyp\n"},
        {"classes.csv": "class_id,class_name\n0,ulcer\n1,polyp"},
        {"all.csv": "annotation_class_name,image_number,ulcer,polyp\nannotation_class_number,,0,1\n,1,0,1"},
    ],
)
def test_load_dataset_names_yolo_classes_and_counts_missing_files(tmp_path, files):
    data = load_tree(write_tree(tmp_path, IMAGES | {"all_txt/a.txt": "1" + YOLO_LINE[1:]} | files))
    assert (data.classes.names, get_boxes(data)) == (("polyp",), {"images/a.png": [BOX], "images/b.png": []})
    assert get_problem_files(data) == {"missing_label_file": ("images/b.png",)}


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"labels/a.txt": "0 30 20 20 20"}, "outside 0 to 1"),
        ({"Annotations/a.txt": "2\n20 10 40 30"}, "announces 2 boxes"),
        ({"Annotations/a.txt": "1\n30 30 10 10"}, "is not `xmin ymin xmax ymax`"),
        ({"images/a.xml": make_voc([1, 1, "x", 9])}, "xmax is 'x'"),
        ({"annotations.xml": make_cvat('<mask rle="1, 2" left="0" top="0" width="9" height="9"/>')}, "do not add up"),
        ({"export.json": make_label_studio({"rle": BRUSH[:20]})}, "truncated"),
    ],
)
def test_load_dataset_names_the_cause_of_a_malformed_annotation(tmp_path, files, cause):
    with pytest.raises(InputError, match=cause):
        get_boxes(load_tree(write_tree(tmp_path, IMAGES | files)))
