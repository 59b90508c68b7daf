"""`mucosa pretrain`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mucosa.cli import label_options, options
from mucosa.cli.dispatch import call_api
from mucosa.cli.printing import print_text


def pretrain(
    frames: Annotated[list[Path], Argument(help="Any directories of images and videos.", metavar="FRAMES...")],
    out: options.Out,
    method: Annotated[str, Option(help="The self-supervised method.", metavar="byol|moco|barlow")] = "moco",
    monitor: Annotated[
        list[Path] | None, Option(help="Labelled data, of which up to 200 frames pick the checkpoint.", metavar="DATA")
    ] = None,
    exclude: Annotated[
        list[Path] | None, Option(help="Keep these frames and their copies out of the pool.", metavar="DATA")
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
    """Learn an encoder from unlabelled frames, for train --encoder. Run it again to continue."""
    summary = call_api("pretrain", locals())
    print_text(
        "\n".join(
            [
                summary["verdict"],
                *(f"Warning: {warning}" for warning in summary["warnings"]),
                f"Report: {out / 'report.html'}",
            ]
        )
    )
