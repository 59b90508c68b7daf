"""What the experiment scripts share: their options, timing a command, and running many jobs side by side."""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from mucosa.recipes.loader import parse_settings


def parser(description):
    argument_parser = argparse.ArgumentParser(description=description)
    argument_parser.add_argument("data", type=Path, help="the directory that holds the public data sets")
    argument_parser.add_argument(
        "--out", type=Path, required=True, help="the same command continues in the same directory"
    )
    argument_parser.add_argument("--jobs", type=int, default=1, help="experiments at a time; a large GPU takes a dozen")
    argument_parser.add_argument("--encoder", help="in place of the recipe's")
    argument_parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    return argument_parser


def read_settings(text):
    return parse_settings(text.split() if isinstance(text, str) else text)


def whole_command(*arguments):
    """The seconds and peak megabytes of `mucosa ...` in a process of its own."""
    with tempfile.TemporaryFile("w+") as log:
        start_time = time.perf_counter()
        process = subprocess.Popen([sys.executable, "-m", "mucosa", *map(str, arguments)], stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        log.seek(0)
        assert status == 0, log.read()
    return time.perf_counter() - start_time, usage.ru_maxrss / 1024


def _limit_to_one_core():
    import torch

    import mucosa.utils.concurrency

    torch.set_num_threads(1)
    mucosa.utils.concurrency.get_cpu_count = lambda: 1


def map_in_processes(function, tasks, process_count):
    """Yield `function(*task)` for each task, in order."""
    if process_count == 1:
        yield from (function(*task) for task in tasks)
        return
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
    with ProcessPoolExecutor(process_count, multiprocessing.get_context("spawn"), _limit_to_one_core) as pool:
        yield from pool.map(function, *zip(*tasks, strict=True))
