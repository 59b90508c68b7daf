"""Generated clips, and a model without weights whose scores a test controls."""

import csv

import cv2
import numpy as np
from scipy import special

from mucosa.artifacts.model_metadata import ModelMetadata, Preprocessing
from mucosa.data.io.video_writer import write_video
from mucosa.inference.predictor import Predictor
from mucosa.structures.findings import Classes

SIDE = 128


def make_frame(*lesions, scene=0, shift=0):
    """Return a texture moved left by `shift` pixels, with a blue disc of radius 10 for each (x, y, score)."""
    noise = np.random.default_rng(scene).uniform(40, 200, (16, 64)).astype(np.float32)
    texture = cv2.resize(noise, (4 * SIDE, SIDE), interpolation=cv2.INTER_CUBIC)[:, shift : shift + SIDE].clip(0, 255)
    blue = np.zeros((SIDE, SIDE), np.uint8)
    for x, y, score in lesions:
        cv2.circle(blue, (x, y), 10, round(255 * score), -1)
    return np.dstack([np.full_like(blue, 200), texture.astype(np.uint8), blue])


def write_clip(path, frames, fps=25):
    write_video(path, ((index / fps, frame) for index, frame in enumerate(frames)))
    return path


class BlueChannelBackend:
    """Takes the blue channel as the probability of a lesion. White, overexposed pixels have none."""

    batch_size, worker_count = 4, 1

    def __init__(self, output_type):
        self.output_type, self.frame_count = output_type, 0

    def __call__(self, images, members):
        self.frame_count += len(images)
        return [[self.predict_image(image)] for image in images]

    def predict_image(self, image):
        probabilities = (image[..., 2] / 255 * (image.min(axis=2) < 250)).clip(0.001, 0.999)
        if self.output_type == "logits":
            return {"logits": np.array([0, special.logit(probabilities.max())], np.float32)}
        # Flat regions keep the scores independent of compression and resampling at the edges.
        peak = cv2.dilate(cv2.medianBlur(probabilities.astype(np.float32), 5), np.ones((5, 5)))
        logits = special.logit(np.where((probabilities > peak / 2) & (peak > 0.15), peak, 0.001))
        return {"map": cv2.resize(logits, (256, 256), interpolation=cv2.INTER_NEAREST)[None]}


def make_predictor(task="localise"):
    output_type = "map" if task == "localise" else "logits"
    classes = Classes(("lesion",)) if task == "localise" else Classes(("clear", "ulcer"), ("clear",))
    metadata = ModelMetadata(
        task=task,
        output_type=output_type,
        classes=classes,
        labels={name: name for name in classes.names},
        members=("all",),
        folds="none",
        centres=(),
        preprocessing=Preprocessing(size=SIDE, crop_to_view=False, remove_insets=False),
        vote=0.5,
        iou=0.55,
        recipe={},
        architecture="blue-channel",
        seed=0,
        versions={},
    )
    return Predictor(metadata, BlueChannelBackend(output_type))


def read_rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))
