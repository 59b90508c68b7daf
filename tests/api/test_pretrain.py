import csv

import cv2
import numpy as np
import pytest
import torch
from factories import SMOKE_SETTINGS, make_class_dataset, make_image, save_image
from safetensors.torch import load_file

import mucosa
from mucosa import InputError
from mucosa.data.io.video_writer import write_video
from mucosa.models.checkpoint import fork_seeded_rng
from mucosa.models.encoders.spec import EncoderSpec
from mucosa.training.pretraining.monitor import Monitor

PRETRAIN_SETTINGS = {"encoder": "test_vit", "pretrained": False, "size": 32, "monitor_size": 32, "steps": 6, "batch": 8}
PRETRAIN_SETTINGS |= {"hidden": 32, "output": 16, "checkpoints": 3, "precision": "fp32"}


def patch_monitor_scores(monkeypatch, *scores):
    """Let the monitor report these scores in turn, the higher the better."""
    compute_metrics, pending_scores = Monitor.compute_metrics, iter(scores)
    monkeypatch.setattr(
        Monitor,
        "compute_metrics",
        lambda *arguments: compute_metrics(*arguments) | {"knn": (score := next(pending_scores)), "edcp": -score},
    )


@pytest.fixture(scope="module")
def gradient_images(tmp_path_factory):
    """Frames that a tiny network can tell apart."""
    directory, rng = tmp_path_factory.mktemp("gradients"), np.random.default_rng(0)
    for number in range(256):
        save_image(directory / f"{number}.png", cv2.resize(rng.integers(0, 256, (2, 2, 3), dtype=np.uint8), (48, 48)))
    return directory


@pytest.mark.parametrize("method", ["byol", "moco", "barlow"])
@pytest.mark.parametrize("recipe", ["paper", "default"])
def test_pretrain_lowers_the_loss_of_each_method(gradient_images, tmp_path, method, recipe):
    settings = PRETRAIN_SETTINGS | {
        "encoder": "test_resnet",
        "tuned": 1,
        "batch": 16,
        "queue": 32,
        "steps": 60,
        "curate": False,
    }
    settings |= {"crop": 0.7, "jitter": 0.2, "grey": 0, "solarise": [0, 0], "neighbours": 0, "encoder_lr": None}
    settings |= {"splits": 2, "momentum": [0.95, 0.95]}
    losses = []
    for out, overrides in ((tmp_path / "learns", {}), (tmp_path / "still", {"lr": 1e-12})):
        mucosa.pretrain(gradient_images, out, method=method, recipe=recipe, settings=settings | overrides)
        losses.append(float(list(csv.DictReader((out / "monitor.csv").read_text().splitlines()))[-1]["loss"]))
    assert losses[0] < 0.9 * losses[1]


def test_pretrain_keeps_the_best_checkpoint_and_stops_early(class_folders, tmp_path, monkeypatch):
    patch_monitor_scores(monkeypatch, 0.5, 0.7, 0.6, 0.7)
    settings = PRETRAIN_SETTINGS | {"checkpoints": 6, "patience": 2, "keep_checkpoints": True}
    summary = mucosa.pretrain(class_folders, tmp_path, monitor=class_folders, settings=settings)
    assert (summary["kept_step"], summary["steps"], summary["improved"]) == (1, 3, True)
    torch.testing.assert_close(
        load_file(tmp_path / "encoder.safetensors"), load_file(tmp_path / "checkpoints/1/encoder.safetensors")
    )


def test_pretrain_returns_the_initial_weights_without_improvement(class_folders, tmp_path, monkeypatch):
    patch_monitor_scores(monkeypatch, 0.7, 0.6, 0.7, 0.5)
    summary = mucosa.pretrain(class_folders, tmp_path, monitor=class_folders, settings=PRETRAIN_SETTINGS)
    assert summary["improved"] is False and "starting weights are kept" in summary["verdict"]
    with fork_seeded_rng([0]):
        initial_weights = EncoderSpec("test_vit").build(32, keep_positions=True).state_dict()
    torch.testing.assert_close(load_file(tmp_path / "encoder.safetensors"), initial_weights, rtol=0, atol=0)


def test_train_does_not_score_monitor_frames(tmp_path, visit):
    data, monitor = make_class_dataset(tmp_path / "data", 50), make_class_dataset(tmp_path / "monitor", 20)
    mucosa.pretrain(data, tmp_path / "encoder", monitor=monitor, normal="clear", settings=PRETRAIN_SETTINGS)
    assert "EDCP" in visit(tmp_path / "encoder/report.html").inner_text("body")
    assert {"edcp", "knn", "loss", "map_start"} <= {path.stem for path in tmp_path.glob("encoder/figures/*.svg")}
    scores = mucosa.train(data, tmp_path / "run", recipe="fast", settings=SMOKE_SETTINGS, encoder=tmp_path / "encoder")
    assert scores["cases"] == 30
    assert {"seen_frames", "seen_unlabelled"} <= set(scores["warning_kinds"])


def test_pretrain_accepts_a_monitor_with_masks(centres, tmp_path):
    assert (
        len(mucosa.pretrain(centres[0], tmp_path, monitor=centres[1], settings=PRETRAIN_SETTINGS)["monitor_frames"])
        >= 28
    )


def test_pretrain_counts_every_skipped_frame(tmp_path):
    sharp = [make_image(seed, side=160) for seed in range(12)]
    frames = [
        *np.repeat(sharp, 2, axis=0),
        np.zeros_like(sharp[0]),
        cv2.GaussianBlur(make_image(50, side=160), (0, 0), 9),
    ]
    write_video(tmp_path / "in/v.mp4", ((index / 25, image) for index, image in enumerate(frames)))
    save_image(tmp_path / "test/x.jpg", cv2.resize(sharp[0], (120, 120)))
    settings = PRETRAIN_SETTINGS | {"size": 112, "steps": 1}
    summary = mucosa.pretrain(tmp_path / "in", tmp_path / "a", exclude=tmp_path / "test", settings=settings)
    assert (summary["frames"], summary["skipped"]) == (
        11,
        {"excluded": 2, "near-identical": 11, "black": 1, "blurred": 1},
    )
    assert mucosa.pretrain(tmp_path / "in", tmp_path / "b", recipe="paper", settings=settings)["frames"] == 26


def test_pretrain_keeps_the_last_finite_checkpoint(class_folders, tmp_path):
    summary = mucosa.pretrain(
        class_folders,
        tmp_path,
        settings=PRETRAIN_SETTINGS | {"lr": 1e30, "encoder_lr": 1e30, "optimiser": "sgd", "warmup": 0},
    )
    assert "the loss became nan" in summary["warnings"][0]
    assert all(tensor.abs().max() < 100 for tensor in load_file(tmp_path / "encoder.safetensors").values())


def test_pretrain_releases_the_directory_on_bad_input(class_folders, tmp_path):
    small_dataset = make_class_dataset(tmp_path / "small_dataset", 6)
    for frames, options, message in [
        (small_dataset, {}, "lower --set batch"),
        (class_folders, {"monitor": small_dataset}, "3 clear"),
        (small_dataset, {"method": "simclr"}, "byol"),
    ]:
        with pytest.raises(InputError, match=message):
            mucosa.pretrain(frames, tmp_path / "out", settings=PRETRAIN_SETTINGS, **options)
        assert not list(tmp_path.glob("out/*"))
