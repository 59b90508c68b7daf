"""Seeded invariants of all layouts, and fuzzing of each reader."""

import json
import random
import re

import numpy as np
import pytest
from layout_factories import (
    BOX,
    BRUSH,
    COMPRESSED_COUNTS,
    IMAGE,
    MASK,
    YOLO_LINE,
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

IMAGES = make_images("images/a.png", "images/b.png")
RECTANGLE = {"x": 10, "y": 10, "width": 30, "height": 30, "rotation": 5, "rectanglelabels": ["polyp"]}
CVAT_SHAPES = (
    '<box label="x" xtl="1" ytl="2" xbr="9" ybr="9"/><polygon label="x" points="1,1;9,1;9,9"/>'
    '<mask label="x" rle="1, 3" left="2" top="2" width="2" height="2"/><ellipse cx="9" cy="9" rx="4" ry="3"/>'
)
CVAT_TRACK = (
    "<annotations><meta><task><start_frame>0</start_frame><stop_frame>1</stop_frame></task></meta><track id='0'>"
    "<box frame='0' outside='0' xtl='1' ytl='1' xbr='9' ybr='9'/><box frame='3' outside='1' xtl='1' ytl='1' xbr='9' "
    "ybr='9'/></track></annotations>"
)
# The last entry of each tree is the file to mutate.
CVAT_PROJECT = (
    "<annotations><meta><project><tasks>"
    + "".join(f"<task><id>{number}</id><size>1</size><stop_frame>0</stop_frame></task>" for number in (1, 2))
    + '</tasks></project></meta><track task_id="2"><box frame="1" xtl="1" ytl="1" xbr="9" ybr="9"/></track>'
    "</annotations>"
)
VALID_TREES = {
    "table": IMAGES | {"t.csv": "file,label,fold,xmin,ymin,xmax,ymax\na.png,x,1,1,1,9,9\nb.png,y,2,3,3,8,8"},
    "numbered rows": make_images("7/frame_1.png", "7/frame_2.png") | {"7.csv": "ulcer,polyp,frame\n1,0,1\n0,0,2"},
    "ranges": IMAGES | {"v.csv": "video,start_frame,end_frame,label\nimages,0,1,x"},
    "video boxes": IMAGES | {"images_boxes.json": {"width": 64, "height": 64, "frames": [[{"bbox": BOX}], None]}},
    "yolo": IMAGES | {"labels/a.txt": "0 0.5 0.5 0.2 0.2\n0 0.1 0.1 0.9 0.1 0.5 0.9"},
    "yaml": IMAGES | {"labels/a.txt": YOLO_LINE, "data.yaml": "test: [images]\nnames:\n  0: polyp"},
    "coco": IMAGES
    | {
        "c.json": make_coco(
            {"segmentation": {"size": [64, 64], "counts": COMPRESSED_COUNTS}},
            {"bbox": [1, 2, 9, 9], "segmentation": [[1, 2, 9, 2, 9, 9]]},
        )
    },
    "voc": IMAGES | {"images/a.xml": make_voc(BOX)},
    "labelme": IMAGES
    | {
        "images/a.json": make_labelme(
            {"points": [[1, 1], [9, 1], [9, 9]]}, {"shape_type": "circle", "points": [[9, 9], [5, 5]]}
        )
    },
    "cvat": IMAGES | {"c.xml": make_cvat(CVAT_SHAPES)},
    "cvat track": make_images("images/frame_0.png", "images/frame_1.png") | {"c.xml": CVAT_TRACK},
    "cvat project": make_images("default/frame_000000.png", "default/frame_000001.png") | {"c.xml": CVAT_PROJECT},
    "kvasir": IMAGES
    | {"k.json": {"a": {"height": 64, "width": 64, "bbox": [{"xmin": 1, "ymin": 1, "xmax": 9, "ymax": 9}]}}},
    "labelstudio": IMAGES | {"l.json": make_label_studio(RECTANGLE)},
    "brush": IMAGES | {"l.json": make_label_studio({"rle": BRUSH})},
    "boxes": IMAGES | {"Annotations/a.txt": "2\n1 1 9 9\n20 10 40 30"},
    "box list": IMAGES | {"list.txt": "a.png 1,1,9,9,0 20,10,40,30,0\nb.png"},
    "labelmap": {"images/a.png": IMAGE, "masks/a.png": MASK, "labelmap.txt": "background:0,0,0::\nx:255,255,255::"},
    "nnunet": {"images/a.png": IMAGE, "masks/a.png": MASK, "dataset.json": {"labels": {"background": 0, "x": [255]}}},
}
FRAGMENTS = ["", "-", "9" * 30, "nan", "e99", ",", '"', "\n", "\0", "é", "[", "0", "o", "²", "<", "&", " "]
VALUES = ["-1", "0", "1e308", "9" * 400, "99999999", "null", '""', "[]", "{}", "NaN", "0.5", "true"]
MUTATION_COUNT = 12


def mutate(text, generator):
    if generator.random() < 0.6:  # a value changes, and the syntax stays valid
        match = generator.choice(list(re.finditer(r"[0-9.]+|\[[^\[\]]*\]", text)))
        return text[: match.start()] + generator.choice(VALUES) + text[match.end() :]
    index = generator.randrange(len(text))
    return text[:index] + generator.choice(FRAGMENTS) + text[index + generator.randrange(4) :]


@pytest.mark.parametrize("name", VALID_TREES)
def test_load_dataset_raises_only_input_errors_on_mutated_files(tmp_path, name):
    assert get_truths(load_tree(write_tree(tmp_path, VALID_TREES[name])))
    file, content = list(VALID_TREES[name].items())[-1]
    generator = random.Random(name)
    for _ in range(MUTATION_COUNT):
        (tmp_path / file).write_text(mutate(content if isinstance(content, str) else json.dumps(content), generator))
        try:
            truths = get_truths(load_tree(tmp_path))
        except InputError as error:
            assert re.search(r"Correct|[Ee]xport|Save|Name|Add|Write|Expected|Check|Keep", str(error)), "no remedy"
        else:
            assert all(truth.boxes is None or np.isfinite(truth.boxes.xyxy).all() for truth in truths.values())


def make_random_tree(generator, layout):
    """Return the files of three patients in two splits, with a few annotations missing and a few stray files."""
    files, rows = {}, []
    for split, patient in [("train", 1), ("train", 2), ("test", 3)]:
        for number in range(3):
            stem = f"case{patient}/still{number}"
            files[f"{split}/images/{stem}.png"] = IMAGE
            if number and generator.random() < 0.3:
                continue
            if layout == "table":
                rows.append(f"{split}/images/{stem}.png,{generator.choice(['ulcer', 'normal'])}")
            else:
                suffix, content = {"masks": ("png", MASK), "voc": ("xml", make_voc(BOX)), "yolo": ("txt", YOLO_LINE)}[
                    layout
                ]
                files[f"{split}/labels/{stem}.{suffix}"] = content
    strays = {
        "info.json": {"version": 1},
        "train/edges/case1/still0.png": MASK,
        "extra/other.png": IMAGE,
        "meta.xml": "<a/>",
    }
    files |= dict(generator.sample(sorted(strays.items()), 3))
    return files, rows


def summarize_frames(data):
    return sorted(
        (
            frame.digest,
            frame.label and frame.label.lower(),
            frame.lesions,
            frame.labelled,
            frame.fold,
            (frame.patient or "").lower(),
        )
        for frame in data.frames
    )


@pytest.mark.parametrize("layout", ["masks", "voc", "yolo", "table"])
@pytest.mark.parametrize("seed", range(2))
def test_load_dataset_ignores_renaming_reordering_and_letter_case(tmp_path, layout, seed):
    generator = random.Random(seed)
    files, rows = make_random_tree(generator, layout)
    original = write_tree(tmp_path / "original", files | ({"t.csv": "\n".join(["file,label", *rows])} if rows else {}))

    def rename(text):
        return re.sub(r"still([0-9])", lambda match: f"shot_{9 - int(match[1])}", text)

    recase = [str.upper, str.title][seed]
    generator.shuffle(rows)
    changed_files = {recase(rename(name)): content for name, content in files.items()}
    table = {
        "U.CSV": "\n".join(["FILE,Label", *(generator.choice([str.upper, str.lower])(rename(row)) for row in rows)])
    }
    changed = write_tree(tmp_path / "changed", changed_files | (table if rows else {}))
    expected = load_tree(original)
    assert expected.layouts[0].name == layout
    assert summarize_frames(load_tree(changed)) == summarize_frames(expected)


@pytest.mark.parametrize("layout", ["masks", "voc", "yolo"])
@pytest.mark.parametrize("seed", range(3))
def test_load_dataset_uses_or_counts_every_file(tmp_path, layout, seed):
    files, _ = make_random_tree(random.Random(seed), layout)
    files[f"train/labels/case1/orphan.{next(name for name in files if '/labels/' in name)[-3:]}"] = next(
        content for name, content in files.items() if "/labels/" in name
    )
    data = load_tree(write_tree(tmp_path, files))
    counted = {file for problem in data.problems for file in problem.files}
    used_stems = {frame.id.replace("/images/", "/labels/")[:-4] for frame in data.frames if frame.lesions}
    used = {frame.id for frame in data.frames if frame.labelled} | {name for name in files if name[:-4] in used_stems}
    assert files.keys() - used - counted == set()
