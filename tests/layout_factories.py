"""Small directory trees for the tests of the layouts."""

import json
from functools import cache

import numpy as np
from factories import make_image, make_square_mask, save_image
from pycocotools import mask as coco_mask

from mucosa.data.ground_truth import load_ground_truth
from mucosa.data.label_options import LabelOptions
from mucosa.data.loader import load_dataset

BOX = [20, 10, 40, 30]  # of `make_square_mask`
IMAGE, MASK = object(), object()
YOLO_LINE = "0 0.46875 0.3125 0.3125 0.3125"
COMPRESSED_COUNTS = coco_mask.encode(np.asfortranarray(make_square_mask(1)))["counts"].decode()
# `make_square_mask`, as encoded by `mask2rle` of label-studio-sdk.
BRUSH = list(
    bytes.fromhex(
        "00004000391bff0a4f00c9fffabc0327ffeaf00c9fffabc0327ffeaf00c9fffabc0327ffeaf00c9fffabc0327ffeaf00c9ff"
        "fabc0327ffeaf00c9fffabc0327ffeaf00c9fffabc0327ffeaf00c9fffabc0327ffeaf00c9fffabc0327ffeaf00c9fffabc0"
        "327fff225f0000"
    )
)
_get_image = cache(make_image)


def write_tree(directory, files):
    """Write each entry of `files`: `IMAGE`, `MASK`, an array of pixels, text, or content for JSON."""
    for seed, (name, content) in enumerate(files.items()):
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is IMAGE or content is MASK:
            save_image(path, _get_image(seed) if content is IMAGE else make_square_mask())
        elif isinstance(content, np.ndarray):
            save_image(path, content)
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content), newline="")
    return directory


def make_images(*names):
    return dict.fromkeys(names, IMAGE)


def load_tree(*paths, **options):
    return load_dataset(paths, LabelOptions.from_arguments(**options), include_unlabelled=True)


def get_truths(data):
    return {frame.id: load_ground_truth(frame, data.class_ids) for frame in data.validate_and_select_labelled().frames}


def get_boxes(data):
    return {name: truth.boxes.xyxy.round(2).tolist() for name, truth in get_truths(data).items()}


def get_problem_files(data):
    return {problem.kind: problem.files for problem in data.problems}


def make_voc(*boxes, name="polyp"):
    objects = "".join(
        f"<object><name>{name}</name><bndbox><xmin>{x0}</xmin><ymin>{y0}</ymin><xmax>{x1}</xmax><ymax>{y1}</ymax>"
        "</bndbox></object>"
        for x0, y0, x1, y1 in boxes
    )
    size = "<size><width>64</width><height>64</height></size>"
    return f"<annotation><filename>old.jpg</filename>{size}{objects}</annotation>"


def make_cvat(shapes):
    return (
        f'<annotations><version>1.1</version><image id="0" name="a.png" width="64" height="64">{shapes}</image>'
        '<image id="1" name="b.png" width="64" height="64"/></annotations>'
    )


def make_coco(*annotations):
    return {
        "images": [{"id": 0, "file_name": "a.png", "width": 64, "height": 64}, {"id": 9, "file_name": "../../b.png"}],
        "categories": [{"id": 0, "name": "all"}, {"id": 7, "name": "polyp"}],
        "annotations": [{"image_id": 0, "category_id": 7} | annotation for annotation in annotations],
    }


def make_labelme(*shapes):
    return {"shapes": [{"label": "polyp"} | shape for shape in shapes], "imageHeight": 64, "imageWidth": 64}


def make_label_studio(*values):
    results = [{"id": "r", "original_width": 64, "original_height": 64, "value": value} for value in values]
    return [
        {"data": {"image": "/data/upload/1/0a1b2c3d-a.png"}, "annotations": [{"result": results}]},
        {"data": {"image": "/data/local-files/?d=images%2Fb.png"}, "annotations": [{"result": []}]},
    ]
