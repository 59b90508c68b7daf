"""Everything that an earlier release stored still opens.

`stored/format-<n>/` was written by the last release of that format, from generated frames and tiny networks.
`predictions.json` holds that release's output on `data/query.png`. `architectures/` pins the tensor names of networks
that are too large to store, and `unfinished.json` the calls that resume each interrupted job.
"""

import json
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import mucosa
from mucosa import InputError
from mucosa.artifacts.migrations import FORMAT_VERSION

STORED = Path(__file__).parent / "stored/format-1"
PREDICTIONS = json.loads((STORED / "predictions.json").read_text())
UNFINISHED_JOBS = json.loads((STORED / "unfinished.json").read_text())


def make_tensor(name, shape):
    """Return the weights that the stored predictions of `architectures/` were made with."""
    values = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape)
    if len(shape) > 1:
        values = values / np.sqrt(np.prod(shape[1:]))
    elif name.endswith(("weight", "running_var")):
        values = 1 + 0.05 * values
    elif name.startswith("normalise"):
        values = 100 + values
    else:
        values = 0.1 * values
    return np.asarray(values, np.float32)


def write_pinned_run(name, directory):
    pinned = json.loads((STORED / f"architectures/{name}.json").read_text())
    (directory / "members/1").mkdir(parents=True)
    (directory / "model.json").write_text(json.dumps(pinned["model"]))
    for file, shapes in pinned["tensors"].items():
        save_file({key: make_tensor(key, shape) for key, shape in shapes.items()}, directory / file)
    return directory


@pytest.mark.parametrize("name", PREDICTIONS)
def test_load_reproduces_the_stored_predictions(name, tmp_path):
    directory = STORED / name if (STORED / name).is_dir() else write_pinned_run(name, tmp_path)
    findings, expected = mucosa.load(directory).predict(STORED / "data/query.png"), PREDICTIONS[name]
    if "probabilities" in expected:
        np.testing.assert_allclose(findings.probabilities, expected["probabilities"], atol=2e-3)
        assert findings.heat.mean() == pytest.approx(expected["heat_mean"], abs=5e-3)
    else:
        np.testing.assert_allclose(findings.boxes.xyxy[:3], expected["boxes"], atol=0.3)
        np.testing.assert_allclose(findings.boxes.scores[:3], expected["scores"], atol=2e-3)


@pytest.mark.parametrize(("name", "metric"), [("run", "dice"), ("run", "map"), ("evaluation", "auroc")])
def test_compare_reproduces_the_stored_metrics(name, metric):
    expected = json.loads((STORED / name / "metrics.json").read_text())["overall"][metric]
    assert mucosa.compare(STORED / name, STORED / name)["a"][metric]["value"] == pytest.approx(expected["value"])


def test_compare_pairs_a_stored_evaluation_with_a_new_one(tmp_path):
    mucosa.evaluate(STORED / "vit-attention", STORED / "data/classes", tmp_path, normal="clear")
    result = mucosa.compare(STORED / "evaluation", tmp_path)
    assert (result["cases"], result["difference"]["accuracy"]["value"]) == (16, 0)


def test_train_starts_from_a_stored_pretraining_run(tmp_path):
    settings = {"size": 32, "width": 32, "steps": 1, "fold_count": 2, "precision": "fp32"}
    mucosa.train(STORED / "data/classes", tmp_path, recipe="fast", encoder=STORED / "encoder", settings=settings)
    np.testing.assert_array_equal(
        load_file(tmp_path / "trunk.safetensors")["stages.2.0.blocks.0.conv_dw.weight"],
        load_file(STORED / "encoder/encoder.safetensors")["stages.2.blocks.0.conv_dw.weight"],
    )
    assert len(load_file(tmp_path / "seen.safetensors")["unlabelled"]) == 16


@pytest.mark.parametrize("name", UNFINISHED_JOBS)
def test_a_stored_unfinished_job_resumes_to_the_same_weights(name, tmp_path, monkeypatch):
    job = UNFINISHED_JOBS[name]
    directory = shutil.copytree(STORED / name, tmp_path / name)
    monkeypatch.chdir(STORED)
    getattr(mucosa, job["command"])(out=directory, **job["arguments"])
    weights = load_file(directory / job["weights"])
    assert {key: np.abs(weights[key].astype(float)).sum() for key in job["sums"]} == pytest.approx(job["sums"], 1e-4)


def test_load_asks_for_an_upgrade_on_a_later_format(tmp_path):
    run = shutil.copytree(STORED / "run", tmp_path / "run")
    (run / "model.json").write_text(json.dumps({"format": FORMAT_VERSION + 1}))
    with pytest.raises(InputError, match="Upgrade"):
        mucosa.load(run)
