"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option


def make_option(help_text: str, metavar: str, panel: str | None = None, *names: str) -> Any:
    return Option(*names, help=help_text, metavar=metavar, rich_help_panel=panel, show_default=False)


Data = Annotated[
    list[Path], Argument(help="Directories, tables or annotation files, as downloaded.", metavar="DATA...")
]
Model = Annotated[Path, Argument(help="A run or an export.", metavar="MODEL")]
Out = Annotated[Path, make_option("A new directory for the results.", "DIR")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Device = Annotated[str | None, make_option("cpu, cuda or mps. The default is the fastest present.", "NAME")]

Recipe = Annotated[
    str, Option(help="default, fast, paper, or a TOML file.", metavar="NAME|FILE", rich_help_panel="Recipe")
]
Encoder = Annotated[str | None, make_option("A timm name, a pretraining run or a checkpoint.", "NAME|PATH", "Recipe")]
Settings = Annotated[list[str] | None, make_option("Changes one setting. Repeatable.", "KEY=VALUE", "Recipe", "--set")]
Seed = Annotated[int, Option(help="Decides folds, first weights and sample order.", rich_help_panel="Recipe")]
Minutes = Annotated[float | None, make_option("The time for the whole command.", "N", "Recipe")]

Threshold = Annotated[float | None, make_option("The score from which a finding counts. The default is 0.5.", "SCORE")]
Sensitivity = Annotated[float | None, make_option("Use the threshold that reached this out of fold.", "FRACTION")]
