import base64
import hashlib

import cv2
import numpy as np
import PIL.Image
import pytest
from factories import make_image
from hypothesis import given
from hypothesis import strategies as st

from mucosa.data.dct_hash import POSE_COUNT, apply_pose, compute_dct_hashes, find_matching_pairs, make_thumbnail
from mucosa.data.perceptual_hash import (
    compute_perceptual_hash,
    compute_perceptual_hashes,
    find_duplicates,
    get_upright_hash,
    label_duplicates,
    reduce_frame,
    stack_hashes,
)
from mucosa.data.synthetic import apply_scope_mask


def hash_images(images):
    return list(compute_perceptual_hashes(reduce_frame(np.ascontiguousarray(image)) for image in images))


def crop(image, top, bottom, left, right):
    height, width = image.shape[:2]
    return image[round(top * height) : round((1 - bottom) * height), round(left * width) : round((1 - right) * width)]


def rotate(image, degrees, expand=False):
    return np.asarray(PIL.Image.fromarray(image).rotate(degrees, PIL.Image.BILINEAR, expand=expand))


def letterbox(image, level):
    return np.pad(image, ((10, 10), (70, 70), (0, 0)), constant_values=level)


def compress(image):
    resized = cv2.resize(image, None, fx=0.8, fy=0.7, interpolation=cv2.INTER_AREA)
    return cv2.imdecode(cv2.imencode(".jpg", resized, [cv2.IMWRITE_JPEG_QUALITY, 70])[1], cv2.IMREAD_COLOR)


def draw_text(image):
    image = image.copy()
    for row, text in enumerate(["ID 0048213", "DOE J", "F 61", "10:42:11"]):
        cv2.putText(image, text, (12, 24 + 18 * row), cv2.FONT_HERSHEY_SIMPLEX, 0.4, (255, 255, 255))
    return image


def draw_screen(image):
    screen = np.full((180, 320, 3), 16, np.uint8)
    screen[10:170, 150:310] = apply_scope_mask(image)
    screen[110:170, 100:180] = (30, 190, 140)
    return draw_text(screen)


TRANSFORMS = {
    "resized": lambda image, rng: compress(image),
    "cropped by 2 %": lambda image, rng: crop(image, *[0.02] * 4),
    "cropped by 20 %": lambda image, rng: crop(image, *[0.2] * 4),
    "cropped unevenly": lambda image, rng: crop(image, *rng.uniform(0, 0.2, 4)),
    "rotated": lambda image, rng: rotate(image, rng.uniform(0, 360)),
    "rotated and expanded": lambda image, rng: rotate(image, rng.uniform(0, 360), expand=True),
    "letterboxed": lambda image, rng: letterbox(image, rng.choice([0, 114, 255])),
    "combined": lambda image, rng: compress(
        letterbox(rotate(crop(image[:, ::-1], *rng.uniform(0, 0.2, 4)), rng.uniform(0, 360)), 0)
    ),
}


@pytest.fixture(scope="module")
def originals():
    return [make_image(seed, side=160) for seed in range(60)]


@pytest.fixture(scope="module")
def original_hashes(originals):
    return hash_images(originals)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_find_duplicates_finds_copies_and_no_other_frames(name, originals, original_hashes):
    rng = np.random.default_rng(0)
    copy_hashes = hash_images(TRANSFORMS[name](image, rng) for image in originals)
    is_duplicate = find_duplicates(copy_hashes, stack_hashes(original_hashes[:40]))
    # Generated frames have less texture than real ones, on which `benchmarks/data_checks.py` measures the recall.
    assert is_duplicate[:40].mean() >= 0.9 and not is_duplicate[40:].any()
    labels = label_duplicates(original_hashes + copy_hashes)
    assert np.mean(labels[:60] == labels[60:]) >= 0.9 and len(set(labels[:60])) == 60


@pytest.mark.parametrize("pose", range(POSE_COUNT))
def test_find_duplicates_finds_every_pose_in_a_record_without_keypoints(pose, originals, original_hashes):
    references = stack_hashes(original_hashes[:10]).copy()
    references[:, 5:] = 0
    queries = hash_images(apply_pose(image, pose) for image in originals[:20])
    assert find_duplicates(queries, references).tolist() == [True] * 10 + [False] * 10


@pytest.mark.parametrize("decorate", [draw_screen, draw_text, apply_scope_mask, lambda image: letterbox(image, 255)])
def test_label_duplicates_ignores_a_shared_screen(decorate, originals):
    assert len(set(label_duplicates(hash_images(map(decorate, originals))))) == len(originals)


def test_label_duplicates_is_independent_of_order(originals, original_hashes):
    hashes = original_hashes + hash_images(rotate(image, 33) for image in originals[:20])
    order = np.random.default_rng(0).permutation(len(hashes))
    labels = label_duplicates(hashes)
    assert len(set(labels)) == 60
    assert label_duplicates([hashes[index] for index in order]).tolist() == labels[order].tolist()


def test_compute_perceptual_hash_equals_the_batched_result(originals, original_hashes):
    assert [compute_perceptual_hash(image) for image in originals[10:20]] == original_hashes[10:20]


@pytest.mark.parametrize("shape", [(1, 1), (2, 900), (900, 2), (8, 8), (300, 40)])
@pytest.mark.parametrize("max_level", [1, 256])
def test_label_duplicates_accepts_degenerate_frames(shape, max_level):
    image = np.random.default_rng(0).integers(max_level, size=(*shape, 3), dtype=np.uint8)
    labels = label_duplicates(hash_images([image, image, make_image(0)]))
    assert labels[0] == labels[1] != labels[2]


def test_get_upright_hash_equals_the_hash_of_format_1():
    rows, columns = np.mgrid[:90, :120]
    grey = ((rows * rows // 7 + rows * columns // 11 + columns * 3) % 256).astype(np.uint8)
    expected = "89090b0f0f5fd9d8800b0031094f0bfd0fcf1fff590f582551cf53ff570af620047fa9f5ab0102f5"
    assert get_upright_hash(compute_perceptual_hash(np.dstack([grey] * 3))).hex() == expected


def make_pattern():
    """Return a 128-pixel texture that depends on no generator that may change."""
    noise = np.frombuffer(hashlib.shake_128(b"pattern").digest(16 * 16), np.uint8).reshape(16, 16)
    grey = cv2.resize(noise // 2 + 100, (128, 128), interpolation=cv2.INTER_CUBIC)
    return np.dstack([grey, grey // 2, grey // 3])


def test_find_duplicates_matches_a_record_of_format_2():
    record = base64.b64decode(
        "oIMwzP1dsR6guYPhMITMaP2RfYyxph/4S9JcgnTvo8og7jE3u5w4OS+GaU+NSTKO4OeBIluW2XSh9HGe/Z7Vbufaod8VL8AOXzeOzeN+kC2t"
        "11VszUxbypaibYcqmdU/I9qdZQEjZA6gXWLYzDQcS9xpfqesitSfmUeO3ct8Gg3SoXEPApOhvyGNStO+oVYxJGytiKWOlX5iLE6rsEDXdl4w"
        "lXpmsRpwE4uR+daaV2akfMWxW/tMVB5hbavPeTGjnwHCy4aTFTdSv14FjgUyCBnxsZR6LlgdXc6WC28iWErLgH1Emx86TlZTthirZBhak6ly"
        "yNLz//8XZGmC3IBcHNVzomDCKpt1F96GW4gUu9sSNKp1aAmqU5bxfIOjP7ztTR51rQr6ATZPdmWhZic3pYkmmvkfM1cCh6SJ72CSvfdccsqH"
        "ZGedbp1JLm7zvps0l5dNvIA4XkMfsJBdGJ1RKx/NuszVB3YexSt2IWAvkzdHUHX7WqJq0ZdoQXVtC/pDCNlq6RqH0hfaTpOsnd30kpDgVgXv"
        "CfjIWvGgAod2nm7MTGla85RfOEQwfeLnApUmEKeq3xgUZ5uP3Gge9jpYaVz/xlQMNKAbRgSihNDvVT/VvL7t5Rd+puk/r9D4gN8TVww2BO0b"
        "uM4="
    )
    queries = hash_images([rotate(crop(make_pattern(), *[0.1] * 4)[::-1], 30), make_image(0)])
    assert find_duplicates(queries, stack_hashes([record])).tolist() == [True, False]


@pytest.mark.parametrize("shape", [(1080, 1920), (531, 623), (512, 70)])
def test_make_thumbnail_equals_opencv_area_resizing(shape):
    image = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)
    difference = cv2.absdiff(make_thumbnail(image), cv2.resize(image, (64, 64), interpolation=cv2.INTER_AREA))
    assert difference.max() <= 1 and difference.mean() < 0.01


@pytest.mark.parametrize("pose", range(POSE_COUNT))
def test_compute_dct_hashes_numbers_poses_as_apply_pose_does(pose):
    image = make_image(0)
    hashes = compute_dct_hashes(np.array([image, apply_pose(image, pose)]))
    assert np.bitwise_count(hashes[0, pose] ^ hashes[1, 0]).sum() <= 2


@given(st.integers(0, 10**6))
def test_find_matching_pairs_equals_comparing_all_pairs(seed):
    rng = np.random.default_rng(seed)
    reference_bits = rng.random((40, 320)) < 0.5
    query_bits = reference_bits ^ (rng.random(reference_bits.shape) < 0.09)
    differences = query_bits[:, None] ^ reference_bits
    expected = np.argwhere((differences[..., :64].sum(2) <= 7) & (differences[..., 64:].sum(2) <= 26))
    queries, references = (np.packbits(bits, axis=1).view("<u8") for bits in (query_bits, reference_bits))
    assert find_matching_pairs(queries, references).tolist() == expected.tolist()
