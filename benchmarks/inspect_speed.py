"""Time whole `mucosa inspect` commands on generated data at two sizes, with an empty cache and with a full one."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from mucosa.data.io.video_writer import write_video
from mucosa.data.synthetic import CENTRE_TINTS, SyntheticDataGenerator, apply_scope_mask, render_scene

FRAMES_PER_SCENE = 10
SIZE_RATIO = 10


def write_small_pairs(directory, frame_count):
    SyntheticDataGenerator(side=96).write_centre(directory, "Alder", frame_count)


def write_1080p_pairs(directory, frame_count):
    rng = np.random.default_rng(0)
    for name in ("images", "masks"):
        (directory / name).mkdir()
    for index in range(frame_count):
        image, mask = render_scene(rng, CENTRE_TINTS["Alder"], polyp_count=1, side=270)
        image = cv2.resize(apply_scope_mask(image)[..., ::-1], (1920, 1080))
        mask = cv2.resize(mask * 255, (1920, 1080), interpolation=cv2.INTER_NEAREST)
        cv2.imwrite(directory / f"images/{index:03}.jpg", image)
        cv2.imwrite(directory / f"masks/{index:03}.png", mask)


def write_video_table(directory, frame_count, video_count):
    rows = ["video,start_frame,end_frame,label"]
    for video_index in range(video_count):
        polyp_counts = [index % 2 for index in range(frame_count // video_count // FRAMES_PER_SCENE)]
        frames = SyntheticDataGenerator(seed=video_index, side=96).render_clip("Alder", polyp_counts, FRAMES_PER_SCENE)
        write_video(directory / f"v{video_index}.mp4", ((index / 25, image) for index, image in enumerate(frames)))
        for index, polyp_count in enumerate(polyp_counts):
            start, label = index * FRAMES_PER_SCENE, "polyp" if polyp_count else "normal"
            rows.append(f"v{video_index},{start},{start + FRAMES_PER_SCENE - 1},{label}")
    (directory / "labels.csv").write_text("\n".join(rows))


DATASETS = {  # the writer, and the smaller frame count
    "96-pixel pairs": (write_small_pairs, 250),
    "1080p pairs": (write_1080p_pairs, 12),
    "table of 1 video": (partial(write_video_table, video_count=1), 150),
    "table of 5 videos": (partial(write_video_table, video_count=5), 150),
}


def time_inspect(checkout, data_directory, cache_directory, bytecode_directory):
    """Return the wall time in seconds, with cached bytecode and default thread counts, as in an installation."""
    overrides = ("PYTHONDONTWRITEBYTECODE", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS")
    environment = {name: value for name, value in os.environ.items() if name not in overrides} | {
        "PYTHONPATH": str(checkout / "src"),
        "PYTHONPYCACHEPREFIX": str(bytecode_directory),
        "XDG_CACHE_HOME": str(cache_directory),
    }
    command = [sys.executable, "-P", "-m", "mucosa", "inspect", data_directory]
    start_time = time.perf_counter()
    process = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
    return time.perf_counter() - start_time


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=Path, help="another checkout, which is timed with an empty cache")
    baseline = parser.parse_args().baseline
    if baseline and not (baseline / "src/mucosa").is_dir():
        parser.error(f"--baseline {baseline} has no directory src/mucosa")
    checkout = Path(__file__).resolve().parents[1]
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        measure_seconds = partial(time_inspect, bytecode_directory=root / "bytecode")
        for name, (write_dataset, small_count) in DATASETS.items():
            for frame_count in (small_count, SIZE_RATIO * small_count):
                directory = root / name / str(frame_count)
                (data_directory := directory / "data").mkdir(parents=True)
                write_dataset(data_directory, frame_count)
                if frame_count == small_count:  # an untimed run compiles the modules that this kind of data needs
                    for source in filter(None, (checkout, baseline)):
                        measure_seconds(source, data_directory, directory / "warm_up_cache")
                cold_s, cached_s = (measure_seconds(checkout, data_directory, directory / "cache") for _ in range(2))
                line = f"{name}, {frame_count:,} frames: cold {cold_s:.2f} s, cached {cached_s:.2f} s"
                if baseline:
                    baseline_s = measure_seconds(baseline, data_directory, directory / "baseline_cache")
                    line += f", baseline {baseline_s:.2f} s ({baseline_s / cold_s:.1f} times cold)"
                print(line, flush=True)


if __name__ == "__main__":
    main()
