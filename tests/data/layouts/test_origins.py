import pydicom
import pydicom.data
import pytest
from factories import get_labels
from layout_factories import IMAGE, MASK, YOLO_LINE, load_tree, make_coco, make_images, make_voc, write_tree

from mucosa import InputError


def make_mask_set(*directories):
    return {
        f"{directory}/{name}/1.png": content
        for directory in directories
        for name, content in [("images", IMAGE), ("masks", MASK)]
    }


def get_values(data, field):
    return [getattr(frame, field) for frame in data.frames]


@pytest.mark.parametrize(
    "names", [("train", "valid", "test"), ("Training_Set", "VAL", "TestDataset"), ("x_train", "x_val", "x_test")]
)
def test_load_dataset_reads_split_paths_as_splits_of_one_centre(tmp_path, names):
    write_tree(tmp_path / "Alder", make_mask_set(*names))
    data = load_tree(*(tmp_path / "Alder" / name for name in names))
    assert get_values(data, "fold") == ["train", "val", "test"]
    assert len(set(get_values(data, "centre"))) == 1


def test_load_dataset_reads_annotation_files_of_one_directory_as_splits(tmp_path):
    train, test = make_coco({"bbox": [1, 1, 5, 5]}), make_coco()
    files = {"annotations/train.json": train | {"images": train["images"][:1]}}
    files |= {"annotations/test.json": test | {"images": test["images"][1:]}}
    root = write_tree(tmp_path / "Alder", make_images("images/a.png", "images/b.png") | files)
    for data in (load_tree(root), load_tree(*(root / name for name in files))):
        assert [(frame.centre, frame.fold, frame.labelled) for frame in data.frames] == [
            ("Alder", "train", True),
            ("Alder", "test", True),
        ]


@pytest.mark.parametrize(
    "files",
    [
        {"data.yaml": "train: images/one\nval: images/one\ntest: images/two"},
        {"data.yaml": "path: /content/set\nTest: [/content/set/images/two/]"},
        {"data.yaml": "test: ..\\images\\two"},
        {"data.yaml": "test: lists/unseen.txt", "lists/unseen.txt": "./images/two/b.png\n"},
        {"ImageSets/Main/TEST.txt": "b\n"},
        {"test.csv": "file\nb.png"},
        {"meta.csv": "file,fold,Usage\na.png,1,Train\nb.png,2,Test"},
    ],
)
def test_load_dataset_finds_a_declared_test_split(tmp_path, files):
    labels = {"labels/one/a.txt": YOLO_LINE, "labels/two/b.txt": YOLO_LINE}
    data = load_tree(write_tree(tmp_path, make_images("images/one/a.png", "images/two/b.png") | labels | files))
    assert ([fold == "test" for fold in get_values(data, "fold")], data.problems) == ([False, True], ())


@pytest.mark.parametrize(("train", "is_fatal"), [("images", False), ("images/one", True)])
def test_load_dataset_stops_if_images_may_belong_to_a_missing_test_split(tmp_path, train, is_fatal):
    files = {"labels/one/a.txt": YOLO_LINE, "labels/two/b.txt": "", "data.yaml": f"train: {train}\ntest: images/tow"}
    (problem,) = load_tree(write_tree(tmp_path, make_images("images/one/a.png", "images/two/b.png") | files)).problems
    assert (problem.kind, problem.fatal) == ("missing_split", is_fatal)


def test_load_dataset_takes_patients_and_no_classes_from_dicom_directories(tmp_path):
    for name, patient_id in [("Smith/IM1", "1"), ("Smith/IM2", "1"), ("Jones/1.2.3", "2")]:
        dataset = pydicom.dcmread(pydicom.data.get_testdata_file("SC_rgb_small_odd.dcm", download=False))
        dataset.PatientID = patient_id
        (tmp_path / name).parent.mkdir(exist_ok=True)
        dataset.save_as(tmp_path / name)
    data = load_tree(tmp_path)
    jones, smith, other_smith = get_values(data, "patient")
    assert (data.task, smith == other_smith, jones == smith) == (None, True, False)


def test_load_dataset_names_a_centre_after_the_nearest_specific_directory(tmp_path):
    directories = ["Alder/data", "Alder/followup", "Birch/data"]
    write_tree(tmp_path, make_mask_set(*directories))
    paths = [tmp_path / directory for directory in directories]
    assert [load_tree(path).frames[0].centre for path in paths] == ["Alder", "Alder", "Birch"]
    assert get_values(load_tree(*paths), "centre") == ["Alder", "Alder", "Birch"]
    assert get_values(load_tree(*paths, centre=["A", "B", "B"]), "centre") == ["A", "B", "B"]
    assert get_values(load_tree(*paths, centre="A"), "centre") == ["A"] * 3
    with pytest.raises(InputError, match="3 DATA paths"):
        load_tree(*paths, centre=["A", "B"])
    with pytest.raises(InputError, match="inside another"):
        load_tree(tmp_path, paths[0])


def test_load_dataset_distinguishes_paths_of_the_same_name(tmp_path):
    write_tree(tmp_path, make_mask_set("a/polyps", "b/polyps"))
    assert get_values(load_tree(tmp_path / "a/polyps", tmp_path / "b/polyps"), "centre") == ["a-polyps", "b-polyps"]


def test_load_dataset_makes_a_centre_of_each_test_set(tmp_path):
    names = ["CVC-300", "ETIS-LaribPolypDB", "Kvasir"]
    write_tree(tmp_path / "Polyp", make_mask_set("TrainDataset", *(f"TestDataset/{name}" for name in names)))
    assert get_values(load_tree(tmp_path / "Polyp"), "centre") == [*names, "Polyp"]
    assert get_values(load_tree(tmp_path / "Polyp/TestDataset"), "centre") == names


@pytest.mark.parametrize(
    ("directories", "expected_groups"),
    [
        (["Image/1", "Image/2", "Image/2"], [0, 1, 1]),
        (["train/Image/1", "test/Image/1", "test/Image/1"], [0, 0, 1]),
        (["case1_1", "case1_2", "case2_1"], [0, 0, 1]),
        (["test/video_7", "train/video_7", "train/video_8"], [0, 0, 1]),
        (["images/batch1", "images/batch1", "images/batch2"], [0, 1, 2]),
    ],
)
def test_load_dataset_groups_frames_by_their_directories(tmp_path, directories, expected_groups):
    files = {}
    for number, directory in enumerate(directories):
        files |= {f"{directory}/{number}.png": IMAGE, f"{directory}/{number}.xml": make_voc()}
    assert get_values(load_tree(write_tree(tmp_path, files)), "group") == expected_groups


def test_load_dataset_reads_patients_from_a_table_of_videos(tmp_path):
    files = {
        f"seq{number}/{name}": content
        for number in (1, 2, 3)
        for name, content in [("a.png", IMAGE), ("a.xml", make_voc())]
    }
    data = load_tree(write_tree(tmp_path, files | {"videos.csv": "Video,Patient\nseq1,A\nseq2,B\nseq3,A"}))
    assert (get_values(data, "patient"), data.problems) == (["A", "B", "A"], ())


@pytest.mark.parametrize("groups", [r"^(q\d)_", "groups.csv"])
def test_groups_option_reads_a_pattern_or_a_table(tmp_path, groups):
    write_tree(tmp_path / "set", make_images("x/q1_a.png", "y/q1_b.png", "y/q2_c.png"))
    write_tree(tmp_path, {"groups.csv": "File;Patient\nq1_a;p1\nq1_b;p1\nq2_c;p2"})
    data = load_tree(tmp_path / "set", groups=tmp_path / groups if groups.endswith("csv") else groups)
    assert (get_values(data, "group"), data.group_unit) == ([0, 0, 1], "patient")


def test_load_dataset_reads_class_directories_below_splits(tmp_path):
    names = ["set/train/ulcer/a.png", "set/train/clear/b.png", "set/test/ulcer/c.png", "set/unlabelled/d.png", "e.png"]
    frames = load_tree(write_tree(tmp_path, make_images(*names))).frames
    expected = [(None, None), ("ulcer", "test"), ("clear", "train"), ("ulcer", "train"), (None, None)]
    assert [(frame.label, frame.fold) for frame in frames] == expected


@pytest.mark.parametrize(
    "pattern", ["{label}/P{patient}", "{label}/{patient}", "patient_{patient}/{label}", "{label}/Name{patient}x"]
)
def test_load_dataset_finds_patients_around_class_directories(tmp_path, pattern):
    names = [
        pattern.format(label=label, patient=patient) + "/a.png" for label in ("normal", "ulcer") for patient in (1, 2)
    ]
    data = load_tree(write_tree(tmp_path, make_images(*names))).validate_and_select_labelled()
    assert (data.classes.names, data.group_unit, len(set(get_values(data, "group")))) == (
        ("normal", "ulcer"),
        "patient",
        2,
    )


def test_normal_option_selects_the_class_level(tmp_path):
    write_tree(tmp_path, make_images("left/red/a.png", "right/pale/b.png"))
    with pytest.raises(InputError, match="--normal"):
        load_tree(tmp_path).validate_and_select_labelled()
    assert list(get_labels(load_tree(tmp_path, normal="pale")).values()) == ["red", "pale"]


@pytest.mark.parametrize(
    ("directories", "expected_centres"),
    [
        (["lower-gi/findings/polyps", "upper-gi/landmarks/z-line"], ["Kvasir"] * 2),
        (["Alder/ulcer", "Birch/normal", "Birch/ulcer"], ["Alder", "Birch", "Birch"]),
    ],
)
def test_load_dataset_distinguishes_centres_from_groups_of_classes(tmp_path, directories, expected_centres):
    data = load_tree(write_tree(tmp_path / "Kvasir", make_images(*(f"{name}/a.png" for name in directories))))
    assert (get_values(data, "centre"), set(get_values(data, "patient"))) == (expected_centres, {None})


def test_load_dataset_keeps_a_declared_patient_in_one_group_across_directories(tmp_path):
    table = {"t.csv": "file,patient\nleft/images/1.png,7\nright/images/1.png,7"}
    assert get_values(load_tree(write_tree(tmp_path, make_mask_set("left", "right") | table)), "group") == [0, 0]


def test_load_dataset_takes_no_videos_from_numbered_class_directories_beside_a_table(tmp_path):
    files = make_images("1/a.png", "1/b.png", "2/c.png") | {"t.csv": "file,label\na,ulcer\nb,ulcer\nc,normal"}
    assert get_values(load_tree(write_tree(tmp_path, files)), "video") == [None] * 3


@pytest.mark.parametrize(
    "tables",
    [
        {"t.csv": "file,label,Sex\na.png,ulcer,F\nb.png,normal,M"},
        {"t.csv": "file,ulcer,polyp,Sex\na.png,1,0,F\nb.png,0,1,M"},
        {"t.csv": "file,label\na.png,ulcer\nb.png,normal", "u.csv": "file,Sex\na.png,F\nb.png,M"},
        {
            "t.csv": "file,label,patient\na.png,ulcer,1\nb.png,normal,2",
            "u.csv": "patient,Sex,size\n1,F,3\n1,F,4\n2,M,",
        },
    ],
)
def test_load_dataset_keeps_other_columns_as_attributes(tmp_path, tables):
    data = load_tree(write_tree(tmp_path, make_images("a.png", "b.png") | tables))
    assert get_values(data, "attributes") == [(("Sex", "F"),), (("Sex", "M"),)]


@pytest.mark.parametrize(
    ("directory", "stems", "expected_folds"),
    [
        ("Alder", ["Test001", "train_001", "val-1"], ["test", "train", "val"]),
        ("Alder", ["c1_test_1", "c1_train_1"], ["test", "train"]),
        ("Alder", ["test_1", "test_2"], [None, None]),
        ("Alder", ["a", "b", "test_1", "train_1"], [None] * 4),
        ("Alder", ["testis_1", "train_1"], [None, None]),
        ("Alder", ["train/test_1", "train/train_1"], ["train", "train"]),
        ("test", ["train_1", "val_1"], ["test", "test"]),
    ],
)
def test_load_dataset_reads_splits_from_file_names_that_partition_the_set(tmp_path, directory, stems, expected_folds):
    files = make_images(*(f"{stem}.png" for stem in stems)) | {f"{stem}.xml": make_voc() for stem in stems}
    assert get_values(load_tree(write_tree(tmp_path / directory, files)), "fold") == expected_folds


@pytest.mark.parametrize(
    ("directories", "images", "table", "expected_centres"),
    [
        (["Alder", "Birch"], "{}", "{}/labels.csv", ["Alder", "Birch"]),
        (["Alder", "Birch"], "all/{}/images", "all/{}/meta/labels.csv", ["Alder", "Birch"]),
        (["Alder", "Birch"], "{}", "{}_labels.csv", ["Alder", "Birch"]),
        (["north/H1", "north/H2", "south/H3"], "{}", "{}/labels.csv", ["H1", "H2", "H3"]),
        (["batch1", "batch2"], "{}", "{}/labels.csv", ["Cedar", "Cedar"]),
        (["Alder_train", "Alder_val"], "{}", "{}/labels.csv", ["Cedar", "Cedar"]),
    ],
)
def test_load_dataset_makes_a_centre_of_each_directory_with_a_table(
    tmp_path, directories, images, table, expected_centres
):
    files = {}
    for directory in directories:
        files |= make_images(*(f"{images.format(directory)}/{name}.png" for name in "ab"))
        files[table.format(directory)] = f"file,label,patient\n{images.format(directory)}/a.png,ulcer,1\n"
        files[table.format(directory)] += f"{images.format(directory)}/b.png,normal,2"
    data = load_tree(write_tree(tmp_path / "Cedar", files)).validate_and_select_labelled()
    assert get_values(data, "centre")[::2] == expected_centres
    assert len(set(get_values(data, "group"))) == 2 * len(set(expected_centres))


def test_load_dataset_makes_no_centres_of_directories_of_one_patient(tmp_path):
    files = make_images("left/a.png", "left/b.png", "right/a.png", "right/b.png")
    files |= dict.fromkeys(["left/t.csv", "right/t.csv"], "file,label,patient\na.png,ulcer,7\nb.png,normal,7")
    assert get_values(load_tree(write_tree(tmp_path, files)), "group") == [0] * 4


@pytest.mark.parametrize(
    ("header", "rows", "expected_groups"),
    [
        ("polyp_id", ["7", "8", "007", "8"], [0, 1, 0, 1]),
        ("Lesion ID", ["7", "8", "7;8", "9"], [0, 0, 0, 1]),
        ("polyp_id", ["none", "none", "0", "0"], [0, 1, 2, 3]),
        ("patient,polyp_id", ["A,1", "A,2", "B,1", "C,1"], [0, 0, 1, 2]),
        ("video,polyp_id", ["u,1", "u,2", "v,1", "w,1"], [0, 0, 1, 2]),
        ("video,polyp_id", ["u,1", "v,1", "w,2", "x,3"], [0, 0, 1, 2]),
        ("video,polyp_id", ["u,L7", "v,L7", "w,", "x,"], [0, 0, 1, 2]),
    ],
)
def test_load_dataset_groups_the_frames_of_a_lesion(tmp_path, header, rows, expected_groups):
    labels = ["polyp", "polyp", "polyp" if rows[2] != "0" else "normal", "normal" if rows[3] == "0" else "ulcer"]
    table = f"file,label,{header}\n" + "\n".join(map(",".join, zip("abcd", labels, rows, strict=True)))
    files = make_images("a.png", "b.png", "c.png", "d.png") | {"t.csv": table}
    assert get_values(load_tree(write_tree(tmp_path, files)), "group") == expected_groups


def test_load_dataset_groups_masked_frames_by_a_table_of_lesions(tmp_path):
    files = {f"{name}/{stem}.png": content for stem in "abc" for name, content in [("images", IMAGE), ("masks", MASK)]}
    data = load_tree(write_tree(tmp_path, files | {"t.csv": "file,polyp_id\na,0\nb,1\nc,0"}))
    assert (get_values(data, "group"), data.group_unit) == ([0, 1, 0], "lesion")


def test_load_dataset_groups_roboflow_copies_by_their_source_name(tmp_path):
    stems = ["test/a_jpg.rf.0f", "train/a", "train/a_jpg.rf.1e", "train/ab_jpg.rf.2d", "train/ab_jpg.rf.3c_jpg.rf.4b"]
    files = make_images(*(f"{stem}.png" for stem in stems)) | {f"{stem}.xml": make_voc() for stem in stems}
    assert get_values(load_tree(write_tree(tmp_path, files)), "group") == [0, 0, 0, 1, 1]


def test_load_dataset_separates_the_negative_and_positive_cases_of_sun(tmp_path):
    files = make_images("sundatabase_negative_part1/case1/b.png", "sundatabase_positive_part1/case1/a.png")
    data = load_tree(write_tree(tmp_path, files | {"annotation_txt/case1.txt": "a.png 20,10,40,30,0"}))
    assert get_values(data, "group") == [0, 1]


@pytest.mark.parametrize(
    ("directories", "expected_folds"),
    [
        (["test_project0/Alder", "other/Birch"], [None, None]),
        (["test_project/Alder", "test_project/Birch", "other/Cedar"], [None] * 3),
        (["kvasir_test/data", "other/Birch"], ["test", None]),
        (["kvasir_test/Alder", "kvasir_train/Alder"], ["test", "train"]),
        (["TestDataset/Alder", "other/Birch"], ["test", None]),
    ],
)
def test_load_dataset_takes_no_split_from_an_unrelated_ancestor(tmp_path, directories, expected_folds):
    write_tree(tmp_path, make_mask_set(*directories))
    assert get_values(load_tree(*(tmp_path / name for name in directories)), "fold") == expected_folds
