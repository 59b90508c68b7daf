"""The scores of `train`, `evaluate` and `demo` on the terminal."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mucosa.cli.printing import format_estimate, print_table, print_text


def print_scores(summary: Mapping[str, Any] | None, output_directory: Path) -> None:
    from mucosa.evaluation.summary import HEADLINE_METRICS
    from mucosa.reports.formatting import format_count
    from mucosa.reports.methods import describe_scores

    if summary is None:
        print_text("No frame was left out, so there is no score. Use `mucosa evaluate` on other data.")
        return
    if "overall" in summary:
        print_text(f"{format_count(summary['cases'], 'frame')}. {describe_scores(summary)}")
        names = list(HEADLINE_METRICS[summary["task"]])
        if summary["task"] == "localise":
            names += ["jaccard", "detection_precision"]
        else:
            names += [name for name in ("macro_f1", "kappa", "mcc") if name in summary["overall"]]
        print_table(
            ["Metric", "Value (95 % interval)"], [(name, format_estimate(summary["overall"][name])) for name in names]
        )
        if "pranet" in summary:
            print_table(
                ["PraNet's protocol", ""], [(name, format_estimate(score)) for name, score in summary["pranet"].items()]
            )
        if "video" in summary:
            print_table(
                ["As video", ""],
                [(name, format_estimate(score)) for name, score in summary["video"]["metrics"].items()],
            )
        for warning in summary["warnings"]:
            print_text(f"Warning: {warning}")
        if (output_directory / "report.html").is_file():
            print_text(f"Report: {output_directory / 'report.html'}")
    if "test" in summary:
        print_text("\nOn the withheld frames:")
        print_scores(summary["test"], output_directory / "test")
