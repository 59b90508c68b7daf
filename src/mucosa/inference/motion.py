"""Optical flow and scene cuts between the frames of a video."""

from __future__ import annotations

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from mucosa.structures.boxes import BoxXYXY
from mucosa.structures.findings import Image

_FLOW_SIZE = 64  # the side, in pixels, at which flow is computed
_GRID_SIZE = 8  # the side of the stored flow field
_CENTRE = np.s_[10:-10, 10:-10]  # excludes the view's static border, which correlates across scene cuts
_MIN_CORRELATION = 0.4
_MIN_CONTRAST = 0.004
_MAX_SATURATED_FRACTION = 0.5
_MAX_REFERENCES = 3
REFERENCE_TIMEOUT_S = 0.5


@dataclass(frozen=True, slots=True)
class Motion:
    """How a frame follows from the previous frame of the same scene."""

    scene_id: int = 0
    view: BoxXYXY | None = None  # the part of the frame that `flow` covers
    flow: NDArray[np.int32] | None = None  # (rows, columns, 2), as (dx, dy) in frame pixels; None if unknown

    def move_box(self, xyxy: NDArray[np.float64]) -> NDArray[np.float64]:
        """Translate a box of the previous frame by the median flow of the cells that it covers."""
        if self.flow is None or self.view is None:
            return xyxy
        left, top, right, bottom = self.view
        cells = (xyxy - (left, top, left, top)) * len(self.flow) / ((right - left, bottom - top) * 2)
        x0, y0, x1, y1 = cells.clip(0, len(self.flow) - 1).astype(int).tolist()
        dx, dy = np.median(self.flow[y0 : y1 + 1, x0 : x1 + 1], axis=(0, 1))
        return np.asarray(xyxy + np.array([dx, dy, dx, dy]))


@dataclass(frozen=True, slots=True)
class _Reference:
    """The latest informative frame of a scene."""

    time_s: float
    frame_size: tuple[int, ...]
    pixels: NDArray[np.uint8]  # the whole frame, subsampled


class MotionEstimator:
    """Assigns each frame to a scene, and estimates its flow from that scene's previous frame.

    A frame that matches no recent scene starts a new one. A scene may resume within `REFERENCE_TIMEOUT_S`, as after a
    water jet. An overexposed or featureless frame continues the current scene, with unknown flow.
    """

    def __init__(self) -> None:
        self._optical_flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
        self._optical_flow.setFinestScale(0)
        self._references: dict[int, _Reference] = {}  # by scene id, oldest first
        self._scene_id = 0
        self._previous_time_s = 0.0
        self._frame_size: tuple[int, ...] | None = None

    def update(self, frame_index: int, time_s: float, image: Image, view: BoxXYXY) -> Motion:
        """Return the motion of the next frame. A new scene takes `frame_index` as its id."""
        self._drop_expired_references(time_s)
        frame = _Reference(time_s, image.shape[:2], _subsample(image))
        crop = _crop_view(frame, view)
        is_blank = _is_blank(crop)
        if self._frame_size not in (None, frame.frame_size):
            self._references.clear()
            motion = Motion(frame_index, view)
        elif is_blank or self._scene_id not in self._references:
            motion = Motion(self._scene_id, view)
        else:
            motion = self._match_scene(crop, view) or Motion(frame_index, view)
        self._store_frame(frame, motion.scene_id, is_blank)
        return motion

    def restore(self, time_s: float, image: Image, motion: Motion) -> None:
        """Replay a frame whose `motion` is known. The last `REFERENCE_TIMEOUT_S` of frames restore the whole state."""
        if self._frame_size != image.shape[:2]:
            self._references.clear()
        frame = _Reference(time_s, image.shape[:2], _subsample(image))
        self._store_frame(frame, motion.scene_id, motion.view is None or _is_blank(_crop_view(frame, motion.view)))

    def _drop_expired_references(self, time_s: float) -> None:
        min_time_s = min(time_s - REFERENCE_TIMEOUT_S, self._previous_time_s)
        self._references = {key: frame for key, frame in self._references.items() if frame.time_s >= min_time_s}

    def _store_frame(self, frame: _Reference, scene_id: int, is_blank: bool) -> None:
        self._scene_id, self._previous_time_s, self._frame_size = scene_id, frame.time_s, frame.frame_size
        if not is_blank:
            self._references.pop(scene_id, None)
            self._references[scene_id] = frame
            self._references = dict(list(self._references.items())[-_MAX_REFERENCES:])

    def _match_scene(self, crop: NDArray[np.uint8], view: BoxXYXY) -> Motion | None:
        rows, columns = np.indices(crop.shape, np.float32)
        texture = _extract_texture(crop)
        for scene_id, reference in reversed(self._references.items()):
            reference_crop = _crop_view(reference, view)
            flow = self._optical_flow.calc(reference_crop, crop, None)  # type: ignore[call-overload]
            # Dense flow can warp an unrelated frame into a match, so the comparison uses a smooth field.
            smooth_flow = cv2.resize(cv2.resize(flow, (3, 3), interpolation=cv2.INTER_AREA), crop.shape)
            warped = cv2.remap(texture, columns + smooth_flow[..., 0], rows + smooth_flow[..., 1], cv2.INTER_LINEAR)
            correlation = cv2.matchTemplate(
                warped[_CENTRE], _extract_texture(reference_crop)[_CENTRE], cv2.TM_CCOEFF_NORMED
            )
            if correlation.item() >= _MIN_CORRELATION:
                grid = cv2.resize(flow, (_GRID_SIZE, _GRID_SIZE), interpolation=cv2.INTER_AREA)
                scale = np.array([view[2] - view[0], view[3] - view[1]]) / _FLOW_SIZE
                return Motion(scene_id, view, (grid * scale).round().astype(np.int32))
        return None


def _subsample(image: Image) -> NDArray[np.uint8]:
    """Return the green channel, which has the most contrast on mucosa, with a shorter side of 128 to 255 pixels."""
    step = max(1, min(image.shape[:2]) // (2 * _FLOW_SIZE))
    return image[::step, ::step, 1].copy()


def _crop_view(frame: _Reference, view: BoxXYXY) -> NDArray[np.uint8]:
    x0, y0, x1, y1 = (int(edge * len(frame.pixels) / frame.frame_size[0]) for edge in view)
    x0, y0 = min(x0, frame.pixels.shape[1] - 1), min(y0, len(frame.pixels) - 1)
    crop = frame.pixels[y0 : max(y1, y0 + 1), x0 : max(x1, x0 + 1)]
    return np.asarray(cv2.resize(crop, (_FLOW_SIZE, _FLOW_SIZE), interpolation=cv2.INTER_AREA), np.uint8)


def _extract_texture(crop: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Band-pass filter the log intensity, which removes changes of exposure and the vignette."""
    log_intensity = np.log(crop.astype(np.float32) + 16)
    return np.asarray(cv2.GaussianBlur(log_intensity, (0, 0), 0.8) - cv2.blur(log_intensity, (13, 13)), np.float32)


def _is_blank(crop: NDArray[np.uint8]) -> bool:
    is_overexposed = (crop[_CENTRE] >= 240).mean() > _MAX_SATURATED_FRACTION
    return bool(is_overexposed or _extract_texture(crop[_CENTRE]).std() < _MIN_CONTRAST)
