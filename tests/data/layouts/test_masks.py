import numpy as np
import pytest
from factories import make_square_mask
from layout_factories import (
    BOX,
    IMAGE,
    MASK,
    get_boxes,
    get_problem_files,
    get_truths,
    load_tree,
    make_images,
    make_voc,
    write_tree,
)

from mucosa import InputError
from mucosa.data.sources import list_sources

OTHER_MASK = np.roll(make_square_mask(), 30, 0)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{}.jpg", "masks/{}.png"),
        ("Original/{}.tif", "Ground Truth/{}.tif"),
        ("train/train/{}.jpeg", "train_gt/train_gt/{}.jpeg"),
        ("set/set/Images/A{}.JPG", "set/set/Masks/a{}_mask.png"),
        ("{}.png", "{}_mask.png"),
        ("{}.jpg", "{}.png"),
        ("{}.png", "mask_{}.png"),
        ("ulcer{}.png", "ulcer{}m.png"),
        ("case{}/image.png", "case{}/mask.png"),
        ("images/val/{}.png", "labels/val/{}.png"),
        ("ETIS/{}.tif", "Ground Truth/p{}.tif"),
        ("imagesTr/polyp_00{}_0000.png", "labelsTr/polyp_00{}.png"),
        ("polyps/00{}_VP1_frame0.tif", "masks/00{}_VP1_frame0_Corrected.tif"),
        ("Images/img- ({}).png", "Annotations/ann- ({}).png"),
        ("Set 1/A/{}.png", "Set 1/B/{}.png"),
        ("bbdd/{}.bmp", "gtpolyp/{}.tif"),
        ("raw/f{}.png", "drawn/m00{}.png"),
        ("images/{}.jpg", "masks/{}.jpg.png"),
        ("masks_v2/images/{}.png", "masks_v2/masks/{}.png"),
        ("Frame/{}/1.jpg", "GT/{}/1.png"),
    ],
)
def test_load_dataset_pairs_masks_by_their_naming_rule(tmp_path, image, mask):
    files = {"__MACOSX/images/9.png": IMAGE, "notes.txt": "a note", ".DS_Store": "", "Thumbs.db": ""}
    for number in (1, 2, 3):
        files |= {image.format(number): IMAGE, mask.format(number): np.roll(make_square_mask(), number, 1)}
    data = load_tree(write_tree(tmp_path, files))
    assert not data.problems
    assert get_boxes(data) == {image.format(number): [[20 + number, 10, 40 + number, 30]] for number in (1, 2, 3)}
    assert [frame.id for frame in list_sources([tmp_path])[0]] == [frame.id for frame in data.frames]


@pytest.mark.parametrize("pattern", ["seq{}/{}/1.png", "{1}/seq{0}/1.png", "hospital_{}/{}/1.png"])
def test_load_dataset_takes_no_mask_from_another_directory(tmp_path, pattern):
    names = {pattern.format("1", "images"): IMAGE, pattern.format("2", "images"): IMAGE}
    data = load_tree(write_tree(tmp_path, names | {pattern.format("1", "masks"): MASK}))
    assert [frame.labelled for frame in data.frames] == [True, False]


@pytest.mark.parametrize("name", ["Edge/a.png", "void/a_Void.png", "gtlumen/a.png", "unet/a.png", "masks/a_edge.png"])
def test_load_dataset_counts_auxiliary_masks_without_using_them(tmp_path, name):
    data = load_tree(write_tree(tmp_path, {"images/a.png": IMAGE, "masks/a.png": MASK, name: OTHER_MASK}))
    assert (get_boxes(data), get_problem_files(data)) == ({"images/a.png": [BOX]}, {"auxiliary_image": (name,)})


def test_masks_option_selects_between_two_annotators(tmp_path):
    root = write_tree(tmp_path / "set", {"images/a.png": IMAGE, "masks_ann/a.png": OTHER_MASK, "masks_bob/a.png": MASK})
    with pytest.raises(InputError, match="--masks DIR"):
        get_boxes(load_tree(root))
    assert get_boxes(load_tree(root, masks="masks_bob")) == {"images/a.png": [BOX]}
    assert get_boxes(load_tree(root / "images", masks=root / "masks_bob")) == {"a.png": [BOX]}


def test_images_option_selects_between_two_sizes(tmp_path):
    write_tree(tmp_path, {"small/a.png": IMAGE, "large/a.png": IMAGE, "masks/a.png": MASK})
    with pytest.raises(InputError, match="--images DIR"):
        get_boxes(load_tree(tmp_path))
    assert get_boxes(load_tree(tmp_path, images="large")) == {"large/a.png": [BOX]}


def test_load_dataset_never_makes_a_class_of_unpaired_masks(tmp_path):
    write_tree(
        tmp_path, make_images("x/a.png", "x/b.png", "x/c.png") | dict.fromkeys(["y/d.png", "y/e.png", "y/f.png"], MASK)
    )
    with pytest.raises(InputError, match="look like masks"):
        load_tree(tmp_path).validate_and_select_labelled()


def test_load_dataset_merges_one_mask_per_class(tmp_path):
    files = {"masks/f1_polyp.tif": MASK, "masks/f1_cancer.tif": OTHER_MASK, "masks/f2_polyp.tif": MASK}
    data = load_tree(write_tree(tmp_path, make_images("originalImages/f1.jpg", "originalImages/f2.jpg") | files))
    assert data.classes.names == ("cancer", "polyp")
    assert (get_truths(data)["originalImages/f1.jpg"].mask == make_square_mask(2) + OTHER_MASK // 255).all()


def test_load_dataset_merges_one_mask_per_instance(tmp_path):
    data = load_tree(write_tree(tmp_path, {"images/a.png": IMAGE, "masks/a_1.png": MASK, "masks/a_2.png": OTHER_MASK}))
    assert get_boxes(data) == {"images/a.png": [BOX, [20, 40, 40, 60]]}


def test_load_dataset_prefers_masks_to_the_boxes_derived_from_them(tmp_path):
    data = load_tree(
        write_tree(tmp_path, {"images/a.png": IMAGE, "masks/a.png": MASK, "xml/a.xml": make_voc([1, 1, 9, 9])})
    )
    assert (get_boxes(data), get_problem_files(data)) == ({"images/a.png": [BOX]}, {"unused_file": ("xml/a.xml",)})


@pytest.mark.parametrize(
    ("name", "content", "value"),
    [
        ("labelmap.txt", "# label:color_rgb:parts:actions\nbackground:0,0,0::\nulcer:250,50,83::", (250, 50, 83)),
        ("class_dict.csv", "name,r,g,b\nbackground,0,0,0\nulcer,255,0,0", (255, 0, 0)),
        ("class_names.txt", "_background_\npolyp\nulcer", (0, 128, 0)),
        ("masks/_classes.csv", "Pixel Value, Class\n0, background\n1, polyp\n2, ulcer", (2, 2, 2)),
        ("dataset.json", {"labels": {"background": 0, "polyp": 1, "ulcer": 2}}, (2, 2, 2)),
        ("dataset.json", {"labels": {"0": "background", "2": "ulcer"}}, (2, 2, 2)),
    ],
)
def test_load_dataset_names_mask_values_from_the_file_beside_them(tmp_path, name, content, value):
    mask = make_square_mask(1)[..., None] * np.array(value, np.uint8)
    data = load_tree(write_tree(tmp_path, {"images/a.png": IMAGE, "masks/a.png": mask, name: content}))
    assert (data.classes.names, get_boxes(data), data.problems) == (("ulcer",), {"images/a.png": [BOX]}, ())
    assert load_tree(tmp_path, label_map={"ulcer": "erosion"}).classes.names == ("erosion",)


def test_load_dataset_lists_all_problems_at_once(tmp_path):
    files = {"masks/a.png": make_square_mask(side=48), "masks/b.png": MASK, "masks/d.png": MASK, "images/b.png": "text"}
    data = load_tree(write_tree(tmp_path, make_images("images/a.png", "images/c.png") | files))
    assert get_problem_files(data).keys() == {"size_mismatch", "unreadable_file", "unlabelled", "mask_without_image"}
    with pytest.raises(InputError, match=r"(?s)masks/a.png .*48x48.* images/a.png .*64x64.*b\.png"):
        data.validate_and_select_labelled()


@pytest.mark.parametrize(
    ("mask", "label_map"),
    [
        (255 - make_square_mask(), {"0": "polyp", "255": "background"}),
        (make_square_mask(1) + OTHER_MASK, {"1": "polyp", "255": "ignore"}),
    ],
)
def test_label_map_settles_ambiguous_mask_values(tmp_path, mask, label_map):
    write_tree(tmp_path, {"images/a.png": IMAGE, "masks/a.png": mask})
    with pytest.raises(InputError, match="--label-map"):
        get_boxes(load_tree(tmp_path))
    data = load_tree(tmp_path, label_map=label_map)
    assert (data.classes.names, get_boxes(data)) == (("polyp",), {"images/a.png": [BOX]})
    assert data.frames[0].lesions == pytest.approx((400 / 64**2,))


def test_load_dataset_blames_the_centre_whose_masks_are_inverted(tmp_path):
    files = make_images("Alder/images/a.png", "Alder/images/b.png", "Birch/images/a.png")
    files |= {"Alder/masks/a.png": MASK, "Alder/masks/b.png": MASK, "Alder/masks/c.png": MASK}
    write_tree(tmp_path, files | {"Birch/masks/a.png": 255 - make_square_mask()})
    assert get_problem_files(load_tree(tmp_path / "Alder", tmp_path / "Birch")) == {
        "mask_without_image": ("Alder/masks/c.png",),
        "ambiguous_mask": ("Birch/images/a.png",),
    }


def test_load_dataset_reads_polypgen_with_its_irregularities(tmp_path):
    files = make_images("data_C1/images_C1/a].jpg", "data_C2/images_C2/b.jpg", "data_C2/images_C2/c.jpg")
    files |= make_images("imagesAll_positive/a].jpg", "data_C1/bbox_image_C1/a_mask_bbox.jpg")
    files |= make_images("sequenceData/positive/seq1/images_seq1/1.jpg", "sequenceData/negativeOnly/seq2_neg/1.jpg")
    files |= {
        "data_C1/masks_C1/a_mask.jpg": MASK,
        "data_C2/masks_C2/b_mask.jpg": make_square_mask(0),
        "sequenceData/positive/seq1/masks_seq1/1_mask.jpg": MASK,
        "data_C2/bbox_C2/c_mask.txt": "polyp 20 10 40 30\n",
    }
    frames = load_tree(write_tree(tmp_path, files)).validate_and_select_labelled().frames
    assert [(frame.centre, frame.video, len(frame.lesions), frame.withheld) for frame in frames] == [
        ("C1", None, 1, False),
        ("C2", None, 0, False),
        ("C2", None, 1, False),
        ("sequences", "seq2_neg", 0, True),
        ("sequences", "seq1", 1, True),
    ]
