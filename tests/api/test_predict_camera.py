import json
import os
import signal
import threading
import time
from contextlib import suppress

import pytest
from video_factories import make_frame, make_predictor, read_rows, write_clip

import mucosa
from mucosa import InputError
from mucosa.data.io import camera
from mucosa.inference.predictor import Predictor


def write_lesion_clip(directory, frame_count):
    return write_clip(directory / "clip.mp4", [make_frame((60, 60, 0.95))] * frame_count)


def start_pipe(path, frame_count, is_released):
    """Send YUV4MPEG frames through a named pipe, and keep it open until the event `is_released` is set."""
    os.mkfifo(path)

    def send_frames():
        with suppress(BrokenPipeError), path.open("wb", buffering=0) as pipe:
            pipe.write(b"YUV4MPEG2 W128 H128 F25:1 Ip A1:1 Cmono\n")
            for _ in range(frame_count):
                pipe.write(b"FRAME\n" + make_frame((60, 60, 0.95))[..., 2].tobytes())
                time.sleep(0.02)
            is_released.wait(30)

    threading.Thread(target=send_frames, daemon=True).start()
    return path


def call_before_each_frame(monkeypatch, callback):
    predict_frame = Predictor.predict_frame

    def predict_after_callback(self, image):
        callback(self.backend.frame_count)
        return predict_frame(self, image)

    monkeypatch.setattr(Predictor, "predict_frame", predict_after_callback)


def test_predict_camera_drops_frames_instead_of_falling_behind(tmp_path, monkeypatch):
    call_before_each_frame(monkeypatch, lambda _: time.sleep(0.2))
    output = mucosa.predict(make_predictor(), camera=write_lesion_clip(tmp_path, 25), out=tmp_path / "out") / "camera"
    indices = [int(row["frame"]) for row in read_rows(output / "frames.csv")]
    report = json.loads((output / "latency.json").read_text())
    assert indices[-1] == 24 and len(indices) < 12
    assert (report["frames"], report["dropped_frames"]) == (25, 25 - len(indices))
    assert report["latency_ms"]["median"] >= 200


def test_predict_camera_keeps_the_results_of_a_device_that_stalls(tmp_path, monkeypatch):
    monkeypatch.setattr(camera, "FRAME_TIMEOUT_S", 1.0)
    is_released = threading.Event()
    with pytest.raises(InputError, match=r"stopped after 10 frames \(no frame arrived for 1 s"):
        mucosa.predict(make_predictor(), camera=start_pipe(tmp_path / "pipe", 10, is_released), out=tmp_path / "out")
    is_released.set()
    assert [row["end_frame"] for row in read_rows(tmp_path / "out/camera/events.csv")] == ["9"]


def test_predict_camera_writes_its_results_on_sigint(tmp_path, monkeypatch):
    call_before_each_frame(monkeypatch, lambda frame_count: frame_count == 2 and signal.raise_signal(signal.SIGINT))
    handler = signal.getsignal(signal.SIGINT)
    output = mucosa.predict(make_predictor(), camera=write_lesion_clip(tmp_path, 100), out=tmp_path / "out")
    assert 3 <= len(read_rows(output / "camera/frames.csv")) <= 4
    assert signal.getsignal(signal.SIGINT) is handler


def test_predict_camera_recovers_a_killed_session_and_overwrites_none(tmp_path, monkeypatch):
    def kill_at_third_frame(frame_count):
        if frame_count == 2:
            raise SystemExit

    call_before_each_frame(monkeypatch, kill_at_third_frame)
    with pytest.raises(SystemExit):
        mucosa.predict(make_predictor(), camera=write_lesion_clip(tmp_path, 100), out=tmp_path / "out")
    monkeypatch.undo()
    for _ in range(2):
        mucosa.predict(make_predictor(), camera=write_lesion_clip(tmp_path, 1), out=tmp_path / "out")
    row_counts = {path.parent.name: len(read_rows(path)) for path in tmp_path.glob("out/*/frames.csv")}
    assert row_counts == {"camera": 2, "camera-2": 1, "camera-3": 1}


def test_predict_camera_rejects_an_absent_or_unreadable_device(tmp_path):
    with pytest.raises(InputError, match="there is no device"):
        mucosa.predict(make_predictor(), camera=tmp_path / "absent", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
    (tmp_path / "text").write_text("no video")
    with pytest.raises(InputError, match="stopped after 0 frames"):
        mucosa.predict(make_predictor(), camera=tmp_path / "text", out=tmp_path / "out")
