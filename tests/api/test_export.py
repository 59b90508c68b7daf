import subprocess
import sys

import numpy as np
import pytest
from factories import CONVERGING_SETTINGS, SMOKE_SETTINGS, make_image, save_image

import mucosa
from mucosa import InputError
from mucosa.exporting.verification import check_outputs_match


@pytest.fixture(scope="module")
def exported(localiser, tmp_path_factory):
    mucosa.export(localiser, out := tmp_path_factory.mktemp("export"))
    return out


def test_export_scores_as_its_run_and_keeps_its_provenance(localiser, exported, centres, tmp_path):
    expected, actual = (
        mucosa.evaluate(model, centres[3], tmp_path / name)["overall"]
        for name, model in (("a", localiser), ("b", exported))
    )
    for name in ("dice", "map", "lesion_sensitivity"):
        assert expected[name]["value"] == pytest.approx(actual[name]["value"], abs=1e-4)
    with pytest.raises(InputError, match="none can be scored"):
        mucosa.evaluate(exported, centres[0], tmp_path / "seen")


def test_export_runs_without_torch_or_the_network(exported, centres, tmp_path):
    program = """
import sys
class TorchBlocker:
    def find_spec(self, name, *arguments):
        if name == "torch":
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, TorchBlocker())
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and sys.exit(event))
import mucosa
model, data, out = sys.argv[1:]
mucosa.predict(model, data, out + "/found")
print(mucosa.evaluate(model, data, out + "/scores")["cases"])
"""
    process = subprocess.run(
        [sys.executable, "-c", program, exported, centres[3], tmp_path], capture_output=True, text=True
    )
    assert process.stdout == "30\n", process.stderr
    assert (
        str(tmp_path.parent).encode() not in (graph := (exported / "model.onnx").read_bytes())
        and b"site-packages" not in graph
    )


@pytest.mark.parametrize(("recipe", "overrides"), [("default", {}), ("paper", {"encoder": "test_resnet"})])
def test_export_keeps_a_classifiers_probabilities_and_heat(class_folders, tmp_path, recipe, overrides):
    mucosa.train(
        class_folders, tmp_path / "run", recipe=recipe, settings=SMOKE_SETTINGS | overrides | {"fold_count": 2}
    )
    save_image(tmp_path / "check/a.png", make_image(800))
    assert mucosa.export(tmp_path / "run", tmp_path / "onnx", data=tmp_path / "check")["frames"] == 1
    expected, actual = (mucosa.load(tmp_path / name).predict(make_image(801)) for name in ("run", "onnx"))
    np.testing.assert_allclose(expected.probabilities, actual.probabilities, atol=1e-4)
    np.testing.assert_allclose(expected.heat, actual.heat, atol=1e-3)


def test_check_outputs_match_refuses_a_different_graph():
    def make_backend(value):
        return lambda images, members: [[{"logits": np.array([value])}]]

    for wrong_value in (1.1, np.nan):
        with pytest.raises(InputError, match="differs"):
            check_outputs_match(make_backend(1), make_backend(wrong_value), [None], 1)


@pytest.mark.parametrize("teacher", ["localiser", "classifier"])
def test_realtime_export_agrees_with_its_teacher(request, teacher, tmp_path):
    for seed in range(2000, 2100):
        save_image(tmp_path / f"frames/{seed}.png", make_image(seed, 2 * (seed % 2)))
    checks = mucosa.export(
        request.getfixturevalue(teacher),
        tmp_path / "small",
        realtime=True,
        data=tmp_path / "frames",
        settings=CONVERGING_SETTINGS | {"encoder_lr": None},
    )
    assert checks["agreement"] > 0.7 and checks["frames"] + checks["distilled_on"] <= 100
    assert mucosa.load(tmp_path / "small").metadata.members == ("student",)
