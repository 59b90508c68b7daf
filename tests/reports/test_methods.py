from pathlib import Path

from factories import TUNED_SMOKE_SETTINGS

import mucosa
from mucosa.artifacts.run_directory import RunDirectory
from mucosa.cli.scores import print_scores
from mucosa.reports.methods import describe_network, describe_training

STORED_RUN = Path(__file__).parents[1] / "stored/format-1/run"


def test_describe_training_names_the_final_model_and_the_negatives():
    model = RunDirectory(STORED_RUN).metadata
    assert "final model" not in " ".join(describe_training(model))
    changes = {"members": ("all",), "fold_members": ("a", "b", "c"), "negative_count": 1}
    text = " ".join(
        describe_training(model.model_copy(update=changes | {"recipe": model.recipe | {"final_fraction": 0.3}}))
    )
    assert all(phrase in text for phrase in ("3 members were", "all folds for 30%", "1 further frame without"))


def test_describe_network_ignores_tuned_for_mask_rcnn():
    recipe = RunDirectory(STORED_RUN).metadata.recipe | {"tuned": 0}
    assert "frozen" in describe_network(recipe)
    assert "tuned except for its stem" in describe_network(recipe | {"head": "mask_rcnn"})


def test_train_says_that_out_of_fold_scores_are_not_the_final_models(class_folders, tmp_path, capsys):
    summary = mucosa.train(class_folders, tmp_path, settings=TUNED_SMOKE_SETTINGS | {"fold_count": 2})
    print_scores(summary, tmp_path)
    for text in (capsys.readouterr().out, (tmp_path / "report.html").read_text()):
        assert "not the scores of the final model" in text
