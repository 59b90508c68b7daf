"""Every comparison with a peer, one after another. It takes about an hour, on a machine that does nothing else."""

import argparse
import subprocess
import sys
from pathlib import Path

if __name__ == "__main__":
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("data", type=Path, help="the directory that holds the public data sets")
    arguments.add_argument("runs", type=Path, nargs="+", help="five-member runs that localise, whose speed to measure")
    arguments.add_argument("--out", type=Path, required=True, help="a new directory")
    options = arguments.parse_args()
    for script, *script_arguments in (
        ["scoring_speed.py"],
        ["prediction_speed.py", options.data / "Kvasir-SEG/images", *options.runs],
        ["pretraining_speed.py", options.data],
        ["training_speed.py", options.data, "--out", options.out],
    ):
        print(f"\n{script}", flush=True)
        subprocess.run([sys.executable, Path(__file__).with_name(script), *script_arguments], check=True)
