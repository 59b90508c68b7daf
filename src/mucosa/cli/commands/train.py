"""`mucosa train`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from mucosa.cli import label_options, options
from mucosa.cli.dispatch import call_api
from mucosa.cli.scores import print_scores


def train(
    data: options.Data,
    out: options.Out,
    folds: Annotated[
        str | None, Option(help="centre, given, group, none, or a run whose folds to use.", metavar="KIND|RUN")
    ] = None,
    only_fold: Annotated[
        str | None, Option(help="Train just the member that leaves out this fold.", metavar="K")
    ] = None,
    test_centre: Annotated[
        str | None, Option(help="Withhold this centre, and score the ensemble on it.", metavar="NAME")
    ] = None,
    negatives: Annotated[
        list[Path] | None, Option(help="Images and videos with no lesion, to learn from. Repeatable.", metavar="DATA")
    ] = None,
    recipe: options.Recipe = "default",
    encoder: options.Encoder = None,
    settings: options.Settings = None,
    seed: options.Seed = 0,
    minutes: options.Minutes = None,
    device: options.Device = None,
    normal: label_options.Normal = None,
    groups: label_options.Groups = None,
    label_map: label_options.LabelMap = None,
    layout: label_options.Layout = None,
    centre: label_options.Centre = None,
    images: label_options.Images = None,
    masks: label_options.Masks = None,
) -> None:
    """Train one member per fold, and score each on the frames that it left out. Run it again to continue."""
    print_scores(call_api("train", locals()), out)
