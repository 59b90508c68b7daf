"""Reading saved predictions, of another tool or of `mucosa predict`, as findings."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from mucosa.artifacts.job_manifest import JOB_FILE
from mucosa.data.dataset import FrameSet
from mucosa.data.io.file_index import IMAGE_SUFFIXES, TABLE_SUFFIXES, DirectoryListing
from mucosa.data.label_options import LabelOptions
from mucosa.errors import InputError, ResultWarning
from mucosa.evaluation.external_predictions.coco import read_coco_results
from mucosa.evaluation.external_predictions.maps import attach_saved_masks, match_map_files, read_maps
from mucosa.evaluation.external_predictions.pairing import ExternalPredictions, FrameIndex, ReadOptions
from mucosa.evaluation.external_predictions.result_tree import find_paths_by_centre, list_entries
from mucosa.evaluation.external_predictions.table import read_score_table
from mucosa.evaluation.external_predictions.ultralytics import read_yolo_files
from mucosa.structures.findings import Findings
from mucosa.utils.io import read_json

_MAP_SUFFIXES = IMAGE_SUFFIXES | {".npy"}
_DETECTIONS_FILE = "detections.json"


def read_external_predictions(
    path: Path, data: FrameSet, threshold: float | None, label_options: LabelOptions
) -> ExternalPredictions:
    """Read the predictions at `path` for the frames of `data`.

    Args:
        threshold: None selects the threshold at which Mucosa saved the predictions, and otherwise the default.
    """
    if not path.exists():
        raise InputError(f"{path} does not exist.\nName a run, an export, or a tool's predictions.")
    if paths_by_centre := find_paths_by_centre(path, data):
        parts = {}
        for centre, centre_path in paths_by_centre.items():
            centre_data = data.with_frames(frame for frame in data.frames if frame.centre == centre)
            parts[centre_path] = read_external_predictions(centre_path, centre_data, threshold, label_options)
        return _merge_predictions(parts, data)
    options = ReadOptions(threshold, _read_saved_threshold(path), label_options)
    predictions = _read_path(path, data, options)
    if not predictions.accepts_threshold and threshold not in (None, options.default_threshold):
        raise InputError(
            f"--threshold {threshold:g} cannot apply to {path}, which holds decisions and no lesion scores.\n"
            "Omit it, or name probability maps, boxes such as detections.json, or a table of scores with --normal."
        )
    return predictions


def _read_path(path: Path, data: FrameSet, options: ReadOptions) -> ExternalPredictions:
    if data.task == "classify":
        files = [path] if path.is_file() else list_entries(path)
        tables = [file for file in files if file.suffix.lower() in TABLE_SUFFIXES]
        return read_score_table(_get_only_file(tables, path, "table of scores"), data, options)
    expected = "directory of masks, of probability maps or of YOLO files, or COCO results file"
    if path.is_file():
        json_files = [path] if path.suffix.lower() == ".json" else []
        return read_coco_results(_get_only_file(json_files, path, expected), data, options)
    listing, index = DirectoryListing.scan(path), FrameIndex(data)
    json_files = [file for file in listing.filter_by_suffix({".json"}) if file.name != JOB_FILE]
    if detections_files := [file for file in json_files if file.name == _DETECTIONS_FILE]:
        return _read_predict_output(detections_files, data, options)
    frame_files = {
        suffix: [file for file in files if index.find(listing.get_relative_name(file.with_suffix("")))]
        for suffix, files in {".txt": listing.filter_by_suffix({".txt"}), ".json": json_files}.items()
    }
    map_files = listing.filter_by_suffix(_MAP_SUFFIXES)
    # Ultralytics saves rendered images beside `labels/`.
    if any(file.parent.name == "labels" for file in frame_files[".txt"]):
        return read_yolo_files(listing, ".txt", data, options)
    if map_files and match_map_files(listing, map_files, data).by_frame:
        return read_maps(listing, map_files, data, options)
    if frame_files[".txt"]:
        return read_yolo_files(listing, ".txt", data, options)
    if frame_files[".json"]:
        return read_yolo_files(listing, ".json", data, options)
    if not json_files and (unmatched := map_files or listing.filter_by_suffix({".txt"})):
        raise InputError(
            f"No file in {path} is named as a labelled frame: it has {listing.get_relative_name(unmatched[0])}, "
            f"and the data has {data.frames[0].id}.\nName each prediction as its frame is named."
        )
    return read_coco_results(_get_only_file(json_files, path, expected), data, options)


def _read_predict_output(files: list[Path], data: FrameSet, options: ReadOptions) -> ExternalPredictions:
    """Read the `detections.json` that `mucosa predict` writes for the images, and that for each video."""
    parts = {}
    for file in files:
        parts[file] = read_coco_results(file, data, options)
        if (file.parent / "masks").is_dir():
            parts[file] = attach_saved_masks(parts[file], file.parent)
    return _merge_predictions({file: part for file, part in parts.items() if part.findings} or parts, data)


def _get_only_file(files: list[Path], path: Path, expected: str) -> Path:
    if len(files) != 1:
        raise InputError(f"{path} is neither a run nor one {expected}, which these labels need.\nName one of those.")
    return files[0]


def _read_saved_threshold(path: Path) -> float | None:
    """Return the threshold of the Mucosa job that wrote `path`, which may lie in a video's own directory."""
    for directory in [path.absolute(), *path.absolute().parents[:2]]:
        if (directory / JOB_FILE).is_file():
            job = read_json(directory / JOB_FILE)
            if isinstance(job, dict) and "command" in job and isinstance(job.get("threshold"), int | float):
                return float(job["threshold"])
    return None


def _merge_predictions(parts: dict[Path, ExternalPredictions], data: FrameSet) -> ExternalPredictions:
    first_path, first = next(iter(parts.items()))
    findings: dict[str, Callable[[], Findings]] = {}
    for path, part in parts.items():
        if (part.data.classes, part.threshold) != (first.data.classes, first.threshold):
            raise InputError(f"{first_path} and {path} differ in their classes or threshold.\nEvaluate each by itself.")
        if repeated := findings.keys() & part.findings.keys():
            raise InputError(f"{path} and another file both have predictions for {min(repeated)}.\nName one of them.")
        findings |= part.findings
    frames = {frame.id: frame for part in parts.values() for frame in part.data.frames}
    warnings: dict[ResultWarning, None] = dict.fromkeys(warning for part in parts.values() for warning in part.warnings)
    return replace(
        first,
        data=first.data.with_frames(frames[frame.id] for frame in data.frames if frame.id in frames),
        findings=findings,
        accepts_threshold=all(part.accepts_threshold for part in parts.values()),
        warnings=list(warnings),
    )
