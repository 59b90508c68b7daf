"""The paragraph that a paper would need: data, folds, recipe and versions."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mucosa.artifacts.model_metadata import ModelMetadata, get_library_versions
from mucosa.evaluation.summary import Evaluation
from mucosa.reports.formatting import format_count

_SCORED_BY = {
    "members": "Out of fold: each frame is scored by the one member that left it out, not by the ensemble.",
    "ensemble": "The ensemble's scores, on frames that no member was trained on.",
    "model": "A single model's scores, on frames that it was not trained on.",
    "predictions": "Scores of saved predictions. What their model was trained on is unknown.",
}
_FOLD_DESCRIPTIONS = {
    "centre": "each leaving out one centre",
    "group": "each leaving out one fold of whole groups",
    "given": "each leaving out one of the data set's given folds",
    "run": "each leaving out one of another run's folds",
    "none": "on all frames",
}
_CHECKPOINT_DESCRIPTIONS = {
    "last": "The last weights were kept",
    "validation": "The checkpoint was picked on a grouped fifth of the training frames",
    "left_out": "The checkpoint was picked on the left-out frames, or for a single model on a grouped fifth",
}


def describe_scores(summary: Mapping[str, Any]) -> str:
    """Return a sentence that says which model the scores of `summary` belong to."""
    if summary.get("has_final_model"):
        return (
            "Out of fold: each frame is scored by the fold member that left it out. These are not the scores of the "
            "final model, which predicts: it was trained on all folds, so only further data can score it."
        )
    return _SCORED_BY[summary["scored_by"]]


def describe_network(recipe: Mapping[str, Any]) -> str:
    if recipe["head"] == "module":
        return f"The network was a user-supplied PyTorch module ({recipe['encoder']}), at {recipe['size']} pixels"
    is_random = not recipe["pretrained"] and " from " not in recipe["encoder"]
    initialization = "randomly initialized and " if is_random else ""
    if recipe["head"] == "mask_rcnn":  # it ignores `tuned`
        return (
            f"The network was a Mask R-CNN on {recipe['encoder']}, {initialization}tuned except for its stem and "
            f"first stage, at {recipe['size']} pixels"
        )
    tuned = {0: "frozen", 1: "tuned whole"}.get(recipe["tuned"], f"with its last {recipe['tuned']:.0%} tuned")
    return (
        f"The encoder was {recipe['encoder']}, {initialization}{tuned}, at {recipe['size']} pixels, with the "
        f"{recipe['head']} head"
    )


def describe_training(model: ModelMetadata) -> list[str]:
    recipe = model.recipe
    budget = " or ".join(f"{recipe[unit]:g} {unit}" for unit in ("epochs", "steps", "minutes") if recipe[unit])
    member_count = len(model.fold_members or model.members)
    sentences = [
        f"Under the recipe '{recipe['name']}', {member_count} {'member was' if member_count == 1 else 'members were'} "
        f"trained on {', '.join(model.centres)}, {_FOLD_DESCRIPTIONS[model.folds]}, with seed {model.seed}."
    ]
    if model.fold_members:
        sentences.append(
            "One final model then started from the mean of their weights, and was trained on all folds for "
            f"{recipe['final_fraction']:.0%} of the budget. Only the final model predicts."
        )
    if model.negative_count:
        sentences.append(
            f"Training also used {format_count(model.negative_count, 'further frame')} without a lesion, "
            "outside the folds."
        )
    return [
        *sentences,
        f"{describe_network(recipe)}, for at most {budget} in batches of {recipe['batch']} ({recipe['optimiser']}, "
        f"learning rate {recipe['lr']:g}, augmentation '{recipe['augment']}').",
        f"{_CHECKPOINT_DESCRIPTIONS[recipe['select']]}.",
    ]


def _describe_postprocessing(model: ModelMetadata, scored_by: str) -> list[str]:
    sentences = []
    if model.student:
        sentences.append(
            f"That {'ensemble' if len(model.members) > 1 else 'model'} was distilled into the one model scored here: "
            f"{model.student['encoder']} at {model.student['size']} pixels."
        )
    elif model.recipe["calibrate"] and model.folds != "none":
        sentences.append(
            "Scores were calibrated on out-of-fold predictions, never on the labels that they are scored against."
        )
        if model.fold_members:
            sentences.append("The final model uses the fold members' calibration, which was not fitted to it.")
    if scored_by == "ensemble" and model.task == "localise":
        sentences.append(f"Boxes were fused at IoU {model.iou:g}, and masks by a vote of at least {model.vote:g}.")
        if model.output_type == "map":
            sentences.append("A fused region scored the highest threshold at which it won that vote.")
    return sentences


def build_methods_paragraph(evaluation: Evaluation, model: ModelMetadata | None) -> str:
    summary = evaluation.summary
    centres = summary["counts"]["by_centre"]
    sentences = [
        f"We scored {format_count(summary['cases'], 'frame')} from "
        f"{', '.join(f'{name} ({count:,})' for name, count in centres.items())}.",
        describe_scores(summary),
    ]
    if model:
        sentences += [*describe_training(model), *_describe_postprocessing(model, evaluation.scored_by)]
    if summary["task"] == "localise":
        sentences.append(
            "Mask metrics are means over frames, at each label's own resolution, with EndoCV2021's rules for empty "
            "masks. Box metrics are COCO's. A lesion counts as found when a reported box's centre lies in its box."
        )
        if "pranet" in summary:
            sentences.append("The metrics of PraNet's protocol were computed as PySODMetrics defines them.")
    elif evaluation.classes.normal:
        sentences.append(f"Scores are for lesion against normal ({', '.join(evaluation.classes.normal)}).")
    software = ", ".join(
        f"{name} {version}" for name, version in (model.versions if model else get_library_versions()).items()
    )
    sentences += [
        f"The threshold was {evaluation.threshold:.3g}.",
        f"Intervals are 95 % bias-corrected and accelerated bootstrap intervals over "
        f"{format_count(summary['groups'], 'group')}, each one {evaluation.group_unit}, widened to the jackknife t "
        "interval where fewer than 30 groups count.",
        f"Software: {software}.",
    ]
    return " ".join(sentences)
