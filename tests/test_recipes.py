import pytest

from mucosa import InputError
from mucosa.recipes.loader import load_recipe, parse_settings
from mucosa.recipes.schema import PretrainRecipe, TrainRecipe


@pytest.mark.parametrize("name", ["fast", "default", "paper"])
def test_built_in_recipes_cover_both_tasks(name):
    assert load_recipe(TrainRecipe, name, ("train", "classify"), {}).head in ("attention", "linear")
    assert load_recipe(TrainRecipe, name, ("train", "localise"), {}).head in ("dense", "mask_rcnn")


def test_paper_recipe_scales_barlow_twins_rates_by_batch_size():
    recipe = load_recipe(PretrainRecipe, "paper", ("pretrain", "barlow"), {"method": "barlow"})
    assert (recipe.lr, recipe.lr * recipe.bias_lr) == pytest.approx((0.2 * 96 / 256, 0.0048 * 96 / 256))


def test_load_recipe_replaces_the_whole_budget():
    recipe = load_recipe(TrainRecipe, "default", ("train", "localise"), {"steps": 5})
    assert (recipe.steps, recipe.epochs, recipe.minutes) == (5, None, None)


def test_parse_settings_reads_toml_values_and_text():
    assignments = ["lr=1e-3", "taps=[0.5, 1]", "encoder=resnet18", "clip=none", "augment=none", "detail=false"]
    assert list(parse_settings(assignments).values()) == [0.001, [0.5, 1], "resnet18", None, "none", False]


def test_load_recipe_names_every_invalid_setting():
    with pytest.raises(InputError, match=r"(?s)batch.*epoch: there is no such setting\. Try epochs"):
        load_recipe(TrainRecipe, "fast", ("train", "classify"), {"epoch": 3, "batch": 0})
