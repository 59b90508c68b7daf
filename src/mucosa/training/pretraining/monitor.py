"""A few labelled frames that measure the encoder during pretraining."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from mucosa.artifacts.model_metadata import Preprocessing
from mucosa.data.dataset import LESION, NORMAL, Frame, FrameSet
from mucosa.data.ground_truth import load_ground_truth, make_training_mask
from mucosa.data.io.frames import map_images
from mucosa.data.preprocessing import preprocess_image
from mucosa.errors import InputError
from mucosa.metrics.embeddings import compute_effective_rank, compute_knn_accuracy, edcp, normalize_rows, project_to_2d
from mucosa.structures.findings import Image, Mask
from mucosa.utils.hashing import compute_digest

MAX_FRAMES = 200
_MIN_FRAMES_PER_CLASS = 10
_BATCH_SIZE = 8


class _Selection(NamedTuple):
    frame_index: int
    label: str
    is_in_m: bool


@dataclass(frozen=True)
class Monitor:
    """The sets M and N of Xing and Mouchère (2022).

    In a set with masks or boxes, a frame's embedding is the mean feature of its lesions, or of everything else.
    """

    frames: Sequence[Frame]
    labels: NDArray[np.str_]
    is_in_m: NDArray[np.bool_]
    images: Sequence[Image]
    pooling_masks: Sequence[Mask]  # 1 where features are averaged

    @classmethod
    def sample(cls, data: FrameSet, preprocessing: Preprocessing, seed: int) -> Monitor:
        data = data.to_binary() if data.classes.normal else data
        selections = sorted(_select_balanced(data, np.random.default_rng(seed)))
        frames = [data.frames[selection.frame_index] for selection in selections]
        labels = {frame.id: selection.label for frame, selection in zip(frames, selections, strict=True)}

        def preprocess(frame: Frame, image: Image) -> tuple[Image, Mask]:
            pixels, transform = preprocess_image(image, preprocessing)
            if frame.annotation is None:
                return pixels, np.ones(pixels.shape[:2], np.uint8)
            mask = make_training_mask(load_ground_truth(frame, data.class_ids), frame.size)
            is_lesion = transform.apply_to_mask(mask) > 0
            return pixels, (is_lesion if labels[frame.id] == LESION else ~is_lesion).view(np.uint8)

        images, pooling_masks = zip(*map_images(preprocess, frames), strict=True)
        is_in_m = np.array([selection.is_in_m for selection in selections])
        return cls(frames, np.array(list(labels.values())), is_in_m, images, pooling_masks)

    def compute_identity(self) -> str:
        rows = [(frame.digest, frame.label, frame.annotation_digest) for frame in self.frames]
        return compute_digest(repr(rows).encode())

    def compute_metrics(self, compute_feature_maps: Callable[[Sequence[Image]], Tensor]) -> dict[str, Any] | None:
        """Return a row of `monitor.csv`, or None if the embeddings are not finite.

        Args:
            compute_feature_maps: Returns features (batch, height, width, channels).
        """
        chunks = []
        for start in range(0, len(self.images), _BATCH_SIZE):
            rows = slice(start, start + _BATCH_SIZE)
            features = compute_feature_maps(self.images[rows]).float().cpu()
            masks = torch.from_numpy(np.stack(self.pooling_masks[rows])).float()
            weights = F.adaptive_avg_pool2d(masks, (features.shape[1], features.shape[2]))[..., None] + 1e-6
            chunks.append((features * weights).sum(dim=(1, 2)) / weights.sum(dim=(1, 2)))
        embeddings = torch.cat(chunks).double().numpy()
        if not np.isfinite(embeddings).all():
            return None

        def split_sets(values: NDArray[np.float64]) -> tuple[Any, ...]:
            return values[self.is_in_m], self.labels[self.is_in_m], values[~self.is_in_m], self.labels[~self.is_in_m]

        return {
            "edcp_raw": edcp(*split_sets(embeddings)),
            "edcp": edcp(*split_sets(normalize_rows(embeddings))),
            "knn": compute_knn_accuracy(*split_sets(embeddings)),
            "effective_rank": compute_effective_rank(embeddings),
            "map": project_to_2d(embeddings).round(4).tolist(),
        }


def _select_balanced(data: FrameSet, rng: np.random.Generator) -> list[_Selection]:
    """Select equally many frames of each label for M and for N, with each group in one set where possible."""
    order = rng.permutation(len(data.frames)).tolist()
    labels = {index: data.frames[index].label or (LESION if data.frames[index].lesions else NORMAL) for index in order}
    if data.task == "localise":
        # The mucosa around a lesion is normal, so lesion frames can make up for a lack of empty ones.
        lesion_indices = [index for index in order if labels[index] == LESION]
        labels |= dict.fromkeys(lesion_indices[min(MAX_FRAMES, len(order)) // 2 :], NORMAL)
    counts, max_class_count = Counter(labels.values()), MAX_FRAMES // _MIN_FRAMES_PER_CLASS
    if not 2 <= len(counts) <= max_class_count or min(counts.values()) < _MIN_FRAMES_PER_CLASS:
        description = ", ".join(f"{count} {label}" for label, count in counts.most_common(25))
        raise InputError(
            f"--monitor needs 2 to {max_class_count} classes with {_MIN_FRAMES_PER_CLASS} frames each, "
            f"and has {description}.\nLabel more frames, or merge classes with --normal."
        )
    count_per_set = min(*counts.values(), MAX_FRAMES // len(counts)) // 2
    group_order = rng.permutation(max(frame.group for frame in data.frames) + 1)
    selections = []
    for label in sorted(counts):
        indices = [index for index in order if labels[index] == label][: 2 * count_per_set]
        indices.sort(key=lambda index: group_order[data.frames[index].group])
        selections += [_Selection(index, label, position < count_per_set) for position, index in enumerate(indices)]
    return selections
