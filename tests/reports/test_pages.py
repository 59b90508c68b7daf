import csv
from importlib.metadata import version
from xml.etree import ElementTree

import pytest
from factories import make_image, save_image

import mucosa

INJECTED_LABELS = ["<script>alert(1)<", "=1+1"]


@pytest.fixture(scope="module")
def injection_dataset(tmp_path_factory):
    """Two centres whose labels and file names are markup and formulas. A third of the predictions are wrong."""
    root = tmp_path_factory.mktemp("injection_dataset")
    labels, scores = [["file", "label", "centre"]], [["file", *INJECTED_LABELS]]
    for seed in range(12):
        name = f"{'=A1' if seed % 2 else '<img src=x onerror=alert(1)>'}{seed}.png"
        save_image(root / "data" / name, make_image(seed))
        labels.append([name, INJECTED_LABELS[seed % 2], "@home" if seed < 6 else "'\"><i>"])
        predicts_second = (seed % 2 == 1) != (seed % 3 == 0)
        scores.append([name, 0.2, 0.8] if predicts_second else [name, 0.8, 0.2])
    for path, rows in (("data/labels.csv", labels), ("scores.csv", scores)):
        with (root / path).open("w", newline="") as stream:
            csv.writer(stream).writerows(rows)
    mucosa.evaluate(root / "scores.csv", root / "data", root / "scores", normal=INJECTED_LABELS[0])
    mucosa.evaluate(root / "scores.csv", root / "data", root / "classes")
    mucosa.inspect(root / "data", root / "inspection")
    return root


@pytest.mark.parametrize("directory", ["scores", "classes", "inspection"])
def test_reports_escape_users_text(injection_dataset, visit, directory):
    page = visit(injection_dataset / directory / "report.html")
    assert all(text in page.inner_text("body") for text in [*INJECTED_LABELS, "<img src=x", "'\"><i>"])
    assert page.locator("script").count() == 1 and page.locator("i").count() == 0
    cells = [
        cell
        for path in (injection_dataset / directory).rglob("*.csv")
        for row in csv.reader(path.read_text().splitlines())
        for cell in row
    ]
    assert "'=1+1" in cells and not any(cell.startswith(("=", "@")) for cell in cells)


def test_figures_escape_class_names(injection_dataset):
    figure = ElementTree.parse(injection_dataset / "classes/figures/roc.svg")
    texts = [element.text for element in figure.iter("{http://www.w3.org/2000/svg}text")]
    assert {f"● {label}" for label in INJECTED_LABELS} <= set(texts)


def test_report_filters_narrow_the_gallery(injection_dataset, visit):
    page = visit(injection_dataset / "scores/report.html")
    visible_cards = page.locator(".cards figure:visible")
    assert visible_cards.count() == 4
    page.select_option("[name=kind]", "miss")
    assert visible_cards.count() == 2
    page.select_option("[name=centre]", "@home")
    assert visible_cards.count() == 1 and "=A13.png" in visible_cards.inner_text()
    page.fill("[name=search]", "nowhere")
    assert (visible_cards.count(), page.inner_text("#shown")) == (0, "0 of 4 pictures")


def test_report_filters_survive_back(injection_dataset, visit):
    page = visit(injection_dataset / "scores/report.html")
    page.select_option("[name=kind]", "miss")
    visit(injection_dataset / "classes/report.html").go_back()
    assert page.input_value("[name=kind]") == "miss" and page.locator(".cards figure:visible").count() == 2


def test_report_enlarges_a_case_with_the_reason_for_its_verdict(injection_dataset, visit):
    page = visit(injection_dataset / "scores/report.html")
    assert page.inner_text("h1").startswith("scores on ")
    page.locator(".cards img").first.click()
    assert page.locator("dialog img").bounding_box()["height"] > 500
    assert "(lesion score 0.200, under the threshold 0.5)" in page.inner_text("dialog")


def test_train_report_has_tables_curves_and_methods(localiser, visit):
    page = visit(localiser / "report.html")
    assert page.locator("#by_centre tbody th").all_inner_texts() == ["Alder", "Birch", "Cedar"]
    assert {path.stem for path in localiser.glob("figures/*.svg")} >= {
        "roc",
        "precision_recall",
        "froc",
        "history_loss",
        "calibration",
    }
    assert all(
        phrase in page.inner_text("#methods")
        for phrase in ("90 frames", "leaving out one centre", "recipe 'fast'", f"torch {version('torch')}")
    )
    links = {link.get_attribute("href") for link in page.locator("a:not([href^='#'])").all()}
    assert "tables/by_centre.csv" in links and all((localiser / link).is_file() for link in links)
