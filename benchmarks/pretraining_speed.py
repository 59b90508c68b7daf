"""Pretraining frames a second, against lightly's documented example for each method.

All contenders train ResNet-18 for one epoch on the same frames, with the same size, batch, views, head widths and
optimizer. Each runs in a process of its own, after a warm-up. Ours excludes packing the pool, which a run does once.
"""

import argparse
import copy
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"

HEADS = {"byol": (1024, 256), "moco": (512, 128), "barlow": (2048, 2048)}
QUEUE = 4096


def measure_mucosa(method, directory, size, batch):
    import mucosa

    hidden, output = HEADS[method]
    settings = {"size": size, "batch": batch, "hidden": hidden, "output": output, "queue": QUEUE, "checkpoints": 1}
    settings |= {"pretrained": False, "optimiser": "sgd", "lr": 0.003, "weight_decay": 0}
    for budget in ({"steps": 1}, {"epochs": 1}):
        with tempfile.TemporaryDirectory() as output_directory:
            summary = mucosa.pretrain(
                directory, output_directory, method=method, recipe="paper", settings=settings | budget
            )
    return summary["steps"] * batch / summary["seconds"]


def measure_lightly(method, directory, size, batch, tuned):
    """`tuned` gives it bf16 and channels-last too."""
    import torch
    import torchvision
    from lightly import loss, transforms
    from lightly.data import LightlyDataset
    from lightly.models import modules
    from lightly.models.utils import deactivate_requires_grad, update_momentum

    nn = torch.nn
    head = {
        "byol": modules.BYOLProjectionHead,
        "moco": modules.MoCoProjectionHead,
        "barlow": modules.BarlowTwinsProjectionHead,
    }
    backbone = nn.Sequential(*list(torchvision.models.resnet18().children())[:-1])
    online = nn.Sequential(backbone, nn.Flatten(), head[method](512, *HEADS[method]))
    predict = modules.BYOLPredictionHead(256, 1024, 256)
    layout = torch.channels_last if tuned else torch.contiguous_format
    target = copy.deepcopy(online.to(memory_format=layout))
    deactivate_requires_grad(target)
    cosine_loss, contrastive_loss, barlow_twins_loss = (
        loss.NegativeCosineSimilarity(),
        loss.NTXentLoss(memory_bank_size=(QUEUE, 128)),
        loss.BarlowTwinsLoss(),
    )
    optimizer = torch.optim.SGD([*online.parameters(), *predict.parameters()], lr=0.003, momentum=0.9)

    def run_step(views):
        a, b = (view.contiguous(memory_format=layout) for view in views)
        if method != "barlow":
            update_momentum(online, target, m=0.996)
        with torch.autocast("cpu", torch.bfloat16, enabled=tuned):
            if method == "byol":
                value = 0.5 * (cosine_loss(predict(online(a)), target(b)) + cosine_loss(predict(online(b)), target(a)))
            else:
                value = (
                    contrastive_loss(online(a), target(b))
                    if method == "moco"
                    else barlow_twins_loss(online(a), online(b))
                )
        value.backward()
        optimizer.step()
        optimizer.zero_grad()

    views = transforms.BYOLTransform(
        transforms.BYOLView1Transform(input_size=size), transforms.BYOLView2Transform(input_size=size)
    )
    frames = LightlyDataset(str(directory), transform=views)
    loader = torch.utils.data.DataLoader(
        frames, batch, shuffle=True, drop_last=True, num_workers=2, multiprocessing_context="fork"
    )
    run_step(torch.randn(2, batch, 3, size, size))
    start_time = time.perf_counter()
    for sampled_batch in loader:
        run_step(sampled_batch[0])
    return len(loader) * batch / (time.perf_counter() - start_time)


def run_in_subprocess(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("data", type=Path, help="the directory that holds the public data sets")
    arguments.add_argument("--size", type=int, default=256)
    arguments.add_argument("--batch", type=int, default=96)
    arguments.add_argument("--steps", type=int, default=5)
    options = arguments.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        for image in sorted((options.data / "CrohnIPI/imgs").iterdir())[: options.batch * options.steps]:
            (Path(directory) / image.name).symlink_to(image.resolve())
        for method in HEADS:
            job = (method, directory, options.size, options.batch)
            default_fps, tuned, mucosa_fps = (
                run_in_subprocess(measure_lightly, *job, False),
                run_in_subprocess(measure_lightly, *job, True),
                run_in_subprocess(measure_mucosa, *job),
            )
            print(
                f"{method}: ours {mucosa_fps:.1f}; lightly {default_fps:.1f} ({mucosa_fps / default_fps:.2f}x), "
                f"tuned {tuned:.1f} "
                f"({mucosa_fps / tuned:.2f}x)",
                flush=True,
            )


if __name__ == "__main__":
    main()
