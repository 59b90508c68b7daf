"""`mucosa compare`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

import mucosa
from mucosa.cli import options
from mucosa.cli.printing import format_estimate, print_table, print_text


def compare(
    a: Annotated[Path, Argument(help="A run or an evaluation.", metavar="A")],
    b: Annotated[Path, Argument(help="Another, on the same frames.", metavar="B")],
    others: Annotated[
        list[Path] | None, Argument(help="More models, seeds or test sets.", metavar="[C]...", show_default=False)
    ] = None,
    out: Annotated[Path | None, options.make_option("A new directory for a page and tables.", "DIR")] = None,
    as_json: options.AsJson = False,
) -> None:
    """Compare results on the same frames, with intervals and paired tests."""
    result = mucosa.compare(a, b, *others or (), out=out)
    if as_json:
        print(json.dumps(result, indent=2))
        return
    if others:
        _print_test_sets(result)
    else:
        _print_comparison(result)
    for warning in result["warnings"]:
        print_text(f"Warning: {warning}")
    if out:
        print_text(f"Report: {out / 'report.html'}")


def _print_test_sets(result: Mapping[str, Any]) -> None:
    for name, content in result["test_sets"].items():
        print_text(f"\n{name} (frames: {content['cases']:,}; groups: {content['groups']:,})")
        rows = [
            (metric, model, format_estimate(score), "" if score["std"] is None else f"{score['std']:.4f}")
            for metric in next(iter(content["scores"].values()))
            for model, scores in content["scores"].items()
            if (score := scores[metric])
        ]
        has_seeds = max(content["seeds"].values()) > 1
        print_table(["Metric", "Model", "Value (95 % interval)", "SD over seeds" if has_seeds else ""], rows)
        significant_tests = [test for test in content["tests"] if test["significant"]]
        for test in significant_tests:
            difference = format_estimate(test["difference"], "+")
            print_text(f"* {test['metric']}, {test['b']} - {test['a']}: {difference}, Holm p = {test['p_holm']:.2g}")
        if content["tests"] and not significant_tests:
            print_text("No paired difference is significant after Holm's correction.")


def _print_comparison(result: Mapping[str, Any]) -> None:
    print_text(f"{result['cases']:,} frames in {result['groups']:,} groups, each one {result['interval_unit']}.")
    rows = []
    for name, difference in result["difference"].items():
        if difference:
            marker = " *" if name in result["significant"] else ""
            values = [f"{result[side][name]['value']:.4f}" for side in ("a", "b")]
            rows.append((name, *values, format_estimate(difference, "+") + marker))
    print_table(["Metric", "A", "B", "B - A (95 % interval)"], rows)
    if result["significant"]:
        print_text("* The interval excludes zero.")
    print_text(
        "The intervals compare these two trained models, and do not cover the choice of seed. "
        "To compare methods, repeat each with several seeds."
    )
