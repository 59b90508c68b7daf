"""Run a model on images, videos or a capture device."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from mucosa.api.load import open_model
from mucosa.api.predict_video import predict_camera, predict_video
from mucosa.artifacts.job_lifecycle import open_job
from mucosa.artifacts.run_directory import RunDirectory
from mucosa.data.dataset import Frame
from mucosa.data.io.camera import resolve_camera
from mucosa.data.io.frames import iterate_readers
from mucosa.data.io.video import DecodedFrame, decode_image_sequence, decode_video
from mucosa.data.sources import compute_sources_identity, list_sources
from mucosa.errors import InputError
from mucosa.inference.predictor import Predictor
from mucosa.inference.streaming import check_fps, check_supports_video
from mucosa.reports.endocv import EndocvWriter
from mucosa.reports.writers import ImageWriter, make_output_names
from mucosa.structures.findings import Findings, Image
from mucosa.utils.concurrency import prefetch
from mucosa.utils.hashing import compute_digest
from mucosa.utils.io import PathLike, to_path, to_paths
from mucosa.utils.jsonl_log import JsonlLog, Record
from mucosa.utils.progress import iterate_with_progress

_JOURNAL_DIRECTORY = ".journal"
_MAX_LISTED_ERRORS = 20


def predict(
    model: PathLike | Predictor,
    inputs: PathLike | Sequence[PathLike] | None = None,
    out: PathLike | None = None,
    *,
    camera: PathLike | int | None = None,
    format: str | None = None,
    threshold: float | None = None,
    sensitivity: float | None = None,
    fps: float | None = None,
    overlay_video: bool = False,
    probabilities: bool = False,
    device: str | None = None,
) -> Path:
    """Write a model's findings to the directory `out`, and return it. Repeating an interrupted call resumes it.

    A damaged file does not stop the others: every readable frame is written, and then `InputError` names the file.

    Args:
        model: A run, an export, or a model that `mucosa.load` returned.
        camera: A capture device to read until it is stopped, in place of `inputs`.
        fps: Read each directory of images as a video at this frame rate.
        probabilities: Also write `probabilities/<path>.png` for each image, from 0 to 255.
    """
    if out is None:
        raise InputError("out is missing.\nGive a new directory for the results.")
    if format not in (None, "endocv"):
        raise InputError(f"--format {format} is not supported.\nGive endocv, or omit the option.")
    if fps is not None:
        check_fps(fps, "--fps")
    output_directory = to_path(out)

    if camera is not None:
        if inputs or format or fps or overlay_video or probabilities:
            raise InputError(
                "--camera cannot be combined with INPUT, --format, --fps, --overlay-video or --probabilities.\n"
                "Omit them."
            )
        camera_path = resolve_camera(str(camera))
        _predict_camera(open_model(model, threshold, sensitivity, device), camera_path, output_directory)
    else:
        if not inputs:
            raise InputError("No input was given.\nName images, videos or directories of them, or give --camera.")
        images, videos = list_sources(to_paths(inputs))
        if probabilities and (fps or not images):
            raise InputError("--probabilities writes a map for each image, and none for video.\nOmit it, or --fps.")
        predictor = open_model(model, threshold, sensitivity, device)
        if probabilities:
            predictor = predictor.with_probability_maps()
        _predict_files(predictor, images, videos, output_directory, format, fps, overlay_video=overlay_video)
    return output_directory


def _build_manifest(predictor: Predictor) -> dict[str, object]:
    if predictor.path is None:
        identity: object = compute_digest(predictor.metadata.model_dump_json().encode())
    else:
        identity = RunDirectory(predictor.path).compute_identity()
    return {"command": "predict", "model": identity, "threshold": predictor.threshold}


def _predict_camera(predictor: Predictor, camera_path: Path, output_directory: Path) -> None:
    check_supports_video(predictor)
    manifest = _build_manifest(predictor) | {"inputs": "camera"}
    with open_job(output_directory, manifest, cache_name=_JOURNAL_DIRECTORY) as job:
        errors = predict_camera(predictor, camera_path, job.cache_directory, output_directory)
    if errors:
        raise InputError(
            f"{errors[0]}.\nCheck the device. The findings on all earlier frames are in {output_directory}."
        )


def _predict_files(
    predictor: Predictor,
    images: Sequence[Frame],
    videos: Sequence[Frame],
    output_directory: Path,
    format: str | None,
    fps: float | None,
    *,
    overlay_video: bool,
) -> None:
    manifest = _build_manifest(predictor) | {"inputs": compute_sources_identity([*images, *videos]), "fps": fps}
    decoders: dict[Frame, Callable[[], Iterator[DecodedFrame]]] = {
        video: partial(decode_video, video.path) for video in videos
    }
    if fps:
        for video, files in _group_by_directory(images).items():
            decoders[video] = partial(decode_image_sequence, files, fps)
        images = []
    if decoders:
        check_supports_video(predictor)
    endocv_writer = None
    if format == "endocv":
        if predictor.metadata.task != "localise" or not images:
            raise InputError("--format endocv needs a model that finds masks, and images without --fps.\nOmit it.")
        endocv_writer = EndocvWriter(output_directory, images)

    errors = []
    with open_job(output_directory, manifest, cache_name=_JOURNAL_DIRECTORY) as job:
        if images:
            suffix = "-probabilities" if predictor.has_probability_maps else ""
            journal = JsonlLog(job.cache_directory / f"images-{format or 'None'}{suffix}")
            errors += _predict_images(predictor, images, journal, output_directory, endocv_writer)
        predictor = replace(predictor, has_probability_maps=False)
        names = make_output_names(list(decoders))
        for index, (video, decode_frames) in enumerate(decoders.items()):
            journal_path, directory = job.cache_directory / f"video-{index}", output_directory / names[video.id]
            errors += predict_video(
                predictor, video, decode_frames, journal_path, directory, overlay_video=overlay_video
            )
    if errors:
        lines = errors[:_MAX_LISTED_ERRORS]
        if len(errors) > len(lines):
            lines.append(f"{len(errors) - len(lines):,} more files cannot be read.")
        lines.append(f"Replace those files. The findings on every readable frame are in {output_directory}.")
        raise InputError("\n".join(lines))


def _group_by_directory(images: Sequence[Frame]) -> dict[Frame, list[Path]]:
    """Return each directory of `images` as a video, with its files."""
    videos: dict[Frame, list[Path]] = {}
    for image in images:
        directory = image.path.parent
        video = replace(image, id=image.id.rpartition("/")[0] or directory.name, path=directory)
        videos.setdefault(video, []).append(image.path)
    return videos


def _predict_images(
    predictor: Predictor,
    images: Sequence[Frame],
    journal: JsonlLog,
    output_directory: Path,
    endocv_writer: EndocvWriter | None,
) -> list[str]:
    """Write the images that `journal` lacks, and then the tables. Return the errors of unreadable files."""
    writer = ImageWriter(output_directory, images, predictor.classes, predictor.threshold)

    def write_frame(result: tuple[Frame, Image, Findings]) -> Record:
        frame, image, findings = result
        if endocv_writer and findings.mask is not None:
            endocv_writer.write_mask(frame, findings.mask)
        return writer.write_frame(frame, image, findings)

    finished_ids = {record["file"] for record in journal}
    pending = [image for image in images if image.id not in finished_ids]
    errors: list[str] = []
    records = prefetch(write_frame, predictor.stream(iterate_readers(pending), errors), 1)
    journal.extend(iterate_with_progress(records, "Predicting", len(pending)))
    if len(journal):
        writer.write_tables(journal)
        if endocv_writer:
            endocv_writer.write_detections(journal)
    return errors
