"""`mucosa export`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from mucosa.cli import options
from mucosa.cli.dispatch import call_api
from mucosa.cli.printing import print_text


def export(
    run: Annotated[Path, Argument(help="A finished run.", metavar="RUN")],
    out: options.Out,
    data: Annotated[
        list[Path] | None, Option(help="Images or videos to check on, or to distil on.", metavar="PATH")
    ] = None,
    more_data: Annotated[list[Path] | None, Argument(hidden=True)] = None,
    realtime: Annotated[bool, Option("--realtime", help="Distil the ensemble into one small model.")] = False,
    settings: options.Settings = None,
    seed: options.Seed = 0,
    minutes: options.Minutes = None,
    device: options.Device = None,
) -> None:
    """Write a model as ONNX, which runs without PyTorch."""
    data = [*(data or ()), *(more_data or ())]  # `--data A B` as well as `--data A --data B`
    _print_checks(call_api("export", locals()), out)


def _print_checks(checks: Mapping[str, Any], output_directory: Path) -> None:
    print_text(f"The graph matches its network: the largest difference in fp32 is {checks['largest_difference']:.1e}.")
    if "agreement" in checks:
        precision = "8-bit" if checks["quantised"] else "fp32"
        print_text(
            f"The {precision} student agrees with the ensemble at {checks['agreement']:.3f} on {checks['frames']} "
            "held-out frames."
        )
        print_text("That is no accuracy: run `mucosa evaluate` on unseen data for one.")
    print_text(
        f"A frame takes {checks['latency_ms']:.1f} ms, or {1000 / checks['latency_ms']:.0f} a second, without decoding."
    )
    print_text(f"Model: {output_directory}")
