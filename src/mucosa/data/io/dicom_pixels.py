"""The pixel data of DICOM files: frames as 8-bit RGB, and embedded video as a byte stream."""

from __future__ import annotations

import io
import math
import os
import struct
from bisect import bisect_right
from collections.abc import Buffer, Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import accumulate, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, cast

import cv2
import numpy as np
import PIL.Image
from numpy.typing import NDArray
from PIL.JpegImagePlugin import JpegImageFile

from mucosa.data.io.bit_depth import PEAK_FRAME_COUNT, infer_bit_depth, reduce_to_8_bits
from mucosa.data.io.dicom import MAX_READ_COUNT, DicomError, DicomFile, open_dicom, translate_errors
from mucosa.errors import InputError
from mucosa.structures.findings import Image

if TYPE_CHECKING:
    from pydicom import Dataset

DEFAULT_FRAME_PERIOD_S = 1 / 25
_MAX_FRAME_OVERHEAD_BYTES = 2**21  # markers and metadata in a compressed frame
_ITEM_TAG, _SEQUENCE_END_TAG = b"\xfe\xff\x00\xe0", b"\xfe\xff\xdd\xe0"

type Samples = NDArray[np.integer]  # (height, width) or (height, width, 3), at the file's bit depth


def read_dicom_image(path: Path) -> Image:
    """Read a single-frame file."""
    with open_dicom(path) as dicom, translate_errors(path):
        if dicom.header.kind != "image":
            raise DicomError("it is a DICOM object that is not a single image")
        return next(iterate_dicom_frames(path, dicom))()


def iterate_dicom_frames(path: Path, dicom: DicomFile) -> Iterator[Callable[[], Image]]:
    """Yield, for each frame of a file without a video stream, a call that returns its pixels."""

    read_source_peak = cache(partial(_read_peak, path))

    def read_frame(decode: Callable[[], Samples]) -> Image:
        with translate_errors(path):
            return _convert_to_rgb(decode(), dicom.dataset, read_source_peak)

    return (partial(read_frame, decode) for decode in _iterate_bounded_decoders(path, dicom))


def _read_peak(path: Path) -> int:
    """Return the highest sample in the first frames of a multi-frame file."""
    peak = 0
    with suppress(InputError), open_dicom(path) as dicom, translate_errors(path):
        for decode in islice(_iterate_bounded_decoders(path, dicom), PEAK_FRAME_COUNT):
            peak = max(peak, int(decode().max()))
    return peak


def _iterate_bounded_decoders(path: Path, dicom: DicomFile) -> Iterator[Callable[[], Samples]]:
    """Yield a decoding call for each frame, having read no more of the file than a frame of its size needs."""
    with translate_errors(path):
        dataset, frame_count = dicom.dataset, dicom.header.frame_count
        if dataset.SamplesPerPixel not in (1, 3) or dataset.BitsAllocated not in (1, 8, 16):
            raise DicomError("its pixels are not 1 or 3 samples of up to 16 bits")
        frame_bytes = dataset.Rows * dataset.Columns * dataset.SamplesPerPixel * math.ceil(dataset.BitsAllocated / 8)
        decoders = _iterate_decoders(dicom)
        for index in range(frame_count):
            # Finding the first frame may walk the offset table and every fragment's header.
            dicom.reader.set_budget(
                2 * frame_bytes + _MAX_FRAME_OVERHEAD_BYTES + 16 * frame_count, MAX_READ_COUNT + 4 * frame_count
            )
            if (decode := next(decoders, None)) is None:
                raise DicomError(f"it ends after {index:,} of {frame_count:,} frames")
            yield decode


def read_frame_periods_s(dicom: DicomFile) -> NDArray[np.float64]:
    """Return the time from each frame to the next, by the Cine module. Without valid values the rate is 25."""
    dataset, frame_count = dicom.dataset, dicom.header.frame_count
    period_s = DEFAULT_FRAME_PERIOD_S
    if frame_time_ms := dataset.get("FrameTime"):
        period_s = float(frame_time_ms) / 1000
    elif rate := dataset.get("CineRate") or dataset.get("RecommendedDisplayFrameRate"):
        period_s = 1 / float(rate)
    periods_s = np.full(frame_count, period_s)
    increments_ms = np.array(dataset.get("FrameTimeVector") or (), float, ndmin=1)
    if len(increments_ms) == frame_count > 1:
        periods_s = np.append(increments_ms[1:], increments_ms[-1]) / 1000
    return np.where(np.isfinite(periods_s) & (periods_s > 0), periods_s, DEFAULT_FRAME_PERIOD_S)


def _iterate_decoders(dicom: DicomFile) -> Iterator[Callable[[], Samples]]:
    from pydicom import uid
    from pydicom.encaps import generate_frames
    from pydicom.pixels.decoders.base import get_decoder
    from pydicom.pixels.utils import as_pixel_options

    syntax, dataset, stream = dicom.transfer_syntax, dicom.dataset, cast(BinaryIO, dicom.reader)
    if syntax in (*uid.UncompressedTransferSyntaxes, uid.RLELossless):
        options = as_pixel_options(dataset, pixel_keyword="PixelData", pixel_vr=dicom.pixel_vr)
        options.setdefault("planar_configuration", 0)
        for samples, _ in get_decoder(syntax).iter_array(stream, raw=True, **options):
            yield partial(_convert_luma_chroma, samples, dataset)
        return

    decode: Callable[[bytes, Dataset], Samples]
    is_8_bit = dataset.BitsAllocated == 8
    if syntax in (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit) and is_8_bit:
        decode = _decode_with_pillow
    elif syntax in uid.JPEG2000TransferSyntaxes:
        # Pillow drops the low bits of colour samples, which leaves little of 10 bits coded as 16.
        is_supported = is_8_bit or dataset.SamplesPerPixel == 1
        decode = _decode_with_pillow if is_supported else partial(_decode_with_ffmpeg, "jpeg2000")
    elif syntax in uid.JPEGTransferSyntaxes:
        decode = partial(_decode_with_ffmpeg, "mjpeg")
    elif syntax in uid.JPEGLSTransferSyntaxes:
        decode = partial(_decode_with_ffmpeg, "jpegls")
    else:
        raise DicomError("its transfer syntax is not supported; export it uncompressed or as JPEG")
    for encoded in generate_frames(stream, number_of_frames=dicom.header.frame_count):
        yield partial(decode, encoded, dataset)


def _check_size(size: tuple[int, int], dataset: Dataset) -> None:
    if size != (dataset.Columns, dataset.Rows):
        raise DicomError(
            f"a frame has size {size[0]}x{size[1]}, but its header states {dataset.Columns}x{dataset.Rows}"
        )


def _decode_with_pillow(encoded: bytes, dataset: Dataset) -> Samples:
    with PIL.Image.open(io.BytesIO(encoded), formats=("JPEG", "JPEG2000")) as image:
        _check_size(image.size, dataset)
        if not isinstance(image, JpegImageFile):
            return _convert_luma_chroma(_align_samples(np.asarray(image), dataset, encoded), dataset)
        # libjpeg takes a stream with no colour marker for YCbCr. Only the header can say that it is RGB.
        has_marker = "jfif" in image.info or "adobe_transform" in image.info or image.layer[0][0] == ord("R")
        is_subsampled = image.layer[0][1:3] != image.layer[-1][1:3]
        if dataset.PhotometricInterpretation == "RGB" and not has_marker and not is_subsampled:
            image.draft("YCbCr", None)
        return np.asarray(image)


def _decode_with_ffmpeg(codec: str, encoded: bytes, dataset: Dataset) -> Samples:
    """Decode what Pillow cannot: lossless JPEG, JPEG-LS, and JPEG or colour JPEG 2000 of more than 8 bits."""
    import av

    decoder = cast(av.VideoCodecContext, av.CodecContext.create(codec, "r"))
    decoder.thread_count = 1
    decoder.options = {"max_pixels": str((dataset.Rows + 64) * (dataset.Columns + 64)), "err_detect": "explode"}
    frame = decoder.decode(av.Packet(encoded))[0]
    _check_size((frame.width, frame.height), dataset)
    is_8_bit = frame.format.components[0].bits <= 8
    if dataset.SamplesPerPixel == 1:
        samples = frame.to_ndarray(format="gray" if is_8_bit else "gray16le")
    elif frame.format.name in ("yuv444p", "yuvj444p") and dataset.PhotometricInterpretation == "RGB":
        return np.dstack(list(frame.to_ndarray()))  # the planes are R, G and B, though no marker says so
    else:
        samples = frame.to_ndarray(format="rgb24" if is_8_bit else "rgb48le")
    aligned = _align_samples(cast(Samples, samples), dataset, encoded)
    return _convert_luma_chroma(aligned, dataset) if frame.format.is_rgb else aligned


def _align_samples(samples: Samples, dataset: Dataset, encoded: bytes) -> Samples:
    """Undo a decoder's shift of the samples into the high bits, and restore their sign."""
    from pydicom.pixels.utils import get_j2k_parameters

    codestream = get_j2k_parameters(encoded)  # empty for other codecs
    bit_depth = codestream.get("precision", dataset.BitsStored)
    padding = 8 * samples.itemsize - bit_depth
    if padding > 0 and (samples.max() >> bit_depth or not (samples & (2**padding - 1)).any()):
        samples = samples >> padding
    if not dataset.get("PixelRepresentation"):
        return samples
    # Signed JPEG 2000 samples are decoded with an offset, and all others in two's complement.
    sign_bit = 2 ** (bit_depth - 1)
    return (samples if codestream.get("is_signed") else samples ^ sign_bit).astype(np.int32) - sign_bit


def _convert_luma_chroma(samples: Samples, dataset: Dataset) -> Samples:
    """Convert full-range YCbCr to RGB, and leave any other colour space as it is."""
    if dataset.PhotometricInterpretation not in ("YBR_FULL", "YBR_FULL_422"):
        return samples
    padding = max(8 * samples.itemsize - dataset.BitsStored, 0)
    rgb = cv2.cvtColor(np.ascontiguousarray(samples[..., [0, 2, 1]] << padding), cv2.COLOR_YCrCb2RGB)
    return cast(Samples, rgb) >> padding


def _convert_to_rgb(samples: Samples, dataset: Dataset, read_source_peak: Callable[[], int]) -> Image:
    from pydicom.pixels.processing import apply_color_lut

    color_space, bit_depth = dataset.PhotometricInterpretation, dataset.BitsStored
    if samples.shape[2:] != ((3,) if dataset.SamplesPerPixel == 3 else ()):
        raise DicomError("a frame's channel count differs from its Samples per Pixel")
    if color_space == "PALETTE COLOR":
        samples = apply_color_lut(samples, dataset)
        bit_depth = 16 if samples.max() > 255 else 8
    elif samples.ndim == 2 and dataset.get("WindowWidth") and dataset.get("WindowCenter") is not None:
        samples, bit_depth = _apply_window(samples, dataset), 8
    elif samples.dtype.kind == "i":
        samples, bit_depth = np.maximum(samples, 0).astype(np.uint16), bit_depth - 1
    if bit_depth >= 15 and color_space != "PALETTE COLOR":  # many writers state the size of the container
        bit_depth = min(bit_depth, infer_bit_depth(samples.astype(np.uint16), read_source_peak))
    pixels = samples if bit_depth == 8 and samples.dtype == np.uint8 else reduce_to_8_bits(samples, bit_depth)
    if color_space == "MONOCHROME1":
        pixels = 255 - pixels
    return np.ascontiguousarray(np.dstack([pixels] * 3) if pixels.ndim == 2 else pixels, np.uint8)


def _apply_window(samples: Samples, dataset: Dataset) -> NDArray[np.uint8]:
    """Apply the rescale and the first linear window (DICOM PS3.3, C.11.2.1.2)."""

    def get_first(value: Any) -> float:
        return float(np.array(value, float, ndmin=1)[0])

    slope, intercept = get_first(dataset.get("RescaleSlope") or 1), get_first(dataset.get("RescaleIntercept") or 0)
    center, width = get_first(dataset.WindowCenter), get_first(dataset.WindowWidth)
    if not math.isfinite(slope + intercept + center + width):
        raise DicomError("its window or rescale values are not finite")
    fraction = (samples.astype(np.float32) * slope + intercept - center + 0.5) / max(width - 1, 1) + 0.5
    return (fraction.clip(0, 1) * 255).round().astype(np.uint8)


class EmbeddedVideoStream(io.RawIOBase):
    """The fragments of encapsulated pixel data as one seekable stream. Nothing is copied to disk or held in memory."""

    def __init__(self, dicom: DicomFile) -> None:
        reader, lengths = dicom.reader, []
        reader.set_budget(dicom.reader.size, MAX_READ_COUNT + dicom.header.frame_count)
        self._stream, self._position = reader.stream, 0
        self._file_offsets: list[int] = []
        while (item := reader.read(8))[:4] != _SEQUENCE_END_TAG and item:
            tag, length = struct.unpack("<4sI", item)
            if tag != _ITEM_TAG or reader.tell() + length > reader.size:
                raise DicomError("its embedded video is truncated")
            self._file_offsets.append(reader.tell())
            lengths.append(length)
            reader.seek(length, os.SEEK_CUR)
        del self._file_offsets[0]  # the first item is the offset table
        self._starts = list(accumulate(lengths[1:], initial=0))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max((0, self._position, self._starts[-1])[whence] + offset, 0)
        return self._position

    def readinto(self, buffer: Buffer) -> int:
        index = bisect_right(self._starts, self._position) - 1
        if index == len(self._file_offsets):
            return 0
        target = memoryview(buffer)
        self._stream.seek(self._file_offsets[index] + self._position - self._starts[index])
        content = self._stream.read(min(len(target), self._starts[index + 1] - self._position))
        target[: len(content)] = content
        self._position += len(content)
        return len(content)
