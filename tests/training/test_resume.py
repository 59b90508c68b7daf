import json
import os
import signal
from shutil import copytree

import pytest
import torch
from factories import (
    CONVERGING_SETTINGS,
    PRETRAIN_SMOKE_SETTINGS,
    SMOKE_SETTINGS,
    TUNED_SMOKE_SETTINGS,
    load_run_weights,
    make_square_mask,
    save_image,
)

import mucosa
from mucosa import InputError
from mucosa.training.pretraining.job import PretrainingJob
from mucosa.training.supervised import SupervisedJob


def call_during_step(monkeypatch, step, callback):
    """Call `callback` once, while the next job computes the gradients of its step number `step`."""
    call_count = 0
    for job_class in (SupervisedJob, PretrainingJob):

        def compute_gradients(*arguments, original=job_class.compute_gradients):
            nonlocal call_count
            call_count += 1
            if call_count == step:
                callback()
            return original(*arguments)

        monkeypatch.setattr(job_class, "compute_gradients", compute_gradients)


def assert_equal_weights(first_run, second_run, tolerance=0):
    torch.testing.assert_close(load_run_weights(first_run), load_run_weights(second_run), rtol=0, atol=tolerance)


@pytest.mark.parametrize("job", ["default", "resnet", "byol", "moco", "barlow"])
def test_interrupted_job_resumes_to_the_same_weights(centres, tmp_path, monkeypatch, job):
    def run_job(output_directory):
        if job in ("default", "resnet"):
            overrides = {"encoder": "test_resnet", "tuned": 1, "select": "validation"} if job == "resnet" else {}
            return mucosa.train(centres[:3], output_directory, settings=TUNED_SMOKE_SETTINGS | overrides)
        settings = PRETRAIN_SMOKE_SETTINGS | {"encoder": "test_resnet"}
        return mucosa.pretrain(centres[0], output_directory, method=job, settings=settings)

    run_job(tmp_path / "uninterrupted")
    call_during_step(monkeypatch, 3, lambda: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(KeyboardInterrupt):
        run_job(tmp_path / "resumed")
    with pytest.raises(InputError, match="unfinished"):
        mucosa.load(tmp_path / "resumed")
    run_job(tmp_path / "resumed")
    assert_equal_weights(tmp_path / "resumed", tmp_path / "uninterrupted")


def test_train_gives_the_same_members_in_separate_jobs(centres, tmp_path):
    expected = mucosa.train(centres[:3], tmp_path / "together", settings=TUNED_SMOKE_SETTINGS)
    for centre in centres[:3]:
        assert not (tmp_path / "separate/model.json").exists()
        actual = mucosa.train(centres[:3], tmp_path / "separate", settings=TUNED_SMOKE_SETTINGS, only_fold=centre.name)
    assert_equal_weights(tmp_path / "together", tmp_path / "separate")
    assert actual["overall"] == expected["overall"]


def test_final_model_starts_from_the_mean_of_the_fold_members_and_predicts_alone(centres, tmp_path):
    # The final model's one step is the first of the warm-up, which hardly changes a weight.
    settings = TUNED_SMOKE_SETTINGS | {"steps": 10, "final_fraction": 0.1}
    scores = mucosa.train(centres, tmp_path, test_centre="Damson", settings=settings)
    final, *fold_members = (weights["head.coarse.weight"] for weights in load_run_weights(tmp_path))
    torch.testing.assert_close(final, torch.stack(fold_members).mean(dim=0), rtol=0, atol=1e-5)
    assert (final - fold_members[0]).abs().max() > 1e-4
    records = [json.loads((tmp_path / f"members/{number}/done.json").read_text()) for number in (1, 2)]
    assert [(record["fold"], record["frames"], record["steps"]) for record in records] == [
        ("all", 90, 1),
        ("Alder", 60, 9),
    ]
    assert (list(scores["members"]), scores["test"]["scored_by"]) == (["Alder", "Birch", "Cedar"], "model")


def test_member_is_independent_of_its_holdout_labels(centres, tmp_path):
    relabelled = copytree(centres[0], tmp_path / centres[0].name)
    for mask_file in (relabelled / "masks").iterdir():
        save_image(mask_file, make_square_mask())
    for name, first_centre in (("original", centres[0]), ("changed", relabelled)):
        mucosa.train([first_centre, *centres[1:3]], tmp_path / name, settings=TUNED_SMOKE_SETTINGS)
    original, changed = load_run_weights(tmp_path / "original"), load_run_weights(tmp_path / "changed")
    torch.testing.assert_close(original[-3], changed[-3], rtol=0, atol=0)
    assert not torch.equal(original[-2]["head.coarse.weight"], changed[-2]["head.coarse.weight"])


def test_train_names_a_changed_recipe_or_data_set(centres, localiser):
    with pytest.raises(InputError, match=r"recipe\.steps was 120 and is now 7"):
        mucosa.train(centres[:3], localiser, recipe="fast", settings=CONVERGING_SETTINGS | {"steps": 7})
    with pytest.raises(InputError, match=r"data\.frames was 90 and is now 120"):
        mucosa.train(centres, localiser, recipe="fast", settings=CONVERGING_SETTINGS)


def test_train_locks_only_the_member_that_it_trains(centres, tmp_path, monkeypatch):
    def train_fold(name):
        return mucosa.train(centres[:3], tmp_path, recipe="fast", settings=SMOKE_SETTINGS, only_fold=name)

    def start_other_commands():
        with pytest.raises(InputError, match="Another command"):
            train_fold("Alder")
        train_fold("Birch")

    call_during_step(monkeypatch, 1, start_other_commands)
    train_fold("Alder")
    assert len(load_run_weights(tmp_path)) == 2


def test_train_gives_the_same_weights_without_a_cache(centres, tmp_path):
    for name, gigabytes in (("cached", 1), ("uncached", 0)):
        mucosa.train(centres[:3], tmp_path / name, recipe="fast", settings=SMOKE_SETTINGS | {"cache_gb": gigabytes})
    assert_equal_weights(tmp_path / "cached", tmp_path / "uncached", tolerance=1e-4)
