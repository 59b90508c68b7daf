import argparse
import json
import os
import re
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from factories import make_class_dataset
from safetensors.torch import load_file, save_file

import mucosa
from mucosa import InputError
from mucosa.artifacts.run_directory import RunDirectory
from mucosa.models.encoders.spec import EncoderSpec
from mucosa.models.loading import load_ensemble

IMAGENET_MEAN = (0.485, 0.456, 0.406)


@pytest.fixture(scope="module")
def resnet():
    return timm.create_model("resnet18", num_classes=0, zero_init_last=False).state_dict()


@pytest.fixture(scope="module")
def vit():
    return timm.create_model("vit_tiny_patch16_224", num_classes=0).state_dict()


def rename_keys(weights, *replacements):
    for pattern, replacement in replacements:
        weights = {re.sub(pattern, replacement, name): tensor for name, tensor in weights.items()}
    return weights


def load_checkpoint(directory, content, architecture="", size=224, **save_options):
    torch.save(content, directory / "weights.pth", **save_options)
    return EncoderSpec.resolve(f"{architecture}={directory / 'weights.pth'}".removeprefix("=")).build(size)


def write_transformers_vit(directory, weights, **config):
    """Store timm's ViT as `ViTForImageClassification.save_pretrained` does."""
    converted = {name: tensor for name, tensor in weights.items() if ".qkv." not in name}
    for name in weights.keys() - converted.keys():
        for part, tensor in zip(("query", "key", "value"), weights[name].chunk(3), strict=True):
            converted[name.replace("attn.qkv", f"attention.attention.{part}")] = tensor.clone()
    replacements = {
        "^cls_token": "embeddings.cls_token",
        "^pos_embed": "embeddings.position_embeddings",
        "^patch_embed.proj": "embeddings.patch_embeddings.projection",
        "^blocks": "encoder.layer",
        "^norm": "layernorm",
        "norm1": "layernorm_before",
        "norm2": "layernorm_after",
        "attn.proj": "attention.output.dense",
        "mlp.fc1": "intermediate.dense",
        "mlp.fc2": "output.dense",
        "^": "vit.",
    }
    save_file(rename_keys(converted, *replacements.items()), directory / "model.safetensors")
    (directory / "config.json").write_text(json.dumps({"model_type": "vit", "num_attention_heads": 3} | config))
    (directory / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.25] * 3, "image_std": [0.5] * 3}))
    return str(directory)


@pytest.mark.parametrize(
    ("containers", "prefix"),
    [
        ([], ""),
        (["state_dict"], "module."),
        (["teacher"], "module.backbone."),
        (["model"], "encoder_q."),
        (["classy_state_dict", "base_model", "model", "trunk"], "_feature_blocks."),
    ],
)
def test_build_loads_a_backbone_from_any_container(tmp_path, resnet, containers, prefix):
    content = rename_keys(resnet, ("^", prefix))
    for key in reversed(containers):
        content = {key: content, "epoch": 3}
    torch.testing.assert_close(load_checkpoint(tmp_path, content).state_dict(), resnet)


def test_build_loads_a_dino_checkpoint_with_numpy_and_paths(tmp_path, vit):
    arguments = argparse.Namespace(output_dir=Path("/runs/dino"), lr=np.float64(5e-4), schedule=np.arange(3))
    content = {
        "student": {f"module.backbone.{name}": tensor + 1 for name, tensor in vit.items()},
        "teacher": rename_keys(vit, ("^", "backbone.")) | {"head.last_layer.weight_v": torch.zeros(4, 4)},
        "optimizer": {"param_groups": [{"lr": np.float32(0.1)}]},
        "args": arguments,
        "meters": defaultdict(list, loss=[1.0]),
    }
    model = load_checkpoint(tmp_path, content)
    torch.testing.assert_close(model.state_dict(), vit)
    assert model.pretrained_cfg["mean"] == IMAGENET_MEAN


@pytest.mark.parametrize("patch_size", [14, 16])
def test_build_loads_a_dinov2_teacher_with_block_chunks(tmp_path, patch_size):
    size = 4 * patch_size
    teacher = timm.create_model("vit_small_patch14_dinov2", img_size=size, patch_size=patch_size, init_values=1.0)
    chunk_blocks = (r"^blocks\.(\d+)", lambda match: f"blocks.{int(match[1]) // 3}.{match[1]}")
    weights = teacher.state_dict() | {"mask_token": torch.zeros(1, 384)}
    model = load_checkpoint(tmp_path, {"teacher": rename_keys(weights, chunk_blocks, ("^", "backbone."))}, size=size)
    images = torch.randn(1, 3, size, size)
    torch.testing.assert_close(model.forward_features(images), teacher.forward_features(images), atol=1e-4, rtol=1e-4)


def test_build_loads_original_convnext_names(tmp_path):
    expected = timm.create_model("convnext_pico", num_classes=0).state_dict()
    original = rename_keys(
        {name: tensor.flatten(1) if re.search(r"fc\d.weight", name) else tensor for name, tensor in expected.items()},
        ("^stem", "downsample_layers.0"),
        (r"^stages\.(\d)\.downsample", r"downsample_layers.\1"),
        (r"\.blocks", ""),
        ("conv_dw", "dwconv"),
        ("mlp.fc", "pwconv"),
        ("^head.norm", "norm"),
    )
    torch.testing.assert_close(load_checkpoint(tmp_path, {"model": original}).state_dict(), expected)


def test_build_loads_a_masked_autoencoder_at_another_size(tmp_path, vit):
    decoder = {"mask_token": torch.zeros(1, 1, 8), "decoder_blocks.0.attn.qkv.weight": torch.zeros(8, 8)}
    model = load_checkpoint(tmp_path, {"model": vit | decoder}, size=96)
    assert torch.equal(model.blocks[11].mlp.fc2.weight, vit["blocks.11.mlp.fc2.weight"])
    assert model.pos_embed.shape[1] == 6 * 6 + 1


def test_build_loads_a_transformers_directory_with_its_statistics(tmp_path, vit):
    model = EncoderSpec.resolve(write_transformers_vit(tmp_path, vit)).build(224)
    torch.testing.assert_close(model.state_dict(), vit)
    assert (model.pretrained_cfg["mean"], model.pretrained_cfg["std"]) == ((0.25,) * 3, (0.5,) * 3)


@pytest.mark.parametrize("config", [{"num_attention_heads": 6}, {"hidden_act": "relu"}, {"model_type": "bert"}])
def test_resolve_refuses_a_transformers_model_that_would_compute_other_features(tmp_path, vit, config):
    with pytest.raises(InputError, match=f"has {next(iter(config))}="):
        EncoderSpec.resolve(write_transformers_vit(tmp_path, vit, **config))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"blocks.3.mlp.fc1.weight": None}, "blocks.3.mlp.fc1.weight is missing"),
        ({"blocks.3.mlp.fc1.bias": torch.zeros(5)}, r"has shape \(5,\), not \(768,\)"),
        ({"blocks.12.norm1.weight": torch.zeros(192)}, "blocks.12.norm1.weight is not part"),
        ({"blocks.0.ls1.gamma": torch.zeros(192)}, "ls1.gamma is not part"),
        ({"dist_token": torch.zeros(1, 1, 192)}, "dist_token is not part"),
        ({"blocks.0.norm1.bias": torch.full((192,), torch.nan)}, "contains NaN"),
    ],
)
def test_build_refuses_weights_that_do_not_fit(tmp_path, vit, changes, message):
    with pytest.raises(InputError, match=message):
        load_checkpoint(tmp_path, vit | changes, "vit_tiny_patch16_224")


def test_read_checkpoint_names_the_legacy_format(tmp_path):
    with pytest.raises(InputError, match=r"before PyTorch 1\.6"):
        load_checkpoint(tmp_path, {"weight": torch.zeros(1)}, _use_new_zipfile_serialization=False)


def test_read_checkpoint_runs_no_code(tmp_path, resnet):
    class CreatesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    class WritesArray:
        def __reduce__(self):
            return np.save, (str(tmp_path / "array.npy"), [1])

    with pytest.raises(InputError, match=r"plain weights.*mkdir"):
        load_checkpoint(tmp_path, {"model": resnet, "args": CreatesDirectory()})
    load_checkpoint(tmp_path, {"model": resnet, "args": WritesArray()})
    assert [path.name for path in tmp_path.iterdir()] == ["weights.pth"]


@pytest.mark.parametrize(("tag", "mean"), [("", IMAGENET_MEAN), (".augreg_in21k", (0.5, 0.5, 0.5))])
def test_a_plain_vit_checkpoint_gets_imagenet_statistics_unless_a_tag_is_named(tmp_path, vit, tag, mean):
    assert load_checkpoint(tmp_path, vit, f"vit_tiny_patch16_224{tag}").pretrained_cfg["mean"] == mean


def test_pixel_statistics_pass_through_pretraining_and_training(tmp_path, vit, centres):
    save_file(vit, tmp_path / "dino.safetensors")
    settings = {"size": 32, "steps": 1, "batch": 2, "tuned": 0.1}
    mucosa.pretrain(
        make_class_dataset(tmp_path / "data", 4),
        tmp_path / "encoder",
        encoder=f"vit_tiny_patch16_224={tmp_path / 'dino.safetensors'}",
        settings=settings | {"curate": False, "hidden": 8, "output": 8, "monitor_size": None},
    )
    settings |= {"head": "mask_rcnn", "rois": 4}
    mucosa.train(centres[0], tmp_path / "run", encoder=tmp_path / "encoder", settings=settings, folds="none")
    assert load_file(tmp_path / "run/trunk.safetensors")["normalise.mean"] / 255 == pytest.approx(IMAGENET_MEAN)
    _, members = load_ensemble(RunDirectory(tmp_path / "run"))
    assert members[0].model.transform.image_mean == IMAGENET_MEAN
