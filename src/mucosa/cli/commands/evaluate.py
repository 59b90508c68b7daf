"""`mucosa evaluate`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mucosa.cli import label_options, options
from mucosa.cli.dispatch import call_api
from mucosa.cli.scores import print_scores


def evaluate(
    model: Annotated[
        Path,
        Argument(help="A run, an export, or any tool's masks, COCO results or table.", metavar="MODEL_OR_PREDICTIONS"),
    ],
    data: options.Data,
    out: options.Out,
    skip_missing: Annotated[bool, Option("--skip-missing", help="Leave out frames that have no prediction.")] = False,
    protocol: Annotated[str | None, options.make_option("Add the six metrics of PraNet's tables.", "pranet")] = None,
    threshold: options.Threshold = None,
    sensitivity: options.Sensitivity = None,
    device: options.Device = None,
    normal: label_options.Normal = None,
    groups: label_options.Groups = None,
    label_map: label_options.LabelMap = None,
    layout: label_options.Layout = None,
    centre: label_options.Centre = None,
    images: label_options.Images = None,
    masks: label_options.Masks = None,
) -> None:
    """Score a model or saved predictions against labels."""
    print_scores(call_api("evaluate", locals()), out)
