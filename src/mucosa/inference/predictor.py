"""Preprocessing, postprocessing and fusion around any backend."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched, chain
from pathlib import Path
from typing import Protocol, overload

import numpy as np
import PIL.Image
import PIL.ImageOps

from mucosa.artifacts.model_metadata import ModelMetadata
from mucosa.data.io.frames import ImageReader
from mucosa.data.io.images import read_image, to_rgb
from mucosa.data.preprocessing import CropTransform, preprocess_image
from mucosa.errors import InputError
from mucosa.inference.fusion import fuse_predictions, fuse_probability_maps
from mucosa.inference.postprocessing import MemberPrediction, RawOutputs, compute_probability_map, postprocess_outputs
from mucosa.inference.streaming import TrackedFrame, check_fps, check_supports_video, track_frames
from mucosa.structures.boxes import BoxXYXY
from mucosa.structures.findings import Classes, Findings, Image
from mucosa.utils.concurrency import prefetch
from mucosa.utils.io import PathLike

type ImageLike = PathLike | PIL.Image.Image | Image

DEFAULT_THRESHOLD = 0.5


class Backend(Protocol):
    batch_size: int
    worker_count: int  # the number of batches to run concurrently

    def __call__(self, images: Sequence[Image], members: Sequence[int]) -> list[list[RawOutputs]]:
        """Return the raw outputs for preprocessed `images`, indexed by image and then by entry of `members`."""


@dataclass(frozen=True, slots=True)
class FramePrediction:
    """The uncalibrated predictions of the members for one frame."""

    image: Image
    view: BoxXYXY  # the part of `image` that the network received
    members: list[MemberPrediction]


@dataclass(frozen=True, slots=True)
class _PreprocessedFrame:
    image: Image
    network_input: Image
    transform: CropTransform


@dataclass(frozen=True)
class Predictor:
    metadata: ModelMetadata
    backend: Backend
    threshold: float = DEFAULT_THRESHOLD
    path: Path | None = None  # the run or export directory that it was loaded from
    has_probability_maps: bool = False  # compute `Findings.probability_map`

    @property
    def classes(self) -> Classes:
        return self.metadata.classes

    @overload
    def predict(self, image: ImageLike) -> Findings: ...
    @overload
    def predict[T: ImageLike](self, image: list[T] | tuple[T, ...]) -> list[Findings]: ...
    def predict(self, image: ImageLike | Sequence[ImageLike]) -> Findings | list[Findings]:
        """Return the findings on an image file, a Pillow image, or a uint8 array in RGB or grey.

        A list or tuple of images is run in batches, and gives a list of findings in the same order.
        """
        if not isinstance(image, list | tuple):
            return self.to_findings(self.predict_frame(image).members)  # type: ignore[arg-type]
        frames = ((None, partial(_to_image, item, f"image[{index}]")) for index, item in enumerate(image))
        return [findings for _, _, findings in self.stream(frames)]

    def track(self, frames: Iterable[ImageLike], fps: float = 25) -> Iterator[TrackedFrame]:
        """Follow each lesion through `frames`, without look-ahead and in constant memory.

        Yields one result per frame, with its `findings` and the `events` that have finished. When `frames` ends, the
        events still open are added to the last result's `events`: before it is yielded if `frames` has a length.
        """
        check_fps(fps, "fps")
        check_supports_video(self)
        if isinstance(frames, str | os.PathLike) or not isinstance(frames, Iterable):
            raise InputError(
                f"frames has type {type(frames).__name__}.\n"
                "Give an iterable of images. For a video file, use mucosa.predict."
            )
        return track_frames(self, frames, fps)

    def stream[T](
        self, frames: Iterable[tuple[T, ImageReader]], errors: list[str] | None = None
    ) -> Iterator[tuple[T, Image, Findings]]:
        """Yield (key, image, findings) for each item of `frames`. See `predict_frames`."""
        for key, prediction in self.predict_frames(frames, errors=errors):
            yield key, prediction.image, self.to_findings(prediction.members)

    def to_findings(self, member_predictions: Sequence[MemberPrediction]) -> Findings:
        """Calibrate and fuse the members' predictions at `threshold`."""
        findings = fuse_predictions(member_predictions, self.metadata, self.threshold)
        return replace(findings, probability_map=fuse_probability_maps(member_predictions))

    def with_probability_maps(self) -> Predictor:
        """Return a predictor whose findings have a `probability_map`."""
        if self.metadata.task != "localise":
            raise InputError("The model classifies frames, so it has no probability maps.\nUse one that finds masks.")
        return replace(self, has_probability_maps=True)

    def predict_frame(self, image: ImageLike, name: str = "image") -> FramePrediction:
        """Run every member on one image, on the calling thread. Errors refer to the image as `name`."""
        return self._run_batch([self._preprocess(_to_image(image, name))], None)[0]

    def predict_frames[T](
        self,
        frames: Iterable[tuple[T, ImageReader]],
        member_indices: Sequence[int] | None = None,
        errors: list[str] | None = None,
    ) -> Iterator[tuple[T, FramePrediction]]:
        """Yield (key, prediction) for each item of `frames`. Decoding and preprocessing are prefetched on threads.

        Args:
            member_indices: The members to run. The default is all.
            errors: Collects the messages of unreadable frames, which are then skipped. Without it, they raise.
        """

        def load_frame(item: tuple[T, ImageReader]) -> tuple[T, _PreprocessedFrame] | None:
            key, read_pixels = item
            try:
                image = read_pixels()
            except InputError as error:
                if errors is None:
                    raise
                errors.append(str(error))
                return None
            return key, self._preprocess(image)

        def predict_batch(batch: Sequence[tuple[T, _PreprocessedFrame]]) -> list[tuple[T, FramePrediction]]:
            keys, preprocessed_frames = zip(*batch, strict=True)
            return list(zip(keys, self._run_batch(preprocessed_frames, member_indices), strict=True))

        batches = batched(filter(None, prefetch(load_frame, frames)), self.backend.batch_size)
        if self.backend.worker_count > 1:
            yield from chain.from_iterable(prefetch(predict_batch, batches, self.backend.worker_count))
        else:
            yield from chain.from_iterable(map(predict_batch, batches))

    def predict_members[T](
        self, frames: Iterable[tuple[T, ImageReader]], member_indices: Sequence[int] | None = None
    ) -> Iterator[tuple[T, Image, list[MemberPrediction]]]:
        """Yield (key, image, predictions), with one uncalibrated prediction per entry of `member_indices`."""
        for key, prediction in self.predict_frames(frames, member_indices):
            yield key, prediction.image, prediction.members

    def _preprocess(self, image: Image) -> _PreprocessedFrame:
        return _PreprocessedFrame(image, *preprocess_image(image, self.metadata.preprocessing))

    def _postprocess(self, raw: RawOutputs, transform: CropTransform) -> MemberPrediction:
        prediction = postprocess_outputs(raw, transform, self.metadata.output_type)
        if not self.has_probability_maps:
            return prediction
        return replace(prediction, probability_map=compute_probability_map(raw, transform, prediction))

    def _run_batch(
        self, batch: Sequence[_PreprocessedFrame], member_indices: Sequence[int] | None
    ) -> list[FramePrediction]:
        if member_indices is None:
            member_indices = range(len(self.metadata.members))
        outputs = self.backend([frame.network_input for frame in batch], member_indices)
        return [
            FramePrediction(
                frame.image,
                frame.transform.box,
                [self._postprocess(raw, frame.transform) for raw in member_outputs],
            )
            for frame, member_outputs in zip(batch, outputs, strict=True)
        ]


def resolve_threshold(metadata: ModelMetadata | None, threshold: float | None, sensitivity: float | None) -> float:
    """Return `threshold`, or the highest threshold whose out-of-fold sensitivity reached `sensitivity`."""
    if threshold is not None and sensitivity is not None:
        raise InputError("--threshold and --sensitivity both set the operating point.\nGive only one.")
    for option, value in (("--threshold", threshold), ("--sensitivity", sensitivity)):
        if value is not None and not 0 <= value <= 1:
            raise InputError(f"{option} {value} is out of range.\nGive a fraction from 0 to 1, such as 0.95.")
    if metadata and metadata.task == "classify" and not metadata.classes.normal and threshold is not None:
        raise InputError(
            "--threshold applies to the lesion score, and this model has no normal class.\nTrain it with --normal."
        )
    if sensitivity is None:
        return DEFAULT_THRESHOLD if threshold is None else threshold
    if metadata is None or not metadata.operating_points:
        raise InputError(
            "--sensitivity is fitted on a run's out-of-fold lesion scores, and this model has none.\n"
            "Give --threshold, or train with folds (and --normal, to classify)."
        )
    thresholds = [point[1] for point in metadata.operating_points if point[0] >= sensitivity]
    if not thresholds:
        raise InputError(
            f"--sensitivity {sensitivity} is unreachable: out of fold, no threshold gave a sensitivity above "
            f"{max(metadata.operating_points)[0]:.3f}.\nGive that value or less."
        )
    return max(thresholds)


def _to_image(image: ImageLike, name: str) -> Image:
    if isinstance(image, str | os.PathLike):
        return read_image(Path(image))
    if isinstance(image, PIL.Image.Image):
        return to_rgb(PIL.ImageOps.exif_transpose(image))
    remedy = "Give a path, a Pillow image, or uint8 RGB pixels of shape (height, width, 3)."
    if not hasattr(image, "__array__"):
        raise InputError(f"{name} has type {type(image).__name__}.\n{remedy}")
    array = np.asarray(image)
    has_image_shape = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))
    if array.dtype != np.uint8 or not array.size or not has_image_shape:
        raise InputError(f"{name} has dtype {array.dtype} and shape {array.shape}.\n{remedy}")
    return np.ascontiguousarray(np.stack([array] * 3, axis=2) if array.ndim == 2 else array[..., :3])
