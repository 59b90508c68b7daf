"""`mucosa inspect`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from mucosa.cli import label_options, options
from mucosa.cli.dispatch import call_api
from mucosa.cli.printing import print_text


def inspect(
    data: options.Data,
    out: Annotated[Path | None, Option(help="A directory for report.html, with samples.", metavar="DIR")] = None,
    as_json: options.AsJson = False,
    normal: label_options.Normal = None,
    groups: label_options.Groups = None,
    label_map: label_options.LabelMap = None,
    layout: label_options.Layout = None,
    centre: label_options.Centre = None,
    images: label_options.Images = None,
    masks: label_options.Masks = None,
) -> None:
    """Say what the data holds and what is wrong with it."""
    summary = call_api("inspect", locals())
    if as_json:
        print(json.dumps(summary, indent=2))
        return
    _print_inspection(summary)
    if out:
        print_text(f"\nReport: {out / 'report.html'}")


def _print_inspection(summary: Mapping[str, Any]) -> None:
    for entry in summary["layouts"]:
        print_text(f"Layout of {entry['path']}: {entry['layout'] or 'none'}, because {entry['reason']}.")
    lesions = "" if summary["lesions"] is None else f", {summary['lesions']:,} lesions"
    print_text(
        f"{summary['frames']:,} frames, {summary['labelled']:,} labelled{lesions}. Task: {summary['task'] or 'none'}."
    )
    print_text(f"{summary['groups']:,} groups, each one {summary['group_unit']}.")
    for title in ("centres", "splits", "labels", "lesion_sizes"):
        if summary[title]:
            print_text(
                f"{title.replace('_', ' ').capitalize()}: "
                + ", ".join(f"{name} ({count:,})" for name, count in summary[title].items())
            )
    for problem in summary["problems"]:
        print_text(f"\n{'Error' if problem['fatal'] else 'Note'}: {problem['message']}")
        listed_files = problem["files"] if problem["fatal"] else problem["files"][:8]
        print_text("\n".join(f"  {file}" for file in listed_files))
        if remaining_count := len(problem["files"]) - len(listed_files):
            print_text(f"  and {remaining_count:,} more, which --json and --out list")
