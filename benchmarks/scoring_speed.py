"""Box AP from boxes in memory, against pycocotools: for the value, and for each resample of its interval."""

import contextlib
import io
import time
from pathlib import Path

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from mucosa.data.dataset import Frame
from mucosa.metrics.detection import build_metrics
from mucosa.metrics.frame_result import score_frame
from mucosa.metrics.results_table import ResultsTable
from mucosa.structures.findings import Boxes, Classes, Findings

CLASSES = Classes(("lesion",))
SHARED_METRICS = ("map", "ap50", "ap_small", "ap_medium", "ap_large")


def generate_scenes(frame_count, box_count):
    rng = np.random.default_rng(0)
    for _ in range(frame_count):
        corners = rng.uniform(0, 400, (rng.integers(1, 4), 2))
        truth = np.hstack([corners, corners + rng.uniform(25, 200, corners.shape)])
        predictions = truth[rng.integers(len(truth), size=box_count)] + rng.uniform(-12, 12, (box_count, 4))
        yield Boxes.from_arrays(truth), Boxes.from_arrays(predictions, rng.random(box_count))


def time_mucosa(pairs):
    frame = Frame("frame", Path("frame"), digest="0")
    start_time = time.perf_counter()
    cases = [
        score_frame(frame, Findings(boxes=truth), Findings(boxes=predictions), CLASSES, 0.5)
        for truth, predictions in pairs
    ]
    metrics = build_metrics(ResultsTable.from_frame_results(cases, CLASSES), CLASSES)
    value, *_ = (metrics[name](np.ones((1, len(pairs))))[0] for name in SHARED_METRICS)
    middle_time = time.perf_counter()
    for name in SHARED_METRICS:
        metrics[name](np.random.default_rng(0).poisson(1, (100, len(pairs))).astype(float))
    return value, middle_time - start_time, (time.perf_counter() - middle_time) / 100


def to_coco(frames):
    rows = [
        {"image_id": image, "category_id": 1, "bbox": [x0, y0, x1 - x0, y1 - y0], "area": (x1 - x0) * (y1 - y0)}
        | {"score": score, "iscrowd": 0}
        for image, boxes in enumerate(frames)
        for (x0, y0, x1, y1), score in zip(boxes.xyxy.tolist(), boxes.scores.tolist(), strict=True)
    ]
    coco = COCO()
    coco.dataset = {
        "images": [{"id": image} for image in range(len(frames))],
        "categories": [{"id": 1}],
        "annotations": [row | {"id": index} for index, row in enumerate(rows, 1)],
    }
    coco.createIndex()
    return coco


def time_pycocotools(pairs):
    """It is asked for one limit on detections, not its usual three, and a resample costs it only `accumulate`."""
    with contextlib.redirect_stdout(io.StringIO()):
        evaluator = COCOeval(*map(to_coco, zip(*pairs, strict=True)), "bbox")
        evaluator.params.maxDets = [100]
        start_time = time.perf_counter()
        evaluator.evaluate()
        middle_time = time.perf_counter()
        evaluator.accumulate()
    end_time = time.perf_counter()
    return evaluator.eval["precision"][:, :, 0, 0, 0].mean(), end_time - start_time, end_time - middle_time


if __name__ == "__main__":
    np.seterr(invalid="ignore")  # a size that no box has
    for frame_count, box_count in ((500, 3), (5000, 3), (1000, 50)):
        pairs = list(generate_scenes(frame_count, box_count))
        (value, *durations), (reference, *peer_durations) = time_mucosa(pairs), time_pycocotools(pairs)
        assert abs(value - reference) < 1e-6, (value, reference)
        for task, duration, peer_duration in zip(("the value", "a resample"), durations, peer_durations, strict=True):
            print(
                f"{frame_count} frames of {box_count} boxes, {task}: {1000 * duration:.1f} ms, "
                f"pycocotools {1000 * peer_duration:.1f} ms ({peer_duration / duration:.1f}x)"
            )
