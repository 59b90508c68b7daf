from fractions import Fraction

import av
import numpy as np
import pytest
from factories import make_image

from mucosa.data.io.video import DamagedVideoError, VideoGeometry, decode_video, read_video_geometry
from mucosa.data.io.video_writer import write_video

IMAGE = make_image(0, side=96)[:64]


def encode_video(path, frames, codec="libx264", options=None, configure=lambda stream: None, **container):
    with av.open(str(path), "w", options=container) as output:
        stream = output.add_stream(codec, 25, options=options or ({"crf": "10"} if codec == "libx264" else {}))
        stream.cctx.height, stream.cctx.width = frames[0].shape[:2]
        configure(stream)
        for image in frames:
            output.mux(stream.encode(av.VideoFrame.from_ndarray(image, format="rgb24")))
        output.mux(stream.encode())
    return path


def is_close(actual, expected):
    return actual.shape == expected.shape and np.abs(actual.astype(int) - expected).mean() < 6


def test_decode_video_takes_times_from_timestamps(tmp_path):
    times = [0, 0.04, 0.5, 0.54, 2, 2.04]
    write_video(tmp_path / "v.mp4", ((time, IMAGE) for time in times))
    assert [frame.time_s for frame in decode_video(tmp_path / "v.mp4")] == pytest.approx(times)


@pytest.mark.parametrize(
    ("suffix", "codec"), [("avi", "mpeg4"), ("mkv", "libx264"), ("mov", "libx264"), ("mpg", "mpeg2video")]
)
def test_decode_video_yields_every_frame_from_time_zero(tmp_path, suffix, codec):
    frames = list(decode_video(encode_video(tmp_path / f"v.{suffix}", [IMAGE] * 12, codec)))
    assert [frame.time_s for frame in frames] == pytest.approx(np.arange(12) / 25, abs=1e-3)
    assert is_close(frames[-1].pixels(), IMAGE)


def test_decode_video_applies_the_display_rotation(tmp_path):
    path = encode_video(tmp_path / "v.mp4", [IMAGE] * 2, configure=lambda stream: stream.set_display_rotation(90))
    assert is_close(next(decode_video(path)).pixels(), np.rot90(IMAGE))


def test_decode_video_stretches_to_square_pixels(tmp_path):
    def set_aspect_ratio(stream):
        stream.cctx.sample_aspect_ratio = Fraction(2)

    assert is_close(
        next(decode_video(encode_video(tmp_path / "v.mp4", [IMAGE] * 2, configure=set_aspect_ratio))).pixels(),
        IMAGE.repeat(2, axis=1),
    )


def test_decode_video_deinterlaces(tmp_path):
    combed = np.full((64, 96, 3), 40, np.uint8)
    combed[1::2] = 200
    path = encode_video(tmp_path / "v.mp4", [combed] * 2, options={"crf": "10", "flags": "+ildct+ilme"})
    assert next(decode_video(path)).pixels().std() < 10


@pytest.mark.parametrize(("suffix", "container"), [("mp4", {"movflags": "faststart"}), ("mkv", {}), ("avi", {})])
def test_decode_video_yields_the_frames_before_a_truncation(tmp_path, suffix, container):
    path = encode_video(tmp_path / f"v.{suffix}", [make_image(seed) for seed in range(40)], **container)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 6 // 10])
    frames = []
    with pytest.raises(DamagedVideoError, match=r"stopped after \d+ frames"):
        frames.extend(decode_video(path))
    assert 10 < len(frames) < 30


def test_read_video_geometry_gives_the_stored_and_displayed_sizes(tmp_path):
    def configure(stream):
        stream.cctx.sample_aspect_ratio = Fraction(4, 3)
        stream.set_display_rotation(90)

    path = encode_video(tmp_path / "v.mp4", [IMAGE] * 2, configure=configure)
    geometry = read_video_geometry(path)
    assert geometry == VideoGeometry(stored_size=(64, 96), displayed_size=(128, 64), quarter_turns=1)
    assert geometry.upright_size == (96, 64)
    assert next(decode_video(path)).pixels().shape[:2] == geometry.displayed_size


@pytest.mark.parametrize(
    ("codec", "pixel_format"), [("libx264", "yuv420p10le"), ("ffv1", "yuv444p12le"), ("ffv1", "gbrp10le")]
)
def test_decode_video_reads_high_bit_depths_as_8_bits(tmp_path, codec, pixel_format):
    def configure(stream):
        stream.cctx.pix_fmt = pixel_format

    images = [IMAGE, IMAGE // 5]
    frames = decode_video(encode_video(tmp_path / "v.mkv", images, codec, configure=configure))
    assert all(is_close(frame.pixels(), image) for frame, image in zip(frames, images, strict=True))


def test_decode_video_reads_12_bits_in_a_16_bit_format(tmp_path):
    images = [IMAGE[..., 0] // 10, IMAGE[..., 0]]
    low_bits = np.random.default_rng(0).integers(16, size=IMAGE.shape[:2], dtype=np.uint16)
    with av.open(str(tmp_path / "v.mkv"), "w") as output:
        stream = output.add_stream("ffv1", 25, width=96, height=64, pix_fmt="gray16le")
        for image in images:
            samples = image.astype(np.uint16) << 4 | low_bits
            output.mux(stream.encode(av.VideoFrame.from_ndarray(samples, format="gray16le")))
        output.mux(stream.encode())
    for frame, image in zip(decode_video(tmp_path / "v.mkv"), images, strict=True):
        assert (frame.pixels() == image[..., None]).all()


@pytest.mark.parametrize(
    ("codec", "options"),
    [
        ("libx264", {"x264-params": "keyint=20:scenecut=0"}),
        ("libx264", {"x264-params": "keyint=20:scenecut=0:open-gop=1:b-adapt=0"}),
        ("libx265", {"x265-params": "keyint=20:scenecut=0:log-level=none", "preset": "ultrafast"}),
        ("mpeg2video", {"g": "20", "bf": "2", "sc_threshold": "1000000000"}),
    ],
)
def test_decode_video_starts_a_transport_stream_at_its_first_key_frame(tmp_path, codec, options):
    images = [np.roll(IMAGE, index, axis=1) for index in range(80)]
    path = encode_video(tmp_path / "whole.ts", images, codec, options)
    expected = [frame.pixels() for frame in decode_video(path)]
    encoded = path.read_bytes()
    for offset in (len(encoded) // 188 // 9 * 188, len(encoded) // 188 // 3 * 188, len(encoded) // 3 + 1):
        (tmp_path / "part.ts").write_bytes(encoded[offset:])
        frames = list(decode_video(tmp_path / "part.ts"))
        assert 35 < len(frames) < 65
        assert [frame.time_s for frame in frames] == pytest.approx(np.arange(len(frames)) / 25)
        assert np.array_equal([frame.pixels() for frame in frames], expected[-len(frames) :])
