"""Other ways to fuse five members' masks, scored on a part of PolypGen, which the run must not have seen."""

from itertools import batched
from pathlib import Path

import cv2
import numpy as np
from experiments import parser

import mucosa
from mucosa.data.ground_truth import load_ground_truth, make_training_mask
from mucosa.data.io.images import read_image
from mucosa.data.label_options import LabelOptions
from mucosa.data.loader import load_dataset
from mucosa.data.preprocessing import CropTransform, preprocess_image
from mucosa.inference.postprocessing import postprocess_outputs
from mucosa.structures.images import resize_image

SECOND_VIEW_SIZE, MASK_SIZE = 280, 196


def reflect(array):
    """Reflect in the anti-diagonal. The operation is its own inverse."""
    return np.ascontiguousarray(array[::-1, ::-1].swapaxes(0, 1))


def predict_logits(model, data, every):
    """Each member's logits on the usual view and on a smaller, reflected one, and the true masks."""
    frames = load_dataset([data], LabelOptions.from_arguments(None, None, None, None)).validate_and_select_labelled()
    members = range(len(model.metadata.members))
    usual, other, truths = [], [], []
    for batch in batched(frames.frames[::every], 4):
        views = [preprocess_image(read_image(frame.path), model.metadata.preprocessing) for frame in batch]
        for frame, (_, transform) in zip(batch, views, strict=True):
            truths.append(
                transform.apply_to_mask(make_training_mask(load_ground_truth(frame, frames.class_ids), frame.size))
            )
        usual += [[raw["map"][0] for raw in raws] for raws in model.backend([image for image, _ in views], members)]
        small = [reflect(resize_image(image, SECOND_VIEW_SIZE, SECOND_VIEW_SIZE)) for image, _ in views]
        other += [[reflect(raw["map"][0]) for raw in raws] for raws in model.backend(small, members)]
    return {"usual": np.array(usual, np.float16), "other": np.array(other, np.float16), "truths": np.array(truths)}


def apply_rules(usual, other, calibration):
    """Each rule's mask for one frame. The first is Mucosa's."""
    transform = CropTransform((MASK_SIZE, MASK_SIZE), (0, 0, MASK_SIZE, MASK_SIZE), usual.shape[1:])
    other = np.array([cv2.resize(logits, usual.shape[1:]) for logits in other])

    def to_mask(logits):
        return postprocess_outputs({"map": logits[None]}, transform, "map").to_findings(calibration, 0.5).mask > 0

    masks = [to_mask(logits) for logits in usual]
    votes = np.sum(masks, axis=0)
    _, components = cv2.connectedComponents((votes >= 2).astype(np.uint8))
    return {
        "3 of 5": votes >= 3,
        "2 of 5": votes >= 2,
        "3 for a region, 2 for its outline": np.isin(components, components[votes >= 3]),
        "mean logit": to_mask(usual.mean(axis=0)),
        "mean logit, lower threshold": to_mask(usual.mean(axis=0) + 1),
        "two members on the other view": np.sum([*masks[:3], *map(to_mask, other[3:])], axis=0) >= 3,
        "mean logit of both views": to_mask((usual + other).mean(axis=0) / 2),
    } | {f"member {index + 1}": mask for index, mask in enumerate(masks)}


def main():
    arguments = parser(__doc__)
    arguments.add_argument("run", type=Path)
    arguments.add_argument("--every", type=int, default=4)
    options = arguments.parse_args()
    model = mucosa.load(options.run)
    options.out.mkdir(parents=True, exist_ok=True)
    if not (file := options.out / f"logits-{options.every}.npz").is_file():
        np.savez(file, **predict_logits(model, options.data / "PolypGen", options.every))
    stored, dice = np.load(file), {}
    for usual, other, truth in zip(stored["usual"], stored["other"], stored["truths"], strict=True):
        truth = cv2.resize(truth, (MASK_SIZE, MASK_SIZE), interpolation=cv2.INTER_NEAREST) > 0
        if truth.any():
            masks = apply_rules(usual.astype(np.float32), other.astype(np.float32), model.metadata.calibration)
            for name, mask in masks.items():
                dice.setdefault(name, []).append(2 * np.sum(mask & truth) / (mask.sum() + truth.sum()))
    for name, values in dice.items():
        gain = np.subtract(values, dice["3 of 5"])
        error = gain.std() / np.sqrt(len(gain))
        print(f"{name:36} Dice {np.mean(values):.3f} on {len(gain)} lesion frames, {gain.mean():+.3f} ± {error:.3f}")


if __name__ == "__main__":
    main()
