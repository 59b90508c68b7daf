import csv
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from factories import make_class_dataset
from safetensors.numpy import load_file, save_file
from scipy.stats import ttest_ind
from typer.testing import CliRunner

import mucosa
from mucosa.cli.app import app
from mucosa.evaluation.model_comparison import adjust_holm

STORED_RUN = Path(__file__).parents[1] / "stored/format-1/run"


def evaluate_table(directory, data, error_count, prefix="", groups=None):
    """Score a table that is wrong on the first `error_count` of 40 frames."""
    lines = [f"{prefix}{n:04},{0.9 if (n % 2 == 1) != (n < error_count) else 0.1}" for n in range(40)]
    directory.with_suffix(".csv").write_text("\n".join(["file,score", *lines]))
    mucosa.evaluate(directory.with_suffix(".csv"), data, directory, normal="clear", groups=groups)
    return directory


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return make_class_dataset(tmp_path_factory.mktemp("compare") / "data", 40)


def test_compare_pairs_frames_by_their_pixels(data, tmp_path):
    renamed = shutil.copytree(data, tmp_path / "renamed")
    for file in list(renamed.rglob("*.png")):
        file.rename(file.with_stem(f"x{file.stem}"))
    a, b = evaluate_table(tmp_path / "a", data, 16), evaluate_table(tmp_path / "b", renamed, 4, "x")
    result = mucosa.compare(a, b)
    difference = result["difference"]["accuracy"]
    assert difference["value"] == pytest.approx(0.3) and 0.1 < difference["low"] < 0.3 < difference["high"] < 0.55
    assert "accuracy" in result["significant"] and ") *" in CliRunner().invoke(app, ["compare", str(a), str(b)]).stdout
    assert mucosa.compare(a, a)["difference"]["accuracy"] == {"value": 0, "low": 0, "high": 0}


def test_compare_marks_nothing_with_two_patients(data, tmp_path):
    groups = tmp_path / "groups.csv"
    groups.write_text("\n".join(["file,patient", *(f"{n:04},P{n % 4 // 2}" for n in range(40))]))
    a, b = (
        evaluate_table(tmp_path / "a", data, 14, groups=groups),
        evaluate_table(tmp_path / "b", data, 0, groups=groups),
    )
    result = mucosa.compare(a, b)
    assert result["difference"]["accuracy"] == {"value": pytest.approx(0.35), "low": None, "high": None}
    assert (result["significant"], result["warning_kinds"]) == ([], ["few_groups"])
    assert "*" not in CliRunner().invoke(app, ["compare", str(a), str(b)]).stdout


def test_compare_marks_nothing_between_two_seeds_of_one_method(tmp_path):
    worse = shutil.copytree(STORED_RUN, tmp_path / "worse")
    columns = load_file(worse / "cases.safetensors")
    save_file(columns | {"overlaps": columns["overlaps"] / 2}, worse / "cases.safetensors")
    update_json(worse / "model.json", seed=1)
    result = mucosa.compare(STORED_RUN, worse)
    assert result["difference"]["dice"]["high"] < 0
    assert (result["significant"], result["warning_kinds"]) == ([], ["seeds"])

    update_json(worse / "model.json", recipe=json.loads((worse / "model.json").read_text())["recipe"] | {"lr": 1})
    assert "dice" in mucosa.compare(STORED_RUN, worse)["significant"]


def test_compare_recognizes_seeds_in_evaluations(tmp_path):
    other = shutil.copytree(STORED_RUN, tmp_path / "other")
    update_json(other / "model.json", seed=1)
    for name, run in (("a", STORED_RUN), ("b", other)):
        mucosa.evaluate(run, STORED_RUN.parent / "data/outlines", tmp_path / name)
    assert "seeds" in mucosa.compare(tmp_path / "a", tmp_path / "b")["warning_kinds"]


def test_compare_migrates_every_metric_and_warning_of_format_1(tmp_path):
    run = shutil.copytree(STORED_RUN, tmp_path / "run")
    biased = "Each member's checkpoint was picked on the frames that score it, so these scores are optimistic."
    update_json(run / "metrics.json", warnings=["3 frames have no label.", biased])
    result = mucosa.compare(STORED_RUN, run)
    assert (result["warnings"], result["warning_kinds"]) == ([f"B: {biased}"], ["optimistic"])
    for name, stored in json.loads((run / "metrics.json").read_text())["overall"].items():
        assert (result["b"][name] and result["b"][name]["value"]) == pytest.approx(stored and stored["value"]), name
    assert result["b"]["precision_predicted_frames"] is None


def test_compare_selects_warnings_by_kind_and_not_by_wording(data, tmp_path):
    a = evaluate_table(tmp_path / "a", data, 0)
    update_json(a / "metrics.json", warnings=["An optimistic name.", "A leak."], warning_kinds=["other", "optimistic"])
    assert mucosa.compare(a, a)["warnings"] == ["A: A leak.", "B: A leak."]


def read_table(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_compare_tabulates_many_models_by_test_set(data, tmp_path, visit):
    datasets = {"data": data, "other": make_class_dataset(tmp_path / "other", 40, first=40)}
    directories = []
    for offset, (name, dataset) in zip((0, 40), datasets.items(), strict=True):
        for model, error_count in (("weak", 18), ("a_b|<i>", 17), ("strong", 0)):
            lines = [f"{n + offset:04},{0.9 if (n % 2 == 1) != (n < error_count) else 0.1}" for n in range(40)]
            (tmp_path / model).mkdir(exist_ok=True)
            (tmp_path / model / f"{name}.csv").write_text("\n".join(["file,score", *lines]))
            directories.append(tmp_path / f"result-{len(directories)}")
            mucosa.evaluate(tmp_path / model / f"{name}.csv", dataset, directories[-1], normal="clear", centre=name)
    result = mucosa.compare(*directories, out=tmp_path / "page")
    tests = [test for test in result["test_sets"]["other"]["tests"] if test["metric"] == "accuracy"]
    assert [test["significant"] for test in tests] == [False, True, True]
    assert tests[0]["p"] > 0.5 and tests[1]["p"] < tests[1]["p_holm"]
    rows = read_table(tmp_path / "page/tables/accuracy.csv")
    assert [(row["Model"], row["data"][:5], row["other"][:5]) for row in rows] == [
        ("weak", "0.550", "0.550"),
        ("a_b|<i>", "0.575", "0.575"),
        ("strong", "1.000", "1.000"),
    ]
    page = visit(tmp_path / "page/report.html")
    assert " ".join(page.locator("#accuracy td").first.inner_text().split()) == rows[0]["data"]
    assert page.locator("i").count() == 0 and page.locator(".figure-roc_1 polyline").count() == 3
    assert r"| a\_b\|\<i\> | 0.575" in (tmp_path / "page/tables/accuracy.md").read_text()
    assert r"a\_b\textbar{}\textless{}i\textgreater{} & 0.575" in (tmp_path / "page/tables/accuracy.tex").read_text()
    assert "* accuracy, result-2 - result-0" in CliRunner().invoke(app, ["compare", *map(str, directories[:3])]).stdout
    for selection in (directories[2:4], directories[:4]):
        with pytest.raises(mucosa.InputError, match="result-3") as error:
            mucosa.compare(*selection)
        assert "no frame in common" in str(error.value)


def test_compare_averages_seeds_and_counts_their_spread_in_the_test(tmp_path):
    runs = []
    for name, lr, factors in (("base", 1, (1, 0.2)), ("new", 2, (0.9, 0.1))):
        for seed, factor in enumerate(factors):
            runs.append(run := shutil.copytree(STORED_RUN, tmp_path / f"{name}-seed{seed}"))
            columns = load_file(run / "cases.safetensors")
            save_file(columns | {"overlaps": np.full_like(columns["overlaps"], factor)}, run / "cases.safetensors")
            recipe = json.loads((run / "model.json").read_text())["recipe"] | {"lr": lr}
            update_json(run / "model.json", seed=seed, recipe=recipe)
    result = mucosa.compare(*runs, out=tmp_path / "page")
    row = read_table(tmp_path / "page/tables/models.csv")[0]
    assert result["models"] == ["base", "new"] and row["Dice"].startswith("0.600 ± 0.566")
    test = next(iter(result["test_sets"].values()))["tests"][0]
    assert test["difference"]["high"] < 0 and not test["significant"]
    assert test["p"] == pytest.approx(ttest_ind([1, 0.2], [0.9, 0.1], equal_var=False).pvalue)


def test_adjust_holm_matches_a_worked_example():
    assert adjust_holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])


def test_compare_returns_a_dict_that_a_notebook_shows_as_a_table():
    result = mucosa.compare(STORED_RUN, STORED_RUN)
    assert "<table" in result._repr_html_() and json.loads(json.dumps(result)) == result
    assert type(pickle.loads(pickle.dumps(result))) is dict
