import openpyxl
import pytest
from factories import get_labels
from layout_factories import BOX, IMAGE, MASK, get_boxes, get_problem_files, load_tree, make_images, write_tree

import mucosa
from mucosa import InputError

EXPECTED_LABELS = {"imgs/001.jpg": "ulcer", "imgs/002.jpg": "N", "imgs/003.jpg": "N"}
TABLES = {
    "crohn": "Frame name,Label,Fold\n001.jpg,ulcer,1\n002.jpg,N,2\n003.jpg,N,2.0\n",
    "hyperkvasir": "file-name;class-name;split-index\n001.jpg;ulcer;1\n002.jpg;N;2\n003.jpg;N;2",
    "hyperkvasir-labels": "Video file,Organ,Finding,Classification\n001,a,ulcer,b\n002,a,N,b\n003,a,N,b",
    "capsule": "filename;video_id;finding_category;finding_class;x1;y1;x2;y2;x3;y3;x4;y4\r\n"
    "001.jpg;v;Luminal;ulcer;1;1;9;1;9;9;1;9\r\n001.jpg;v;Luminal;ulcer;2;2;8;2;8;8;2;8\r\n002.jpg;v;Luminal;N\r\n"
    "003.jpg;w;Luminal;N;;",
    "typed": "\ufeffMy labels, 2026\n\n FILE \t LABEL \n\nIMGS\\001.JPG\t ulcer\n2\tN\n\t\nC:\\old\\imgs\\003.jpg\tn\n",
    "quoted": 'sep=;\n"file";"label"\n"001.jpg";"ulcer"\n"002.jpg";"N"\nfile;label\n"003.jpg";"N"',
    "confidence": "file,label,confidence\n001.jpg,ulcer,0.9\n002.jpg,N,high\n003.jpg,N,1",
    "frame": "frame,label\n1,ulcer\n2,N\n3,N",
}


def write_table(directory, table):
    return write_tree(directory, make_images("a.png", "b.png", "c.png") | {"t.csv": table})


def write_workbook(path, sheets, merged_range=None):
    workbook = openpyxl.Workbook()
    workbook.active.append(["ulcer", 1])
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
        if merged_range:
            sheet.merge_cells(merged_range)
    workbook.save(path)


@pytest.mark.parametrize("name", TABLES)
def test_load_dataset_reads_tables_as_people_save_them(tmp_path, name):
    write_tree(tmp_path, make_images(*EXPECTED_LABELS) | {"labels.csv": TABLES[name]})
    for path in (tmp_path, tmp_path / "labels.csv"):
        data = load_tree(path)
        assert (get_labels(data), data.problems) == (EXPECTED_LABELS, ())


def test_load_dataset_reads_one_hot_columns_behind_a_sheet_of_totals(tmp_path):
    rows = [
        ["training\\" + name, "KID", int(label == "ulcer"), float(label == "N")]
        for name, label in EXPECTED_LABELS.items()
    ]
    write_workbook(tmp_path / "data.xlsx", {"frames": [["image_path", "Dataset", "ulcer", "N"], *rows]})
    assert get_labels(load_tree(write_tree(tmp_path, make_images(*EXPECTED_LABELS)))) == EXPECTED_LABELS


def test_load_dataset_reads_merged_cells_and_one_sheet_per_split(tmp_path):
    header = ["file", "label", "Patient No."]
    sheets = {"Train": [header, ["a", "x", 1], ["b", "y"]], "Test": [header, ["c", "x", 2], ["d", "y"]]}
    write_workbook(tmp_path / "labels.xlsx", sheets, "C2:C3")
    frames = load_tree(write_tree(tmp_path, make_images("a.png", "b.png", "c.png", "d.png"))).frames
    assert [(frame.patient, frame.fold) for frame in frames] == [("1", "train")] * 2 + [("2", "test")] * 2


@pytest.mark.parametrize(
    "header", ["Patient No", "Patient #", "PAT_ID", "patient_number", "Subject code", "MRN", "Patient ID (anonymised)"]
)
def test_load_dataset_finds_the_patient_column(tmp_path, header):
    data = load_tree(write_table(tmp_path, f"file,label,{header}\na,x,007\nb,y,7.00E+00\nc,x,7.1"))
    assert [frame.group for frame in data.frames] == [0, 0, 1]


def test_load_dataset_does_not_take_an_anatomical_site_for_a_centre(tmp_path):
    data = load_tree(write_table(tmp_path / "Alder", "file,label,site\na,x,rectum\nb,y,Sigmoid\nc,x,cecum"))
    assert {frame.centre for frame in data.frames} == {"Alder"}


@pytest.mark.parametrize("placeholder", ["NA", "-", "n/a"])
def test_normal_option_makes_a_placeholder_a_label(tmp_path, placeholder):
    write_table(tmp_path, f"file,label\na,{placeholder}\nb,ulcer\nc,")
    assert list(get_labels(load_tree(tmp_path)).values()) == [None, "ulcer", None]
    assert list(get_labels(load_tree(tmp_path, normal=placeholder)).values()) == [placeholder, "ulcer", None]


@pytest.mark.parametrize(
    ("table", "normal", "expected"),
    [
        ("file,ulcer,polyp\na,0,0\nb,1,0\nc,,", None, ["normal", "ulcer", None]),
        ("file,ulcer,polyp\na,0,0\nb,1,0\nc,0,1", "clear", ["clear", "ulcer", "polyp"]),
        ("file,ulcer,polyp\na,,\nb,x,\nc,,x", None, ["normal", "ulcer", "polyp"]),
        ("file,polyp\na,no\nb,yes\nc,no", None, ["normal", "polyp", "normal"]),
    ],
)
def test_load_dataset_reads_a_row_without_a_finding_as_normal(tmp_path, table, normal, expected):
    assert list(get_labels(load_tree(write_table(tmp_path, table), normal=normal)).values()) == expected


def test_load_dataset_never_makes_a_finding_normal_for_an_irregular_cell(tmp_path):
    write_table(tmp_path, "file,ulcer,polyp\na,1E+00,0\nb,NA,0\nc,1,0\nTotal,2,0")
    assert list(get_labels(load_tree(tmp_path)).values()) == ["ulcer", None, "ulcer"]
    with pytest.raises(InputError, match="line 3: ulcer is 'maybe'"):
        load_tree(write_table(tmp_path, "file,ulcer,polyp\na,1,0\nb,maybe,0\nc,0,1")).validate_and_select_labelled()


def test_label_map_follows_the_order_of_its_header(tmp_path):
    write_tree(tmp_path, {"map.csv": "New name,Old name\nlesion,ulcer"})
    data = load_tree(write_table(tmp_path / "set", "file,label\na,ulcer\nb,normal"), label_map=tmp_path / "map.csv")
    assert data.classes.names == ("lesion", "normal")


def test_inspect_keeps_a_second_finding(tmp_path):
    summary = mucosa.inspect(
        write_table(tmp_path, "file,normal,ulcer,polyp\na,1,0,0\nb,0,1,0\nc,0,1,1"), normal="normal"
    )
    assert (summary["labels"], summary["lesions"]) == ({"normal": 1, "polyp": 1, "ulcer": 2}, 2)
    assert load_tree(tmp_path).classes.names == ("normal", "polyp", "ulcer")


@pytest.mark.parametrize(
    "table",
    ['file,label\na,ulcer\nb,"ulcer; polyp"\nc,ulcer', "file,Finding 1,Finding 2\na,ulcer\nb,ulcer,polyp\nc,ulcer"],
)
def test_inspect_counts_findings_that_share_a_row(tmp_path, table):
    assert mucosa.inspect(write_table(tmp_path, table))["labels"] == {"polyp": 1, "ulcer": 3}


def test_load_dataset_counts_every_excluded_row_and_frame(tmp_path):
    write_table(tmp_path, "file,label\na.png,junk\nb.png,x\nb.png,clear\ngone.png,x")
    assert get_problem_files(load_tree(tmp_path, normal="clear", label_map={"JUNK": "ignore"})) == {
        "missing_image": ("t.csv line 5: gone.png",),
        "ignored": ("a.png",),
        "several_labels": ("b.png",),
        "unlabelled": ("c.png",),
    }


def test_load_dataset_does_not_read_saved_predictions_as_labels(tmp_path):
    files = make_images("clear/a.png", "polyp/b.png") | {"predictions.csv": "file,label,score\na.png,polyp,0.9"}
    assert list(get_labels(load_tree(write_tree(tmp_path, files)).validate_and_select_labelled()).values()) == [
        "clear",
        "polyp",
    ]


def test_load_dataset_rejects_a_name_that_matches_two_images(tmp_path):
    write_tree(tmp_path, make_images("p/1.png", "q/1.png") | {"t.csv": "file,label\n1.png,x"})
    with pytest.raises(InputError, match=r"may be p/1\.png or q/1\.png"):
        load_tree(tmp_path).validate_and_select_labelled()


def test_load_dataset_does_not_substitute_an_image_of_the_same_name(tmp_path):
    write_tree(tmp_path, make_images("p/1.png", "q/2.png") | {"t.csv": "file,label\nq/1.png,x\n02.png,x"})
    assert len(get_problem_files(load_tree(tmp_path))["missing_image"]) == 2


def test_load_dataset_reports_a_table_that_is_not_utf8(tmp_path):
    write_tree(tmp_path, {"images/a.png": IMAGE, "masks/a.png": MASK})
    (tmp_path / "patients.csv").write_text("file,patient\na.png,Zoë", encoding="cp1252")
    with pytest.raises(InputError, match="Save it as CSV UTF-8"):
        load_tree(tmp_path).validate_and_select_labelled()


def test_load_dataset_reads_masks_boxes_and_origins_from_a_table(tmp_path):
    files = {"drawn/x.png": MASK, "t.csv": "file,mask,centre,patient\na.png,drawn/x.png,Alder,7"}
    (frame,) = (
        load_tree(write_tree(tmp_path / "masks", make_images("a.png", "b.png") | files))
        .validate_and_select_labelled()
        .frames
    )
    assert (frame.centre, frame.patient, len(frame.lesions)) == ("Alder", "7", 1)
    write_table(tmp_path / "boxes", "file,label,xmin,ymin,xmax,ymax\na.png,polyp,20,10,40,30\nb.png,,,,,")
    assert get_boxes(load_tree(tmp_path / "boxes")) == {"a.png": [BOX], "b.png": []}


def test_load_dataset_reads_one_table_per_video_by_frame_number(tmp_path):
    header = "index,pylorus,ulcer,polyp,stomach,section,frame\n"
    files = make_images("1/frame_000100.PNG", "1/frame_000105.PNG", "2/frame_000100.PNG")
    files |= {"Labels/1.csv": header + "0,1,0,0,1,stomach,100\n1,0,1,0,1,stomach,105"}
    files |= {"Labels/2.csv": header + "0,0,0,1,0,colon,100", "Labels/3.csv": header + "0,0,0,1,0,colon,100"}
    frames = load_tree(write_tree(tmp_path, files)).validate_and_select_labelled().frames
    assert [(frame.video, frame.label) for frame in frames] == [("1", "normal"), ("1", "ulcer"), ("2", "polyp")]


@pytest.mark.parametrize(
    ("row", "kind"),
    [("blured,ignore", "misspelled_label"), ("grade2,x", "unused_label_map"), ("Old label,New label", None)],
)
def test_load_dataset_names_a_label_map_row_that_matches_nothing(tmp_path, row, kind):
    write_table(tmp_path / "set", "file,label\na,blurred\nb,ulcer\nc,grade1")
    write_tree(tmp_path, {"map.csv": f"{row}\nULCER,lesion"})
    problems = load_tree(tmp_path / "set", label_map=tmp_path / "map.csv").problems
    assert [(problem.kind, problem.fatal) for problem in problems] == (
        [(kind, kind == "misspelled_label")] if kind else []
    )
