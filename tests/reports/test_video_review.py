import pytest
from factories import SMOKE_SETTINGS
from video_factories import make_frame, make_predictor, read_rows, write_clip

import mucosa

VIDEO_NAME = "=<b>'\".mp4"


@pytest.fixture(scope="module")
def review(tmp_path_factory):
    """Three events, by rank: frames 4 to 7, frames 0 to 11, which overlap those, and frames 12 to 15."""
    root = tmp_path_factory.mktemp("review")
    frames = [make_frame((30, 30, 0.8), (90, 90, 0.95 if 4 <= index <= 7 else 0)) for index in range(12)]
    video = write_clip(root / "videos" / VIDEO_NAME, frames + [make_frame((60, 60, 0.65), scene=1)] * 4)
    return mucosa.predict(make_predictor(), video, root / "out") / video.stem / "review.html"


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def get_decisions(page):
    return page.locator("#list td:last-child").all_inner_texts()


def save_decisions(page, path):
    with page.expect_download() as download:
        page.keyboard.press("s")
    download.value.save_as(path)
    return [(int(row["start_frame"]), int(row["end_frame"]), row["label"]) for row in read_rows(path)]


def test_review_page_undoes_the_last_decision(review, visit, tmp_path):
    page = visit(review)
    press_keys(page, "a", "u")
    assert save_decisions(page, tmp_path / "none.csv") == []
    press_keys(page, "a", "r", "ArrowUp", "ArrowUp", "r", "ArrowDown", "u")
    assert get_decisions(page) == ["accepted", "rejected", ""]


def test_review_page_decides_one_event_per_held_key_or_double_click(review, visit):
    page = visit(review)
    for _ in range(3):
        page.keyboard.down("a")
    page.keyboard.up("a")
    page.dblclick("#reject")
    assert get_decisions(page) == ["accepted", "rejected", ""]
    press_keys(page, "u", "u")
    page.focus("#accept")
    for _ in range(3):
        page.keyboard.down("Enter")
    assert get_decisions(page) == ["accepted", "", ""]


def test_review_page_keeps_decisions_and_undo_across_a_reload(review, visit, tmp_path):
    page = visit(review)
    press_keys(page, "a", "r")
    page.reload()
    assert get_decisions(page) == ["accepted", "rejected", ""]
    press_keys(page, "u")
    page.reload()
    assert get_decisions(page) == ["accepted", "", ""]

    other_video = write_clip(tmp_path / VIDEO_NAME, [make_frame((30, 30, 0.8))] * 4)
    other_review = mucosa.predict(make_predictor(), other_video, tmp_path / "out") / other_video.stem / "review.html"
    assert get_decisions(visit(other_review)) == [""]


def test_review_page_reports_a_browser_that_refuses_storage(review, visit, tmp_path):
    page = visit(review)
    page.evaluate("() => { Storage.prototype.setItem = () => { throw new Error('quota'); }; }")
    press_keys(page, "a")
    assert page.is_visible("#storage-error")
    assert save_decisions(page, tmp_path / "decisions.csv") == [(4, 7, "lesion")]


def test_review_page_never_saves_frames_of_an_undecided_event_as_normal(review, visit, tmp_path):
    page = visit(review)
    press_keys(page, "ArrowDown", "r")
    assert save_decisions(page, tmp_path / "decisions.csv") == [(0, 3, "normal"), (8, 11, "normal")]


def test_review_page_saves_a_table_that_train_reads(review, visit, tmp_path):
    page, videos = visit(review), review.parents[2] / "videos"
    assert page.inner_text("h1") == f"Review of {VIDEO_NAME}"
    assert page.evaluate("document.getElementById('key-frame').naturalWidth") > 0
    press_keys(page, "a", "r", "r")
    ranges = save_decisions(page, videos / "decisions.csv")
    assert ranges == [(0, 3, "normal"), (4, 7, "lesion"), (8, 11, "normal"), (12, 15, "normal")]
    assert read_rows(videos / "decisions.csv")[0]["video"].startswith("'=")

    mucosa.train(videos, tmp_path / "run", recipe="fast", normal="normal", folds="none", settings=SMOKE_SETTINGS)
    assert mucosa.load(tmp_path / "run").classes.names == ("lesion", "normal")
