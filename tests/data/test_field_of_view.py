import cv2
import numpy as np
import pytest
from factories import make_image

from mucosa.data.field_of_view import crop_field_of_view, detect_screen_layout


def make_screen(color=(16, 16, 16), gain=1):
    """Return a screen whose view is the box (170, 0, 470, 270)."""
    screen = np.full((270, 480, 3), color, np.uint8)
    screen[:, 170:470] = cv2.resize(make_image(1), (300, 270)) * gain
    cv2.putText(screen, "Name 1970", (5, 130), cv2.FONT_HERSHEY_SIMPLEX, 0.5, (255, 255, 255))
    return screen


def test_detect_screen_layout_separates_the_view_from_text_a_panel_and_a_thumbnail():
    screen = make_screen()
    assert detect_screen_layout(screen).insets == ()
    screen[180:, :130] = (45, 180, 145)
    screen[:80, 60:150] = cv2.resize(make_image(2), (90, 80))
    layout = detect_screen_layout(screen)
    np.testing.assert_allclose(layout.view, (170, 0, 470, 270), atol=8)
    np.testing.assert_allclose(layout.insets, [(0, 180, 130, 270), (60, 0, 150, 80)], atol=8)


def test_detect_screen_layout_finds_a_second_image_that_overlaps_the_view():
    screen = make_screen()
    screen[170:, 100:210] = cv2.resize(make_image(2), (110, 100))
    layout = detect_screen_layout(screen)
    np.testing.assert_allclose(layout.view, (170, 0, 470, 270), atol=8)
    np.testing.assert_allclose(layout.insets, [(100, 170, 170, 270)], atol=8)


@pytest.mark.parametrize(
    ("color", "gain"), [((10, 20, 50), 1), ((20, 60, 200), 1), ((128,) * 3, 1), ((230,) * 3, 1), ((0, 0, 0), 0.07)]
)
def test_detect_screen_layout_finds_the_view_on_any_surround(color, gain):
    layout = detect_screen_layout(make_screen(color, gain))
    np.testing.assert_allclose(layout.view, (170, 0, 470, 270), atol=8)


def test_crop_field_of_view_blacks_out_a_panel_on_the_view():
    screen = make_screen()
    screen[180:, 120:240] = (45, 180, 145)
    cropped, (left, top, _, _) = crop_field_of_view(screen, crop=True, remove_insets=True)
    assert not cropped[180 - top :, : 240 - left].any()
    assert (cropped[:170, 250 - left : 460 - left] == screen[:170, 250:460]).all()


@pytest.mark.parametrize("center", [(128, 128), (42, 128), (0, 128), (128, 255), (0, 255), (45, 215)])
@pytest.mark.parametrize("exponent", [2, 3, 5])
def test_crop_field_of_view_keeps_a_dyed_lesion(center, exponent):
    image = make_image(0, polyps=0, side=256)
    y, x = np.mgrid[:256, :256]
    image[np.abs((x - center[0]) / 44) ** exponent + np.abs((y - center[1]) / 38) ** exponent < 1] = (60, 120, 190)
    cropped, _ = crop_field_of_view(image, crop=True, remove_insets=True)
    assert np.array_equal(cropped, image)


@pytest.mark.parametrize("shape", [(1, 1), (2, 300), (300, 2), (50, 50)])
def test_detect_screen_layout_returns_all_of_a_black_frame(shape):
    assert detect_screen_layout(np.zeros((*shape, 3), np.uint8)).view == (0, 0, *shape[::-1])
