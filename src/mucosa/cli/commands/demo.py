"""`mucosa demo`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from mucosa.cli.dispatch import call_api
from mucosa.cli.scores import print_scores


def demo(out: Annotated[Path, Option(help="A new directory for the results.", metavar="DIR")] = Path("demo")) -> None:
    """Run every command on generated frames from synthetic centres."""
    print_scores(call_api("demo", locals()), out / "evaluation")
