"""Tracking against frame-by-frame prediction, on PolypGen's sequences and the public clip.

The model's untracked findings are cached in --out, so later runs with other --set values take seconds. Tune on the
`tuning` rows only. Every negative sequence has an odd number, so alternate ones are held out.
"""

import argparse
import re
from collections import Counter, defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

import mucosa
from mucosa.data.ground_truth import mask_to_findings
from mucosa.data.io.images import read_image
from mucosa.data.io.video import decode_image_sequence, decode_video
from mucosa.inference.journal import VideoJournal
from mucosa.inference.streaming import LiveAnalyzer, attach_timing
from mucosa.inference.tracking import DEFAULT_OPTIONS, LOOK_AHEAD_S, track_records
from mucosa.metrics.matching import match_box_centres
from mucosa.structures.boxes import compute_box_iou
from mucosa.structures.findings import Boxes
from mucosa.utils.io import read_json, write_json
from mucosa.utils.text import natural_sort_key

FPS = 25


def list_images(directory):
    return sorted(directory.glob("*.*"), key=lambda path: natural_sort_key(path.name))


def read_mask_boxes(sequence):
    masks = (read_image(path)[..., 0] > 127 for path in list_images(sequence / f"masks_{sequence.name}"))
    return [mask_to_findings(mask.view(np.uint8)).boxes.xyxy.tolist() for mask in masks]


def list_videos(data_directory, cache_directory):
    """Yield (split, name, frame decoder, true boxes of each frame), with the tuning split first."""
    for split, remainder in (("tuning", 1), ("held out", 0)):
        for sequence in sorted(data_directory.glob("PolypGen-sequences/sequenceData/positive/seq*")):
            if int(sequence.name.removeprefix("seq")) % 2 == remainder:
                if not (truth_file := cache_directory / f"{sequence.name}.json").is_file():
                    write_json(truth_file, read_mask_boxes(sequence), indent=None)
                files = list_images(sequence / f"images_{sequence.name}")
                yield split, sequence.name, partial(decode_image_sequence, files, FPS), read_json(truth_file)
        for sequence in sorted(data_directory.glob("PolypGen-negatives/sequenceData/negativeOnly/seq*")):
            if int(re.search(r"\d+", sequence.name)[0]) // 2 % 2 != remainder:
                files = list_images(sequence)
                decoder = partial(decode_image_sequence, files, FPS)
                yield f"{split} negatives", sequence.name, decoder, [[]] * len(files)
    frames = read_json(data_directory / "video/colonoscopy_boxes.json")["frames"]
    truth = [[box["bbox"] for box in boxes] for boxes in frames]
    yield "clip", "clip", partial(decode_video, data_directory / "video/colonoscopy.mp4"), truth


def load_records(model, decode_frames, path, frame_count):
    journal = VideoJournal(path, model.classes)
    if len(journal) < frame_count:
        path.unlink()
        journal, analyzer = VideoJournal(path, model.classes), LiveAnalyzer(model)
        readers = ((timing, frame.pixels) for timing, frame in attach_timing(decode_frames()))
        journal.extend(
            analyzer.build_record(timing, prediction, model.to_findings(prediction.members))
            for timing, prediction in model.predict_frames(readers)
        )
    return list(journal)


def count_outcomes(records, true_boxes):
    counts, track_ids = Counter(), set()
    for record, xyxy in zip(records, true_boxes, strict=True):
        truth, boxes = Boxes.from_arrays(xyxy), record.to_findings(with_mask=False).boxes
        boxes = boxes[boxes.reported]
        matches = match_box_centres(truth, boxes)
        counts.update(
            frames=1,
            lesions=len(truth),
            detected=int(matches.any(axis=0).sum()),
            detected_at_iou=int((compute_box_iou(boxes.xyxy, truth.xyxy) >= 0.5).any(axis=0).sum()),
            false_alarms=int((~matches.any(axis=1)).sum()),
        )
        track_ids.update(boxes.track_ids.tolist())
    counts["tracks"] = len(track_ids - {0})
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of the public data sets")
    parser.add_argument(
        "model", type=Path, help="a localiser that was trained on neither the sequences nor the negatives"
    )
    parser.add_argument("--out", type=Path, required=True, help="the cache directory, one per model")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a field of TrackingOptions")
    parser.add_argument("--tuning-only", action="store_true")
    arguments = parser.parse_args()
    overrides = (setting.split("=") for setting in arguments.set)
    options = replace(DEFAULT_OPTIONS, **{key: float(value) for key, value in overrides})
    model = mucosa.load(arguments.model)

    totals = defaultdict(Counter)
    for split, name, decode_frames, truth in list_videos(arguments.data, arguments.out):
        if arguments.tuning_only and not split.startswith("tuning"):
            continue
        records = load_records(model, decode_frames, arguments.out / f"{name}.jsonl", len(truth))
        totals[split, "frame by frame"] += count_outcomes(records, truth)
        for mode, look_ahead_s in (("file", LOOK_AHEAD_S), ("stream", 0)):
            totals[split, mode] += count_outcomes(track_records(records, model.threshold, look_ahead_s, options), truth)

    print("| Frames | Mode | Lesion sensitivity | Boxes found at IoU 0.5 | False alarms per frame | Events |")
    print("|---" * 6 + "|")
    for (split, mode), counts in totals.items():
        sensitivities = [
            f"{counts[key] / counts['lesions']:.3f}" if counts["lesions"] else ""
            for key in ("detected", "detected_at_iou")
        ]
        cells = [f"{split}, {counts['frames']}", mode, *sensitivities]
        cells += [f"{counts['false_alarms'] / counts['frames']:.3f}", str(counts["tracks"] or "")]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
