"""Measure the checks on data: copies found, sequences inferred, interval coverage, and the time that they take."""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from itertools import permutations
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
from scipy.special import expit

from mucosa.data.dct_hash import make_thumbnail
from mucosa.data.io.images import read_image
from mucosa.data.perceptual_hash import (
    compute_perceptual_hashes,
    find_duplicates,
    label_duplicates,
    reduce_frame,
    stack_hashes,
)
from mucosa.data.sequences import compute_appearances, infer_sequences
from mucosa.metrics.bootstrap import estimate_intervals
from mucosa.metrics.classification import build_auroc
from mucosa.metrics.weighted import weighted_mean
from mucosa.utils.io import write_csv
from mucosa.utils.text import natural_sort_key

# The keypoint constants were chosen on these, which therefore serve only as unrelated references.
TUNING_SETS = {
    "Kvasir-SEG": "Kvasir-SEG/images/*",
    "CrohnIPI": "CrohnIPI/imgs/*",
    "PolypGen C1, C3, C4": "PolypGen/data_C[134]/images*/*",
}
HELD_OUT_SETS = {
    "CVC-ClinicDB": "CVC-ClinicDB/Original/*",
    "CVC-ColonDB": "CVC-ColonDB/images/*",
    "PolypGen C2, C5": "PolypGen/data_C[25]/images*/*",
    "SEE-AI": "SEE-AI-unlabelled/*",
}


def list_images(root, pattern):
    return sorted(root.glob(pattern), key=natural_sort_key)


def hash_images(images):
    return list(compute_perceptual_hashes(map(reduce_frame, images)))


def crop(image, fractions):
    top, bottom, left, right = (np.repeat(image.shape[:2], 2) * fractions).astype(int)
    return image[top : len(image) - bottom, left : image.shape[1] - right]


def crop_randomly(image, rng):
    return crop(image, rng.uniform(0, 0.2, 4))


def rotate(image, rng):
    return np.asarray(PIL.Image.fromarray(image).rotate(rng.uniform(0, 360), PIL.Image.BILINEAR, rng.random() < 0.5))


def letterbox(image, rng):
    """Pad to an aspect ratio from 3:4 to 16:9, with black, grey or white."""
    (height, width), aspect_ratio = image.shape[:2], rng.choice([3 / 4, 1, 16 / 9])
    rows, columns = (
        max(0, round(extra / 2)) for extra in (width / aspect_ratio - height, height * aspect_ratio - width)
    )
    return np.pad(image, ((rows, rows), (columns, columns), (0, 0)), constant_values=rng.choice([0, 114, 255]))


def reencode(image, rng):
    """Mirror half of the images, resize by 0.5 to 1.5 with any filter, and save as JPEG at quality 50 to 95."""
    image, scale = np.ascontiguousarray(image[:, :: rng.choice([-1, 1])]), rng.uniform(0.5, 1.5)
    resized = cv2.resize(image, None, fx=scale, fy=scale, interpolation=int(rng.integers(4)))
    return cv2.imdecode(cv2.imencode(".jpg", resized, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(50, 96))])[1], 1)


TRANSFORMS = {
    "stretched and turned": lambda image, rng: np.rot90(cv2.resize(image, (320, 320)), rng.integers(4)),
    "cropped by up to 20 % a side": crop_randomly,
    "cropped by 20 % on all sides": lambda image, rng: crop(image, 0.2),
    "cropped and resized back": lambda image, rng: cv2.resize(crop_randomly(image, rng), image.shape[1::-1]),
    "cropped and stretched square": lambda image, rng: cv2.resize(crop_randomly(image, rng), (320, 320)),
    "rotated": rotate,
    "letterboxed": letterbox,
    "cropped, rotated and letterboxed": lambda image, rng: letterbox(rotate(crop_randomly(image, rng), rng), rng),
}


def measure_copies(options):
    """Search for re-encoded copies of held-out frames among all frames, and for each set's frames in the others."""
    rng = np.random.default_rng(1)
    paths = {name: list_images(options.data, pattern) for name, pattern in (TUNING_SETS | HELD_OUT_SETS).items()}
    hashes = {name: hash_images(map(read_image, paths[name])) for name in paths}
    all_hashes = [entry for entries in hashes.values() for entry in entries]
    samples = [
        (paths[name][index], hashes[name][index])
        for name in HELD_OUT_SETS
        for index in rng.choice(len(paths[name]), options.copies, replace=False)
    ]
    original_rows = [all_hashes.index(perceptual_hash) for _, perceptual_hash in samples]
    for name, transform in TRANSFORMS.items():
        copies = hash_images(reencode(transform(read_image(path), rng), rng) for path, _ in samples)
        labels = label_duplicates(copies + all_hashes)
        is_grouped = labels[: len(copies)] == labels[len(copies) :][original_rows]
        is_seen = find_duplicates(copies, stack_hashes(all_hashes))
        print(f"{name}: of {len(copies)} copies, {is_seen.mean():.1%} seen and {is_grouped.mean():.1%} grouped")
    confused_count = sum(
        find_duplicates(hashes[first], stack_hashes(hashes[second])).sum() for first, second in permutations(hashes, 2)
    )
    print(f"{confused_count} of {len(all_hashes):,} frames are taken for copies of another set's")


def measure_sequences(options):
    """Count the inferred sequences in every n-th frame of each set, at each of up to ten offsets."""
    for name in ("CVC-ClinicDB", "CVC-ColonDB", "Kvasir-SEG"):
        paths = list_images(options.data, (TUNING_SETS | HELD_OUT_SETS)[name])
        appearances = compute_appearances(np.array([make_thumbnail(read_image(path)) for path in paths]))
        for stride in (1, 3, 5, 9, 12, 15, 20):
            samples = [appearances[offset::stride] for offset in range(min(stride, 10))]
            counts = [len(set(infer_sequences(sample, [""] * len(sample)))) for sample in samples]
            print(f"{name}, stride {stride}: {len(samples[0])} frames in {counts} sequences")


def measure_coverage(options):
    """Simulate patients with 3 to 30 frames each, whose frames share a difficulty."""
    rng = np.random.default_rng(1)

    def simulate_study(patient_count):
        patients = np.arange(patient_count).repeat(rng.integers(3, 31, patient_count))
        effects, has_lesion = rng.normal(size=patient_count)[patients], rng.random(len(patients)) < 0.4
        scores = (has_lesion - 0.5) * (2 + 0.8 * effects) + rng.normal(size=len(patients))
        dice = expit(1 + effects + 0.7 * rng.normal(size=len(patients)))
        metrics = {
            "accuracy": weighted_mean((scores > 0) == has_lesion),
            "auroc": build_auroc(has_lesion, scores),
            "dice": weighted_mean(dice),
        }
        return metrics, patients

    metrics, patients = simulate_study(200_000)
    true_values = {name: metric(np.ones((1, len(patients))))[0] for name, metric in metrics.items()}
    for patient_count in (15, 30, 100):
        studies = [estimate_intervals(*simulate_study(patient_count)) for _ in range(1000)]
        coverage = {
            name: float(np.mean([study[name]["low"] <= value <= study[name]["high"] for study in studies]))
            for name, value in true_values.items()
        }
        print(patient_count, "patients:", coverage)


def write_crops(options, directory):
    """Write random 96-pixel crops of CrohnIPI's frames, in file order, with a label table and a table of scores."""
    rng, count = np.random.default_rng(1), options.frames
    directory.mkdir(parents=True, exist_ok=True)
    sources = list_images(options.data, TUNING_SETS["CrohnIPI"])
    for source, numbers in zip(sources, np.array_split(np.arange(count), len(sources)), strict=True):
        image = cv2.imread(source)
        for number, (y, x) in zip(numbers, rng.integers(40, 184, (len(numbers), 2)), strict=True):
            cv2.imwrite(directory / f"{number}.jpg", image[y : y + 96, x : x + 96])
    has_lesion = rng.random(count) < 0.3
    scores = expit(3 * has_lesion - 1.5 + rng.normal(size=count))
    write_csv(options.out / "scores.csv", ["file", "score"], enumerate(scores.tolist()))
    rows = ((number, "L" if has_lesion[number] else "N", f"C{5 * number // count}") for number in range(count))
    write_csv(directory / "labels.csv", ["file", "label", "centre"], rows)


def measure_scale(options):
    """Time `inspect` with an empty cache, then `inspect` and `evaluate` with the cache that it filled."""
    directory = options.out / "frames"
    if not (directory / "labels.csv").is_file():
        write_crops(options, directory)
    commands = {
        "inspect": ["inspect", directory],
        "inspect again": ["inspect", directory],
        "evaluate": ["evaluate", options.out / "scores.csv", directory],
    }
    with tempfile.TemporaryDirectory() as cache_directory:
        for name, arguments in commands.items():
            start_time, output_directory = time.perf_counter(), options.out / arguments[0]
            subprocess.run(
                [sys.executable, "-m", "mucosa", *arguments, "--normal", "N", "--out", output_directory],
                env=os.environ | {"XDG_CACHE_HOME": cache_directory},
                check=True,
                capture_output=True,
            )
            gigabytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
            print(
                f"{name}: {time.perf_counter() - start_time:.0f} s, at most {gigabytes:.2f} GB, a page of "
                f"{(output_directory / 'report.html').stat().st_size / 1e6:.1f} MB"
            )


def main():
    checks = {
        "copies": measure_copies,
        "sequences": measure_sequences,
        "coverage": measure_coverage,
        "scale": measure_scale,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory that contains the public data sets")
    parser.add_argument("checks", nargs="+", choices=checks)
    parser.add_argument("--out", type=Path, default=Path("scale"))
    parser.add_argument("--frames", type=int, default=100_000, help="for `scale`")
    parser.add_argument("--copies", type=int, default=100, help="for `copies`: frames from each held-out set")
    options = parser.parse_args()
    cv2.setNumThreads(1)
    for name in options.checks:
        checks[name](options)


if __name__ == "__main__":
    main()
