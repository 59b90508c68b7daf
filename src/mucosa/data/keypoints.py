"""Keypoints of a frame's tissue, which survive cropping, rotation, mirroring, padding and resizing.

The detector takes the extrema of the scale-normalized determinant of the Hessian (Lindeberg, 1998). The descriptor
holds the signs of 40 polar harmonics around each. Runs store the packed keypoints, so every constant here is part of
the stored format.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np
from numpy.typing import NDArray

from mucosa.structures.findings import Image

# (..., KEYPOINT_COUNT). From the highest bit: descriptor 40, x 6, y 6, angle 6, scale 5, handedness 1. 0 is padding.
type PackedKeypoints = NDArray[np.uint64]

KEYPOINT_COUNT = 56
DESCRIPTOR_BITS = 40
GEOMETRY_BITS = 24

_SIDE = 64  # of the normalized view, in pixels; the unit of the lengths below
_LEVEL_COUNT = 8
_LEVELS_PER_OCTAVE = 3
_SIGMAS = (2 ** (np.arange(_LEVEL_COUNT) / _LEVELS_PER_OCTAVE)).astype(np.float32)
_SCALE_STEPS_PER_LEVEL = 4
_INHERENT_VARIANCE = 0.6  # of the blur that resampling and finite differences add
_PATCH_RADIUS = 4.5  # in sigmas
_BORDER_MARGIN = 2.0  # in sigmas
_MIN_RESPONSE = 1e-6
_CENTRE_BIAS = 4.0  # cropping removes the periphery, so central keypoints are preferred
_MAX_PREVIEW_SIDE = 191
_MIN_TISSUE_PIXELS = 64
_KERNEL = np.ones((3, 3), np.uint8)


@dataclass(frozen=True, slots=True)
class NormalizedView:
    """The tissue of a frame, centred and scaled to a fixed area. Both arrays are (_SIDE, _SIDE)."""

    grey: NDArray[np.uint8]
    is_tissue: NDArray[np.uint8]


@dataclass(frozen=True, slots=True)
class KeypointGeometry:
    position: NDArray[np.complex64]  # x + iy from the view's centre, in view widths
    axis: NDArray[np.complex64]  # scale * exp(i * orientation)
    is_left_handed: NDArray[np.bool_]  # mirroring inverts this, and leaves the descriptor unchanged


def unpack_geometry(keypoints: PackedKeypoints) -> KeypointGeometry:
    positions, axes = _build_geometry_tables()
    bits = keypoints.astype(np.int32)
    return KeypointGeometry(positions[bits >> 12 & 0xFFF], axes[bits >> 1 & 0x7FF], (bits & 1).astype(bool))


@cache
def _build_geometry_tables() -> tuple[NDArray[np.complex64], NDArray[np.complex64]]:
    coordinates = (np.arange(_SIDE) + 0.5) / _SIDE - 0.5
    sigmas = 2 ** (np.arange(32) / _SCALE_STEPS_PER_LEVEL / _LEVELS_PER_OCTAVE)
    axes = np.exp(2j * np.pi * np.arange(64) / 64)[:, None] * np.sqrt(sigmas**2 + _INHERENT_VARIANCE)
    return (coordinates[:, None] + 1j * coordinates).astype(np.complex64).ravel(), axes.astype(np.complex64).ravel()


def normalize_view(image: Image) -> NormalizedView:
    """Return the tissue in `image` without the screen or padding around it."""
    while min(image.shape[:2]) > _MAX_PREVIEW_SIDE:
        image = np.asarray(cv2.resize(image, (image.shape[1] // 2, len(image) // 2)), np.uint8)
    grey = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    is_tissue = _segment_tissue(image, np.asarray(grey, np.uint8))
    moments = cv2.moments(is_tissue)
    area = moments["m00"]
    if area < 255 * _MIN_TISSUE_PIXELS:
        return NormalizedView(*np.zeros((2, _SIDE, _SIDE), np.uint8))
    scale = _SIDE / (area / 255) ** 0.5
    if scale < 0.9:
        sigma = 0.45 * (scale**-2 - 1) ** 0.5
        grey = cv2.GaussianBlur(grey, (2 * round(2 * sigma + 0.2) + 1,) * 2, sigma)
    # A view is elongated either because the frame was stretched or because it was cropped unevenly. Undoing half of
    # the elongation leaves a distortion that the descriptor tolerates in both cases.
    elongation = complex(moments["mu20"] - moments["mu02"], 2 * moments["mu11"]) / (moments["mu20"] + moments["mu02"])
    stretch, shear = scale * elongation.real / 3.6, scale * elongation.imag / 3.6
    transform, size = np.array([[scale - stretch, -shear, 0], [-shear, scale + stretch, 0]]), (_SIDE, _SIDE)
    transform[:, 2] = (_SIDE - 1) / 2 - transform @ (moments["m10"] / area, moments["m01"] / area, 0)
    return NormalizedView(
        np.asarray(cv2.warpAffine(grey, transform, size, borderMode=cv2.BORDER_REPLICATE), np.uint8),
        np.asarray(cv2.warpAffine(is_tissue, transform, size, flags=cv2.INTER_NEAREST), np.uint8),
    )


def _segment_tissue(image: Image, grey: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Return 255 for tissue, and 0 for black, flat grey or white padding, green panels and thin text on those."""
    red, green, blue = cv2.split(image)
    peak = np.maximum(np.maximum(red, green), blue)
    has_colour = peak - np.minimum(np.minimum(red, green), blue) > 6
    has_texture = cv2.morphologyEx(grey, cv2.MORPH_GRADIENT, _KERNEL) > 1
    is_tissue = ((has_colour & (peak > 20)) | (has_texture & (peak > 60))) & (cv2.subtract(green, red) < 40)
    # An opening, a closing and a one-pixel erosion, merged into three passes.
    eroded = cv2.erode(is_tissue.view(np.uint8) * np.uint8(255), _KERNEL, iterations=2)
    return np.asarray(cv2.erode(cv2.dilate(eroded, _KERNEL, iterations=3), _KERNEL, iterations=2), np.uint8)


def detect_keypoints(views: Sequence[NormalizedView]) -> PackedKeypoints:
    """Return the strongest keypoints of each view, as (view_count, KEYPOINT_COUNT)."""
    is_tissue = np.array([view.is_tissue for view in views]) > 0
    is_tissue[:, [0, -1]] = is_tissue[:, :, [0, -1]] = False
    intensity = _fill_background(np.array([view.grey for view in views]), is_tissue)
    # One allocation, and small temporaries: the allocator then reuses its pages instead of mapping new ones.
    scale_space, response = np.empty((2, _LEVEL_COUNT, *intensity.shape), np.float32)  # (level, view, y, x)
    for level in range(_LEVEL_COUNT):
        scale_space[level] = _blur(intensity, level)
        response[level] = _compute_hessian_response(scale_space[level], level)
    peaks, ranks = _select_peaks(response, is_tissue)

    keypoints = np.zeros((len(views), KEYPOINT_COUNT), np.uint64)
    if not len(peaks):
        return keypoints
    levels, view_indices, rows, columns = np.unravel_index(peaks, response.shape)
    x, y, fine_levels = (
        coordinate + _interpolate_peak(response.ravel(), peaks, stride)
        for coordinate, stride in ((columns, 1), (rows, _SIDE), (levels, intensity.size))
    )
    radii = _PATCH_RADIUS * np.sqrt(4 ** (fine_levels / _LEVELS_PER_OCTAVE) + _INHERENT_VARIANCE)
    # Patches come from a finer level than their peak, which keeps the detail that the descriptor needs.
    planes = np.maximum(levels - 2, 0) * len(views) + view_indices
    descriptors, angles, is_left_handed = _describe_patches(_sample_patches(scale_space, planes, x, y, radii))
    fields = (
        (np.round(x), 18),
        (np.round(y), 12),
        (np.round(angles * 64 / (2 * np.pi)) % 64, 6),
        (np.round(fine_levels * _SCALE_STEPS_PER_LEVEL), 1),
        (is_left_handed, 0),
    )
    for values, shift in fields:
        descriptors |= values.astype(np.uint64) << np.uint64(shift)
    keypoints[view_indices, ranks] = descriptors
    return keypoints


@cache
def _build_gaussian_kernels() -> NDArray[np.float32]:
    """Return the matrices that blur columns and rows at each level, as (2, level, _SIDE, _SIDE)."""
    distances = (np.arange(_SIDE)[:, None] - np.arange(_SIDE)) / _SIGMAS[:, None, None]
    kernels = np.exp(-(distances**2) / 2) * (np.abs(distances) < 5)
    kernels /= kernels.sum(axis=2, keepdims=True)
    return np.array([kernels, kernels.transpose(0, 2, 1)], np.float32)


def _blur(planes: NDArray[np.float32], level: int) -> NDArray[np.float32]:
    left, right = _build_gaussian_kernels()[:, level]
    return left @ planes @ right


def _fill_background(grey: NDArray[np.uint8], is_tissue: NDArray[np.bool_]) -> NDArray[np.float32]:
    """Return the log intensity, extended smoothly beyond the tissue so that its border causes no keypoint."""
    intensity, weights = np.log(grey + np.float32(30)), is_tissue.astype(np.float32)
    total = (intensity * weights).sum(axis=(1, 2), keepdims=True)
    intensity -= total / np.maximum(weights.sum(axis=(1, 2), keepdims=True), 1)
    return np.where(is_tissue, intensity, _blur(intensity * weights, 4) / (_blur(weights, 4) + 1e-3))


def _compute_hessian_response(planes: NDArray[np.float32], level: int) -> NDArray[np.float32]:
    """Return the absolute, scale-normalized determinant of the Hessian, which peaks at blobs and saddles."""
    gain = float(_SIGMAS[level] ** 2 + _INHERENT_VARIANCE) / 4  # each Sobel filter has a gain of 4
    xx, yy, xy = (
        np.asarray(cv2.Sobel(planes.reshape(-1, _SIDE), -1, x_order, y_order, scale=gain), np.float32)
        for x_order, y_order in ((2, 0), (0, 2), (1, 1))
    )
    return np.abs(xx * yy - xy * xy).reshape(planes.shape)


def _select_peaks(
    response: NDArray[np.float32], is_tissue: NDArray[np.bool_]
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the flat indices of the strongest local maxima, and the rank of each within its view."""
    is_peak = np.zeros(response.shape, bool)
    for level in range(1, _LEVEL_COUNT - 1):
        neighbours = cv2.dilate(response[level].reshape(-1, _SIDE), _KERNEL).reshape(is_tissue.shape)
        is_peak[level] = response[level] >= neighbours
        is_peak[level] &= response[level] > np.maximum(response[level - 1], response[level + 1])
    peaks = np.flatnonzero(is_peak)
    levels, view_indices, rows, columns = np.unravel_index(peaks, response.shape)
    depth = cv2.distanceTransform(is_tissue.reshape(-1, _SIDE).view(np.uint8), cv2.DIST_L2, 3).reshape(is_tissue.shape)
    values = response.ravel()[peaks]
    is_valid = (depth[view_indices, rows, columns] > _BORDER_MARGIN * _SIGMAS[levels]) & (values > _MIN_RESPONSE)
    squared_radii = ((rows - (_SIDE - 1) / 2) ** 2 + (columns - (_SIDE - 1) / 2) ** 2) / (_SIDE / 2) ** 2
    scores = (np.sqrt(values) * _SIGMAS[levels] ** 1.5 * np.exp(-_CENTRE_BIAS * squared_radii))[is_valid]
    peaks, view_indices = peaks[is_valid], view_indices[is_valid]
    order = np.lexsort((-scores, view_indices))
    ranks = np.arange(len(order)) - np.searchsorted(view_indices[order], view_indices[order])
    return peaks[order[ranks < KEYPOINT_COUNT]], ranks[ranks < KEYPOINT_COUNT]


def _interpolate_peak(response: NDArray[np.float32], peaks: NDArray[np.intp], stride: int) -> NDArray[np.float32]:
    """Return the offset of the vertex of a parabola through each peak and its neighbours at +-`stride`."""
    before, centre, after = response[peaks - stride], response[peaks], response[peaks + stride]
    return (0.5 * (before - after) / np.minimum(before + after - 2 * centre, -1e-12)).clip(-0.5, 0.5)


@dataclass(frozen=True)
class _PolarBasis:
    points: NDArray[np.complex64]  # (point_count,) in the unit disc
    filters: NDArray[np.float32]  # (point_count, 2 * harmonic_count): real and imaginary parts alternate
    orders: NDArray[np.intp]  # (harmonic_count,) angular frequencies
    bit_columns: NDArray[np.intp]  # (DESCRIPTOR_BITS,) the filter responses whose signs form the descriptor


@cache
def _build_polar_basis() -> _PolarBasis:
    """Return windowed Fourier-Bessel harmonics, which are nearly uncorrelated on natural images."""
    rings = np.arange(6)[:, None]
    points = ((rings + 0.5) / 6 * np.exp(1j * np.pi * (2 * np.arange(16) + rings % 2) / 16)).ravel()
    # (angular order, radial frequency): the zeros of the Bessel functions' derivatives, in ascending order.
    harmonics = np.array([
        (1, 1.84), (2, 3.05), (0, 3.83), (3, 4.20), (4, 5.32), (1, 5.33), (5, 6.42), (2, 6.71), (0, 7.02), (6, 7.50),
        (3, 8.02), (1, 8.54), (7, 8.58), (4, 9.28), (2, 9.97), (0, 10.17), (5, 10.52), (3, 11.35), (1, 11.71),
        (6, 11.73), (4, 12.68), (7, 12.93), (2, 13.17),
    ])  # fmt: skip
    orders, frequencies = harmonics[:, 0].astype(np.intp), harmonics[:, 1]
    radii, phases = np.abs(points)[:, None], np.pi * (np.arange(32)[:, None, None] + 0.5) / 32
    bessel = np.cos(orders * phases - frequencies * radii * np.sin(phases)).mean(axis=0)  # Bessel's integral
    window = radii * np.cos(0.45 * np.pi * radii)
    filters = window * bessel * np.exp(-1j * orders * np.angle(points)[:, None])
    # Only the first harmonic, which gives the orientation, responds to a linear gradient in illumination.
    plane = np.stack([np.ones(len(points)), points.real, points.imag], axis=1)
    filters[:, 1:] -= window * plane @ np.linalg.solve(plane.T @ (window * plane), plane.T @ filters[:, 1:])
    is_informative = np.stack([np.ones(len(orders), bool), orders > 0], axis=1).ravel()
    is_informative[[0, 1, 3]] = False  # the orientation and the handedness fix these signs
    real_filters = np.ascontiguousarray(filters, np.complex64).view(np.float32)
    return _PolarBasis(points.astype(np.complex64), real_filters, orders, np.flatnonzero(is_informative))


def _sample_patches(
    scale_space: NDArray[np.float32],
    planes: NDArray[np.intp],
    x: NDArray[np.floating],
    y: NDArray[np.floating],
    radii: NDArray[np.floating],
) -> NDArray[np.float32]:
    """Return (keypoint_count, point_count) samples, each row from its own plane of `scale_space`."""
    points = _build_polar_basis().points
    x, y, radii, first_rows = (values.astype(np.float32)[:, None] for values in (x, y, radii, planes * _SIDE))
    columns = (x + radii * points.real.copy()).clip(0, _SIDE - 1)
    # Multiples of 1/32 stay exact when `first_rows` is added, so a view's position in the batch changes nothing.
    rows = np.rint(32 * (y + radii * points.imag.copy()).clip(0, _SIDE - 1)) / 32 + first_rows
    return np.asarray(cv2.remap(scale_space.reshape(-1, _SIDE), columns, rows, cv2.INTER_LINEAR), np.float32)


def _describe_patches(
    patches: NDArray[np.float32],
) -> tuple[NDArray[np.uint64], NDArray[np.float32], NDArray[np.bool_]]:
    """Return each patch's descriptor in the highest bits of a word, its orientation in radians, and its handedness."""
    basis = _build_polar_basis()
    # A larger product would wake the BLAS threads, which then spin on the cores that measure other frames.
    blocks = np.split(patches, range(KEYPOINT_COUNT, len(patches), KEYPOINT_COUNT))
    coefficients = np.concatenate([block @ basis.filters for block in blocks]).view(np.complex64)
    angles = -np.angle(coefficients[:, 0])
    rotations = np.vander(np.exp(1j * angles), int(basis.orders.max()) + 1, increasing=True).astype(np.complex64)
    coefficients *= rotations[:, basis.orders]
    is_left_handed = coefficients[:, 1].imag < 0
    coefficients[is_left_handed] = coefficients[is_left_handed].conj()
    bits = np.zeros((len(patches), 64), bool)
    bits[:, :DESCRIPTOR_BITS] = coefficients.view(np.float32)[:, basis.bit_columns] > 0
    return np.packbits(bits).view(">u8").astype(np.uint64), angles, is_left_handed
