import struct
import zlib

import cv2
import numpy as np
import PIL.Image
import pytest
from factories import make_image, make_square_mask, save_image

from mucosa import InputError
from mucosa.data.io.images import read_image, to_rgb
from mucosa.data.io.masks import read_mask


def write_16_bits(path, samples):
    assert cv2.imwrite(path, samples.astype(np.uint16)[..., ::-1] if samples.ndim == 3 else samples.astype(np.uint16))
    return path


def add_low_bits(pixels, bit_depth):
    """Return samples as a sensor gives them: `pixels` in the high bits, and noise below."""
    noise = np.random.default_rng(0).integers(2 ** (bit_depth - 8), size=pixels.shape)
    return pixels.astype(int) << (bit_depth - 8) | noise


def insert_png_chunk(path, kind, content, before):
    chunk = struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))
    encoded = path.read_bytes()
    position = encoded.index(before) - 4
    path.write_bytes(encoded[:position] + chunk + encoded[position:])


def make_rotation_exif():
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    return exif


@pytest.mark.parametrize("suffix", ["png", "tif", "bmp", "webp"])
def test_read_image_returns_the_pixels_of_lossless_formats(tmp_path, suffix):
    assert (read_image(save_image(tmp_path / f"a.{suffix}", make_image(0), lossless=True)) == make_image(0)).all()


@pytest.mark.parametrize(
    ("suffix", "options"),
    [("png", {}), ("jpg", {}), ("jpg", {"subsampling": 0}), ("jpg", {"subsampling": 1, "progressive": True})],
)
def test_read_image_equals_pillow_so_that_stored_digests_hold(tmp_path, suffix, options):
    path = save_image(tmp_path / f"a.{suffix}", make_image(0, side=701), **options)
    assert (read_image(path) == np.asarray(PIL.Image.open(path))).all()


@pytest.mark.parametrize("mode", ["L", "P", "RGBA"])
def test_read_image_converts_other_modes_to_rgb(tmp_path, mode):
    grey = make_image(0)[..., 1]
    path = save_image(tmp_path / "a.png", PIL.Image.fromarray(grey).convert(mode))
    assert (read_image(path) == grey[..., None]).all()


def test_to_rgb_scales_floats_between_0_and_1():
    grey = make_image(0)[..., 1]
    assert (to_rgb(PIL.Image.fromarray(grey / np.float32(255))) == grey[..., None]).all()


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("bit_depth", [10, 12, 16])
@pytest.mark.parametrize("gain", [1, 0.2, 0.06])
def test_read_image_restores_8_bit_data_scaled_to_any_depth(tmp_path, suffix, bit_depth, gain):
    color = (make_image(0) * gain).astype(int)
    for pixels in (color, color[..., 0]):
        for samples in (pixels << (bit_depth - 8), np.round(pixels * (2**bit_depth - 1) / 255)):
            assert (read_image(write_16_bits(tmp_path / f"a.{suffix}", samples)) == np.atleast_3d(pixels)).all()


@pytest.mark.parametrize("bit_depth", [10, 12, 14, 16])
def test_read_image_takes_the_depth_of_a_dark_frame_from_its_directory(tmp_path, bit_depth):
    frames = {"bright.png": make_image(0), "dark.png": make_image(1) // 20}
    for name, pixels in frames.items():
        write_16_bits(tmp_path / name, add_low_bits(pixels, bit_depth))
    write_16_bits(tmp_path / "mask.png", make_square_mask(1).astype(int) * 65535)
    for name, pixels in frames.items():
        assert (read_image(tmp_path / name) == pixels).all()


def test_read_image_takes_the_depth_that_the_file_states(tmp_path):
    dark = make_image(0)[..., 0] // 8
    samples = add_low_bits(dark, 12).astype(np.uint16)
    insert_png_chunk(write_16_bits(tmp_path / "a.png", samples), b"sBIT", bytes([12]), before=b"IDAT")
    save_image(tmp_path / "a.tif", samples, tiffinfo={281: 4095})
    for name in ("a.png", "a.tif"):
        assert (read_image(tmp_path / name) == dark[..., None]).all()


@pytest.mark.parametrize("compression", ["raw", "packbits"])
def test_read_image_reads_a_colour_tiff_that_is_tagged_as_grey(tmp_path, compression):
    path = save_image(tmp_path / "clinic.tif", make_image(0), compression=compression)
    rgb_tag, grey_tag = (struct.pack("<HHIH", 262, 3, 1, value) for value in (2, 1))
    assert rgb_tag in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(rgb_tag, grey_tag))
    assert (read_image(path) == make_image(0)).all()


def test_read_image_and_read_mask_apply_the_same_exif_rotation(tmp_path):
    path = save_image(tmp_path / "rotated.png", make_square_mask(), exif=make_rotation_exif())
    assert (read_image(path)[..., 0] == np.rot90(make_square_mask(), -1)).all()
    assert (read_mask(path)[0] == np.rot90(make_square_mask(1), -1)).all()


def test_read_image_applies_exif_rotation_in_every_decoder(tmp_path):
    image, exif = make_image(0, side=700)[:600], make_rotation_exif()
    paths = [save_image(tmp_path / name, image, exif=exif, quality=95) for name in ("a.jpg", "a.png")]
    paths += [save_image(tmp_path / "trailer.png", image), write_16_bits(tmp_path / "16.png", image.astype(int) << 4)]
    insert_png_chunk(paths[2], b"eXIf", exif.tobytes()[6:], before=b"IEND")
    insert_png_chunk(paths[3], b"eXIf", exif.tobytes()[6:], before=b"IDAT")
    for path in paths:
        assert np.abs(read_image(path).astype(int) - np.rot90(image, -1)).mean() < 3


@pytest.mark.parametrize("name", ["truncated.jpg", "truncated.png"])
@pytest.mark.parametrize("fraction", [0.1, 0.95])
def test_read_image_refuses_a_truncated_file(tmp_path, name, fraction):
    path = save_image(tmp_path / name, make_image(0, side=700))
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * fraction)])
    with pytest.raises(InputError, match=name):
        read_image(path)


def test_read_image_refuses_too_many_pixels(tmp_path):
    with pytest.raises(InputError, match="8000x8000"):
        read_image(save_image(tmp_path / "large.png", PIL.Image.new("1", (8000, 8000))))
