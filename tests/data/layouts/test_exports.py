"""Trees as public data sets and annotation tools lay them out."""

import zipfile

import numpy as np
import pytest
from factories import make_square_mask
from layout_factories import (
    BOX,
    IMAGE,
    MASK,
    YOLO_LINE,
    get_boxes,
    get_problem_files,
    load_tree,
    make_coco,
    make_images,
    make_voc,
    write_tree,
)

from mucosa import InputError

EMPTY_MASK = np.zeros((64, 64), np.uint8)
MASK_SET = {"images/a.png": IMAGE, "images/b.png": IMAGE, "masks/a.png": MASK, "masks/b.png": MASK}
SIX_IMAGES = make_images(*(f"{index}.png" for index in range(6)))


def get_values(data, field):
    return [getattr(frame, field) for frame in data.validate_and_select_labelled().frames]


def make_table(header, cells):
    rows = (f"{index}.png,{['ulcer', 'normal'][index % 2]},{cell}" for index, cell in enumerate(cells))
    return {"t.csv": "\n".join([f"file,label,{header}", *rows])}


def test_load_dataset_prefers_boxes_to_the_empty_masks_beside_them(tmp_path):
    files = {"JPEGImages/a.png": IMAGE, "Annotations/a.xml": make_voc(BOX), "SegmentationClass/a.png": EMPTY_MASK}
    assert get_boxes(load_tree(write_tree(tmp_path, files))) == {"JPEGImages/a.png": [BOX]}


def test_load_dataset_stops_if_only_some_boxes_have_a_mask(tmp_path):
    files = MASK_SET | {"masks/b.png": EMPTY_MASK, "xml/a.xml": make_voc(BOX), "xml/b.xml": make_voc(BOX)}
    with pytest.raises(InputError, match="--layout masks or --layout voc"):
        load_tree(write_tree(tmp_path, files))


@pytest.mark.parametrize("masks", [{}, {"masks/a.png": MASK}])
def test_load_dataset_reads_kvasir_boxes_without_a_problem(tmp_path, masks):
    box = dict(zip(("xmin", "ymin", "xmax", "ymax"), BOX, strict=True))
    files = {"images/a.png": IMAGE, "kavsir_bboxes.json": {"a": {"height": 64, "width": 64, "bbox": [box]}}}
    data = load_tree(write_tree(tmp_path, files | masks))
    assert (get_boxes(data), data.problems) == ({"images/a.png": [BOX]}, ())
    assert data.layouts[0].name == ("masks" if masks else "kvasir")


@pytest.mark.parametrize(
    ("directory", "is_negative"),
    [
        ("sun_negative_part3/case9", True),
        ("Normal", True),
        ("no_polyp", True),
        ("extra", False),
        ("non-neoplastic", False),
    ],
)
def test_load_dataset_reads_only_negative_directories_as_negatives(tmp_path, directory, is_negative):
    files = {
        "sun_positive_part1/case1/a.png": IMAGE,
        "txt/case1.txt": "a.png 20,10,40,30,0",
        f"{directory}/b.png": IMAGE,
    }
    boxes = get_boxes(load_tree(write_tree(tmp_path, files)))
    assert boxes.get(f"{directory}/b.png") == ([] if is_negative else None)


def test_load_dataset_merges_masks_per_class_and_per_lesion(tmp_path):
    second = np.roll(make_square_mask(), 30, axis=0)
    classes = {"images/a.png": IMAGE, "masks/a_BE.png": MASK, "masks/a_HGD.png": second}
    assert load_tree(write_tree(tmp_path / "classes", classes)).classes.names == ("be", "hgd")
    lesions = {"a.png": IMAGE, "a_mask.png": MASK, "a_mask_1.png": second}
    assert get_boxes(load_tree(write_tree(tmp_path / "lesions", lesions))) == {"a.png": [BOX, [20, 40, 40, 60]]}


def test_load_dataset_stops_at_one_file_per_channel(tmp_path):
    files = make_images("imagesTr/a_0000.png", "imagesTr/a_0001.png") | {"labelsTr/a.png": MASK}
    with pytest.raises(InputError, match="one file per channel"):
        load_tree(write_tree(tmp_path, files)).validate_and_select_labelled()


def test_load_dataset_skips_ultralytics_runs_and_counts_unsupported_files(tmp_path):
    files = {"images/a.png": IMAGE, "labels/a.txt": YOLO_LINE, "images/b.heic": "", "masks.npz": ""}
    files |= {"runs/detect/predict/a.png": IMAGE, "runs/detect/predict/labels/a.txt": YOLO_LINE}
    data = load_tree(write_tree(tmp_path, files))
    assert get_values(data, "id") == ["images/a.png"]
    assert get_problem_files(data) == {"unsupported_file": ("images/b.heic", "masks.npz")}


@pytest.mark.parametrize(
    "files",
    [
        {"splits.json": {"train": ["a.png"], "test": ["b.png"]}},
        {"kvasir_test_list.txt": "b\n"},
        {"t.csv": "file,is_test\na.png,False\nb.png,True"},
        {"t.csv": "file,cohort\na.png,training\nb.png,external test"},
        {"cfg/data.yaml": "path: ..\ntest: unseen.txt", "unseen.txt": "images/b.png"},
    ],
)
def test_load_dataset_finds_the_test_split_of_masks(tmp_path, files):
    assert [fold == "test" for fold in get_values(load_tree(write_tree(tmp_path, MASK_SET | files)), "fold")] == [0, 1]


@pytest.mark.parametrize(
    "patterns",
    [("train_and_validation/{}", "internal_test/{}"), ("train/{}", "external test/{}"), ("train_{}", "test_{}")],
)
def test_load_dataset_separates_compound_split_names_from_classes(tmp_path, patterns):
    names = [f"{pattern.format(label)}/1.png" for pattern in patterns for label in ("normal", "ulcer")]
    data = load_tree(write_tree(tmp_path, make_images(*names)))
    actual = dict(zip(get_values(data, "id"), zip(get_values(data, "fold"), get_values(data, "label"))))  # noqa: B905
    assert [actual[name] for name in names] == [
        (fold, label) for fold in ("train", "test") for label in data.classes.names
    ]


@pytest.mark.parametrize(
    "files",
    [
        {"t.csv": "file,label,patient\na.png,polyp,7\n"},
        {"test.csv": "file,label\na.png,polyp\n"},
        {"annotations/instances_test.json": make_coco() | {"images": [{"id": 0, "file_name": "a.png"}]}},
    ],
)
def test_load_dataset_selects_among_namesakes_by_patient_or_split(tmp_path, files):
    data = load_tree(write_tree(tmp_path, make_images("train/003/a.png", "test/007/a.png") | files))
    assert get_values(data, "id") == ["test/007/a.png"]


@pytest.mark.parametrize(
    ("header", "cells", "is_patient"),
    [
        ("patient_uid", "aabbcc", True),
        ("Exam", "112233", True),
        ("Hospital No", ["70001"] * 3 + ["70002"] * 3, True),
        ("Hospital No", "111222", False),
        ("Procedure", ["colonoscopy", "capsule", "gastroscopy"] * 2, False),
        ("ID", "123456", False),
    ],
)
def test_load_dataset_recognizes_a_patient_column_by_its_cells(tmp_path, header, cells, is_patient):
    data = load_tree(write_tree(tmp_path, SIX_IMAGES | make_table(header, cells)))
    assert get_values(data, "patient") == (list(cells) if is_patient else [None] * 6)


@pytest.mark.parametrize("header", ["patient", "centre"])
def test_load_dataset_stops_at_a_column_that_is_filled_only_in_part(tmp_path, header):
    data = load_tree(write_tree(tmp_path, SIX_IMAGES | make_table(header, ["A", "", "", "B", "", ""])))
    with pytest.raises(InputError, match=f"4 rows name no {header}"):
        data.validate_and_select_labelled()


def test_load_dataset_stops_if_a_directory_has_patients_only_in_part(tmp_path):
    files = make_images("ulcer/a.png", "ulcer/b.png", "normal/c.png")
    data = load_tree(write_tree(tmp_path, files | {"t.csv": "file,patient\na.png,1\nb.png,2"}))
    assert get_values(data, "patient") == [None, "1", "2"]
    with pytest.raises(InputError, match="ulcer/b"):
        load_tree(write_tree(tmp_path, {"t.csv": "file,patient\na.png,1"})).validate_and_select_labelled()


def test_load_dataset_reads_patients_from_the_fields_of_coco_images(tmp_path):
    images = [{"id": index, "file_name": f"{index}.png", "patient_id": index // 3} for index in range(6)]
    data = load_tree(write_tree(tmp_path, SIX_IMAGES | {"a.json": make_coco() | {"images": images}}))
    assert get_values(data, "patient") == list("000111")


@pytest.mark.parametrize(
    "files",
    [
        make_images("smith/1.png", "jones/1.png") | {"t.csv": "patient,diagnosis\nSmith,ulcer\nJones,normal"},
        make_images("original/a.png", "augmented/b.png"),
        make_images("colonoscopy_01/a.png", "colonoscopy_02/b.png"),
        make_images("polyp_1/a.png", "polyp_2/b.png"),
        make_images("a3f9c2d1/a.png", "b77e01aa/b.png"),
    ],
)
def test_load_dataset_does_not_read_patients_or_versions_as_classes(tmp_path, files):
    assert load_tree(write_tree(tmp_path, files)).task is None


@pytest.mark.parametrize(
    "table",
    [
        "file,finding,second finding\na.png,ulcer,polyp",
        "file,label\na.png,ulcer/polyp",
        "file,labels\na.png,\"['ulcer', 'polyp']\"",
        "file,ulcer,polyp,male,biopsy\na.png,1,1,1,1",
    ],
)
def test_load_dataset_keeps_exactly_the_findings_of_a_row(tmp_path, table):
    (frame,) = load_tree(write_tree(tmp_path, {"a.png": IMAGE, "t.csv": table})).frames
    assert {frame.label, *frame.other_labels} == {"ulcer", "polyp"}


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("bbox_x,bbox_y,bbox_width,bbox_height", "20,10,20,20"),
        ("x,y,w,h", "20,10,20,20"),
        ("x_center,y_center,width,height", "0.46875,0.3125,0.3125,0.3125"),
    ],
)
def test_load_dataset_reads_boxes_with_a_width_and_height(tmp_path, header, cells):
    files = {"a.png": IMAGE, "t.csv": f"file,label,{header}\na.png,polyp,{cells}"}
    assert get_boxes(load_tree(write_tree(tmp_path, files))) == {"a.png": [BOX]}


def test_load_dataset_fills_merged_cells_of_an_ods_file(tmp_path):
    def make_cell(text, attributes=""):
        return f'<table:table-cell office:value-type="string" {attributes}><text:p>{text}</text:p></table:table-cell>'

    rows = [
        make_cell("file") + make_cell("patient") + make_cell("label"),
        make_cell("a.png") + make_cell("P7", 'table:number-rows-spanned="2"') + make_cell("ulcer"),
        make_cell("b.png") + "<table:covered-table-cell/>" + make_cell("normal"),
    ]
    namespaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"' for name in ("office", "table", "text")
    )
    sheet = "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
    with zipfile.ZipFile(tmp_path / "t.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml",
            f'<office:document-content {namespaces}><office:body><office:spreadsheet><table:table table:name="s">'
            f"{sheet}</table:table></office:spreadsheet></office:body></office:document-content>",
        )
    assert get_values(load_tree(write_tree(tmp_path, make_images("a.png", "b.png"))), "patient") == ["P7", "P7"]


def test_load_dataset_reads_the_tracks_of_a_cvat_project(tmp_path):
    tasks = "".join(
        f"<task><id>{number}</id><size>2</size><subset>{subset}</subset><start_frame>0</start_frame>"
        "<stop_frame>1</stop_frame></task>"
        for number, subset in [(3, "Test"), (1, "Train"), (2, "Train")]
    )
    box = '<box frame="3" outside="0" xtl="20" ytl="10" xbr="40" ybr="30"/>'
    document = (
        f"<annotations><meta><project><tasks>{tasks}</tasks></project></meta>"
        f'<track id="0" label="polyp" task_id="2">{box}</track></annotations>'
    )
    names = [
        f"images/{subset}/frame_{index:06}.png"
        for subset, count in [("Test", 2), ("Train", 4)]
        for index in range(count)
    ]
    data = load_tree(write_tree(tmp_path, make_images(*names) | {"annotations.xml": document}))
    assert get_boxes(data) == {name: [] for name in names} | {names[5]: [BOX]}
    assert get_values(data, "video") == ["task 3"] * 2 + ["task 1"] * 2 + ["task 2"] * 2
    assert get_values(data, "fold") == ["test"] * 2 + ["train"] * 4


@pytest.mark.parametrize(
    "files",
    [
        {"l.csv": "annotation_id,annotator,choice,image\n1,1,ulcer,/data/upload/1/0a1b2c3d-a.png"},
        {"l.json": [{"annotation_id": 1, "finding": "ulcer", "image": "/data/upload/1/0a1b2c3d-a.png"}]},
        {"1.json": {"data": {"image": "a.png"}, "annotations": [{"result": [{"value": {"choices": ["ulcer"]}}]}]}},
    ],
)
def test_load_dataset_reads_the_choices_of_each_label_studio_export(tmp_path, files):
    assert get_values(load_tree(write_tree(tmp_path, {"a.png": IMAGE} | files)), "label") == ["ulcer"]


def test_load_dataset_does_not_read_unknown_label_studio_fields_as_negatives(tmp_path):
    files = {"a.png": IMAGE, "l.json": [{"annotation_id": 1, "verdict": "ulcer", "image": "a.png"}]}
    with pytest.raises(InputError, match="not JSON-MIN"):
        load_tree(write_tree(tmp_path, files)).validate_and_select_labelled()


def test_load_dataset_reads_the_splits_of_a_named_set_as_one_centre(tmp_path):
    files = {f"intestine_{split}/{name}": content for split in ("train", "test") for name, content in MASK_SET.items()}
    data = load_tree(write_tree(tmp_path, files))
    assert (set(get_values(data, "centre")), set(get_values(data, "fold"))) == ({"intestine"}, {"train", "test"})


@pytest.mark.parametrize(
    ("names", "group_count"), [(("smith", "jones", "lee"), 3), (("adenoma", "flat", "sessile"), 6)]
)
def test_load_dataset_groups_annotated_frames_by_directories_that_are_not_classes(tmp_path, names, group_count):
    files = {path.replace("/", f"/{name}/"): content for name in names for path, content in MASK_SET.items()}
    assert len(set(get_values(load_tree(write_tree(tmp_path, files)), "group"))) == group_count


def test_load_dataset_does_not_select_a_directory_by_a_class_number(tmp_path):
    files = make_images("0/a.png", "1/a.png") | {"t.csv": "file,label\na.png,1\na.png,0"}
    assert "ambiguous_file" in get_problem_files(load_tree(write_tree(tmp_path, files)))
