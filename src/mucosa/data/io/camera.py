"""A capture device, read on a thread that keeps only the newest frame."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from mucosa.data.io.video import DecodedFrame
from mucosa.errors import InputError
from mucosa.structures.findings import Image
from mucosa.utils import limits

if TYPE_CHECKING:
    import av

FRAME_TIMEOUT_S = 10.0


@dataclass(frozen=True, slots=True)
class CapturedFrame:
    frame: DecodedFrame  # its index counts dropped frames too
    capture_time_s: float  # by `time.monotonic`


def resolve_camera(device: str | int | Path) -> Path:
    """Return the path of `device`: a path, or on Linux the number N of `/dev/videoN`."""
    is_number = str(device).isdecimal() and sys.platform == "linux"
    path = Path(f"/dev/video{device}") if is_number else Path(str(device)).expanduser()
    if not path.exists() or path.is_dir():
        raise InputError(
            f"--camera {device}: there is no device at {path}.\n"
            "Connect the device and give its path, such as /dev/video0, or give a named pipe that carries a video."
        )
    return path


class Camera:
    """Reads a Video4Linux device, a named pipe, or a file at the rate of its timestamps.

    A frame that the consumer has not taken when the next one arrives is dropped.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._condition = threading.Condition()
        self._newest_frame: CapturedFrame | None = None
        self._error: Exception | None = None
        self._is_finished = False
        self.frame_count = 0  # captured so far, including dropped frames

    def stop(self) -> None:
        """End the iteration after the current frame. A signal handler may call this."""
        with self._condition:
            self._is_finished = True
            self._condition.notify()

    def __iter__(self) -> Iterator[CapturedFrame]:
        """Yield the newest frame each time. Raise `InputError` if the device fails or stalls."""
        # A daemon thread, since a read from a stalled device cannot be interrupted.
        threading.Thread(target=self._capture_frames, daemon=True).start()
        try:
            while (frame := self._take_frame()) is not None:
                yield frame
        finally:
            self.stop()

    def _take_frame(self) -> CapturedFrame | None:
        with self._condition:
            if not self._condition.wait_for(lambda: self._newest_frame or self._is_finished, FRAME_TIMEOUT_S):
                raise self._make_error(f"no frame arrived for {FRAME_TIMEOUT_S:g} s")
            frame, self._newest_frame = self._newest_frame, None
        if frame is None and self._error is not None:
            raise self._error
        return frame

    def _capture_frames(self) -> None:
        import av

        try:
            for frame in self._decode_frames():
                with self._condition:
                    if self._is_finished:
                        return
                    self._newest_frame = CapturedFrame(frame, time.monotonic())
                    self.frame_count += 1
                    self._condition.notify()
            if not self.frame_count:
                self._error = self._make_error("it carries no video")
        except av.FFmpegError as error:
            self._error = self._make_error(error.strerror)
        except Exception as error:  # raised again on the consumer's thread
            self._error = error
        finally:
            self.stop()

    def _decode_frames(self) -> Iterator[DecodedFrame]:
        import av

        # Brief probing keeps the first frames from queueing. A playlist must not reach the network.
        options = {"protocol_whitelist": "file", "analyzeduration": "100000", "fpsprobesize": "0"}
        container_format = "v4l2" if self._path.is_char_device() else None
        is_file = self._path.is_file()
        with av.open(str(self._path.absolute()), format=container_format, options=options) as container:
            if not container.streams.video:
                return
            stream = container.streams.video[0]
            stream.codec_context.options = {"max_pixels": str(limits.MAX_IMAGE_PIXELS)}
            period_s = 1 / float(stream.average_rate or stream.guessed_rate or 25)
            time_s, previous_timestamp_s, start_time_s = 0.0, None, time.monotonic()
            for index, frame in enumerate(container.decode(stream)):
                timestamp_s = None if frame.pts is None else frame.time
                if timestamp_s is not None and previous_timestamp_s is not None and timestamp_s > previous_timestamp_s:
                    time_s += timestamp_s - previous_timestamp_s
                elif index:
                    time_s += period_s
                previous_timestamp_s = timestamp_s
                if is_file:
                    time.sleep(max(0, start_time_s + time_s - time.monotonic()))
                yield DecodedFrame(index, time_s, partial(_convert_frame, frame))

    def _make_error(self, reason: str | None) -> InputError:
        return InputError(f"--camera {self._path} stopped after {self.frame_count:,} frames ({reason})")


def _convert_frame(frame: av.VideoFrame) -> Image:
    return np.asarray(frame.to_ndarray(format="rgb24"), np.uint8)
