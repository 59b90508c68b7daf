"""Does pretraining help with a tenth of CrohnIPI's labels, and does the monitor know when?

Seed k scores the k-th of five folds that keep runs of related frames together. The pool is the other four folds'
frames, a tenth of those keep their labels, and the monitor comes out of that tenth.
"""

import csv
import json
from dataclasses import replace

import numpy as np
from experiments import map_in_processes, parser, read_settings
from scipy.stats import spearmanr

import mucosa
from mucosa.data.label_options import LabelOptions
from mucosa.data.loader import load_dataset
from mucosa.data.splits import make_split
from mucosa.evaluation.comparison import estimate_differences
from mucosa.metrics.results_table import ResultsTable
from mucosa.structures.findings import Classes
from mucosa.training.members import sample_labelled_indices
from mucosa.utils.io import write_csv, write_json

EPOCHS = {"moco": 3, "byol": 2, "barlow": 2}  # about equal work, since MoCo learns from one view of the two


def write_datasets(data, output_directory, seeds):
    """Link frames into: `pool`, `monitor`, and the scored frames with `few` or `all` training labels."""
    frames = load_dataset([data / "CrohnIPI"], LabelOptions(("N",))).validate_and_select_labelled()
    split = make_split(frames, "group")
    for seed in seeds:
        fold = split.folds[seed]
        train, scored = ([frames.frames[row] for row in rows] for rows in (fold.train, fold.left_out))
        labelled_subset = [train[row] for row in sample_labelled_indices(train, 0.1, seed)]
        scored = [replace(frame, fold="val") for frame in scored]
        for name, selected in {
            "pool": train,
            "monitor": labelled_subset,
            "few": labelled_subset + scored,
            "all": train + scored,
        }.items():
            directory = output_directory / f"seed{seed}" / name
            directory.mkdir(parents=True, exist_ok=True)
            for frame in selected:
                if not (link := directory / frame.path.name).exists():
                    link.symlink_to(frame.path)
            rows = [(f.path.name, f.label, "val" if f.fold == "val" else "train", f.group) for f in selected]
            if name != "pool":
                write_csv(directory / "labels.csv", ["file", "label", "fold", "video"], rows)


def run_arm(options, seed, method):
    """Pretrain, unless this is the baseline, and then train on the few labels."""
    seed_directory, encoder = options.out / f"seed{seed}", options.encoder
    name = method if method == "none" else options.tag + method
    if method != "none":
        overrides = {
            "epochs": EPOCHS[method],
            "checkpoints": 5,
            "patience": None,
            "keep_checkpoints": True,
        } | read_settings(options.set)
        arguments = {
            "method": method,
            "monitor": seed_directory / "monitor",
            "normal": "N",
            "seed": seed,
            "settings": overrides,
        }
        mucosa.pretrain(
            seed_directory / "pool", encoder := seed_directory / name / "encoder", encoder=options.encoder, **arguments
        )
    arguments = {"recipe": "fast", "settings": {"steps": 300}, "folds": "given", "normal": "N", "seed": seed}
    mucosa.train(seed_directory / "few", seed_directory / name / "run", encoder=encoder, **arguments)
    return seed_directory / name


def score_after_one_epoch(seed_directory, checkpoint, seed):
    """The paper's reference: accuracy after one epoch of fine-tuning, on all training labels, at a small size."""
    output_directory = checkpoint.parents[2] / "epoch" / checkpoint.name
    arguments = {
        "recipe": "default",
        "settings": {"epochs": 1, "size": 112},
        "folds": "given",
        "normal": "N",
        "seed": seed,
    }
    return mucosa.train(seed_directory / "all", output_directory, encoder=checkpoint, **arguments)["overall"][
        "accuracy"
    ]["value"]


def concatenate_results(directories):
    """The seeds score different frames, so their cases pool into one paired comparison."""
    tables = [ResultsTable.read(directory / "run") for directory in directories]
    for number, results in enumerate(tables):
        results.columns["group"] += 10**4 * number
    summary = json.loads((directories[0] / "run/metrics.json").read_text())
    columns = {name: np.concatenate([results[name] for results in tables]) for name in tables[0].columns}
    return ResultsTable(columns), Classes(tuple(summary["classes"]), tuple(summary["normal"]))


def compute_correlations(directories, seeds, jobs):
    """Spearman's correlation, within each run, between each monitor figure and the reference accuracy."""
    logs = [
        list(csv.DictReader((directory / "encoder/monitor.csv").read_text().splitlines())) for directory in directories
    ]
    tasks = [
        (directory.parent, directory / "encoder/checkpoints" / row["step"], seed)
        for directory, seed, log in zip(directories, seeds, logs, strict=True)
        for row in log
    ]
    accuracies = map_in_processes(score_after_one_epoch, tasks, jobs)
    for directory, log in zip(directories, logs, strict=True):
        reference_accuracies = [next(accuracies) for _ in log]
        signs = {"edcp": -1, "edcp_raw": -1, "knn": 1}  # so that a useful monitor correlates positively
        ranks = {
            name: spearmanr([sign * float(row[name]) for row in log], reference_accuracies)[0]
            for name, sign in signs.items()
        }
        yield {"run": f"{directory.parent.name}/{directory.name}", "accuracies": reference_accuracies} | {
            k: float(np.nan_to_num(v)) for k, v in ranks.items()
        }


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="3 and 4 are for choosing designs")
    arguments.add_argument("--methods", nargs="+", default=list(EPOCHS))
    arguments.add_argument("--tag", default="", help="keeps a variant's runs apart")
    arguments.add_argument("--correlate", type=int, default=2, help="runs whose checkpoints are each fine-tuned")
    options = arguments.parse_args()
    if not all((options.out / f"seed{seed}/all/labels.csv").is_file() for seed in options.seeds):
        write_datasets(options.data, options.out, options.seeds)

    arms = [(seed, method) for method in (*options.methods, "none") for seed in options.seeds]
    directories = dict(
        zip(arms, map_in_processes(run_arm, [(options, *arm) for arm in arms], options.jobs), strict=True)
    )
    baseline, results = concatenate_results([directories[seed, "none"] for seed in options.seeds]), {}
    for method in options.methods:
        method_directories = [directories[seed, method] for seed in options.seeds]
        before, after, gain = estimate_differences(*baseline, *concatenate_results(method_directories))
        kept_steps = [
            json.loads((directory / "encoder/encoder.json").read_text())["kept_step"]
            for directory in method_directories
        ]
        results[method] = {"before": before, "after": after, "gain": gain, "kept_steps": kept_steps}
        for name in ("accuracy", "auroc"):
            a, b, d = before[name]["value"], after[name]["value"], gain[name]
            print(
                f"{options.tag}{method} {name}: {a:.4f} to {b:.4f}, {d['value']:+.4f} ({d['low']:+.4f} to "
                f"{d['high']:+.4f}); kept {kept_steps}",
                flush=True,
            )
    if options.correlate:
        # The first few differ in both seed and method.
        order = sorted(arms[: -len(options.seeds)], key=lambda arm: (arm[0] - options.methods.index(arm[1])) % 3)
        pretrained = {key: directories[key] for key in order[: options.correlate]}
        results["correlations"] = rows = list(
            compute_correlations(list(pretrained.values()), [seed for seed, _ in pretrained], options.jobs)
        )
        for name in ("edcp", "edcp_raw", "knn"):
            print(
                f"{name}: mean rank correlation {np.mean([row[name] for row in rows]):+.2f}",
                [round(row[name], 2) for row in rows],
            )
    write_json(options.out / f"{options.tag}results.json", results)


if __name__ == "__main__":
    main()
