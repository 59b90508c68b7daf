"""COCO results: a whole file with its `images`, or a bare list as pycocotools and Ultralytics' `save_json` use."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from pydantic import AliasChoices, BaseModel, Field, FiniteFloat
from scipy.special import bdtr

from mucosa.data.dataset import Frame, FrameSet
from mucosa.data.ground_truth import compute_shape_box, load_ground_truth
from mucosa.data.io.coco import CocoAnnotation, CocoCategory, CocoImage
from mucosa.errors import InputError, ResultWarning
from mucosa.evaluation.external_predictions.detections import (
    SIGNIFICANCE_LEVEL,
    Detection,
    build_predictions,
    fill_absent_frames,
    get_label_categories,
)
from mucosa.evaluation.external_predictions.pairing import (
    Assignment,
    ExternalPredictions,
    FrameIndex,
    ReadOptions,
    assign_to_frames,
    warn_of_unmatched,
)
from mucosa.structures.boxes import compute_box_iou
from mucosa.utils.io import read_json
from mucosa.utils.validation import validate_json

type DetectionsByImage = Mapping[str, list[Detection]]


class CocoResult(CocoAnnotation):
    score: FiniteFloat = Field(1, validation_alias=AliasChoices("score", "confidence", "conf"))
    file_name: str | None = None  # Ultralytics adds it


class CocoResults(BaseModel):
    images: list[CocoImage] = []
    annotations: list[CocoResult]
    categories: list[CocoCategory] = []


def read_coco_results(path: Path, data: FrameSet, options: ReadOptions) -> ExternalPredictions:
    content = read_json(path)
    coco = validate_json(CocoResults, {"annotations": content} if isinstance(content, list) else content, path)
    has_file_names = not coco.images and bool(coco.annotations) and all(result.file_name for result in coco.annotations)
    by_image: dict[str, list[Detection]] = defaultdict(list)
    track_ids: dict[str, int] = {}
    for index, result in enumerate(coco.annotations):
        if (shape := result.to_shape(str(result.category_id))) is None:
            if result.bbox is None and result.segmentation is None:
                raise InputError(f"In {path}, result {index} has no `bbox` and no `segmentation`.\nGive it either.")
            continue
        score = result.score if "score" in result.model_fields_set else None
        track_id = (
            None if result.track_id in (None, 0) else track_ids.setdefault(str(result.track_id), len(track_ids) + 1)
        )
        by_image[str(result.file_name if has_file_names else result.image_id)].append(
            Detection(shape, score, result.reported, track_id)
        )

    if coco.images:
        assignment = _assign_listed_images(coco.images, by_image, data, path)
    else:
        assignment = (
            assign_to_frames(by_image.items(), data, path)
            if has_file_names
            else _assign_image_ids(by_image, data, path)
        )
        if assignment.by_frame or not by_image:
            assignment = fill_absent_frames(assignment, data)
    names = {str(category.id): category.name for category in coco.categories}
    if not names:
        categories = {str(result.category_id) for result in coco.annotations}
        names = _name_categories(categories, data, path, has_file_names=has_file_names)
    return build_predictions(assignment, names, data, options, path)


def _assign_listed_images(
    images: Sequence[CocoImage], by_image: DetectionsByImage, data: FrameSet, path: Path
) -> Assignment[list[Detection]]:
    images_by_id = {str(image.id): image for image in images}
    if len(images_by_id) < len(images):
        raise InputError(f"Two of the `images` in {path} have the same id.\nGive each its own.")
    if unlisted := by_image.keys() - images_by_id.keys():
        raise InputError(f"{path} has results for image_id {min(unlisted)}, which its `images` lack.\nAdd that image.")
    assignment = assign_to_frames(((image.file_name, image) for image in images), data, path)
    for frame in data.frames:
        image = assignment.by_frame.get(frame.id)
        if image and image.height and image.width and (image.height, image.width) != frame.size:
            raise InputError(
                f"{path} gives {image.file_name} the size {image.width}x{image.height}, but the frame is "
                f"{frame.size[1]}x{frame.size[0]}.\nSave the boxes in the pixels of the original frames."
            )
    by_frame = {frame_id: by_image.get(str(image.id), []) for frame_id, image in assignment.by_frame.items()}
    return Assignment(by_frame, assignment.warnings)


def _assign_image_ids(by_image: DetectionsByImage, data: FrameSet, path: Path) -> Assignment[list[Detection]]:
    """Read each `image_id` as an id of the COCO labels, as pycocotools does, or as a file stem, as Ultralytics does."""
    frames_by_id = defaultdict(list)
    for frame in data.frames:
        if frame.annotation and frame.annotation.coco_id is not None:
            frames_by_id[frame.annotation.coco_id].append(frame)
    index = FrameIndex(data)
    as_ids = {image_id: frames_by_id[image_id] for image_id in by_image if image_id in frames_by_id}
    as_stems = {image_id: frames for image_id in by_image if (frames := index.find(image_id))}
    remedy = "Give each result a `file_name`, or add COCO's `images` list to the file."
    warnings = []
    if as_ids and as_stems and as_ids != as_stems:
        reading = _choose_reading(as_ids, as_stems, by_image, data)
        if reading is None:
            raise InputError(
                f"The image ids in {path} fit both the labels' ids and the file names, which disagree.\n{remedy}"
            )
        if reading is as_stems:
            message = f"The image ids in {path.name} are read as file names, not as the ids of the labels."
            warnings.append(ResultWarning(message, "image_ids"))
    else:
        reading = as_ids or as_stems
    # Ids that are only partly file names may be positions in a list.
    if (unmatched := by_image.keys() - reading.keys()) and not as_ids and all(map(str.isdecimal, unmatched)):
        raise InputError(f"The image id {min(unmatched)} in {path} is not the name of a frame.\n{remedy}")
    by_frame: dict[str, list[Detection]] = defaultdict(list)
    for image_id, frames in reading.items():
        if len(frames) > 1:
            raise InputError(f"In {path}, image id {image_id} may mean {frames[0].id} or {frames[1].id}.\n{remedy}")
        by_frame[frames[0].id] += by_image[image_id]
    return Assignment(dict(by_frame), warnings + warn_of_unmatched(len(unmatched), path))


def _choose_reading(
    first: dict[str, list[Frame]], second: dict[str, list[Frame]], by_image: DetectionsByImage, data: FrameSet
) -> dict[str, list[Frame]] | None:
    """Return the reading of the image ids under which the boxes overlap the lesions far more often (a sign test).

    Without such evidence, return the only reading that explains every id, or None.
    """

    def compute_overlap(image_id: str, reading: dict[str, list[Frame]]) -> float:
        if len(frames := reading.get(image_id, [])) != 1:
            return 0
        truth = load_ground_truth(frames[0], data.class_ids).boxes
        best = max(by_image[image_id], key=lambda detection: detection.score or 0)
        box = compute_shape_box(best.shape, frames[0].size).astype(np.float32)
        return float(compute_box_iou(box[None], truth.xyxy).max()) if truth else 0

    gains = np.array([compute_overlap(image_id, first) - compute_overlap(image_id, second) for image_id in by_image])
    win_count, loss_count = int(np.sum(gains > 0)), int(np.sum(gains < 0))
    if bdtr(min(win_count, loss_count), win_count + loss_count, 0.5) < SIGNIFICANCE_LEVEL:
        return first if win_count > loss_count else second
    complete = [reading for reading in (first, second) if len(reading) == len(by_image)]
    return complete[0] if len(complete) == 1 else None


def _name_categories(categories: set[str], data: FrameSet, path: Path, *, has_file_names: bool) -> dict[str, str]:
    """Name the category ids of a bare list after the labels' categories."""
    names = get_label_categories(data)
    if not categories or any(frame.annotation and frame.annotation.coco_id is not None for frame in data.frames):
        return names
    # YOLO labels count classes from 0. So did Ultralytics' JSON, which counted from 1 before it had `file_name`.
    shifted = {str(int(index) + 1): name for index, name in names.items() if index.isdecimal()}
    if not categories <= shifted.keys():
        return names
    if has_file_names or not categories <= names.keys():
        return shifted
    raise InputError(
        f"The category ids {', '.join(sorted(categories))} in {path} may count from 0 or from 1, depending on the "
        "version of Ultralytics.\nAdd COCO's `categories` list to the file, or score the files of save_txt."
    )
