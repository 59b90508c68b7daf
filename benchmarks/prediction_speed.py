"""What an ensemble costs: against one of its members, against five Mask R-CNNs, and in box fusion."""

import argparse
import json
import shutil
import tempfile
import timeit
from functools import partial
from pathlib import Path

import numpy as np
from experiments import whole_command

import mucosa
from mucosa.data.io.images import read_image


def time_box_fusion():
    from ensemble_boxes import weighted_boxes_fusion

    rng = np.random.default_rng(0)
    for count in (2, 10, 100, 1000):
        corners = rng.uniform(0.02, 0.75, (count, 2))
        boxes = list(
            np.hstack([corners, corners + rng.uniform(0.05, 0.2, (count, 2))]) + rng.uniform(-0.01, 0.01, (5, count, 4))
        )
        arguments = boxes, list(rng.uniform(0.1, 1, (5, count))), list(np.ones((5, count), int))
        fuse_with_peer = partial(weighted_boxes_fusion, *arguments, iou_thr=0.55, conf_type="box_and_model_avg")
        mucosa_s, peer_s = (
            min(timeit.repeat(call, number=1, repeat=2 + 1000 // count))
            for call in (partial(mucosa.fuse_boxes, *arguments), fuse_with_peer)
        )
        print(
            f"fusing 5 x {count} boxes: {1000 * mucosa_s:.3f} ms, ensemble-boxes {1000 * peer_s:.3f} ms "
            f"({peer_s / mucosa_s:.1f}x)"
        )


def time_mask_rcnn(frames):
    """Seconds a frame for one of torchvision's, at Detectron2's sizes.

    Its weights are random, so its detections are switched off, and it is spared the work of masks.
    """
    import torch
    from torchvision.models.detection import maskrcnn_resnet50_fpn

    model = maskrcnn_resnet50_fpn(weights_backbone=None, num_classes=2, box_score_thresh=1).eval()
    images = [torch.tensor(read_image(frame)).permute(2, 0, 1) / 255 for frame in frames[:3]]
    with torch.inference_mode():
        return min(timeit.timeit(partial(model, [image]), number=1) for image in images)


if __name__ == "__main__":
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("frames", type=Path, help="a directory of images")
    arguments.add_argument("runs", type=Path, nargs="+")
    arguments.add_argument("--count", type=int, default=200)
    options = arguments.parse_args()
    frames = sorted(options.frames.iterdir())[: options.count]
    time_box_fusion()
    mask_rcnn_s = 5 * time_mask_rcnn(frames)
    for run in options.runs:
        with tempfile.TemporaryDirectory() as temporary_directory:
            single_member_run = shutil.copytree(run, Path(temporary_directory) / "single")
            metadata = json.loads((single_member_run / "model.json").read_text())
            (single_member_run / "model.json").write_text(json.dumps(metadata | {"members": metadata["members"][:1]}))
            member_s, ensemble_s = (
                whole_command("predict", model, *frames, "--out", tempfile.mkdtemp(dir=temporary_directory))[0]
                for model in (single_member_run, run)
            )
        print(
            f"{run}: {ensemble_s:.1f} s for {len(frames)} frames, {ensemble_s / member_s:.2f}x one member's "
            f"{member_s:.1f} s"
        )
        print(
            f"  {mask_rcnn_s * len(frames) / ensemble_s:.0f}x as fast as five Mask R-CNNs, at {mask_rcnn_s:.1f} s a "
            f"frame"
        )
