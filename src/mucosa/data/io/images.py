"""Image files, DICOM included, as upright 8-bit RGB."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
from numpy.typing import NDArray
from PIL import ExifTags, ImageOps, TiffImagePlugin
from PIL.ImageFile import ImageFile

from mucosa.data.io.bit_depth import BIT_DEPTHS, infer_bit_depth, reduce_to_8_bits
from mucosa.data.io.dicom import is_dicom_file
from mucosa.data.io.dicom_pixels import read_dicom_image
from mucosa.errors import InputError
from mucosa.structures.findings import Image
from mucosa.utils import limits

_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP")
_PEAK_FILE_COUNT = 16  # files searched for the peak of a directory of 16-bit frames
_MIN_FFMPEG_PNG_BYTES = 2**19  # below this, and on flat images such as masks, Pillow is as fast or faster
_PNG_HEADER_BYTES = 4096

# CVC-ClinicDB's TIFFs hold three channels but are tagged as grey.
for _byte_order in (TiffImagePlugin.II, TiffImagePlugin.MM):
    TiffImagePlugin.OPEN_INFO[_byte_order, 1, (1,), 1, (8, 8, 8), ()] = ("RGB", "RGB")

# Raised for a DICOM file whose preamble is a TIFF header, and for EXIF data that is not needed.
warnings.filterwarnings("ignore", "Corrupt EXIF data")
# MAX_IMAGE_PIXELS is lower than Pillow's limit, and is an error.
warnings.simplefilter("ignore", PIL.Image.DecompressionBombWarning)


def read_image(path: Path) -> Image:
    """Read a frame as (height, width, 3), turned upright by its EXIF tag."""
    try:
        with _open_header(path) as image:
            if _has_16_bit_samples(image):
                return _read_16_bit_frame(path, image)
            pixels = _decode_directly(path, image)
            return to_rgb(_load_upright(image)) if pixels is None else pixels
    except _UnknownFormatError:
        if not is_dicom_file(path):
            raise
    return read_dicom_image(path)


def open_image(path: Path) -> PIL.Image.Image:
    """Decode a mask or a map in its stored mode, turned upright by its EXIF tag."""
    try:
        with _open_header(path) as image:
            if image.mode == "RGB" and _has_16_bit_samples(image):  # Pillow would drop small class indices
                samples = _decode_16_bit_samples(path, image)
                return PIL.Image.fromarray(reduce_to_8_bits(samples, infer_bit_depth(samples)))
            return _load_upright(image)
    except _UnknownFormatError:
        if not is_dicom_file(path):
            raise
    return PIL.Image.fromarray(read_dicom_image(path))


def to_rgb(image: PIL.Image.Image) -> Image:
    """Convert a decoded image of any mode to (height, width, 3)."""
    if image.mode == "F" or image.mode.startswith("I"):
        values = np.nan_to_num(np.asarray(image))
        if image.mode == "F" and values.max() <= 1:
            values = (values * 255).round()
        samples = values.astype(np.float32).clip(0, 65535).astype(np.uint16)
        image = PIL.Image.fromarray(reduce_to_8_bits(samples, infer_bit_depth(samples)))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


class _UnknownFormatError(InputError):
    """The file is in none of `_FORMATS`."""


@contextmanager
def _open_header(path: Path) -> Iterator[ImageFile]:
    """Open `path` without decoding it. Any failure in the block becomes an `InputError`."""
    try:
        with PIL.Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > limits.MAX_IMAGE_PIXELS:
                raise ValueError(f"its size {image.width}x{image.height} exceeds {limits.MAX_IMAGE_PIXELS:,} pixels")
            yield image
    except PIL.UnidentifiedImageError as error:
        raise _UnknownFormatError(f"{path} cannot be read: it is not an image") from error
    except Exception as error:  # decoders raise many exception types on damaged files
        raise InputError(f"{path} cannot be read: {error}") from error


def _load_upright(image: ImageFile) -> PIL.Image.Image:
    image.load()
    if image.format == "TIFF" or _has_metadata(image):
        ImageOps.exif_transpose(image, in_place=True)
    return image


def _has_metadata(image: ImageFile) -> bool:
    """Return whether `image` has EXIF or XMP data, either of which may hold an orientation."""
    return any("xmp" in str(key) or "exif" in str(key) for key in image.info)


def _decode_directly(path: Path, image: ImageFile) -> Image | None:
    """Decode a plain RGB JPEG or large PNG to the same pixels as Pillow, but faster. Returns None for other files."""
    if image.mode != "RGB":
        return None
    has_metadata = _has_metadata(image)
    if image.format == "JPEG" and (not has_metadata or image.getexif().get(ExifTags.Base.Orientation, 1) == 1):
        pixels = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION)
        return None if pixels is None else np.asarray(pixels, np.uint8)
    if image.format == "PNG" and image.width * image.height * 3 > _MIN_FFMPEG_PNG_BYTES:
        import av

        encoded = path.read_bytes()
        trailer = encoded[encoded.rfind(b"IDAT") :]  # Pillow has not yet seen the chunks that follow the pixels
        if len(encoded) < _MIN_FFMPEG_PNG_BYTES or has_metadata or re.search(b"eXIf|[itz][TE]Xt", trailer):
            return None
        decoder = av.CodecContext.create("png", "r")
        decoder.thread_count, decoder.options = 1, {"err_detect": "explode"}
        with suppress(av.FFmpegError, IndexError):  # Pillow then names the damage
            return np.ascontiguousarray(decoder.decode(av.Packet(encoded))[0].to_ndarray(format="rgb24"), np.uint8)
    return None


def _has_16_bit_samples(image: ImageFile) -> bool:
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        is_unsigned = set(image.tag_v2.get(TiffImagePlugin.SAMPLEFORMAT, (1,))) == {1}
        return is_unsigned and 8 < max(image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, (1,))) <= 16
    return image.format == "PNG" and any(";16" in str(tile.args) for tile in image.tile)


def _decode_16_bit_samples(path: Path, image: ImageFile) -> NDArray[np.uint16]:
    """Return upright samples, (height, width) or (height, width, 3)."""
    if image.mode.startswith("I"):
        return np.asarray(_load_upright(image)).astype(np.uint16)
    # Pillow keeps only the high byte of a colour sample.
    samples = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR)
    if samples is None:
        raise ValueError("its 16-bit samples are damaged")
    return np.asarray(cv2.cvtColor(samples, cv2.COLOR_BGR2RGB), np.uint16)


def _read_16_bit_frame(path: Path, image: ImageFile) -> Image:
    bit_depth = _read_stated_bit_depth(path, image)
    samples = _decode_16_bit_samples(path, image)
    if bit_depth == 16:
        directory = path.absolute().parent
        read_peak = partial(_read_directory_peak, directory, path.suffix, directory.stat().st_mtime_ns)
        bit_depth = infer_bit_depth(samples, read_peak)
    elif samples.max() >= 2**bit_depth:  # the significant bits are the high ones, as the PNG specification has it
        bit_depth = 16
    pixels = reduce_to_8_bits(samples, bit_depth)
    return np.dstack([pixels] * 3) if pixels.ndim == 2 else pixels


def _read_stated_bit_depth(path: Path, image: ImageFile) -> int:
    """Return the depth in a TIFF's BitsPerSample or MaxSampleValue, or in a PNG's sBIT chunk; otherwise 16."""
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        max_value = int(np.max(image.tag_v2.get(ExifTags.Base.MaxSampleValue, 65535)))
        bit_depth = min(max(image.tag_v2[TiffImagePlugin.BITSPERSAMPLE]), max_value.bit_length())
    else:
        with path.open("rb") as stream:
            chunks_before_pixels = stream.read(_PNG_HEADER_BYTES).partition(b"IDAT")[0]
        bit_depth = int.from_bytes(chunks_before_pixels.partition(b"sBIT")[2][:1])
    return bit_depth if bit_depth in BIT_DEPTHS else 16


@lru_cache(maxsize=256)
def _read_directory_peak(directory: Path, suffix: str, _modified_ns: int) -> int:
    """Return the highest sample in evenly spaced 16-bit images of `directory`."""
    paths = sorted(path for path in directory.iterdir() if path.suffix == suffix and path.is_file())
    peak = 0
    for path in paths[:: max(1, len(paths) // _PEAK_FILE_COUNT)]:
        with suppress(InputError), _open_header(path) as image:
            if _has_16_bit_samples(image):
                samples = _decode_16_bit_samples(path, image)
                if ((samples > 0) & (samples < samples.max())).any():  # a binary mask is no frame
                    peak = max(peak, int(samples.max()))
    return peak
