import inspect
import json
import subprocess
import sys
from importlib.metadata import version

import pytest
from factories import SMOKE_SETTINGS

import mucosa
from mucosa.cli.app import app


@pytest.mark.parametrize("callback", [command.callback for command in app.registered_commands])
def test_each_command_has_the_parameters_of_its_function(callback):
    function, command = (inspect.signature(item).parameters for item in (getattr(mucosa, callback.__name__), callback))
    parameter_names = function.keys() - {"module"}  # a Python object
    assert parameter_names == command.keys() - {"as_json", "more_data"}
    optional_names = [
        key
        for key in parameter_names
        if all(item[key].default is not inspect.Parameter.empty for item in (function, command))
    ]
    assert all(str(function[key].default) == str(command[key].default) for key in optional_names)


def test_help_imports_no_heavy_library():
    program = "import sys, mucosa.cli.app; print({'numpy', 'torch', 'cv2', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_version_prints_the_installed_version(command):
    process = command("--version")
    assert (process.returncode, process.stdout) == (0, f"mucosa {version('mucosa')}\n")


def test_bad_input_exits_with_2_and_no_traceback(command, tmp_path):
    process = command("train", tmp_path / "[red]missing", "--out", tmp_path / "out")
    assert (process.returncode, process.stdout) == (2, "")
    assert process.stderr == f"Error: {tmp_path}/[red]missing does not exist.\nCheck the path.\n"


def test_inspect_prints_problems_as_json_and_exits_with_0(command, tmp_path):
    (tmp_path / "broken.png").write_text("no image")
    process = command("inspect", tmp_path, "--json")
    assert (process.returncode, json.loads(process.stdout)["problems"][0]["kind"]) == (0, "unreadable_file")


def test_train_and_compare_print_scores(command, centres, localiser, tmp_path):
    settings = [part for key, value in SMOKE_SETTINGS.items() for part in ("--set", f"{key}={str(value).lower()}")]
    training = command("train", *centres[:3], "--recipe", "fast", "--out", tmp_path, *settings)
    assert (training.returncode, "Out of fold" in training.stdout, "Device: " in training.stderr) == (0, True, True)
    comparison = command("compare", tmp_path, localiser)
    assert (comparison.returncode, "B - A" in comparison.stdout) == (0, True)


def test_predict_without_torch_names_the_remedy(classifier, class_folders, tmp_path):
    code = "import sys; sys.modules['torch'] = None; from mucosa.cli import main; main()"
    arguments = ["predict", classifier, class_folders, "--out", tmp_path]
    process = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)
    assert process.returncode == 2 and process.stderr.startswith("Error: This needs torch.")
