"""DICOM headers: what a file holds and whose it is, read under limits and without exposing an identifying tag."""

from __future__ import annotations

import hashlib
import io
import os
import re
import struct
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, Literal, cast

from mucosa.errors import InputError
from mucosa.utils import limits

if TYPE_CHECKING:
    from pydicom import Dataset
    from pydicom.uid import UID

DICOM_SUFFIXES = frozenset({".dcm", ".dicom"})
MAX_HEADER_BYTES = 32 * 2**20
MAX_READ_COUNT = 100_000  # one read for each element, sequence item or fragment, and one for each value
MAX_INFLATED_BYTES = 256 * 2**20
MAX_FRAME_COUNT = 2_000_000  # nine hours at 60 frames per second

_PATIENT_ID, _STUDY_UID, _PIXEL_DATA = 0x00100020, 0x0020000D, 0x7FE00010
_MODALITY, _DIRECTORY_RECORDS = 0x00080060, 0x00041220
_TIMING_TAGS = (0x00082144, 0x00180040, 0x00181063, 0x00181065)
_IMAGE_TAGS = (*range(0x00280002, 0x00280012), *range(0x00280100, 0x00280104), *range(0x00281050, 0x00281054))
_PALETTE_TAGS = tuple(base + channel for base in (0x00281101, 0x00281201, 0x00281221) for channel in range(3))
_PARSED_TAGS = (_PATIENT_ID, _STUDY_UID, _MODALITY, *_TIMING_TAGS, *_IMAGE_TAGS, *_PALETTE_TAGS)
# The first tag of a data set that was saved without the 128-byte preamble.
_FIRST_TAG = re.compile(rb"\x02\0\0\0UL|\x08\0[\0\x01\x05\x08\x12\x16]\0(UL|CS|DA|UI|[\x04-\x40]\0\0\0)")

# pydicom's warnings quote the values of tags.
warnings.filterwarnings("ignore", category=UserWarning, module=r"pydicom\b")


class DicomError(Exception):
    """A reason to refuse a file. The message holds no text from the file, so it may be shown."""


@dataclass(frozen=True, slots=True)
class DicomHeader:
    kind: Literal["image", "video", "other"]  # "other" has no frames: a DICOMDIR, a report, a PDF
    frame_count: int
    patient_group: str | None  # a pseudonym, equal for equal patient ids


class BoundedReader:
    """A binary stream that raises `DicomError` once the bytes or the reads allowed by `set_budget` are spent."""

    def __init__(self, stream: BinaryIO) -> None:
        self.stream, self.seek, self.tell = stream, stream.seek, stream.tell
        self.size = stream.seek(0, os.SEEK_END)
        stream.seek(0)
        self.set_budget(MAX_HEADER_BYTES, MAX_READ_COUNT)

    def set_budget(self, byte_count: int, read_count: int) -> None:
        self._remaining_bytes, self._remaining_reads = byte_count, read_count

    def read(self, size: int = -1) -> bytes:
        available = max(self.size - self.tell(), 0)
        size = available if size < 0 else min(size, available)
        self._remaining_bytes -= size
        self._remaining_reads -= 1
        if self._remaining_bytes < 0 or self._remaining_reads < 0:
            raise DicomError("its DICOM elements exceed the limit on size or number")
        return self.stream.read(size)


@dataclass(frozen=True, slots=True)
class DicomFile:
    header: DicomHeader
    dataset: Dataset  # only the tags that describe the pixels
    transfer_syntax: UID
    reader: BoundedReader  # positioned at the value of Pixel Data
    pixel_vr: str | None = None

    @property
    def has_video_stream(self) -> bool:
        from pydicom.uid import MPEGTransferSyntaxes

        return self.transfer_syntax in MPEGTransferSyntaxes


def is_dicom_file(path: Path) -> bool:
    """Return whether `path` is DICOM, by its suffix or its first bytes."""
    if path.suffix.lower() in DICOM_SUFFIXES:
        return True
    try:
        if not path.is_file():  # opening a named pipe would block
            return False
        with path.open("rb", buffering=0) as stream:
            start = stream.read(132)
    except OSError:
        return False
    return start[128:] == b"DICM" or bool(_FIRST_TAG.match(start))


def read_dicom_header(path: Path) -> DicomHeader:
    """Return what `path` holds, without decoding pixels. Raises `InputError` if it is malformed."""
    with translate_errors(path):
        status = path.stat()
    return _read_cached_header(path, status.st_mtime_ns, status.st_size)


@lru_cache(maxsize=2**17)
def _read_cached_header(path: Path, _modified_ns: int, _size: int) -> DicomHeader:
    with open_dicom(path) as dicom:
        return dicom.header


@contextmanager
def translate_errors(path: Path) -> Iterator[None]:
    """Turn any failure into an `InputError`. A library's message is dropped, since it may quote a tag."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        reason = "its DICOM data is malformed or truncated"
        cause: BaseException = error
        if type(error) is OSError and error.__context__:  # pydicom wraps any failure to read a sequence item
            cause = error.__context__
        if isinstance(cause, DicomError):
            reason = str(cause)
        elif isinstance(cause, RecursionError):
            reason = "its DICOM sequences are nested too deeply"
        elif isinstance(cause, OSError) and cause.errno:
            reason = os.strerror(cause.errno)
        raise InputError(f"{path} cannot be read: {reason}") from None


@contextmanager
def open_dicom(path: Path) -> Iterator[DicomFile]:
    """Parse `path` up to its pixel data, and keep it open."""
    with translate_errors(path):
        stream = path.open("rb")
    with stream:
        with translate_errors(path):
            dicom = _parse_file(BoundedReader(stream))
        yield dicom


def _parse_file(reader: BoundedReader) -> DicomFile:
    from pydicom import uid
    from pydicom.filereader import read_dataset, read_preamble

    if not read_preamble(cast(BinaryIO, reader), force=True):
        if not _FIRST_TAG.match(reader.read(8)):
            raise DicomError("it is not a DICOM file")
        reader.seek(0)
    file_meta = read_dataset(cast(BinaryIO, reader), False, True, stop_when=lambda tag, *_: tag.group != 2)
    syntax = uid.UID(file_meta.get("TransferSyntaxUID") or uid.ImplicitVRLittleEndian)
    if syntax == uid.DeflatedExplicitVRLittleEndian:
        reader = _inflate(reader)
    dataset = read_dataset(
        cast(BinaryIO, reader),
        syntax == uid.ImplicitVRLittleEndian,
        syntax != uid.ExplicitVRBigEndian,
        stop_when=lambda tag, *_: tag >= _PIXEL_DATA or tag == _DIRECTORY_RECORDS,
        specific_tags=list(_PARSED_TAGS),
    )
    patient_group = _pop_patient_group(dataset)
    is_implicit, is_little_endian = dataset.original_encoding
    element = reader.read(8 if is_implicit else 12)
    has_pixels = element[:4] == struct.pack("<HH" if is_little_endian else ">HH", *divmod(_PIXEL_DATA, 2**16))

    # Segmentations and dose grids have pixel data, but are no frames.
    if not has_pixels or dataset.get("Modality") in ("SEG", "RTDOSE"):
        sop_class = uid.UID(file_meta.get("MediaStorageSOPClassUID") or "")
        if not has_pixels and (not sop_class or "Image Storage" in sop_class.name or "Rows" in dataset):
            raise DicomError("it has no pixel data, and may be truncated")
        return DicomFile(DicomHeader("other", 0, patient_group), dataset, syntax, reader)

    width, height, frame_count = int(dataset.Columns), int(dataset.Rows), int(dataset.get("NumberOfFrames") or 1)
    if not 0 < width * height <= limits.MAX_IMAGE_PIXELS:
        raise DicomError(f"its size {width}x{height} is not between 1 and {limits.MAX_IMAGE_PIXELS:,} pixels")
    if not 0 < frame_count <= MAX_FRAME_COUNT:
        raise DicomError(f"its Number of Frames is not between 1 and {MAX_FRAME_COUNT:,}")
    is_video = frame_count > 1 or syntax in uid.MPEGTransferSyntaxes
    header = DicomHeader("video" if is_video else "image", frame_count, patient_group)
    return DicomFile(header, dataset, syntax, reader, None if is_implicit else element[4:6].decode())


def _inflate(reader: BoundedReader) -> BoundedReader:
    inflater, inflated = zlib.decompressobj(-zlib.MAX_WBITS), io.BytesIO()
    while not inflater.eof and (chunk := reader.stream.read(2**14)):
        inflated.write(inflater.decompress(chunk))
        if inflated.tell() > MAX_INFLATED_BYTES:
            raise DicomError(f"its deflated data exceeds {MAX_INFLATED_BYTES >> 20} MB")
    return BoundedReader(inflated)


def _pop_patient_group(dataset: Dataset) -> str | None:
    """Remove the identifiers from `dataset`, and return the pseudonym of the patient id, or else of the study."""
    identifiers = []
    for tag in (_PATIENT_ID, _STUDY_UID):
        if tag in dataset:
            # Raw bytes: converting an invalid value would log it.
            identifiers.append(bytes(dataset.get_item(tag).value or b"").strip(b" \0"))
            del dataset[tag]
    return next((_compute_pseudonym(identifier) for identifier in identifiers if identifier), None)


@cache
def _compute_pseudonym(identifier: bytes) -> str:
    # Commands must agree on a patient without sharing a secret, so the salt is fixed. scrypt slows enumeration of ids.
    return "dicom-" + hashlib.scrypt(identifier, salt=b"mucosa patient group", n=2**11, r=8, p=1, dklen=8).hex()
