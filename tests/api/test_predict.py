import json

import cv2
import numpy as np
import PIL.Image
import pytest
from factories import make_image, save_image, write_images
from pycocotools.coco import COCO
from video_factories import SIDE, make_frame, make_predictor, read_rows, write_clip

import mucosa
from mucosa import InputError
from mucosa.data.io.video import decode_video
from mucosa.data.synthetic import SyntheticDataGenerator
from mucosa.inference.predictor import Predictor


def get_event_spans(directory):
    return [(int(row["start_frame"]), int(row["end_frame"])) for row in read_rows(directory / "events.csv")]


def interrupt_predictions(monkeypatch, *call_numbers):
    """Make `Predictor.to_findings` raise `KeyboardInterrupt` on these calls."""
    to_findings, calls = Predictor.to_findings, []

    def to_findings_or_interrupt(self, members):
        calls.append(None)
        if len(calls) in call_numbers:
            raise KeyboardInterrupt
        return to_findings(self, members)

    monkeypatch.setattr(Predictor, "to_findings", to_findings_or_interrupt)
    return calls


def test_predict_writes_masks_at_the_input_size_under_unique_names(localiser, tmp_path):
    save_image(tmp_path / "in/sub/a.png", make_image(700, side=128)[:100])
    write_images(tmp_path / "in", "b.png", "b.jpg")
    output = mucosa.predict(localiser, tmp_path / "in", tmp_path / "in/out")
    mask = np.asarray(PIL.Image.open(output / "masks/sub/a.png"))
    assert (mask.shape, set(mask.ravel())) == ((100, 128), {0, 255})
    assert sorted(file.name for file in (output / "overlays").glob("*.jpg")) == ["b.jpg.jpg", "b.png.jpg"]
    images = COCO(output / "detections.json").dataset["images"]
    assert [image["file_name"] for image in images] == ["b.jpg", "b.png", "sub/a.png"]
    mucosa.predict(mucosa.load(localiser), tmp_path / "in", output)
    assert len(read_rows(output / "predictions.csv")) == 3


@pytest.mark.parametrize("model", ["localiser", "classifier"])
def test_predict_finds_the_events_of_a_video_with_a_trained_model(request, tmp_path, model):
    clip = write_clip(tmp_path / "clip.mp4", SyntheticDataGenerator(side=64).render_clip("Alder", [0, 2, 0, 2], 30))
    output = mucosa.predict(request.getfixturevalue(model), clip, tmp_path / "out", overlay_video=True) / "clip"
    is_in_event = np.zeros(120, bool)
    for start, end in get_event_spans(output):
        is_in_event[start : end + 1] = True
    assert (is_in_event == (np.arange(120) // 30 % 2 == 1)).mean() > 0.8
    assert len(read_rows(output / "frames.csv")) == len(list(decode_video(output / "overlay.mp4"))) == 120


def test_predict_gives_each_lesion_a_track_an_event_and_masks(tmp_path):
    frames = [make_frame((30, 30, 0.8), (90, 90, 0.7)) for _ in range(6)]
    frames[3] = make_frame((30, 30, 0.3), (90, 30, 0.6))  # one lesion is weak, one is missed, and one box flickers
    for index, frame in enumerate(frames):
        save_image(tmp_path / f"clip/{index}.png", frame)
    output = mucosa.predict(make_predictor(), tmp_path / "clip", tmp_path / "out", fps=25) / "clip"
    assert [row["track_id"] for row in read_rows(output / "events.csv")] == ["1", "2"]
    assert get_event_spans(output) == [(0, 5), (0, 5)]
    assert [row["lesions"] for row in read_rows(output / "frames.csv")] == ["2"] * 6

    coco = COCO(output / "detections.json")
    expected_masks = {1: make_frame((30, 30, 1))[..., 2] > 0, 2: make_frame((90, 90, 1))[..., 2] > 0}
    for box in coco.dataset["annotations"]:
        assert box["reported"] == (box["score"] >= 0.5) == ("track_id" in box)
        if box["reported"]:
            mask, expected_mask = coco.annToMask(box) > 0, expected_masks[box["track_id"]]
            assert (mask & expected_mask).sum() / (mask | expected_mask).sum() > 0.8
    assert [box["detector_score"] for box in coco.anns.values() if not box["reported"]] == [pytest.approx(0.6, 0.01)]


@pytest.mark.parametrize("task", ["localise", "classify"])
@pytest.mark.parametrize(("fps", "score", "expected"), [(2, 0.6, [(4, 4)]), (30, 0.99, [(4, 4)]), (30, 0.6, [])])
def test_predict_lists_a_single_frame_finding_unless_it_is_a_flicker(tmp_path, task, fps, score, expected):
    for index in range(9):
        save_image(tmp_path / f"capsule/{index}.png", make_frame((60, 60, score if index == 4 else 0), scene=index))
    output = mucosa.predict(make_predictor(task), tmp_path / "capsule", tmp_path / "out", fps=fps) / "capsule"
    assert get_event_spans(output) == expected
    assert (output / "review.html").read_text().count("data:image/jpeg") == len(expected)


def test_predict_reads_a_directory_as_a_video_in_natural_order(tmp_path):
    save_image(tmp_path / "study.1/9.png", make_frame())
    save_image(tmp_path / "study.1/10.png", make_frame((60, 60, 0.8)))
    output = mucosa.predict(make_predictor(), tmp_path / "study.1", tmp_path / "out", fps=2)
    rows = read_rows(output / "study.1/frames.csv")
    assert [(row["time_s"], row["lesions"]) for row in rows] == [("0.0", "0"), ("0.5", "1")]


def test_predict_hides_the_screen_outside_the_view_in_overlays(tmp_path):
    screen = np.zeros((SIDE, 2 * SIDE, 3), np.uint8)
    screen[:, SIDE:] = make_frame((60, 60, 0.8))
    cv2.putText(screen, "DOE, JANE", (4, 40), cv2.FONT_HERSHEY_SIMPLEX, 0.5, (255, 255, 0))
    image = save_image(tmp_path / "in/screen.png", screen)
    clip = write_clip(tmp_path / "clip.mp4", [screen] * 3)
    output = mucosa.predict(make_predictor(), [image, clip], tmp_path / "out", overlay_video=True)
    overlays = [frame.pixels() for frame in decode_video(output / "clip/overlay.mp4")]
    overlays.append(np.asarray(PIL.Image.open(output / "overlays/screen.jpg")))
    assert len(overlays) == 4
    assert all(overlay[:, :100].max() < 20 < overlay[:, SIDE:].mean() for overlay in overlays)


def test_predict_keeps_all_readable_frames_and_names_damaged_files(tmp_path):
    write_images(tmp_path / "in", "good.png")
    (tmp_path / "in/bad.png").write_text("no image")
    (tmp_path / "in/a.avi").write_text("no video")
    write_clip(tmp_path / "in/v.mp4", [make_frame()] * 10)
    truncated = write_clip(tmp_path / "in/v.mkv", map(make_image, range(40)))
    truncated.write_bytes(truncated.read_bytes()[: truncated.stat().st_size // 2])
    with pytest.raises(InputError, match=r"(?s)bad\.png.*a\.avi.*v\.mkv is damaged: decoding stopped after"):
        mucosa.predict(make_predictor(), tmp_path / "in", tmp_path / "out")
    assert len(read_rows(tmp_path / "out/predictions.csv")) == 1
    assert len(read_rows(tmp_path / "out/v.mp4/frames.csv")) == 10
    assert 5 < len(read_rows(tmp_path / "out/v.mkv/frames.csv")) < 30


def test_predict_resumes_to_identical_files(tmp_path, monkeypatch):
    frames = [make_frame((110 - 3 * index, 60, 0.8 if index % 5 else 0), shift=3 * index) for index in range(30)]
    frames[11], frames[18] = np.full_like(frames[0], 255), make_frame(scene=1)
    write_clip(tmp_path / "in/clip.mp4", frames + [make_frame((30, 60, 0.8), scene=2)] * 5)
    write_images(tmp_path / "in", "a.png", "b.png", "c.png")
    expected = mucosa.predict(make_predictor(), tmp_path / "in", tmp_path / "expected")
    assert get_event_spans(expected / "clip") == [(1, 29), (30, 34)]

    # The interruptions fall among the images, and after the overexposed frame, the outlier and a missed frame.
    calls = interrupt_predictions(monkeypatch, 3, 19, 27, 35)
    for _ in range(4):
        with pytest.raises(KeyboardInterrupt):
            mucosa.predict(make_predictor(), tmp_path / "in", tmp_path / "resumed")
    resumed = mucosa.predict(make_predictor(), tmp_path / "in", tmp_path / "resumed")
    assert len(calls) <= 3 + 35 + 6
    for name in ("predictions.csv", "clip/frames.csv", "clip/events.csv", "clip/detections.json", "clip/review.html"):
        assert (resumed / name).read_text() == (expected / name).read_text()


@pytest.mark.parametrize("task", ["localise", "classify"])
def test_predict_resumes_a_format_1_journal(tmp_path, monkeypatch, task):
    clip = write_clip(tmp_path / "clip.mp4", [make_frame((60, 60, 0.8))] * 8)
    interrupt_predictions(monkeypatch, 1)
    with pytest.raises(KeyboardInterrupt):
        mucosa.predict(make_predictor(task), clip, tmp_path / "out")
    box = {
        "category_id": 1,
        "bbox": [50.0, 50.0, 21.0, 21.0],
        "area": 441,
        "iscrowd": 0,
        "score": 0.7,
        "reported": True,
    }
    fields = {
        "localise": {"row": {"label": "lesion", "score": 0.7, "lesions": 1, "disagreement": None}, "boxes": [box]},
        "classify": {
            "row": {"label": "ulcer", "score": 0.7, "p_clear": 0.3, "p_ulcer": 0.7, "disagreement": None},
            "boxes": None,
        },
    }[task]
    records = [{"frame": n, "time_s": n / 25, "size": [SIDE, SIDE], "flagged": True} | fields for n in range(5)]
    (tmp_path / "out/.journal/video-0").write_text("\n".join(map(json.dumps, records)) + '\n{"frame": 5, "ti')

    model = make_predictor(task)
    output = mucosa.predict(model, clip, tmp_path / "out") / "clip"
    scores = [float(row["score"]) for row in read_rows(output / "frames.csv")]
    assert scores == pytest.approx([0.7] * 5 + [0.8] * 3, abs=0.08) and scores[4] == 0.7
    assert (model.backend.frame_count, get_event_spans(output)) == (3, [(0, 7)])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"fps": 0}, "--fps is 0"),
        ({"fps": float("nan")}, "--fps is nan"),
        ({"format": "voc"}, "--format voc"),
        ({"format": "endocv", "fps": 25}, "without --fps"),
        ({"inputs": None}, "No input"),
        ({"camera": "pipe"}, "cannot be combined"),
    ],
)
def test_predict_rejects_invalid_options_before_writing(tmp_path, arguments, message):
    write_images(tmp_path / "in", "a.png")
    with pytest.raises(InputError, match=message):
        mucosa.predict(make_predictor(), **{"inputs": tmp_path / "in", "out": tmp_path / "out"} | arguments)
    assert not (tmp_path / "out").exists()


def test_predict_logs_the_onnx_provider_of_an_export(request, tmp_path, capsys):
    export = request.config.rootpath / "tests/stored/format-1/export"
    mucosa.predict(export, write_images(tmp_path, "a.png"), tmp_path / "out", device="cpu")
    assert "Device: cpu (ONNX Runtime, CPUExecutionProvider)" in capsys.readouterr().err
