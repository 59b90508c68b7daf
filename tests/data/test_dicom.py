import io
import struct
import traceback
import tracemalloc
import zlib
from pathlib import Path

import av
import numpy as np
import PIL.Image
import pydicom
import pytest
from factories import make_image
from pydicom import uid
from pydicom.encaps import encapsulate

from mucosa import InputError
from mucosa.data.io import dicom
from mucosa.data.io.dicom import is_dicom_file, read_dicom_header
from mucosa.data.io.images import read_image
from mucosa.data.io.video import DamagedVideoError, decode_video, read_duration_s

IMAGE = make_image(0)[:48]
GREY = IMAGE[..., 1]
IMAGES = [make_image(seed)[:48] for seed in range(6)]
PATIENT_ID, PATIENT_NAME = "MRN7654321", "DOE^JANE"
UNDEFINED_LENGTH = 0xFFFFFFFF
SEQUENCE_START = struct.pack("<HH2sHI", 0x0009, 0x1001, b"SQ", 0, UNDEFINED_LENGTH)
# Files from other writers, which pydicom ships for its own tests.
SAMPLE_DIRECTORY = Path(pydicom.__file__).parent / "data/test_files"


def write_dicom(path, pixel_data, color_space="RGB", syntax=uid.ExplicitVRLittleEndian, bit_depth=8, **tags):
    dataset = pydicom.Dataset()
    dataset.file_meta = pydicom.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.SOPClassUID, dataset.SOPInstanceUID = uid.VLEndoscopicImageStorage, "2.25.1"
    dataset.PatientID, dataset.PatientName, dataset.StudyInstanceUID = PATIENT_ID, PATIENT_NAME, "2.25.2"
    dataset.Rows, dataset.Columns = GREY.shape
    dataset.PhotometricInterpretation, dataset.PixelRepresentation, dataset.PlanarConfiguration = color_space, 0, 0
    dataset.SamplesPerPixel = 1 if color_space.startswith(("MONO", "PALETTE")) else 3
    dataset.BitsAllocated, dataset.BitsStored, dataset.HighBit = 8 if bit_depth == 8 else 16, bit_depth, bit_depth - 1
    if pixel_data is not None:
        dataset.PixelData = encapsulate(pixel_data) if isinstance(pixel_data, list) else pixel_data.tobytes()
    dataset.update(tags)
    dataset.save_as(path, enforce_file_format=True)
    return path


def encode_image(pixels, format, **options):
    PIL.Image.fromarray(pixels).save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def encode_video(container_format, codec, **options):
    with av.open(buffer := io.BytesIO(), "w", format=container_format) as container:
        stream = container.add_stream(codec, 25, options, width=64, height=48, pix_fmt="yuv420p")
        for image in IMAGES:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, format="rgb24")))
        container.mux(stream.encode())
    return buffer.getvalue()


def compute_error(actual, expected):
    return np.abs(actual.astype(int) - np.atleast_3d(expected)).mean()


def read_all_frames(path):
    kind = read_dicom_header(path).kind
    return [frame.pixels() for frame in decode_video(path)] if kind == "video" else [read_image(path)]


GREY_12_BITS = GREY.astype(np.uint16) << 4
PALETTE = {}
for channel, name in enumerate(("Red", "Green", "Blue")):
    PALETTE[f"{name}PaletteColorLookupTableDescriptor"] = [256, 0, 16]
    PALETTE[f"{name}PaletteColorLookupTableData"] = (np.arange(256, dtype="<u2") // (channel + 1) * 257).tobytes()
# name: (arguments of write_dicom, further tags, expected pixels)
STILLS = {
    "explicit": ((IMAGE,), {}, IMAGE),
    "implicit": ((IMAGE, "RGB", uid.ImplicitVRLittleEndian), {}, IMAGE),
    "deflated": ((IMAGE, "RGB", uid.DeflatedExplicitVRLittleEndian), {}, IMAGE),
    "planar": ((IMAGE.transpose(2, 0, 1),), {"PlanarConfiguration": 1}, IMAGE),
    "ybr": ((np.asarray(PIL.Image.fromarray(IMAGE).convert("YCbCr")), "YBR_FULL"), {}, IMAGE),
    "dark-10-bits": ((IMAGE // 8 * np.uint16(4) + 1,), {"bit_depth": 10}, IMAGE // 8),
    "12-bits-stated-as-16": ((GREY_12_BITS, "MONOCHROME2"), {"bit_depth": 16}, GREY),
    "inverted": ((4095 - GREY_12_BITS, "MONOCHROME1"), {"bit_depth": 12}, GREY),
    "window": (
        (GREY.astype(np.int16) - 100, "MONOCHROME2"),
        {"bit_depth": 16, "PixelRepresentation": 1, "WindowCenter": 28, "WindowWidth": 256},
        GREY,
    ),
    "palette": ((GREY, "PALETTE COLOR"), PALETTE, GREY[..., None] // [1, 2, 3]),
    "jpeg": (([encode_image(IMAGE, "JPEG", quality=98, subsampling=0)], "YBR_FULL", uid.JPEGBaseline8Bit), {}, IMAGE),
    "jpeg-stated-as-rgb": (
        ([encode_image(IMAGE, "JPEG", quality=98, subsampling=0)], "RGB", uid.JPEGBaseline8Bit),
        {},
        IMAGE,
    ),
    "jpeg-2000": (([encode_image(IMAGE, "JPEG2000", no_jp2=True, mct=1)], "YBR_RCT", uid.JPEG2000Lossless), {}, IMAGE),
    "jpeg-2000-12-bits": (
        ([encode_image(GREY_12_BITS, "JPEG2000", no_jp2=True)], "MONOCHROME2", uid.JPEG2000Lossless),
        {"bit_depth": 12},
        GREY,
    ),
}


@pytest.mark.parametrize("name", STILLS)
def test_read_image_decodes_dicom_stills(tmp_path, name):
    arguments, tags, expected = STILLS[name]
    path = write_dicom(tmp_path / "IM0001", *arguments, **tags)
    assert read_dicom_header(path).kind == "image"
    assert read_image(path).shape == IMAGE.shape
    assert compute_error(read_image(path), expected) < 1.5


@pytest.mark.parametrize(
    ("name", "reference_name"),
    [
        ("SC_rgb_jpeg_gdcm", "SC_rgb_rle"),  # lossless JPEG
        ("SC_rgb_jls_lossy_line", "SC_rgb_rle"),
        ("SC_rgb_rle_16bit", "SC_rgb_rle"),
        ("SC_rgb_jpeg", "SC_rgb_jpeg"),  # RGB without a valid colour marker
        ("SC_ybr_full_422_uncompressed", "SC_rgb_rle"),
        ("SC_jpeg_no_color_transform", "SC_jpeg_no_color_transform"),
        ("SC_rgb_small_odd_big_endian", "SC_rgb_small_odd"),
    ],
)
def test_read_image_agrees_with_pydicom_on_files_of_other_writers(name, reference_name):
    expected = pydicom.dcmread(SAMPLE_DIRECTORY / f"{reference_name}.dcm").pixel_array
    assert compute_error(read_image(SAMPLE_DIRECTORY / f"{name}.dcm"), expected) < 2


@pytest.mark.parametrize("name", ["jpeg_ls_lossless", "jp2klossless", "bigendian", "RLE"])
def test_read_image_decodes_signed_samples_alike_in_every_syntax(name):
    expected = read_image(SAMPLE_DIRECTORY / "MR_small.dcm")
    assert expected.std() > 30
    assert (read_image(SAMPLE_DIRECTORY / f"MR_small_{name}.dcm") == expected).all()


@pytest.mark.parametrize(
    ("tags", "times_s"),
    [
        ({"FrameTime": 500}, np.arange(6) / 2),
        ({"CineRate": 10}, np.arange(6) / 10),
        ({"FrameTimeVector": [0, 100, 100, 800, 500, 500]}, [0, 0.1, 0.2, 1, 1.5, 2]),
    ],
)
def test_decode_video_reads_multi_frame_files(tmp_path, tags, times_s):
    encoded = [encode_image(image, "JPEG", quality=95) for image in IMAGES]
    for arguments in ((np.stack(IMAGES),), (encoded, "YBR_FULL_422", uid.JPEGBaseline8Bit)):
        frames = list(decode_video(write_dicom(tmp_path / "a.dcm", *arguments, NumberOfFrames=6, **tags)))
        assert [frame.time_s for frame in frames] == pytest.approx(times_s)
        assert max(compute_error(frame.pixels(), image) for frame, image in zip(frames, IMAGES, strict=True)) < 4


@pytest.mark.parametrize(
    ("syntax", "container_format", "codec", "options", "period_s"),
    [
        (uid.MPEG4HP41, "mp4", "libx264", {}, 0.04),
        (uid.MPEG4HP41F, "mpegts", "libx264", {}, 0.04),
        (uid.MPEG4HP41, "h264", "libx264", {}, 0.1),
        (uid.MPEG2MPML, "mpeg", "mpeg2video", {}, 0.04),
        (uid.MPEG2MPML, "mpeg2video", "mpeg2video", {}, 0.04),
        (uid.HEVCMP51, "mp4", "libx265", {"x265-params": "log-level=none", "crf": "15"}, 0.04),
    ],
)
def test_decode_video_reads_embedded_video(tmp_path, syntax, container_format, codec, options, period_s):
    encoded = encode_video(container_format, codec, **options)
    fragments = [encoded[:100], encoded[100:1000], encoded[1000:]]
    path = write_dicom(tmp_path / "IM1", fragments, "YBR_PARTIAL_420", syntax, NumberOfFrames=6, FrameTime=100)
    frames = list(decode_video(path))
    assert [frame.time_s for frame in frames] == pytest.approx(np.arange(6) * period_s)
    assert max(compute_error(frame.pixels(), image) for frame, image in zip(frames, IMAGES, strict=True)) < 8


def test_decode_video_reads_all_frames_at_one_depth_if_the_header_states_16(tmp_path):
    images = np.stack([IMAGE // 10, IMAGE])
    path = write_dicom(tmp_path / "a.dcm", images * np.uint16(16) + 5, bit_depth=16, NumberOfFrames=2)
    assert np.array_equal(read_all_frames(path), images)


def test_decode_video_yields_the_frames_before_a_truncation(tmp_path):
    path = write_dicom(tmp_path / "a.dcm", np.stack(IMAGES), NumberOfFrames=6, FrameTime=500)
    assert read_duration_s(path) == 3
    path.write_bytes(path.read_bytes()[: -IMAGE.size - 10])
    frames = []
    with pytest.raises(DamagedVideoError, match="truncated"):
        frames.extend(decode_video(path))
    assert len(frames) == 4


def test_is_dicom_file_reads_the_content(tmp_path):
    path = write_dicom(tmp_path / "1.2.840.5", IMAGE)
    (tmp_path / "no-preamble").write_bytes(path.read_bytes()[132:])
    (tmp_path / "README").write_text("DICM " * 100)
    assert [is_dicom_file(tmp_path / name) for name in (path.name, "no-preamble", "README")] == [True, True, False]
    assert (read_image(tmp_path / "no-preamble") == IMAGE).all()


@pytest.mark.parametrize("name", ["dicomdirtests/DICOMDIR", "test-SR.dcm", "liver_1frame.dcm"])
def test_read_dicom_header_finds_no_frames_in_other_objects(name):
    assert read_dicom_header(SAMPLE_DIRECTORY / name).kind == "other"


def test_read_dicom_header_groups_by_a_pseudonym_of_the_patient_id(tmp_path):
    def read_group(name, **tags):
        return read_dicom_header(write_dicom(tmp_path / name, IMAGE, **tags)).patient_group

    group = read_group("a")
    assert group == read_group("b", StudyInstanceUID="2.25.3", PatientID=f" {PATIENT_ID}")
    assert "7654321" not in group
    other_groups = [read_group("c", PatientID="MRN1"), read_group("d", PatientID="")]
    assert len({group, *other_groups, read_group("e", PatientID="", StudyInstanceUID="2.25.3")}) == 4


def build_oversized_file(path, kind):
    if kind in ("size", "frames"):
        tags = {"Rows": 60000, "Columns": 60000} if kind == "size" else {"NumberOfFrames": 2**31 - 1}
        return write_dicom(path, IMAGE, **tags)
    if kind == "codestream":
        return write_dicom(path, [encode_image(np.zeros((6000, 6000), np.uint8), "JPEG")], "RGB", uid.JPEGBaseline8Bit)
    syntax = uid.DeflatedExplicitVRLittleEndian if kind == "deflated" else uid.ExplicitVRLittleEndian
    encoded = write_dicom(path, IMAGE, "RGB", syntax).read_bytes()
    file_meta = encoded[: 144 + int.from_bytes(encoded[140:144], "little")]
    bodies = {
        "nested": (SEQUENCE_START + struct.pack("<HHI", 0xFFFE, 0xE000, UNDEFINED_LENGTH)) * 50_000,
        "items": SEQUENCE_START + struct.pack("<HHI", 0xFFFE, 0xE000, 0) * 500_000,
        "length": struct.pack("<HH2sHI", 0x0028, 0x1201, b"OW", 0, 2**32 - 2),
        "deflated": zlib.compress(bytes(2**25), wbits=-15),
    }
    path.write_bytes(file_meta + bodies[kind])
    return path


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        ("size", "60000x60000"),
        ("frames", "Number of Frames"),
        ("codestream", "6000x6000"),
        ("nested", "nested too deeply"),
        ("items", "exceed the limit"),
        ("length", "truncated"),
        ("deflated", "deflated data exceeds"),
    ],
)
def test_read_image_refuses_oversized_dicom_in_little_memory(tmp_path, monkeypatch, kind, reason):
    monkeypatch.setattr(dicom, "MAX_INFLATED_BYTES", 2**20)
    monkeypatch.setattr(dicom, "MAX_READ_COUNT", 10_000)
    path = build_oversized_file(tmp_path / "a.dcm", kind)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=reason):
            read_image(path)
        assert tracemalloc.get_traced_memory()[1] < 48 * 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_mutated_files_give_frames_or_an_input_error_without_identifiers(tmp_path):
    paths = [write_dicom(tmp_path / name, *arguments, **tags) for name, (arguments, tags, _) in STILLS.items()]
    video = [encode_video("mp4", "libx264")]
    paths.append(write_dicom(tmp_path / "video", video, "YBR_PARTIAL_420", uid.MPEG4HP41, NumberOfFrames=6))
    rng, error_count, case_count = np.random.default_rng(0), 0, 450
    for index in range(case_count):
        content = np.fromfile(paths[index % len(paths)], np.uint8)
        positions = rng.integers(132, min(len(content), rng.choice([700, 10**6])), rng.integers(1, 6))
        content[positions] = rng.integers(256, size=len(positions))
        path = tmp_path / f"{index}.dcm"
        content[: rng.integers(len(content)) if index % 7 == 0 else None].tofile(path)
        try:
            assert all(image.dtype == np.uint8 and image.shape[2] == 3 for image in read_all_frames(path))
        except InputError as error:
            error_count += 1
            text = "".join(traceback.format_exception(error))
            assert "7654321" not in text
            assert "JANE" not in text
    assert 0.1 < error_count / case_count < 0.9
