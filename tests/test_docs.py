"""The demo learns, and the manual's examples run in the directory that it leaves."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from mucosa.cli.app import app
from mucosa.recipes.schema import PretrainRecipe, TrainRecipe

ROOT = Path(__file__).parents[1]
PAGES = {path: path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
EXAMPLES = [
    (path.name, *match)
    for path, text in PAGES.items()
    for match in re.findall(r"```(sh|python)\n(.*?)```", text, re.DOTALL)
]


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    subprocess.run(
        [sys.executable, "-m", "mucosa", "demo", "--out", out := tmp_path_factory.mktemp("demo")], check=True
    )
    return out


def test_demo_learns_and_finds_both_events(demo):
    assert json.loads((demo / "evaluation/metrics.json").read_text())["overall"]["dice_lesion_frames"]["value"] > 0.8
    assert len((demo / "predictions/clip/events.csv").read_text().splitlines()) == 3


@pytest.mark.parametrize(("page", "language", "code"), EXAMPLES, ids=[page for page, *_ in EXAMPLES])
def test_doc_examples_run_as_written(demo, page, language, code, monkeypatch):
    monkeypatch.chdir(demo)
    if language == "python":
        exec(code, {})
        return
    for line in code.splitlines():
        program, *arguments = shlex.split(line)
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert (program, result.exit_code) == ("mucosa", 0), result.output


def test_docs_explain_every_setting():
    manual = "".join(PAGES.values())
    assert [name for name in TrainRecipe.model_fields | PretrainRecipe.model_fields if f"`{name}`" not in manual] == [
        "name",
        "method",
    ]


def test_doc_links_resolve():
    for path, text in PAGES.items():
        for file, _, heading in (link.partition("#") for link in re.findall(r"\]\((?!http)([^)]+)\)", text)):
            assert (target := path.parent / (file or path.name)).exists(), f"{path.name}: {file}"
            assert not heading or f"# {heading.replace('-', ' ')}\n" in target.read_text().lower(), (
                f"{path.name}: {heading}"
            )
