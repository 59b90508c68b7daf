import os
import shutil
import sqlite3
import stat
import time
from contextlib import closing

import numpy as np
import pytest
from factories import get_problems_by_kind, load_all_frames, make_image, make_square_mask, save_image

from mucosa.data import measurement, measurement_cache
from mucosa.data.io.video_writer import write_video
from mucosa.data.label_options import LabelOptions
from mucosa.data.loader import load_dataset
from mucosa.data.perceptual_hash import compute_perceptual_hash, split_hashes, stack_hashes
from mucosa.utils.disk_cache import DiskCache, get_cache_directory


def write_pair(directory, name, image, mask):
    save_image(directory / f"images/{name}.png", np.ascontiguousarray(image))
    save_image(directory / f"masks/{name}.png", np.ascontiguousarray(mask))


def wait_for_clock_tick():
    time.sleep(0.06)


@pytest.fixture(autouse=True)
def cache_file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/mucosa/measurements.sqlite"


@pytest.fixture
def directory(tmp_path):
    for seed in range(4):
        write_pair(tmp_path / "frames", seed, make_image(seed), make_square_mask())
    wait_for_clock_tick()
    return tmp_path / "frames"


@pytest.fixture
def measured_names(monkeypatch):
    """The name of every frame that is decoded."""
    names = []

    def measure_frames(frames, options):
        names.extend(frame.path.name for frame in frames)
        return measurement.measure_frames(frames, options)

    monkeypatch.setattr(measurement_cache, "measure_frames", measure_frames)
    return names


def test_load_dataset_decodes_unchanged_frames_once(directory, measured_names, cache_file):
    files = sorted(directory.rglob("*"))
    assert load_all_frames(directory) == load_all_frames(directory)
    load_dataset([directory], LabelOptions.from_arguments(None, None, None, None))
    assert len(measured_names) == 4
    assert sorted(directory.rglob("*")) == files
    assert [stat.S_IMODE(path.stat().st_mode) for path in (cache_file.parent, cache_file)] == [0o700, 0o600]


@pytest.mark.parametrize("name", ["images/2.bmp", "masks/2.bmp"])
def test_load_dataset_notices_a_change_that_keeps_size_and_modification_time(name, directory, measured_names):
    path = directory / name
    path.with_suffix(".png").unlink()
    pixels = make_image(2) if name.startswith("images") else make_square_mask()
    status = save_image(path, pixels).stat()
    wait_for_clock_tick()
    before = load_all_frames(directory)
    save_image(path, pixels[::-1].copy())
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    wait_for_clock_tick()
    assert load_all_frames(directory).compute_identity() != before.compute_identity()
    assert len(measured_names) == 5


def test_load_dataset_does_not_cache_a_file_written_within_this_clock_tick(directory, measured_names, monkeypatch):
    monkeypatch.setattr(time, "time_ns", lambda: (directory / "images/0.png").stat().st_ctime_ns + 1)
    assert load_all_frames(directory) == load_all_frames(directory)
    assert len(measured_names) == 8


def test_load_dataset_measures_again_with_other_code_or_options(directory, measured_names, monkeypatch):
    load_dataset([directory], LabelOptions.from_arguments(None, None, None, None))
    load_all_frames(directory)  # also detects insets
    monkeypatch.setattr(measurement_cache, "compute_code_version", lambda: "next version")
    load_all_frames(directory)
    assert len(measured_names) == 12


@pytest.mark.parametrize("damage", ["overwritten", "truncated", "altered", "not a directory"])
def test_load_dataset_ignores_a_damaged_cache(damage, directory, cache_file, measured_names):
    expected = load_all_frames(directory)
    if damage == "overwritten":
        cache_file.write_bytes(b"not a database" * 100)
    elif damage == "truncated":
        os.truncate(cache_file, 5000)
    elif damage == "altered":
        cache_file.write_bytes(cache_file.read_bytes().replace(b"[64, 64]", b"[64, 65]"))
    else:
        shutil.rmtree(cache_file.parent)
        cache_file.parent.touch()
    assert load_all_frames(directory) == load_all_frames(directory) == expected
    measured_names.clear()
    load_all_frames(directory)
    assert len(measured_names) == (4 if damage == "not a directory" else 0)


def test_disk_cache_keeps_the_latest_entries():
    with closing(DiskCache("test", max_entry_count=3)) as cache:
        for index in range(5):
            cache.put(bytes([index]), b"value")
    with closing(DiskCache("test", max_entry_count=3)) as cache:
        assert [cache.get(bytes([index])) for index in range(5)] == [None] * 2 + [b"value"] * 3
    with closing(sqlite3.connect(get_cache_directory() / "test.sqlite")) as connection:
        assert connection.execute("SELECT COUNT(*) FROM entries").fetchone() == (3,)


def test_load_dataset_searches_for_copies_again_only_if_a_frame_changed(directory, monkeypatch):
    expected = load_all_frames(directory)
    with monkeypatch.context() as patch:
        patch.setattr(measurement_cache, "label_duplicates", None)
        assert load_all_frames(directory).frames == expected.frames
    save_image(directory / "images/3.png", make_image(0))
    frames = load_all_frames(directory).frames
    assert frames[0].group == frames[3].group != frames[1].group


def test_load_dataset_gives_the_same_result_in_worker_processes(directory, cache_file, monkeypatch):
    (directory / "images/1.png").write_bytes(b"damaged")
    write_video(directory.parent / "clips/clip.mp4", ((seed / 25, make_image(seed)) for seed in range(5, 8)))
    expected = load_all_frames(directory, directory.parent / "clips")
    assert [frame.index for frame in expected.frames] == [None] * 3 + [0, 1, 2]
    cache_file.unlink()
    monkeypatch.setattr(measurement, "_MIN_MULTIPROCESS_FRAME_COUNT", 1)
    monkeypatch.setattr(measurement, "_PROCESS_CHUNK_SIZE", 1)
    monkeypatch.setattr(measurement, "get_max_workers", lambda: 2)
    actual = load_all_frames(directory, directory.parent / "clips")
    assert actual.frames == expected.frames and set(actual.problems) == set(expected.problems)
    assert "unreadable_file" in get_problems_by_kind(actual)


def test_load_dataset_reports_copies_whose_masks_contradict_each_other(directory):
    mask = make_square_mask()
    write_pair(directory, "10_redrawn", make_image(0), np.roll(mask, 1, axis=0))
    write_pair(directory, "11_rotated", np.rot90(make_image(1)), np.rot90(mask))
    write_pair(directory, "12_empty", make_image(2), np.zeros_like(mask))
    write_pair(directory, "13_image_flipped", make_image(3)[::-1], mask)
    assert get_problems_by_kind(load_all_frames(directory))["conflicting_masks"].files == (
        "images/12_empty.png = images/2.png",
        "images/13_image_flipped.png = images/3.png",
    )


def test_load_dataset_detects_keypoints_of_a_single_video_only_for_training(tmp_path):
    (tmp_path / "data").mkdir()
    for index in range(4):
        save_image(tmp_path / f"data/{index}.png", make_image(index % 3))
    rows = [f"{index}.png,v,{label}" for index, label in enumerate(["polyp", "normal", "polyp", "normal"])]
    (tmp_path / "data/labels.csv").write_text("\n".join(["image,video,label", *rows]))
    wait_for_clock_tick()
    inspected = load_all_frames(tmp_path / "data")
    trained = load_dataset([tmp_path / "data"], LabelOptions())
    assert not split_hashes(stack_hashes(frame.perceptual_hash for frame in inspected.frames))[1].any()
    expected_hashes = [compute_perceptual_hash(make_image(index % 3)) for index in range(4)]
    assert [frame.perceptual_hash for frame in trained.frames] == expected_hashes
    assert split_hashes(stack_hashes(expected_hashes))[1].any()
    assert inspected.problems == trained.problems
    assert {"repeated_frames", "conflicting_labels"} <= {problem.kind for problem in inspected.problems}
