"""Small generated data sets, and settings for networks that train in seconds."""

import numpy as np
import PIL.Image

from mucosa.data.label_options import LabelOptions
from mucosa.data.loader import load_dataset
from mucosa.data.synthetic import CENTRE_TINTS, render_scene

TINY_SETTINGS = {"encoder": "test_resnet", "pretrained": False, "size": 64, "width": 32, "precision": "fp32"}
CONVERGING_SETTINGS = TINY_SETTINGS | {
    "tuned": 1,
    "taps": [0.25, 0.5],
    "steps": 120,
    "batch": 8,
    "lr": 4e-3,
    "augment": "turn",
}
SMOKE_SETTINGS = TINY_SETTINGS | {"encoder": "test_vit", "steps": 4, "batch": 4}
TUNED_SMOKE_SETTINGS = SMOKE_SETTINGS | {"steps": 6, "batch": 8, "tuned": 0.5, "final_fraction": 0.34}
PRETRAIN_SMOKE_SETTINGS = {
    key: value for key, value in TUNED_SMOKE_SETTINGS.items() if key not in ("width", "final_fraction")
}
PRETRAIN_SMOKE_SETTINGS |= {"hidden": 32, "output": 16}


def make_image(seed, polyps=1, side=64):
    return render_scene(np.random.default_rng(seed), CENTRE_TINTS["Alder"], polyps, side)[0]


def save_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, PIL.Image.Image) else PIL.Image.fromarray(pixels)).save(path, **options)
    return path


def write_images(directory, *names, first=0):
    return [save_image(directory / name, make_image(seed)) for seed, name in enumerate(names, first)]


def make_square_mask(value=255, side=64):
    """A mask whose lesion is the box (20, 10, 40, 30)."""
    mask = np.zeros((side, side), np.uint8)
    mask[10:30, 20:40] = value
    return mask


def make_class_dataset(directory, count, first=0):
    """Write the class directories `clear` and `polyp`."""
    for seed in range(first, first + count):
        save_image(directory / ("polyp" if seed % 2 else "clear") / f"{seed:04}.png", make_image(seed, 2 * (seed % 2)))
    return directory


def load_all_frames(*paths, normal=None, groups=None, label_map=None, layout=None, **options):
    return load_dataset(
        paths, LabelOptions.from_arguments(normal, groups, label_map, layout, **options), include_unlabelled=True
    )


def get_labels(data):
    return {frame.id: frame.label for frame in data.frames}


def get_problems_by_kind(data):
    return {problem.kind: problem for problem in data.problems}


def load_run_weights(run):
    """Return the state dict of each member of a run, or of a pretraining run's encoder."""
    from safetensors.torch import load_file

    files = sorted([*run.glob("members/*/weights.safetensors"), *run.glob("encoder.safetensors")])
    assert files
    return [load_file(file) for file in files]
