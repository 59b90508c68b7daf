import base64

import cv2
import numpy as np
import PIL.Image
import PIL.ImageDraw
import pytest
from factories import make_image

from mucosa.reports.visualization import VideoViewBlanker, blank_outside_view, encode_page_image

HEIGHT, WIDTH = 400, 640
Y, X = np.mgrid[:HEIGHT, :WIDTH]
TISSUE = cv2.resize(make_image(3, side=400), (WIDTH, HEIGHT))
SQUARE = (abs(X - 440) < 190) & (abs(Y - 200) < 190)
VIEWS = {
    "square": SQUARE,
    "octagon": SQUARE & (abs(X - 440) + abs(Y - 200) < 290),
    "circle": np.hypot(X - 440, Y - 200) < 190,
}
SURROUNDS = {
    "black": (0, 0, 0),
    "blue": (10, 20, 50),
    "grey": (128, 128, 128),
    "white": (255, 255, 255),
    "red": (130, 30, 30),
    "gradient": np.dstack([Y * 0.2, Y * 0.3 + X * 0.05, 90 + Y * 0.4]),
    "panels": np.where((X < 180)[..., None], (20, 60, 160), (60, 60, 60)),
    "noise": np.random.default_rng(0).normal((30, 40, 90), 4, (HEIGHT, WIDTH, 3)),
}


def draw_text(screen, lines, color):
    """Draw {(x, y): text} in place, and return the mask of its strokes."""
    layer = PIL.Image.new("L", (WIDTH, HEIGHT))
    for origin, text in lines.items():
        PIL.ImageDraw.Draw(layer).text(origin, text, fill=255, font_size=20)
    alpha = np.asarray(layer)[..., None] / 255
    screen[:] = screen * (1 - alpha) + alpha * color
    return np.asarray(layer) > 128


def make_screen(surround, view, gain=1):
    """Return a screen, and the mask of its text outside the view: beside it, touching it and in its corner."""
    screen = np.where(view[..., None], (TISSUE * float(gain)).clip(0, 255), surround).astype(np.uint8)
    lines = {(10, 30): "DOE, JANE\n1961-04-02", (145, 190): "ID 1234567"}
    if not view[15, 255]:
        lines[252, 10] = "JD61"
    return screen, draw_text(screen, lines, 0 if screen[0, 0].min() > 200 else 255) & ~view


def find_visible_pixels(screen, blank=blank_outside_view):
    return blank(screen, np.full_like(screen, 255))[..., 0] > 0


@pytest.mark.parametrize("surround", SURROUNDS)
@pytest.mark.parametrize("shape", VIEWS)
@pytest.mark.parametrize("gain", [1, 0.12])
def test_blank_outside_view_shows_the_view_alone(surround, shape, gain):
    screen, text = make_screen(SURROUNDS[surround], VIEWS[shape], gain)
    screen = cv2.imdecode(cv2.imencode(".jpg", screen, [cv2.IMWRITE_JPEG_QUALITY, 85])[1], cv2.IMREAD_COLOR)
    visible = find_visible_pixels(screen)
    assert not visible[text].any()
    assert visible[~VIEWS[shape]].mean() < 0.02
    assert visible[VIEWS[shape]].mean() > 0.9


@pytest.mark.parametrize("shape", VIEWS)
@pytest.mark.parametrize("gap", [0, 15])
def test_blank_outside_view_hides_thumbnails(shape, gap):
    screen, _ = make_screen(SURROUNDS["blue"], VIEWS[shape])
    thumbnail = np.s_[220:330, 141 - gap : 251 - gap]
    screen[thumbnail] = make_image(5, side=110) // 2
    visible = find_visible_pixels(screen)
    assert visible[thumbnail].mean() < 0.05
    assert visible[VIEWS[shape]].mean() > 0.9


@pytest.mark.parametrize(("surround", "panel_color"), [("black", 255), ("blue", 128), ("white", 20)])
def test_blank_outside_view_hides_a_panel_that_touches_the_view(surround, panel_color):
    screen, _ = make_screen(SURROUNDS[surround], VIEWS["octagon"])
    screen[8:392, 8:251] = panel_color
    draw_text(screen, {(12, 190): "WU"}, 255 if panel_color < 200 else 0)
    visible = find_visible_pixels(screen)
    assert not visible[:, :250].any()
    assert visible[VIEWS["octagon"]].mean() > 0.9


@pytest.mark.parametrize("color", [0, 255])
def test_blank_outside_view_hides_text_on_the_view(color):
    screen = TISSUE.copy()
    assert find_visible_pixels(screen).all()
    text = draw_text(screen, {(30, 330): "Richard Roe 1961-04-02"}, color)
    visible = find_visible_pixels(screen)
    assert not visible[text].any()
    assert visible.mean() > 0.95


@pytest.mark.parametrize("surround", ["black", "blue", "white", "gradient"])
def test_blank_outside_view_shows_nothing_without_a_view(surround):
    screen, _ = make_screen(SURROUNDS[surround], np.zeros_like(SQUARE))
    assert not find_visible_pixels(screen).any()


def test_blank_outside_view_shows_a_view_of_one_flat_red():
    screen = np.where(SQUARE[..., None], (200, 90, 70), 0).astype(np.uint8)
    assert find_visible_pixels(screen)[SQUARE].mean() > 0.9


@pytest.mark.parametrize("shape", [(1, 1), (2, 300), (300, 2), (5, 2000), (17, 17)])
def test_blank_outside_view_keeps_the_size_of_any_frame(shape):
    image = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)
    assert blank_outside_view(image, image).shape == image.shape
    assert encode_page_image(image, image).startswith("data:image/jpeg")


def test_encode_page_image_crops_to_the_view_and_blanks_its_corners():
    screen, _ = make_screen(SURROUNDS["white"], VIEWS["circle"])
    encoded = base64.b64decode(encode_page_image(screen, screen, 200).partition(",")[2])
    image = cv2.imdecode(np.frombuffer(encoded, np.uint8), cv2.IMREAD_COLOR_RGB)
    np.testing.assert_allclose(image.shape[:2], (200, 200), atol=8)
    assert image[:15, :25].max() < 20
    np.testing.assert_allclose(image[80:120, 80:120].mean((0, 1)), screen[162:238, 402:478].mean((0, 1)), atol=8)


def test_video_view_blanker_holds_its_outline_while_part_of_the_view_is_dark():
    blanker = VideoViewBlanker()
    screen, _ = make_screen(SURROUNDS["black"], VIEWS["octagon"])
    expected = find_visible_pixels(screen, blanker.blank)
    darkened = (screen * ((560 - X) / 100).clip(0, 1)[..., None]).astype(np.uint8)
    assert not find_visible_pixels(darkened)[200, 600]
    assert (find_visible_pixels(darkened, blanker.blank) != expected).mean() < 0.002


@pytest.mark.parametrize("surround", ["black", "blue", "white"])
def test_video_view_blanker_hides_text_in_the_first_frame_of_a_new_layout(surround):
    blanker = VideoViewBlanker()
    assert find_visible_pixels(TISSUE, blanker.blank).all()
    screen, text = make_screen(SURROUNDS[surround], VIEWS["octagon"])
    assert not find_visible_pixels(screen, blanker.blank)[text].any()
