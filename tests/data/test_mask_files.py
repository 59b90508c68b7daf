import cv2
import numpy as np
import PIL.Image
import pytest
from factories import make_square_mask, save_image

from mucosa import InputError
from mucosa.data.io.masks import read_mask
from mucosa.structures.masks import masks_to_boxes


def make_palette_image(indices, colors):
    image = PIL.Image.fromarray(indices, "P")
    image.putpalette(colors)
    return image


RED_MASK = make_square_mask()[..., None] * np.array([1, 0, 0], np.uint8)
MASKS = {
    "255.png": (make_square_mask(), "255"),
    "1.png": (make_square_mask(1), "1"),
    "bits.png": (make_square_mask() > 0, "255"),
    "16-bit.png": (make_square_mask(1).astype(np.uint16) * 65535, "255"),
    "rgb.png": (np.dstack([make_square_mask()] * 3), "255"),
    "alpha.png": (np.dstack([make_square_mask(0)] * 3 + [make_square_mask()]), "255"),
    "smooth.png": (cv2.GaussianBlur(make_square_mask(), (3, 3), 0), "255"),
    "grey-border.png": (
        np.where(np.arange(64) < 4, 11 + (np.arange(64) == 0), make_square_mask()).astype(np.uint8),
        "255",
    ),
    "palette.png": (make_palette_image(make_square_mask(1), [0, 0, 0, 128, 0, 0]), "#800000"),
    "inverted-palette.png": (make_palette_image(1 - make_square_mask(1), [255, 255, 255, 0, 0, 0]), "255"),
    "viridis.png": (make_palette_image(make_square_mask(1), [68, 1, 84, 253, 231, 37]), "1"),
    "ringing.jpg": (make_square_mask(), "255"),
    "red.png": (RED_MASK, "red"),
    "red.jpg": (RED_MASK, "red"),
}


@pytest.mark.parametrize("name", MASKS)
def test_read_mask_gives_one_lesion_in_every_encoding(tmp_path, name):
    stored, value = MASKS[name]
    mask, names = read_mask(save_image(tmp_path / name, stored, quality=60))
    assert names == ("0", value)
    np.testing.assert_allclose(masks_to_boxes(mask).xyxy, [[20, 10, 40, 30]], atol=1)


@pytest.mark.parametrize(
    ("name", "first", "second", "names"),
    [
        ("a.png", 1, 2, ("1", "2")),
        ("a.png", 128, 255, ("128", "255")),
        ("a.png", (0, 255, 0), (255, 0, 0), ("green", "red")),
        ("a.jpg", (0, 255, 0), (255, 0, 0), ("green", "red")),
    ],
)
def test_read_mask_keeps_classes_apart(tmp_path, name, first, second, names):
    stored = np.zeros((64, 64, 3), np.uint8)
    stored[5:20, 5:20], stored[35:60, 35:60] = first, second
    mask, actual_names = read_mask(save_image(tmp_path / name, stored))
    assert actual_names[1:] == names
    assert (mask[10, 10], mask[45, 45], len(masks_to_boxes(mask))) == (1, 2, 2)


def test_read_mask_refuses_class_indices_in_a_jpeg(tmp_path):
    with pytest.raises(InputError, match="PNG"):
        read_mask(save_image(tmp_path / "a.jpg", make_square_mask(1)))


def test_read_mask_keeps_class_indices_in_16_bit_colour(tmp_path):
    cv2.imwrite(tmp_path / "a.png", np.dstack([make_square_mask(2).astype(np.uint16)] * 3))
    mask, names = read_mask(tmp_path / "a.png")
    assert names == ("0", "2")
    assert (mask == make_square_mask(1)).all()
