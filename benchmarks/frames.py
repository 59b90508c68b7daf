"""CPU time of reading and analysing one frame, and the fraction of lesion pixels that pages blank.

Usage: python benchmarks/frames.py DATA..., where each DATA has images and masks.
"""

import sys
import time
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np

from mucosa.data.field_of_view import detect_screen_layout
from mucosa.data.io.images import read_image
from mucosa.data.io.masks import read_mask
from mucosa.data.label_options import LabelOptions
from mucosa.data.loader import load_dataset
from mucosa.reports.visualization import blank_outside_view


def measure_dataset(path: Path) -> None:
    times_ms, blanked_fractions = defaultdict(list), []

    def time_call(function, *arguments):
        start_s = time.process_time()
        result = function(*arguments)
        times_ms[function.__name__].append(1000 * (time.process_time() - start_s))
        return result

    for frame in load_dataset([path], LabelOptions()).frames:
        image = time_call(read_image, frame.path)
        lesion = time_call(read_mask, frame.annotation.mask)[0] > 0
        time_call(detect_screen_layout, image)
        visible = time_call(blank_outside_view, image, np.ones_like(image))[..., 0]
        if lesion.any():
            blanked_fractions.append(1 - visible[lesion].mean())
    timings = ", ".join(f"{name} {np.mean(values):.2f} ms" for name, values in times_ms.items())
    print(f"{path.name}: {timings}; {np.mean(blanked_fractions):.2%} of lesion pixels blanked")


if __name__ == "__main__":
    cv2.setNumThreads(1)
    for argument in sys.argv[1:]:
        measure_dataset(Path(argument))
