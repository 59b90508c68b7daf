from copy import deepcopy

import pytest
import timm
import torch
from factories import make_class_dataset, make_image
from safetensors.torch import load_file, save_file

import mucosa
from mucosa import InputError
from mucosa.models.base import Targets
from mucosa.models.builder import ModelSpec
from mucosa.models.encoders.adapter import to_feature_map
from mucosa.models.encoders.recipe import load_recipe_and_encoder
from mucosa.models.encoders.spec import EncoderSpec
from mucosa.models.registry import create_training_builder, load_training_recipe
from mucosa.models.trunk import HIDDEN_STATE, select_rows
from mucosa.recipes.schema import PretrainRecipe
from mucosa.training.pretraining.network import check_encoder, merge_encoder_weights, split_encoder

pytestmark = pytest.mark.usefixtures("narrow_models")

TRANSFORMERS = [
    "vit_small_patch14_dinov2",
    "vit_small_patch16_dinov3",
    "deit_tiny_patch16_224",
    "deit_tiny_distilled_patch16_224",
    "beit_base_patch16_224",
    "eva02_tiny_patch14_224",
]
HIERARCHICAL = [
    "pvt_v2_b0",
    "swin_tiny_patch4_window7_224",
    "hiera_tiny_224",
    "hiera_small_abswin_256",
    "sam2_hiera_tiny",
    "convnext_atto",
    "resnet18",
    "test_efficientnet",
    "mobilenetv4_conv_small_035",
]
ENCODERS = TRANSFORMERS + HIERARCHICAL
SMALL_SIZES = {"size": 96, "train_size": 64, "width": 32}


def create_builder(encoder, task="localise", **overrides):
    overrides = {"encoder": encoder, "pretrained": False} | SMALL_SIZES | overrides
    recipe, spec = load_training_recipe("default", ("train", task), overrides)
    return create_training_builder(ModelSpec(spec, recipe, task, class_count=1))


def make_pixels(size, count=2):
    return torch.randint(256, (count, size, size, 3), dtype=torch.uint8)


def randomize_small_parameters(model):
    """Position biases and layer scales start near zero, where a mistake in them would not show."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if any(part in name for part in ("bias_table", "pos_embed", "gamma")):
                parameter.normal_(0, 0.5)
    return model.eval()


@torch.no_grad()
def run_stages(adapter, images):
    feature_maps = []
    for stage in adapter.stages:
        images = stage(images)
        feature_maps.append(to_feature_map(images, adapter.prefix_token_count))
    return feature_maps


@pytest.mark.parametrize("name", ENCODERS)
def test_adapter_features_equal_those_of_timm(name):
    spec, size = EncoderSpec(name), 112 if name in TRANSFORMERS else 128
    model, images = randomize_small_parameters(spec.build(size)), torch.randn(2, 3, size, size)
    expected = model.forward_intermediates(images, intermediates_only=True)
    adapter = spec.create_adapter(model)
    feature_maps = run_stages(adapter, images)
    torch.testing.assert_close(feature_maps[-len(expected) :], expected)
    assert [x.shape[1] for x in feature_maps] == adapter.out_channels
    assert [size // x.shape[2] for x in feature_maps] == adapter.strides


@pytest.mark.parametrize("name", ["vit_small_patch16_dinov3", "eva02_tiny_patch14_224", "hiera_tiny_224"])
def test_adapter_at_another_size_equals_timm_built_for_that_size(name, tmp_path):
    size, spec = 112 if name in TRANSFORMERS else 128, EncoderSpec(name, tmp_path / "weights.safetensors")
    save_file(randomize_small_parameters(EncoderSpec(name).build(64, keep_positions=True)).state_dict(), spec.source)
    images = torch.randn(2, 3, size, size)
    expected = spec.build(size).eval().forward_intermediates(images, indices=1, intermediates_only=True)[0]
    actual = run_stages(spec.create_adapter(spec.build(64, keep_positions=True).eval()), images)[-1]
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_beit_uses_the_centre_of_its_bias_table_on_a_smaller_grid():
    spec, images = EncoderSpec("beit_base_patch16_224"), torch.randn(1, 3, 64, 64)
    large, small = randomize_small_parameters(spec.build(64, keep_positions=True)), spec.build(64).eval()
    weights = large.state_dict()
    for name in [name for name in weights if name.endswith("bias_table")]:
        table = weights[name]
        weights[name] = torch.cat([table[:-3].view(27, 27, -1)[10:17, 10:17].flatten(0, 1), table[-3:]])
    small.load_state_dict(weights)
    expected = small.forward_intermediates(images, indices=1, intermediates_only=True)[0]
    torch.testing.assert_close(run_stages(spec.create_adapter(large), images)[-1], expected)


@pytest.mark.parametrize("name", ENCODERS)
def test_default_recipe_tunes_a_checkpoint_of_another_size(name, tmp_path):
    save_file(timm.create_model(name).state_dict(), tmp_path / "weights.safetensors")
    builder = create_builder(f"{name}={tmp_path / 'weights.safetensors'}")
    member = builder.build_member([0])
    with torch.no_grad():
        features = select_rows(builder.trunk(make_pixels(64, 3)), torch.tensor([0, 2]))
    member.compute_loss(features, Targets(1, masks=torch.ones(2, 64, 64, dtype=torch.uint8))).sum().backward()
    gradients = [parameter.grad for parameter in member.get_encoder_parameters()]
    assert gradients and all(gradient is not None for gradient in gradients)


@pytest.mark.parametrize("name", ENCODERS)
def test_default_pretraining_changes_weights_that_default_training_uses(name, tmp_path):
    overrides = {"encoder": name, "pretrained": False, "method": "moco", "monitor_size": 64}
    recipe, spec = load_recipe_and_encoder(PretrainRecipe, "default", ("pretrain", "moco"), overrides)
    check_encoder(spec, recipe, seed=0)
    _, trainable, _ = split_encoder(spec, recipe, seed=0)
    tuned_weights = {key: torch.full_like(tensor, 0.125) for key, tensor in trainable.state_dict().items()}
    save_file(merge_encoder_weights(spec, recipe, 0, tuned_weights), tmp_path / "weights.safetensors")
    member = create_builder(f"{name}={tmp_path / 'weights.safetensors'}").build_member([0])
    for parameter in member.get_encoder_parameters():
        torch.testing.assert_close(parameter, torch.full_like(parameter, 0.125), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("deit_tiny_distilled_patch16_224", {"pos_embed", "cls_token", "dist_token"}),
        ("vit_small_patch16_dinov3", {"cls_token", "reg_token"}),
        ("beit_base_patch16_224", {"cls_token", "bias_table"}),
        ("swin_tiny_patch4_window7_224", {"relative_position_bias_table"}),
        ("hiera_small_abswin_256", {"pos_embed", "pos_embed_win"}),
        ("sam2_hiera_tiny", {"pos_embed", "pos_embed_window"}),
    ],
)
def test_get_no_decay_parameters_finds_positions_and_tokens(name, expected):
    member = create_builder(name, tuned=1).build_member([0])
    no_decay = set(member.get_no_decay_parameters())
    assert {key.rpartition(".")[2] for key, value in member.named_parameters() if value in no_decay} == expected


def test_dense_head_accepts_a_size_that_the_stride_does_not_divide():
    builder = create_builder("convnext_atto", size=300, train_size=224)
    assert builder.build_member([0])(builder.trunk(make_pixels(300)))["map"].shape == (2, 1, 148, 148)


def test_fallback_encoder_is_wholly_frozen_or_wholly_tuned():
    name, pixels = "xcit_nano_12_p16_224", make_pixels(64)
    with pytest.raises(InputError, match="tuned=0 or --set tuned=1"):
        create_builder(name)
    frozen, tuned = create_builder(name, tuned=0), create_builder(name, tuned=1)
    assert HIDDEN_STATE not in frozen.trunk(pixels)
    outputs = [builder.build_member([0]).eval()(builder.trunk(pixels)) for builder in (frozen, tuned)]
    torch.testing.assert_close(*outputs)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"encoder": "convnext_atto", "taps": [0.25, 0.75], "tuned": 0.42}, "tuned=0.42 would tune no weight"),
        ({"encoder": "convnext_atto", "size": 28}, r"(?s)cannot run at size=28.*--set size=224"),
        ({"encoder": "resnet18", "size": 32}, "cannot run at size=32.*more than 1 value per channel"),
        ({"encoder": "test_coatnet", "size": 96}, r"(?s)cannot run at size=96.*--set size=\d+"),
    ],
)
def test_train_refuses_an_unusable_encoder_before_writing(settings, message, class_folders, tmp_path):
    with pytest.raises(InputError, match=message):
        mucosa.train(class_folders, tmp_path / "run", settings=settings | {"pretrained": False})
    assert not (tmp_path / "run").exists()


def test_pretrain_refuses_an_unusable_size_before_writing(class_folders, tmp_path):
    settings = {"encoder": "convnext_atto", "pretrained": False, "monitor_size": 28}
    with pytest.raises(InputError, match="cannot run at monitor_size=28"):
        mucosa.pretrain(class_folders, tmp_path / "run", settings=settings)
    assert not (tmp_path / "run").exists()


def test_check_trainable_changes_neither_statistics_nor_random_state():
    builder = create_builder("resnet18")
    expected = deepcopy([builder.trunk.state_dict(), builder.build_member([0]).state_dict(), torch.get_rng_state()])
    builder.check_trainable()
    actual = [builder.trunk.state_dict(), builder.build_member([0]).state_dict(), torch.get_rng_state()]
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)
    assert not any(tensor for key, tensor in actual[0].items() if key.endswith("num_batches_tracked"))


@pytest.mark.parametrize("name", ["vit_small_patch16_dinov3", "swin_tiny_patch4_window7_224", "pvt_v2_b0"])
def test_mask_rcnn_detects_on_frames_of_any_shape(name):
    builder = create_builder(name, head="mask_rcnn", size=64, max_size=96, rois=4)
    outputs = builder.build_member([0]).eval()({"pixels": make_pixels(96, 1)[:, :64]})
    assert outputs["boxes"].shape[::2] == (1, 4)


@pytest.mark.parametrize("name", ["beit_base_patch16_224", "hiera_tiny_224"])
def test_mask_rcnn_on_a_fixed_size_encoder_needs_one_size(name):
    with pytest.raises(InputError, match=r"(?s)cannot run at train_size=64.*train_size=none"):
        create_builder(name, head="mask_rcnn")
    create_builder(name, head="mask_rcnn", train_size=None)


def test_pretrain_train_predict_and_export_with_rope(tmp_path):
    data = make_class_dataset(tmp_path / "data", 8)
    settings = {"size": 32, "steps": 1, "batch": 4}
    name, pretraining = "vit_small_patch16_dinov3", {"pretrained": False, "curate": False, "hidden": 8, "output": 8}
    mucosa.pretrain(data, tmp_path / "encoder", encoder=name, settings=settings | pretraining)
    settings |= {"size": 48, "width": 32, "taps": [0.5], "tuned": 0.7, "precision": "fp32"}
    mucosa.train(data, tmp_path / "run", encoder=tmp_path / "encoder", settings=settings, folds="none")
    mucosa.export(tmp_path / "run", tmp_path / "export")
    run, export = (mucosa.load(tmp_path / name).predict(make_image(0)) for name in ("run", "export"))
    assert export.probabilities == pytest.approx(run.probabilities, abs=1e-4)
    assert load_file(tmp_path / "encoder/encoder.safetensors").keys() == timm.create_model(name).state_dict().keys()
