import torch
from lightly.utils.lars import LARS

from mucosa.recipes.schema import BaseRecipe
from mucosa.training.optimizers import build_optimizer

RECIPE = BaseRecipe(name="", encoder="", size=28, tuned=0, steps=1, batch=1, lr=0.3, weight_decay=0.1)


def train_convolution(create_optimizer):
    torch.manual_seed(0)
    layer = torch.nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
    optimizer = create_optimizer(layer)
    for _ in range(4):
        optimizer.zero_grad()
        layer(torch.randn(2, 3, 4, 4)).square().mean().backward()
        optimizer.step()
    return layer.state_dict()


def test_build_optimizer_equals_lightlys_lars():
    recipe = RECIPE.model_copy(update={"optimiser": "lars"})
    actual = train_convolution(lambda layer: build_optimizer(recipe, layer.parameters()))
    expected = train_convolution(
        lambda layer: LARS([{"params": [layer.weight], "weight_decay": 0.1}, {"params": [layer.bias]}], 0.3, 0.9)
    )
    torch.testing.assert_close(actual, expected)


def test_build_optimizer_assigns_rates_and_decay_by_parameter():
    head, encoder, embedding = (torch.nn.Parameter(torch.zeros(2, 2)) for _ in range(3))
    bias = torch.nn.Parameter(torch.zeros(2))
    recipe = RECIPE.model_copy(update={"encoder_lr": 0.01})
    optimizer = build_optimizer(recipe, [head, bias, encoder, embedding], [encoder, embedding], [embedding], 0.5)
    options = {
        item: (group["lr"], group["weight_decay"]) for group in optimizer.param_groups for item in group["params"]
    }
    assert [options[item] for item in (head, bias, encoder, embedding)] == [
        (0.3, 0.1),
        (0.15, 0),
        (0.01, 0.1),
        (0.01, 0),
    ]
