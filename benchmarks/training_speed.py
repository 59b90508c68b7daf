"""Accuracy for the minutes spent: a U-Net and a plain timm fine-tune, against one `default` model with half their time.

Polyps are learnt from Kvasir-SEG and CVC-ClinicDB and scored on CVC-ColonDB. Capsule frames are split four to one, in
blocks of 50 file numbers. Every clock includes reading the frames, and `mucosa.evaluate` scores all contenders.
"""

import argparse
import csv
import math
import time
from itertools import chain, repeat
from pathlib import Path

import timm
import torch
from torch.nn import functional as F
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.io import decode_image, write_png
from torchvision.transforms import v2

import mucosa
from mucosa.data.label_options import LabelOptions
from mucosa.data.loader import load_dataset
from mucosa.models.device import DeviceConfig

DEVICE_CONFIG = DeviceConfig.detect()
SCALE = v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))])
FLIPS = [v2.RandomHorizontalFlip(), v2.RandomVerticalFlip()]


def load_frames(*paths):
    return load_dataset(paths, LabelOptions()).validate_and_select_labelled().frames


def run_model(model, images):
    with DEVICE_CONFIG.autocast():
        return model(images.to(DEVICE_CONFIG.device, memory_format=torch.channels_last)).float().cpu()


def train_peer(model, samples, augment, compute_loss, batch, deadline):
    """AdamW with a warm-up and a cosine that ends on the deadline, in bf16 and channels-last where those help."""
    optimizer = torch.optim.AdamW(DEVICE_CONFIG.move_module(model).parameters(), fused=True)
    loader = torch.utils.data.DataLoader(
        samples,
        batch,
        shuffle=True,
        drop_last=True,
        collate_fn=lambda pairs: torch.utils.data.default_collate([augment(*pair) for pair in pairs]),
    )
    start_time = time.monotonic()
    for images, targets in chain.from_iterable(repeat(loader)):
        if (progress := (time.monotonic() - start_time) / (deadline - start_time)) >= 1:
            break
        optimizer.param_groups[0]["lr"] = 1e-3 * min(progress / 0.05, (1 + math.cos(math.pi * progress)) / 2)
        optimizer.zero_grad()
        compute_loss(run_model(model, images), targets).backward()
        optimizer.step()
    return model.eval().requires_grad_(False)


def train_unet(train, test, output_directory, deadline):
    import segmentation_models_pytorch as smp

    resize, dice = v2.Resize((256, 256)), smp.losses.DiceLoss("binary")
    samples = [
        resize(decode_image(frame.path, "RGB"), tv_tensors.Mask(decode_image(frame.annotation.mask, "GRAY") // 128))
        for frame in load_frames(*train)
    ]
    augment = v2.Compose([*FLIPS, v2.RandomAffine(90, scale=(0.6, 1.3)), v2.ColorJitter(0.3, 0.2, 0.3), SCALE])

    def compute_loss(logits, masks):
        return dice(logits, masks) + F.binary_cross_entropy_with_logits(logits, masks.float())

    model = train_peer(smp.Unet("tu-resnet18", encoder_weights=True), samples, augment, compute_loss, 8, deadline)
    for frame in load_frames(test):
        image = decode_image(frame.path, "RGB")
        logits = F.interpolate(run_model(model, SCALE(resize(image))[None]), image.shape[1:], mode="bilinear")
        write_png((logits[0] > 0).byte() * 255, output_directory / f"{frame.path.stem}.png")
    return output_directory


def train_classifier(train, test, output_directory, deadline):
    augment = v2.Compose([v2.RandomResizedCrop(224, (0.7, 1)), *FLIPS, SCALE])
    samples = ImageFolder(train[0], loader=decode_image)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=2)
    model = train_peer(model, samples, augment, F.cross_entropy, 32, deadline)
    with (output_directory / "predictions.csv").open("w") as stream:
        table = csv.writer(stream)
        table.writerow(["file", *(f"p_{name}" for name in samples.classes)])
        for frame in load_frames(test):
            image = SCALE(v2.functional.resize(decode_image(frame.path), [224, 224]))
            table.writerow([frame.id, *run_model(model, image[None]).softmax(dim=1)[0].tolist()])
    return output_directory / "predictions.csv"


def split_capsule_frames(data, output_directory):
    for frame in load_frames(data / "CrohnIPI"):
        part = "unseen" if int(frame.path.stem) // 50 % 5 == 0 else "fit"
        (directory := output_directory / part / ("normal" if frame.label == "N" else "lesion")).mkdir(
            parents=True, exist_ok=True
        )
        frame.path.copy_into(directory)
    return [output_directory / "fit"], output_directory / "unseen"


def compare_with_peer(peer, train, test, metric, minutes, output_directory, **labels):
    (output_directory / "peer").mkdir(parents=True)
    torch.manual_seed(0)
    predictions = peer(train, test, output_directory / "peer", time.monotonic() + 60 * minutes)
    mucosa.evaluate(predictions, test, output_directory / "peer-scores", **labels)
    start_time = time.monotonic()
    mucosa.train(train, output_directory / "run", folds="none", minutes=minutes / 2, **labels)
    elapsed_s = time.monotonic() - start_time
    mucosa.evaluate(output_directory / "run", test, output_directory / "scores", **labels)
    paired = mucosa.compare(output_directory / "peer-scores", output_directory / "scores")
    titles = {
        "a": f"{peer.__name__} in {60 * minutes:.0f} s",
        "b": f"Mucosa in {elapsed_s:.0f} s",
        "difference": "gain",
    }
    for side, title in titles.items():
        print("{}: {} {value:.3f} ({low:.3f} to {high:.3f})".format(title, metric, **paired[side][metric]), flush=True)


if __name__ == "__main__":
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("data", type=Path, help="the directory that holds the public data sets")
    arguments.add_argument("--out", type=Path, required=True, help="a new directory")
    arguments.add_argument("--minutes", type=float, default=6, help="for each peer")
    options = arguments.parse_args()
    data, output_directory = options.data, options.out
    polyps = [data / "Kvasir-SEG", data / "CVC-ClinicDB"], data / "CVC-ColonDB"
    compare_with_peer(train_unet, *polyps, "dice", options.minutes, output_directory / "polyps")
    compare_with_peer(
        train_classifier,
        *split_capsule_frames(data, output_directory),
        "accuracy",
        options.minutes,
        output_directory / "capsule",
        normal="normal",
    )
