"""The Typer application."""

from typing import Annotated

from typer import Exit, Option, Typer

from mucosa.cli.commands.compare import compare
from mucosa.cli.commands.demo import demo
from mucosa.cli.commands.evaluate import evaluate
from mucosa.cli.commands.export import export
from mucosa.cli.commands.inspect import inspect
from mucosa.cli.commands.predict import predict
from mucosa.cli.commands.pretrain import pretrain
from mucosa.cli.commands.train import train

app = Typer(
    help="Train, fuse and truthfully score lesion detectors for endoscopy. Research software, not a medical device.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Rich formatting would double the time of --help
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"mucosa {version('mucosa')}")
        raise Exit


@app.callback()
def _handle_global_options(
    _: Annotated[bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")] = False,
) -> None:
    pass


for command in (inspect, pretrain, train, predict, evaluate, compare, export, demo):
    app.command()(command)
