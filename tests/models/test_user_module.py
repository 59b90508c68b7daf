import json
from copy import deepcopy

import pytest
import torch
from factories import make_image
from safetensors.torch import load_file
from torch import nn

import mucosa
from mucosa import InputError
from mucosa.models.user_module import UserModuleMember

SETTINGS = {"size": 32, "steps": 2, "batch": 4, "fold_count": 2, "precision": "fp32"}


def build_segmenter(channel_count=1, activation=nn.ReLU):
    layers = [nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), activation(), nn.Conv2d(16, channel_count, 3, padding=1)]
    return nn.Sequential(*layers)


class Classifier(nn.Module):
    """Has a frozen layer and tied weights, and calls `view`, which fails on channels-last tensors."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 4, 8, 8).requires_grad_(False)
        self.first, self.second, self.output = nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 2)
        self.second.weight = self.first.weight

    def forward(self, images):
        return self.output(self.second(self.first(self.stem(images).view(images.shape[0], -1)).relu()))


@pytest.fixture(scope="module")
def segmenter_run(centres, tmp_path_factory):
    run = tmp_path_factory.mktemp("module") / "run"
    settings = SETTINGS | {"steps": 80, "batch": 8, "lr": 0.02, "augment": "none"}
    return run, mucosa.train(centres[:2], run, module=build_segmenter, settings=settings)


def test_train_scores_a_module_out_of_fold_and_describes_it(segmenter_run):
    run, metrics = segmenter_run
    assert metrics["overall"]["dice"]["value"] > 0.3
    assert len(json.loads((run / "model.json").read_text())["members"]) == 2
    report = (run / "report.html").read_text()
    assert "module (Sequential)" in report and "dinov2" not in report


def test_export_of_a_module_predicts_without_it(segmenter_run, tmp_path):
    run, _ = segmenter_run
    mucosa.export(run, tmp_path, module=build_segmenter())
    expected = mucosa.load(run, module=build_segmenter).predict(make_image(0))
    assert expected.mask.any()
    assert (mucosa.load(tmp_path).predict(make_image(0)).mask == expected.mask).mean() > 0.999


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (None, "pass module="),
        (build_segmenter(2), "does not have the layers"),
        (build_segmenter(activation=nn.GELU), "does not have the layers"),
        ("torch.nn.Identity", "gave a str"),
    ],
)
def test_load_needs_a_module_of_the_same_structure(segmenter_run, module, message):
    with pytest.raises(InputError, match=message):
        mucosa.load(segmenter_run[0], module=module)


def test_train_copies_an_instance_and_keeps_its_frozen_and_tied_weights(class_folders, tmp_path):
    module = Classifier()
    initial = deepcopy(module.state_dict())
    mucosa.train(class_folders, tmp_path, module=module, settings=SETTINGS, normal="clear")
    torch.testing.assert_close(module.state_dict(), initial, atol=0, rtol=0)
    weights = load_file(tmp_path / "members/1/weights.safetensors")
    assert torch.equal(weights["network.stem.weight"], initial["stem.weight"])
    assert torch.equal(weights["network.first.weight"], weights["network.second.weight"])
    assert not torch.equal(weights["network.first.weight"], initial["first.weight"])
    assert mucosa.load(tmp_path, module=Classifier).predict(make_image(0)).probabilities.sum() == pytest.approx(1)

    assert mucosa.train(class_folders, tmp_path, module=module, settings=SETTINGS, normal="clear")
    with pytest.raises(InputError, match="holds another job"):
        mucosa.train(class_folders, tmp_path, module=Classifier(), settings=SETTINGS, normal="clear")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"module": build_segmenter(3)}, r"(?s)returned shape \(2, 3, 16, 16\).*\(batch, 1, height, width\)"),
        ({"module": Classifier}, r"returned shape \(2, 2\)"),
        ({"module": nn.Conv2d(1, 1, 1)}, "cannot run at size=32.*RuntimeError"),
        ({"module": build_segmenter().requires_grad_(False)}, "no parameter with requires_grad"),
        ({"module": nn.Conv2d}, "cannot be built.*TypeError"),
        ({"module": nn.LazyConv2d(1, 1)}, "lazy parameters"),
        ({"module": build_segmenter, "encoder": "resnet18"}, "encoder='resnet18' cannot be combined"),
    ],
)
def test_train_refuses_an_unusable_module_before_writing(centres, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        mucosa.train(centres[:2], tmp_path / "run", settings=SETTINGS, **options)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("class_count", [1, 3])
def test_forward_converts_softmax_logits_to_lesion_and_class_logits(class_count):
    logits, inputs = torch.randn(1, class_count + 1, 5, 7), []

    class ReturnsDictionary(nn.Module):
        def forward(self, images):
            inputs.append(images)
            return {"out": logits, "aux": None}

    pixels = torch.tensor([255, 51, 0], dtype=torch.uint8).expand(1, 4, 4, 3)
    output = UserModuleMember(ReturnsDictionary(), "map", class_count)({"pixels": pixels})["map"]
    assert inputs[0][0, :, 0, 0].tolist() == pytest.approx([1, 0.2, 0])
    torch.testing.assert_close(output[:, 0].sigmoid(), 1 - logits.softmax(dim=1)[:, 0])
    torch.testing.assert_close(output[:, 1:], logits[:, 1:] if class_count > 1 else logits[:, :0])
