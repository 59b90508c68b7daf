"""`mucosa predict`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mucosa.cli import options
from mucosa.cli.dispatch import call_api
from mucosa.cli.printing import print_text


def predict(
    model: options.Model,
    inputs: Annotated[
        list[Path] | None,
        Argument(help="Images, videos and directories of them.", metavar="INPUT...", show_default=False),
    ] = None,
    *,
    out: options.Out,
    camera: Annotated[
        str | None, Option(help="Read a capture device or a named pipe until it is stopped.", metavar="DEVICE")
    ] = None,
    format: Annotated[str | None, Option(help="Also write the EndoCV2021 submission layout.", metavar="endocv")] = None,
    threshold: options.Threshold = None,
    sensitivity: options.Sensitivity = None,
    fps: Annotated[
        float | None, Option(help="Read each directory of numbered frames as a video at this rate.", metavar="N")
    ] = None,
    overlay_video: Annotated[bool, Option("--overlay-video", help="Also write each video with its findings.")] = False,
    probabilities: Annotated[bool, Option("--probabilities", help="Also write each image's probability map.")] = False,
    device: options.Device = None,
) -> None:
    """Find lesions in images, and track them in videos. Run it again to continue."""
    print_text(f"Findings: {call_api('predict', locals())}")
