import time
from fractions import Fraction

import av
import pytest
from factories import get_labels, make_image
from layout_factories import BOX, get_boxes, load_tree, make_images, write_tree

from mucosa.data import frame_times
from mucosa.data.ground_truth import get_track_ids


def write_clip(path, pixel_aspect=1):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=10, width=64, height=64)
        stream.codec_context.sample_aspect_ratio = Fraction(pixel_aspect)
        for seed in range(5):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(make_image(seed), format="rgb24")))
        container.mux(stream.encode())


def make_track_xml(stop_frame=4):
    boxes = "".join(
        f'<box frame="{frame}" outside="{outside}" xtl="{x}" ytl="10" xbr="{x + 20}" ybr="30"/>'
        for frame, outside, x in [(0, 0, 20), (2, 0, 30), (3, 1, 30)]
    )
    size = "<original_size><width>64</width><height>64</height></original_size>"
    metadata = f"<meta><task><stop_frame>{stop_frame}</stop_frame>{size}</task></meta>"
    return f'<annotations>{metadata}<track id="7" label="polyp">{boxes}</track></annotations>'


def test_load_dataset_leaves_unlisted_frames_unknown_unless_fully_read(tmp_path):
    write_clip(tmp_path / "v.mp4")
    data = load_tree(write_tree(tmp_path, {"t.csv": "video,start_frame,end_frame,label,patient\nv,1,2,polyp,P"}))
    assert list(get_labels(data).values()) == [None, "polyp", "polyp", None, None]
    assert (data.frames[3].id, data.frames[3].time_s, data.frames[3].patient) == ("v.mp4#3", pytest.approx(0.3), "P")
    write_tree(tmp_path, {"t.csv": "video,start_frame,end_frame,label,fully_read\nv.mp4,1,2,polyp,yes"})
    assert list(get_labels(load_tree(tmp_path, normal="N")).values()) == ["N", "polyp", "polyp", "N", "N"]


def test_load_dataset_reads_a_directory_as_a_video_in_natural_order(tmp_path):
    files = make_images("v/9.png", "v/10.png", "v/11.png") | {"t.csv": "video,start_frame,end_frame,label\nv,0,0,polyp"}
    assert get_labels(load_tree(write_tree(tmp_path, files))) == {
        "v/9.png": "polyp",
        "v/10.png": None,
        "v/11.png": None,
    }


@pytest.mark.parametrize("has_images", [False, True])
def test_load_dataset_interpolates_cvat_tracks_within_the_annotated_range(tmp_path, has_images):
    if has_images:
        write_tree(tmp_path, make_images(*(f"images/frame_{number:06}.PNG" for number in range(5))))
    else:
        write_clip(tmp_path / "v.mp4")
    data = load_tree(write_tree(tmp_path, {"annotations.xml": make_track_xml(stop_frame=3)}))
    assert list(get_boxes(data).values()) == [[BOX], [[25, 10, 45, 30]], [[30, 10, 50, 30]], []]
    assert (get_track_ids(data.frames[1], data.class_ids), data.frames[4].labelled) == (["7"], False)


@pytest.mark.parametrize(
    "files",
    [
        {"v_boxes.json": {"frames": [[{"bbox": BOX}]]}},
        {"v_boxes.json": {"width": 64, "height": 64, "frames": [[{"bbox": BOX}]]}},
        {"v_boxes.json": {"width": 128, "height": 64, "frames": [[{"bbox": [40, 10, 80, 30]}]]}},
        {"v_boxes.json": {"frames": [[{"bbox": [40, 10, 80, 30]}]]}},
        {"annotations.xml": make_track_xml()},
        {"t.csv": "video,frame,xmin,ymin,xmax,ymax\nv.mp4,0,20,10,40,30"},
    ],
)
def test_load_dataset_stretches_boxes_with_non_square_pixels(tmp_path, files):
    write_clip(tmp_path / "v.mp4", pixel_aspect=2)
    data = load_tree(write_tree(tmp_path, files))
    assert (data.frames[0].size, get_boxes(data)["v.mp4#0"]) == ((64, 128), [[40, 10, 80, 30]])


def test_load_frame_times_decodes_a_video_again_only_if_it_changed(tmp_path, monkeypatch):
    write_clip(video := tmp_path / "v.mp4")
    time.sleep(0.06)  # a file is cached once a tick of the file system's clock has passed
    expected = frame_times.load_frame_times(video)
    monkeypatch.setattr(frame_times, "decode_video", lambda path: [])
    assert frame_times.load_frame_times(video) == expected == pytest.approx([0, 0.1, 0.2, 0.3, 0.4])
    write_clip(video)
    assert frame_times.load_frame_times(video) == []
