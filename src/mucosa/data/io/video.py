"""Video files, DICOM included, as a stream of upright frames with square pixels."""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import dropwhile, islice
from pathlib import Path
from typing import TYPE_CHECKING, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from mucosa.data.io.bit_depth import PEAK_FRAME_COUNT, infer_bit_depth, reduce_to_8_bits
from mucosa.data.io.dicom import is_dicom_file, open_dicom, translate_errors
from mucosa.data.io.dicom_pixels import EmbeddedVideoStream, iterate_dicom_frames, read_frame_periods_s
from mucosa.data.io.images import read_image
from mucosa.errors import InputError
from mucosa.structures.findings import Image
from mucosa.utils import limits

if TYPE_CHECKING:
    import av
    from av.container import InputContainer
    from av.video.reformatter import VideoReformatter

# Elementary streams have no timestamps. They, and transport and program streams, may be cut at any byte.
_ELEMENTARY_FORMATS = ("h264", "hevc", "mpegvideo")
_STREAMING_FORMATS = ("mpegts", "mpeg", *_ELEMENTARY_FORMATS)
_THREAD_STATE = threading.local()
# A playlist that poses as a video must not reach the network.
_FILE_OPTIONS = {"protocol_whitelist": "file"}
_EMBEDDED_OPTIONS = _FILE_OPTIONS | {"format_whitelist": ",".join(("mov", *_STREAMING_FORMATS))}


class DamagedVideoError(InputError):
    """Decoding stopped early. The frames before the damage are valid."""


@dataclass(frozen=True, slots=True)
class VideoGeometry:
    """Sizes are (height, width) in pixels."""

    stored_size: tuple[int, int]
    displayed_size: tuple[int, int]  # upright and with square pixels: what `decode_video` yields
    quarter_turns: int = 0  # counter-clockwise, from stored to displayed

    @property
    def upright_size(self) -> tuple[int, int]:
        """The stored size after rotation: what tools that ignore the pixel aspect ratio show."""
        return self.stored_size[::-1] if self.quarter_turns % 2 else self.stored_size


@dataclass(frozen=True, slots=True)
class DecodedFrame:
    index: int
    time_s: float  # since the first frame, by its timestamp
    pixels: Callable[[], Image]  # lazy, since colour conversion costs as much as decoding
    geometry: VideoGeometry | None = None  # None if the frame is displayed as it is stored


def decode_video(path: Path) -> Generator[DecodedFrame]:
    """Yield every frame in order. Raises `DamagedVideoError` after the last valid one."""
    try:
        if _is_multi_frame_dicom(path):
            yield from _decode_multi_frame_dicom(path)
        else:
            yield from _decode_container(path)
    except DamagedVideoError:
        raise
    except InputError as error:
        raise DamagedVideoError(str(error)) from None


def decode_image_sequence(files: Sequence[Path], fps: float) -> Generator[DecodedFrame]:
    """Yield image files as the frames of a video."""
    for index, file in enumerate(files):
        yield DecodedFrame(index, index / fps, partial(np.asarray, read_image(file)))


def read_video_geometry(path: Path) -> VideoGeometry:
    """Return the stored and displayed size of the first frame. Raises `DamagedVideoError` if there is none."""
    with closing(decode_video(path)) as frames:
        frame = next(frames)
    if frame.geometry:
        return frame.geometry
    height, width = frame.pixels().shape[:2]
    return VideoGeometry((height, width), (height, width))


def read_duration_s(path: Path) -> float | None:
    """Return the duration that the file states, or None if it states none or cannot be opened."""
    import av

    with suppress(av.FFmpegError, InputError):
        if _is_multi_frame_dicom(path):
            with open_dicom(path) as dicom, translate_errors(path):
                return float(read_frame_periods_s(dicom).sum())
        with _open_container(path) as (container, _):
            return _get_duration_s(container)
    return None


def _is_multi_frame_dicom(path: Path) -> bool:
    """Return whether `path` is DICOM whose frames are coded one by one, and not as a video stream."""
    if not is_dicom_file(path):
        return False
    with open_dicom(path) as dicom:
        if dicom.header.kind == "other":
            raise DamagedVideoError(f"{path} is a DICOM object without frames")
        return not dicom.has_video_stream


def _decode_multi_frame_dicom(path: Path) -> Iterator[DecodedFrame]:
    with open_dicom(path) as dicom:
        with translate_errors(path):
            periods_s = read_frame_periods_s(dicom)
        times_s = np.append(0, periods_s.cumsum())
        for index, read_pixels in enumerate(iterate_dicom_frames(path, dicom)):
            yield DecodedFrame(index, float(times_s[index]), read_pixels)


@contextmanager
def _open_container(path: Path) -> Iterator[tuple[InputContainer, float]]:
    """Open a video file or the video embedded in a DICOM file. Yields the container and its frame period in seconds."""
    import av

    def get_period_s(container: InputContainer) -> float:
        if not container.streams.video or container.streams.video[0].cctx is None:
            raise DamagedVideoError(f"{path} holds no video stream that can be decoded")
        stream = container.streams.video[0]
        return 1 / float(stream.average_rate or stream.guessed_rate or 25)

    if not is_dicom_file(path):
        with av.open(str(path.absolute()), options=_FILE_OPTIONS) as container:
            yield container, get_period_s(container)
        return
    with open_dicom(path) as dicom:
        with translate_errors(path):
            embedded, stated_period_s = EmbeddedVideoStream(dicom), float(read_frame_periods_s(dicom)[0])
        with av.open(embedded, "r", options=_EMBEDDED_OPTIONS) as container:
            period_s = get_period_s(container)
            yield container, stated_period_s if container.format.name in _ELEMENTARY_FORMATS else period_s


def _decode_container(path: Path) -> Iterator[DecodedFrame]:
    import av

    index, time_s, start_s = 0, 0.0, None

    def create_error(reason: str | None) -> DamagedVideoError:
        position = f"after {index:,} frames, at {time_s:.2f} s"
        return DamagedVideoError(f"{path} is damaged: decoding stopped {position} ({reason})")

    read_source_peak = cache(partial(_read_peak, path))
    try:
        with _open_container(path) as (container, period_s):
            stream = container.streams.video[0]
            for frame in _iterate_frames(container):
                if frame.is_corrupt:
                    raise create_error("a frame is corrupt")
                timestamp_s = None if frame.pts is None else frame.time
                if index == 0:
                    start_s = timestamp_s
                    aspect_ratio = float(stream.sample_aspect_ratio or stream.cctx.sample_aspect_ratio or 1)
                elif timestamp_s is not None and start_s is not None and timestamp_s - start_s > time_s:
                    time_s = timestamp_s - start_s
                else:
                    time_s += period_s
                geometry = _compute_geometry(frame, aspect_ratio)
                if not 0 < geometry.displayed_size[0] * geometry.displayed_size[1] <= limits.MAX_IMAGE_PIXELS:
                    raise create_error(f"the pixel aspect ratio {aspect_ratio:g} is invalid")
                yield DecodedFrame(index, time_s, partial(_convert_frame, frame, geometry, read_source_peak), geometry)
                index += 1
            duration_s = _get_duration_s(container) or 0
            if container.format.name in _STREAMING_FORMATS and start_s and stream.start_time and stream.time_base:
                duration_s -= start_s - float(stream.start_time * stream.time_base)  # before the first key frame
    except av.FFmpegError as error:
        raise create_error(error.strerror) from error
    if index == 0:
        raise create_error("the file has no complete frame")
    last_period_s = float(frame.duration * frame.time_base) if frame.duration and frame.time_base else period_s
    if duration_s - time_s - last_period_s > max(3 * period_s, 0.1):
        raise create_error(f"the file ends before its stated duration of {duration_s:.2f} s")


def _iterate_frames(container: InputContainer) -> Iterator[av.VideoFrame]:
    """Decode the first video stream. A stream that was cut between key frames starts at its first key frame."""
    stream = container.streams.video[0]
    stream.cctx.thread_type = "AUTO"
    stream.cctx.options = {"max_pixels": str(limits.MAX_IMAGE_PIXELS)}
    if container.format.name not in _STREAMING_FORMATS:
        return container.decode(stream)
    packets = dropwhile(lambda packet: not packet.is_keyframe, container.demux(stream))
    # In an open group of pictures, frames displayed before the key frame refer to the part that was cut off.
    frames = (frame for packet in packets for frame in stream.decode(packet))
    return dropwhile(lambda frame: frame.is_corrupt and not frame.key_frame, frames)


def _get_duration_s(container: InputContainer) -> float | None:
    stream = container.streams.video[0]
    if container.format.name in _ELEMENTARY_FORMATS:  # FFmpeg only estimates it from the bit rate
        return None
    if container.format.name == "avi" and stream.frames and stream.average_rate:
        return stream.frames / float(stream.average_rate)
    if stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    # The container's duration is that of its longest stream, which may be audio.
    return container.duration / 1e6 if container.duration and len(container.streams) == 1 else None


def _compute_geometry(frame: av.VideoFrame, aspect_ratio: float) -> VideoGeometry:
    quarter_turns = round(frame.rotation / 90) % 4
    size = (frame.height, round(frame.width * aspect_ratio))
    return VideoGeometry((frame.height, frame.width), size[::-1] if quarter_turns % 2 else size, quarter_turns)


def _get_reformatter() -> VideoReformatter:
    """Return this thread's converter. Creating one takes longer than converting a small frame."""
    from av.video.reformatter import VideoReformatter

    if not hasattr(_THREAD_STATE, "reformatter"):
        _THREAD_STATE.reformatter = VideoReformatter()
    return cast(VideoReformatter, _THREAD_STATE.reformatter)


def _convert_frame(frame: av.VideoFrame, geometry: VideoGeometry, read_source_peak: Callable[[], int]) -> Image:
    height, width = geometry.displayed_size[::-1] if geometry.quarter_turns % 2 else geometry.displayed_size
    # A 16-bit RGB or grey format may hold fewer significant bits. Any other format states its depth.
    is_16_bit = frame.format.components[0].bits == 16 and not frame.format.name.startswith(("yuv", "p"))
    pixel_format = "rgb48le" if is_16_bit else "rgb24"
    image = _get_reformatter().reformat(frame, width=width, height=height, format=pixel_format, threads=1).to_ndarray()
    if is_16_bit:
        bit_depth = infer_bit_depth(_get_16_bit_samples(frame), read_source_peak)
        image = reduce_to_8_bits(cast(NDArray[np.uint16], image), bit_depth)
    if frame.interlaced_frame:
        # One field, stretched: the two were captured at different times, and would comb every moving edge.
        image = np.asarray(cv2.resize(image[::2], (width, height), interpolation=cv2.INTER_LINEAR), np.uint8)
    return np.ascontiguousarray(np.rot90(image, geometry.quarter_turns), np.uint8)


def _get_16_bit_samples(frame: av.VideoFrame) -> NDArray[np.uint16]:
    pixel_format = "rgb48le" if frame.format.is_rgb else "gray16le"
    return np.asarray(_get_reformatter().reformat(frame, format=pixel_format, threads=1).to_ndarray(), np.uint16)


def _read_peak(path: Path) -> int:
    """Return the highest sample in the first frames of a 16-bit video."""
    import av

    peak = 0
    with suppress(av.FFmpegError), _open_container(path) as (container, _):
        for frame in islice(_iterate_frames(container), PEAK_FRAME_COUNT):
            peak = max(peak, int(_get_16_bit_samples(frame).max()))
    return peak
