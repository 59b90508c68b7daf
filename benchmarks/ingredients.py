"""What each ingredient of the default recipe is worth: one change at a time, on data that no headline score uses.

`localise` trains one member on Kvasir-SEG and CVC-ClinicDB, and scores it on PolypGen's five centres. `centres`
trains on PolypGen and scores out of fold. So do `given` and `blocks` on CrohnIPI, under its own folds and under folds
that keep 50 file numbers together. Step counts stand in for an hour on two cores, so that a GPU can run the table.
"""

import json
import time
from pathlib import Path

import numpy as np
from experiments import map_in_processes, parser, read_settings

import mucosa
from mucosa.metrics.results_table import ResultsTable
from mucosa.utils.hashing import compute_digest

METRIC_NAMES = (
    "dice_lesion_frames",
    "dice",
    "map",
    "lesion_sensitivity",
    "false_alarms_per_frame",
    "accuracy",
    "auroc",
)


def write_block_table(data, output_directory):
    """A table that keeps neighbouring frames, which often show one lesion, in one fold."""
    output_directory.mkdir(parents=True, exist_ok=True)
    rows = [f"{file.name},{int(file.stem) // 50}\n" for file in sorted((data / "CrohnIPI/imgs").iterdir())]
    (table := output_directory / "blocks.csv").write_text("file,patient\n" + "".join(rows))
    return table


def compute_false_alarm_rate(directory, sensitivity):
    """Per frame, at the highest threshold that finds this share of the lesions."""
    results = ResultsTable.read(directory)
    threshold = np.quantile(results["lesion_score"], 1 - sensitivity, method="lower")
    return round(float(np.sum(results["box_score"][~results["box_points"]] >= threshold) / len(results)), 4)


def run_experiment(options, line):
    start_time = time.monotonic()
    kind, _, assignments = line.partition(" ")
    output_directory, data = options.out / compute_digest(line.encode())[:8], options.data
    overrides = read_settings(options.set) | read_settings(assignments)
    arguments = {"recipe": overrides.pop("recipe", "default"), "seed": overrides.pop("seed", 0), "settings": overrides}
    arguments["encoder"] = overrides.pop("encoder", options.encoder)
    if kind == "localise":
        mucosa.train([data / "Kvasir-SEG", data / "CVC-ClinicDB"], output_directory / "run", folds="none", **arguments)
        scores = mucosa.evaluate(output_directory / "run", data / "PolypGen", output_directory / "scores")
    elif kind == "centres":
        scores = mucosa.train(data / "PolypGen", output_directory / "run", **arguments)
    else:
        folds = (
            {"folds": "given"}
            if kind == "given"
            else {"folds": "group", "groups": write_block_table(data, output_directory)}
        )
        scores = mucosa.train(data / "CrohnIPI", output_directory / "run", normal="N", **folds, **arguments)
    values = {name: round(estimate["value"], 4) for name in METRIC_NAMES if (estimate := scores["overall"].get(name))}
    if kind in ("localise", "centres"):  # at the sensitivity that `fast` has on PolypGen
        values["false_alarms_at_0.84"] = compute_false_alarm_rate(
            output_directory / ("run" if kind == "centres" else "scores"), 0.84
        )
    else:
        values["interval"] = [round(scores["overall"]["accuracy"][end], 4) for end in ("low", "high")]
    result = json.dumps(
        {"experiment": line, "directory": output_directory.name, "seconds": round(time.monotonic() - start_time)}
        | values
    )
    print(result, flush=True)
    return result


def read_table(path):
    base_assignments = ""
    for line in path.read_text().splitlines():
        kind, _, assignments = line.strip().partition(" ")
        if kind == "from":
            base_assignments = assignments
        elif kind and kind != "#":
            yield f"{kind} {base_assignments} {assignments}"


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--table", type=Path, default=Path(__file__).with_suffix(".txt"))
    options = arguments.parse_args()
    results = list(
        map_in_processes(run_experiment, [(options, line) for line in read_table(options.table)], options.jobs)
    )
    (options.out / "results.jsonl").write_text("\n".join(results) + "\n")


if __name__ == "__main__":
    main()
