import csv

import pytest
from factories import make_image, save_image

import mucosa
from mucosa.reports.score_tables import describe_weakest_centres


@pytest.fixture(scope="module")
def evaluation(tmp_path_factory):
    """Nine patients, of whom the first has eight frames and the others two. Only the first one's are wrong."""
    root = tmp_path_factory.mktemp("subgroups")
    labels, scores = ["file,label,patient,video,Sex,age,Surname,findings_text,exam"], ["file,score"]
    for index in range(24):
        patient, is_polyp = max(0, index // 2 - 3), index % 2 == 1
        save_image(root / f"data/{index}.png", make_image(index))
        cells = [f"{index}.png", "polyp" if is_polyp else "clear", f"SECRET{patient}", f"clip{patient}"]
        cells += ["f" if patient == 0 else "M" if patient % 2 else "m", 40 + patient, f"SECRET{patient % 2}"]
        labels.append(",".join(map(str, [*cells, f"SECRET {patient % 2}", f"2024-01-0{patient % 2}"])))
        scores.append(f"{index}.png,{0.9 if is_polyp != (patient == 0) else 0.1}")
    (root / "data/labels.csv").write_text("\n".join(labels))
    (root / "scores.csv").write_text("\n".join(scores))
    return mucosa.evaluate(root / "scores.csv", root / "data", root / "out", normal="clear"), root / "out"


def test_evaluate_counts_each_patient_once(evaluation):
    summary, directory = evaluation
    assert summary["overall"]["accuracy"]["value"] == pytest.approx(16 / 24)
    assert summary["patients"]["metrics"]["accuracy"]["value"] == pytest.approx(8 / 9)
    patients, cases = (
        list(csv.DictReader((directory / name).read_text().splitlines()))
        for name in ("tables/by_patient.csv", "cases.csv")
    )
    assert [(row["patient"], row["frames"]) for row in patients if row["accuracy"] == "0.0"] == [("SECRET0", "8")]
    assert (cases[0]["patient"], cases[0]["video"]) == ("SECRET0", "clip0")


def test_evaluate_slices_by_categories_and_tertiles_but_not_by_identifiers(evaluation):
    summary, directory = evaluation
    assert list(summary["by_column"]) == ["Sex", "age"]
    accuracies = {name: entry["metrics"]["accuracy"]["value"] for name, entry in summary["by_column"]["Sex"].items()}
    assert accuracies == {"f": 0, "M": 1}
    assert [entry["frames"] for entry in summary["by_column"]["age"].values()] == [8, 8, 8]
    assert not any("SECRET" in (directory / name).read_text() for name in ("metrics.json", "report.html"))


@pytest.mark.parametrize(("high", "expected"), [(0.6, "clearly worse at B"), (0.9, "weakest centre is B, though")])
def test_describe_weakest_centres_goes_by_the_interval(high, expected):
    good = {"sensitivity": {"value": 0.8, "low": 0.7, "high": 0.9}}
    centres = {"A": good, "B": {"sensitivity": {"value": 0.5, "low": 0.4, "high": high}}, "C": good}
    (sentence,) = describe_weakest_centres({"by_centre": centres})
    assert expected in sentence
