"""Measure each command's time and peak memory at a usual number of frames, and at ten times that.

Frames are generated and the network is tiny, so that what grows is Mucosa's own work, which a real network would hide.
"""

import argparse
import os
from pathlib import Path

from experiments import whole_command

from mucosa.data.synthetic import CENTRE_TINTS, SyntheticDataGenerator

SETTINGS = ("encoder=test_resnet", "pretrained=false", "size=64", "tuned=1", "epochs=1")


def build_commands(frame_count, directory):
    generator = SyntheticDataGenerator(side=96)
    *train, test = (generator.write_centre(directory / "data" / name, name, frame_count // 3) for name in CENTRE_TINTS)
    settings = [f"--set={setting}" for setting in SETTINGS]
    return {
        "inspect": ["inspect", *train],
        "inspect again": ["inspect", *train],
        "pretrain": ["pretrain", *train, *settings],
        "train": ["train", *train, *settings, "--set=width=32"],
        "evaluate": ["evaluate", directory / "train", test],
        "predict": ["predict", directory / "train", test],
        "export --realtime": ["export", directory / "train", "--realtime", "--data", test, *settings],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=1500, help="to train on; a third as many are predicted")
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    os.environ["XDG_CACHE_HOME"] = str(options.out.resolve() / "cache")
    for frame_count in (options.frames, 10 * options.frames):
        directory = options.out / str(frame_count)
        for name, arguments in build_commands(frame_count, directory).items():
            seconds, megabytes = whole_command(*arguments, "--out", directory / arguments[0])
            print(f"{frame_count:,} frames, {name}: {seconds:.1f} s, {megabytes:.0f} MB", flush=True)
        seconds, _ = whole_command("compare", directory / "train", directory / "train")
        print(f"{frame_count:,} frames, compare: {seconds:.1f} s")


if __name__ == "__main__":
    main()
