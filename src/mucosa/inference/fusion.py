"""Fusing the predictions of an ensemble's members."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from mucosa.artifacts.model_metadata import Calibration, ModelMetadata
from mucosa.errors import InputError
from mucosa.inference.postprocessing import MemberPrediction
from mucosa.structures.findings import Boxes, Findings

# Up to this many clusters, a loop over floats is faster than NumPy's overhead per call.
_MAX_UNINDEXED_CLUSTERS = 64
_MEMBER_THRESHOLD = 0.5  # Hong et al. fuse each member's boxes from this confidence up
# Ranks a region that loses the vote at every threshold below those that win, where it still adds recall to AP.
_MINORITY_SCORE_FACTOR = 1e-3

type _ScoredBox = tuple[float, int, int, list[float]]  # score, member, index among the member's boxes, xyxy


@dataclass(slots=True)
class _Cluster:
    label: int
    box: list[float]
    sources: list[tuple[int, int]]  # (member, index among the member's boxes)
    score_sum: float
    score: float = 0


def fuse_boxes(
    boxes: Sequence[ArrayLike], scores: Sequence[ArrayLike], labels: Sequence[ArrayLike], iou: float = 0.55
) -> tuple[NDArray[np.float32], NDArray[np.float32], NDArray[np.int64]]:
    """Weighted boxes fusion (Solovyev et al., 2021). Returns boxes, scores and labels by descending score.

    A fused score is the cluster's mean score times the fraction of members in the cluster. One member's duplicates
    therefore do not count as agreement, and a member without boxes still votes.

    Args:
        boxes: One array per member, (n, 4), `xyxy` in pixels. Boxes without area are dropped.
        scores: One array per member, (n,).
        labels: One integer array per member, (n,).
    """
    clusters = _cluster_boxes(boxes, scores, labels, iou)
    return (
        np.array([cluster.box for cluster in clusters], np.float32).reshape(-1, 4),
        np.array([cluster.score for cluster in clusters], np.float32),
        np.array([cluster.label for cluster in clusters], np.int64),
    )


def _cluster_boxes(
    boxes: Sequence[ArrayLike], scores: Sequence[ArrayLike], labels: Sequence[ArrayLike], iou: float
) -> list[_Cluster]:
    by_label: dict[int, list[_ScoredBox]] = defaultdict(list)
    try:
        for member, (member_boxes, member_scores, member_labels) in enumerate(zip(boxes, scores, labels, strict=True)):
            columns = (
                np.asarray(member_boxes, float).reshape(-1, 4).tolist(),
                np.asarray(member_scores, float).tolist(),
                np.asarray(member_labels).tolist(),
            )
            for index, ((x0, y0, x1, y1), score, label) in enumerate(zip(*columns, strict=True)):
                if not math.isfinite(x0 + y0 + x1 + y1 + score) or score < 0:
                    raise ValueError(f"box {index} of member {member} has a negative score or a non-finite value")
                if x0 != x1 and y0 != y1:
                    box = [min(x0, x1), min(y0, y1), max(x0, x1), max(y0, y1)]
                    by_label[int(label)].append((score, member, index, box))
    except (ValueError, TypeError) as error:
        raise InputError(
            f"fuse_boxes needs boxes (n, 4), scores (n,) and labels (n,) from each member: {error}."
        ) from error

    clusters = [cluster for label, scored in by_label.items() for cluster in _cluster_class(scored, label, iou)]
    for cluster in clusters:
        voter_count = len({member for member, _ in cluster.sources})
        cluster.score = cluster.score_sum / len(cluster.sources) * voter_count / len(boxes)
    return sorted(clusters, key=lambda cluster: -cluster.score)


def _cluster_class(scored_boxes: list[_ScoredBox], label: int, iou: float) -> list[_Cluster]:
    """Add each box, by descending score, to the cluster with which its IoU is highest and above `iou`."""
    clusters: list[_Cluster] = []
    edges = np.empty((4, len(scored_boxes)))  # each cluster's left, top, -right and -bottom
    # An IoU above `iou` needs an overlap of that fraction of each side, which rules out nearly every cluster.
    min_overlap = max(iou, 0) * (1 - 1e-9)
    for score, member, index, box in sorted(scored_boxes, key=lambda scored: -scored[0]):
        x0, y0, x1, y1 = box
        candidates: Sequence[int] = range(len(clusters))
        if len(clusters) > _MAX_UNINDEXED_CLUSTERS:
            width, height = min_overlap * (x1 - x0), min_overlap * (y1 - y0)
            limits = np.array([x1 - width, y1 - height, -x0 - width, -y0 - height])[:, None]
            candidates = np.logical_and.reduce(edges[:, : len(clusters)] < limits).nonzero()[0].tolist()
        best_index, best_iou = len(clusters), iou
        for candidate in candidates:
            a0, b0, a1, b1 = clusters[candidate].box
            if a0 < x1 and a1 > x0 and b0 < y1 and b1 > y0:
                intersection = (min(a1, x1) - max(a0, x0)) * (min(b1, y1) - max(b0, y0))
                overlap = intersection / ((x1 - x0) * (y1 - y0) + (a1 - a0) * (b1 - b0) - intersection)
                if overlap > best_iou:
                    best_index, best_iou = candidate, overlap
        if best_index == len(clusters):
            clusters.append(_Cluster(label, box, [(member, index)], score))
        else:
            cluster = clusters[best_index]
            cluster.score_sum += score
            cluster.sources.append((member, index))
            weight = score / cluster.score_sum if score else 0
            cluster.box = [old + weight * (new - old) for old, new in zip(cluster.box, box, strict=True)]
        if len(scored_boxes) > _MAX_UNINDEXED_CLUSTERS:
            a0, b0, a1, b1 = clusters[best_index].box
            edges[:, best_index] = a0, b0, -a1, -b1
    return clusters


def vote_masks(masks: ArrayLike, threshold: float = 0.6) -> NDArray[Any]:
    """Return the pixels that at least a fraction `threshold` of the members mark (Hong et al., 2021).

    Args:
        masks: (member_count, height, width), boolean or class indices. Members vote for each class separately.
    """
    try:
        stacked = np.asarray(masks)
    except ValueError as error:
        raise InputError("vote_masks needs masks of one size.") from error
    if stacked.ndim != 3 or not len(stacked) or not 0 < threshold <= 1:
        raise InputError(
            "vote_masks needs masks of shape (member_count, height, width) and 0 < threshold <= 1, "
            f"got shape {stacked.shape} and threshold={threshold}."
        )
    if stacked.dtype.kind not in "bu" and not np.array_equal(stacked, np.abs(stacked).round()):
        raise InputError("vote_masks needs masks, not probabilities.\nThreshold them first, as in `maps > 0.5`.")
    min_vote_count = _compute_min_vote_count(threshold, len(stacked))
    count_type = np.min_scalar_type(len(stacked))
    if stacked.max(initial=0) <= 1:
        return (stacked.sum(axis=0, dtype=count_type) >= min_vote_count).astype(stacked.dtype)
    fused = np.zeros(stacked.shape[1:], stacked.dtype)
    best_counts = np.full(fused.shape, min_vote_count - 1, count_type)
    for label in np.unique(stacked[stacked > 0]):
        counts = (stacked == label).sum(axis=0, dtype=count_type)
        fused[counts > best_counts] = label
        best_counts = np.maximum(best_counts, counts)
    return fused


def _compute_min_vote_count(vote: float, member_count: int) -> int:
    # Exact arithmetic: 3 of 5 votes must reach vote=0.6 despite float rounding.
    return math.ceil(Fraction(float(vote)).limit_denominator(10**6) * member_count)


def fuse_predictions(members: Sequence[MemberPrediction], metadata: ModelMetadata, threshold: float) -> Findings:
    """Calibrate and fuse one frame's predictions. A box is reported exactly when its score reaches `threshold`."""
    if len(members) > 1 and metadata.output_type == "map":
        return _fuse_regions(members, metadata.calibration, threshold, metadata.vote, metadata.iou)
    findings = [member.to_findings(metadata.calibration, threshold) for member in members]
    if len(findings) == 1:
        return findings[0]
    if metadata.output_type == "logits":
        return _fuse_probabilities(findings)
    return _fuse_instances(findings, threshold, metadata.vote, metadata.iou)


def fuse_probability_maps(members: Sequence[MemberPrediction]) -> NDArray[np.uint8] | None:
    """Return the mean of the members' maps, or None if they have none."""
    maps = [member.probability_map for member in members if member.probability_map is not None]
    return np.rint(np.mean(maps, axis=0, dtype=np.float32)).astype(np.uint8) if maps else None


def _fuse_probabilities(members: Sequence[Findings]) -> Findings:
    """Average probabilities and heat. The disagreement is the mean total variation distance between two members."""
    probabilities = np.array([member.probabilities for member in members])
    heats = [member.heat for member in members if member.heat is not None]
    distance = np.abs(probabilities[:, None] - probabilities).sum() / 2 / len(members) / (len(members) - 1)
    return Findings(
        probabilities.mean(axis=0), heat=np.mean(heats, axis=0) if heats else None, disagreement=float(distance)
    )


def _fuse_instances(members: Sequence[Findings], threshold: float, vote: float, iou: float) -> Findings:
    """Fuse as Hong et al. (2021) do: weighted boxes fusion and, independently of it, a vote on the masks."""
    min_score = min(threshold, _MEMBER_THRESHOLD)
    kept = [member.boxes[member.boxes.scores >= min_score] for member in members if member.boxes is not None]
    xyxy, scores, labels = fuse_boxes(
        [boxes.xyxy for boxes in kept], [boxes.scores for boxes in kept], [boxes.labels for boxes in kept], iou
    )
    masks = np.array([member.mask for member in members])
    return Findings(
        boxes=Boxes.from_arrays(xyxy, scores, labels, scores >= threshold),
        mask=vote_masks(masks, vote),
        disagreement=_compute_disagreement((masks > 0).sum(axis=0, dtype=np.uint8), len(members)),
    )


def _fuse_regions(
    members: Sequence[MemberPrediction], calibration: Calibration, threshold: float, vote: float, iou: float
) -> Findings:
    """Vote on the masks, and score each fused box by the highest threshold at which one of its pixels wins the vote.

    Boxes are clustered by weighted boxes fusion, and a pixel belongs to the best cluster that covers it. Neither
    boxes nor scores depend on `threshold`, so the mask, the reported boxes and every curve share one operating point.
    """
    size = members[0].size
    member_boxes = [member.calibrate_boxes(calibration, threshold) for member in members]
    clusters = _cluster_boxes(
        [boxes.xyxy for boxes in member_boxes],
        [boxes.scores for boxes in member_boxes],
        [boxes.labels for boxes in member_boxes],
        iou,
    )
    scores = np.array([_MINORITY_SCORE_FACTOR * cluster.score for cluster in clusters], np.float32)
    is_reported_without_vote = scores >= threshold
    mask = np.zeros(size, np.uint8)
    owners: dict[int, NDArray[np.uint16]] = defaultdict(lambda: np.zeros(size, np.uint16))  # cluster index, by label
    regions = {}
    for cluster_index, cluster in reversed(list(enumerate(clusters))):
        for member, index in cluster.sources:
            window, foreground = regions[member, index] = members[member].rasterize_region(index)
            np.copyto(owners[cluster.label][window], cluster_index, where=foreground)
            if is_reported_without_vote[cluster_index]:
                mask[window][foreground] = cluster.label

    # Lower the threshold one region at a time. A pixel wins when its vote count reaches the minimum.
    min_vote_count = _compute_min_vote_count(vote, len(members))
    vote_counts: dict[int, NDArray[np.uint8]] = defaultdict(lambda: np.zeros(size, np.uint8))  # by label
    reported_counts = np.zeros(size, np.uint8)
    has_voted = np.zeros((len(members), *size), bool)
    for member, index in sorted(regions, key=lambda source: -member_boxes[source[0]].scores[source[1]]):
        boxes, (window, foreground) = member_boxes[member], regions[member, index]
        label = int(boxes.labels[index])
        votes = foreground & ~has_voted[member][window]
        has_voted[member][window] |= votes
        vote_counts[label][window] += votes
        winners = votes & (vote_counts[label][window] == min_vote_count)
        winning_clusters = np.flatnonzero(np.bincount(owners[label][window][winners]))
        scores[winning_clusters] = np.maximum(scores[winning_clusters], boxes.scores[index])
        if boxes.reported[index]:
            reported_counts[window] += votes
            mask[window][winners] = label

    boxes = Boxes.from_arrays(
        [cluster.box for cluster in clusters], scores, [cluster.label for cluster in clusters], scores >= threshold
    )
    return Findings(
        boxes=boxes[np.argsort(-scores, kind="stable")],
        mask=mask,
        disagreement=_compute_disagreement(reported_counts, len(members)),
    )


def _compute_disagreement(vote_counts: NDArray[np.uint8], member_count: int) -> float:
    """Return one minus the Dice between the members' masks, pooled over all pairs."""
    vote_total = cv2.norm(vote_counts, cv2.NORM_L1)
    if not vote_total:
        return 0.0
    agreeing_pair_count = cv2.norm(vote_counts, cv2.NORM_L2SQR) - vote_total
    return 1 - agreeing_pair_count / vote_total / (member_count - 1)
