"""From a frame to the pixels that a network sees, and the way back."""

from __future__ import annotations

from dataclasses import dataclass

import cv2
import numpy as np

from mucosa.artifacts.model_metadata import Preprocessing
from mucosa.data.field_of_view import crop_field_of_view
from mucosa.structures.boxes import BoxXYXY
from mucosa.structures.findings import Image, Mask
from mucosa.structures.images import resize_image


@dataclass(frozen=True, slots=True)
class CropTransform:
    """The part of a frame that a network saw."""

    frame_size: tuple[int, int]
    box: BoxXYXY
    input_size: tuple[int, int]

    def apply_to_mask(self, mask: Mask) -> Mask:
        """A frame's mask, lined up with the network's input."""
        x0, y0, x1, y1 = self.box
        return np.asarray(
            cv2.resize(mask[y0:y1, x0:x1], self.input_size[::-1], interpolation=cv2.INTER_NEAREST_EXACT), np.uint8
        )


def preprocess_image(image: Image, settings: Preprocessing) -> tuple[Image, CropTransform]:
    view, box = crop_field_of_view(image, crop=settings.crop_to_view, remove_insets=settings.remove_insets)
    rows = columns = settings.size
    if settings.max_size:
        scale = min(settings.size / min(view.shape[:2]), settings.max_size / max(view.shape[:2]))
        rows, columns = (max(1, round(side * scale)) for side in view.shape[:2])
    return resize_image(view, columns, rows), CropTransform((image.shape[0], image.shape[1]), box, (rows, columns))
