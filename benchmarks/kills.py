"""Kill each long command at seeded random moments, fill its disk, and check that it continues to the same result.

Small networks on generated frames, saving five times a second so that kills also land inside saves. A full disk is
a cap on the size of a file, which fails writes in the same way.
"""

import argparse
import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from mucosa.data.io.video_writer import write_video
from mucosa.data.synthetic import CENTRE_TINTS, SyntheticDataGenerator
from mucosa.utils.hashing import compute_digest

# Says when the imports are over, so that the random moment falls within the work.
PROGRAM = """
import mucosa.cli, mucosa.training.loop, mucosa.training.trainer, mucosa.exporting.distillation
mucosa.training.loop.CHECKPOINT_INTERVAL_S = 0.2
print(flush=True)
mucosa.cli.main()
"""
RESULT_FILES = (
    "encoder.safetensors",
    "weights.safetensors",
    "cases.csv",
    "model.onnx",
    "predictions.csv",
    "frames.csv",
    "events.csv",
)


def start_command(arguments, output_directory, file_bytes=resource.RLIM_INFINITY):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_bytes, file_bytes))

    command = [sys.executable, "-c", PROGRAM, *map(str, arguments), "--out", output_directory]
    process = subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, preexec_fn=limit_file_size
    )
    process.stdout.readline()
    return process


def run_to_completion(arguments, output_directory):
    process, start_time = start_command(arguments, output_directory), time.monotonic()
    errors = process.communicate()[1]
    assert process.returncode == 0, errors
    digests = {
        file.relative_to(output_directory): compute_digest(file.read_bytes())
        for file in output_directory.rglob("*")
        if file.name in RESULT_FILES
    }
    assert digests and not list(output_directory.rglob(".partial*"))
    return digests, time.monotonic() - start_time


def main():
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--out", type=Path, required=True)
    output_directory, rng, generator = (
        options.parse_args().out,
        np.random.default_rng(0),
        SyntheticDataGenerator(side=64),
    )
    data = [generator.write_centre(output_directory / "data" / name, name, 60) for name in list(CENTRE_TINTS)[:3]]
    write_video(
        clip := output_directory / "clip.mp4",
        ((index / 25, item) for index, item in enumerate(generator.render_clip("Alder", [0, 1] * 10, 40))),
    )
    tiny_options = [
        f"--set={item}" for item in ("encoder=test_resnet", "pretrained=false", "size=64", "tuned=1", "batch=8")
    ]
    commands = {
        "pretrain": ["pretrain", *data, "--method=moco", *tiny_options, "--set=steps=200"],
        "train": [
            "train",
            *data,
            "--recipe=fast",
            *tiny_options,
            "--set=steps=100",
            "--set=augment=strong",
            "--set=width=32",
        ],
        "export": [
            "export",
            output_directory / "train",
            "--realtime",
            "--data",
            *data,
            *tiny_options,
            "--set=steps=200",
        ],
        "predict": ["predict", output_directory / "train", *data, clip],
    }
    for name, arguments in commands.items():
        expected, seconds = run_to_completion(arguments, output_directory / name)
        kill_count = 0
        for delay_s in rng.uniform(0.1, 0.3, 5) * seconds:
            process = start_command(arguments, output_directory / f"{name}-killed")
            time.sleep(delay_s)
            kill_count += process.poll() is None
            process.kill()
            process.communicate()
        process = start_command(arguments, output_directory / f"{name}-full", 200_000)
        errors = process.communicate()[1]
        is_identical = [
            run_to_completion(arguments, output_directory / f"{name}-{failure}")[0] == expected
            for failure in ("killed", "full")
        ]
        has_clear_error = process.returncode == 1 and "Traceback" not in errors
        print(
            f"{name}: same after {kill_count} kills: {is_identical[0]}; clear error on a full disk: "
            f"{has_clear_error}, and same after: "
            f"{is_identical[1]}",
            flush=True,
        )


if __name__ == "__main__":
    main()
