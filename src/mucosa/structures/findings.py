"""The predictions or the ground truth of one frame."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

type Task = Literal["classify", "localise"]
type Image = NDArray[np.uint8]  # (height, width, 3), RGB
type Mask = NDArray[np.uint8]  # (height, width): 0 is background, k is class `Classes.names[k - 1]`


@dataclass(frozen=True, slots=True)
class Classes:
    """The labels of a data set or a model.

    For classification, `names` orders the probabilities, and `normal` lists the classes without a lesion, if known.
    For localisation, `names` are the lesion classes, and masks and boxes index them from 1.
    """

    names: tuple[str, ...]
    normal: tuple[str, ...] = ()

    @property
    def is_lesion(self) -> NDArray[np.bool_]:
        return np.array([name not in self.normal for name in self.names], dtype=bool)


@dataclass(frozen=True, slots=True)
class Boxes:
    """Scored boxes. Those not `reported` score below the threshold, and are used only for curves and AP."""

    xyxy: NDArray[np.float32]  # (n, 4) in the frame's own pixels; the far edges are exclusive
    scores: NDArray[np.float32]
    labels: NDArray[np.int64]  # from 1, as in a mask
    reported: NDArray[np.bool_]
    track_ids: NDArray[np.int64] | None = None  # in video: one id per lesion, from 1; 0 for an unreported box

    @classmethod
    def from_arrays(
        cls,
        xyxy: ArrayLike,
        scores: ArrayLike = 1,
        labels: ArrayLike = 1,
        reported: ArrayLike = True,
        track_ids: ArrayLike | None = None,
    ) -> Boxes:
        """Build from lists or arrays. A scalar is broadcast to every box."""
        corners = np.asarray(xyxy, np.float32).reshape(-1, 4)
        count = len(corners)
        return cls(
            corners,
            np.full(count, scores, np.float32),
            np.full(count, labels, np.int64),
            np.full(count, reported, bool),
            None if track_ids is None else np.full(count, track_ids, np.int64),
        )

    def __len__(self) -> int:
        return len(self.xyxy)

    def __getitem__(self, index: NDArray[np.bool_] | NDArray[np.intp] | slice) -> Boxes:
        track_ids = None if self.track_ids is None else self.track_ids[index]
        return Boxes(self.xyxy[index], self.scores[index], self.labels[index], self.reported[index], track_ids)


@dataclass(frozen=True, slots=True)
class Findings:
    """A model's prediction for one frame, in the frame's own pixels. Ground truth has this type, with scores of 1."""

    probabilities: NDArray[np.float32] | None = None  # one per class name
    boxes: Boxes | None = None
    mask: Mask | None = None  # at the operating point
    heat: NDArray[np.float32] | None = None  # low resolution, 0 to 1, covering the whole frame
    disagreement: float | None = None  # among an ensemble's members, 0 to 1
    probability_map: NDArray[np.uint8] | None = None  # (height, width): of any lesion, 0 to 255; only on request

    def score(self, classes: Classes) -> float:
        """Return the probability of a lesion or, if `classes.normal` is empty, that of the top class."""
        if self.probabilities is not None:
            probabilities = self.probabilities[classes.is_lesion]
            return min(1.0, float(probabilities.sum() if classes.normal else probabilities.max()))
        return float(self.boxes.scores.max(initial=0)) if self.boxes is not None else 0.0

    def label(self, classes: Classes, threshold: float) -> str:
        """Return the top lesion class if the score reaches `threshold`, and otherwise the top normal class."""
        assert self.probabilities is not None
        is_candidate = classes.is_lesion == (self.score(classes) >= threshold) if classes.normal else True
        return classes.names[int(np.where(is_candidate, self.probabilities, -1).argmax())]
