"""Reporting the copies within a data set, and those whose labels or masks contradict each other."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache

import cv2
import numpy as np
from numpy.typing import NDArray

from mucosa.data.dataset import Frame, ProblemCollector
from mucosa.data.dct_hash import (
    DCT_WORD_COUNT,
    MAX_CERTAIN_DISTANCE,
    POSE_COUNT,
    apply_pose,
    compute_hash_distances,
    find_matching_pairs,
)
from mucosa.data.ground_truth import load_ground_truth, make_training_mask
from mucosa.data.perceptual_hash import get_upright_hash, stack_poses
from mucosa.errors import InputError

_MASK_SIDE = 64
_MIN_MASK_IOU = 0.5
_MESSAGES = {
    "repeated_frames": "{n} frames repeat another. They are kept, in one group with it.",
    "similar_frames": "{n} frames are altered copies or close neighbours of others. They are kept, in one group.",
    "conflicting_labels": "{n} repeated frames have different labels. Check which is right.",
    "conflicting_masks": "{n} repeated frames have masks or boxes that contradict each other. Check which is right.",
}


def report_duplicates(
    frames: Sequence[Frame], copy_labels: NDArray[np.intp], class_ids: Mapping[str, int], problems: ProblemCollector
) -> None:
    """Add a problem for each frame that copies an earlier one, and for each that contradicts its original.

    Args:
        copy_labels: Equal for copies of one frame, as `label_duplicates` returns them.
    """
    indices = np.flatnonzero(np.bincount(copy_labels)[copy_labels] > 1)
    copies = [frames[index] for index in indices.tolist()]
    first_by_hash: dict[bytes, Frame] = {}
    first_by_label: dict[int, Frame] = {}

    def add_problem(kind: str, detail: str) -> None:
        problems.add(kind, _MESSAGES[kind], detail)

    for frame, label in zip(copies, copy_labels[indices].tolist(), strict=True):
        original = first_by_hash.setdefault(get_upright_hash(frame.perceptual_hash), frame)
        relative = first_by_label.setdefault(label, frame)
        if original is not frame:
            add_problem("repeated_frames", f"{frame.id} = {original.id}")
            if frame.label and original.label and frame.label != original.label:
                add_problem("conflicting_labels", f"{frame.id} = {original.id}")
        elif relative is not frame and not _is_same_video(frame, relative):
            add_problem("similar_frames", f"{frame.id} ~ {relative.id}")
    for frame, original in _find_conflicting_masks([frame for frame in copies if frame.annotation], class_ids):
        add_problem("conflicting_masks", f"{frame.id} = {original.id}")


def _is_same_video(first: Frame, second: Frame) -> bool:
    return bool(first.video) and (first.centre, first.video) == (second.centre, second.video)


def _find_conflicting_masks(frames: Sequence[Frame], class_ids: Mapping[str, int]) -> list[tuple[Frame, Frame]]:
    """Return (copy, original) where both show the whole of one image, in any pose, and their lesions differ."""

    @cache
    def load_mask(index: int) -> NDArray[np.uint8] | None:
        try:
            mask = make_training_mask(load_ground_truth(frames[index], class_ids), frames[index].size)
        except InputError:  # validation has reported it
            return None
        # Averaging, unlike sampling, keeps a lesion that is smaller than one pixel of the result.
        coverage = cv2.resize((mask > 0).astype(np.float32), (_MASK_SIDE, _MASK_SIDE), interpolation=cv2.INTER_AREA)
        return np.packbits(coverage > 0)

    conflicts = []
    for index, (original_index, pose) in _find_originals(frames).items():
        frame, original = frames[index], frames[original_index]
        if not pose and frame.annotation_digest == original.annotation_digest:
            continue
        packed_masks = [mask for mask in (load_mask(index), load_mask(original_index)) if mask is not None]
        if len(packed_masks) == 2:
            mask, original_mask = np.unpackbits(np.array(packed_masks)).reshape(2, _MASK_SIDE, _MASK_SIDE)
            mask = apply_pose(mask, pose)
            if np.sum(mask & original_mask) < _MIN_MASK_IOU * np.sum(mask | original_mask):
                conflicts.append((frame, original))
    return conflicts


def _find_originals(frames: Sequence[Frame]) -> dict[int, tuple[int, int]]:
    """Map each copy's index to that of the earlier frame with the closest DCT hash, and to the pose that aligns it."""
    poses = stack_poses([frame.perceptual_hash for frame in frames]).reshape(-1, DCT_WORD_COUNT)
    upright = poses[::POSE_COUNT]
    pairs = find_matching_pairs(poses, upright)
    pairs = pairs[pairs[:, 0] // POSE_COUNT > pairs[:, 1]]
    # A lesion may move between two similar frames of a video, so those count only if their pixels are equal.
    videos = np.unique([f"{frame.centre}/{frame.video or frame.id}" for frame in frames], return_inverse=True)[1]
    digests = np.unique([frame.digest for frame in frames], return_inverse=True)[1]
    copies, candidates = pairs[:, 0] // POSE_COUNT, pairs[:, 1]
    pairs = pairs[(videos[copies] != videos[candidates]) | (digests[copies] == digests[candidates])]
    distances = compute_hash_distances(poses, upright, pairs)
    order = np.lexsort((distances, pairs[:, 0] // POSE_COUNT))
    pairs = pairs[order[distances[order] <= MAX_CERTAIN_DISTANCE]]
    closest_pairs = pairs[np.diff(pairs[:, 0] // POSE_COUNT, prepend=-1) != 0].tolist()
    return {row // POSE_COUNT: (original_index, row % POSE_COUNT) for row, original_index in closest_pairs}
