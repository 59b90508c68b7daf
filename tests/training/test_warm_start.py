from pathlib import Path

import pytest
import torch

from mucosa import InputError
from mucosa.artifacts.run_directory import RunDirectory
from mucosa.models.builder import ModelSpec
from mucosa.models.encoders.spec import EncoderSpec
from mucosa.models.loading import load_ensemble
from mucosa.models.registry import create_builder
from mucosa.recipes.schema import TrainRecipe
from mucosa.training.warm_start import warm_start_from_run

SOURCE = RunDirectory(Path(__file__).parents[1] / "stored/format-1/vit-attention")


def build_student(architecture):
    metadata = SOURCE.metadata
    recipe = TrainRecipe(**metadata.recipe | {"tuned": 1})
    builder = create_builder(ModelSpec(EncoderSpec(architecture), recipe, metadata.task, len(metadata.classes.names)))
    return builder.trunk.eval(), builder.build_member([7]).eval()


def test_warm_start_from_run_reproduces_the_first_member_with_another_split():
    trunk, student = build_student(SOURCE.metadata.architecture)
    warm_start_from_run(trunk, student, SOURCE.metadata.architecture, SOURCE)
    source_trunk, members = load_ensemble(SOURCE)
    size = SOURCE.metadata.preprocessing.size
    pixels = torch.randint(256, (2, size, size, 3), dtype=torch.uint8)
    assert len(trunk.stages) != len(source_trunk.stages)
    torch.testing.assert_close(student(trunk(pixels)), members[0].eval()(source_trunk.eval()(pixels)))


def test_warm_start_from_run_refuses_another_architecture():
    with pytest.raises(InputError, match="cannot initialize test_resnet"):
        warm_start_from_run(*build_student("test_resnet"), "test_resnet", SOURCE)
