import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from factories import CONVERGING_SETTINGS, make_class_dataset
from hypothesis import settings

import mucosa
from mucosa.data.synthetic import CENTRE_TINTS, SyntheticDataGenerator

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Start the slowest file first, so that parallel workers finish together."""
    items.sort(key=lambda item: item.path.name != "test_docs.py")


@pytest.fixture(scope="session", autouse=True)
def isolate_user_cache(tmp_path_factory):
    """Keep Mucosa's cache out of the home directory. Hugging Face's stays where it is."""
    with pytest.MonkeyPatch.context() as patch:
        cache_directory = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(cache_directory / "huggingface")))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def centres(tmp_path_factory):
    """Four synthetic centres with masks. The last is never trained on."""
    root = tmp_path_factory.mktemp("centres")
    return [SyntheticDataGenerator(side=64).write_centre(root / name, name, 30) for name in CENTRE_TINTS]


@pytest.fixture(scope="session")
def localiser(centres, tmp_path_factory):
    out = tmp_path_factory.mktemp("localiser") / "run"
    mucosa.train(centres[:3], out, recipe="fast", settings=CONVERGING_SETTINGS)
    return out


@pytest.fixture(scope="session")
def class_folders(tmp_path_factory):
    return make_class_dataset(tmp_path_factory.mktemp("classes") / "capsule", 80)


@pytest.fixture(scope="session")
def classifier(class_folders, tmp_path_factory):
    out = tmp_path_factory.mktemp("classifier") / "run"
    mucosa.train(class_folders, out, recipe="fast", normal="clear", settings=CONVERGING_SETTINGS | {"fold_count": 2})
    return out


@pytest.fixture(scope="session")
def public():
    directory = Path(__file__).parents[2] / "shared/data"
    if not directory.is_dir():
        pytest.skip("the public data sets are not beside the checkout")
    return directory


@pytest.fixture
def command():
    def run_command(*arguments):
        return subprocess.run([sys.executable, "-m", "mucosa", *map(str, arguments)], capture_output=True, text=True)

    return run_command


@pytest.fixture(scope="session")
def browser():
    from playwright.sync_api import sync_playwright

    if not (
        executable := next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    ):
        pytest.skip("no Chromium on PATH")
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
        yield playwright.chromium.launch(executable_path=executable, args=flags)


@pytest.fixture
def visit(browser):
    """Open a page. The test fails on any console error, dialog, or request beyond the page itself."""
    page, errors = browser.new_page(), []
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(str(error)))
    page.on("dialog", lambda dialog: (errors.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda request: request.is_navigation_request() or errors.append(request.url))

    def open_page(path):
        page.goto(path.as_uri())
        return page

    yield open_page
    page.close()
    assert not errors
