"""Removes the color shift that an editor adds to a whole crop."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from ..imaging.filters import apply_gaussian_blur, reduce_channel_max
from ..imaging.geometry import Size
from ..imaging.inpainting import inpaint_push_pull
from ..imaging.opencv import cv2
from ..imaging.types import BinaryMask, ImageArray

# Regularizes the gain towards 1 where the context has less variance than this.
GAIN_PRIOR_VARIANCE = 0.015**2
# The cell size in pixels of the spatially varying offset.
OFFSET_CELL_SIZE = 6
MAX_SAMPLE_COUNT = 20_000


def correct_color_shift(edited: ImageArray, original: ImageArray, context_mask: BinaryMask) -> ImageArray:
    """Return `edited` matched to `original` by a gain and a smooth offset for each channel.

    Both are estimated on the pixels of `context_mask` that the editor did not redraw.
    """
    step = max(1, round((context_mask.sum() / MAX_SAMPLE_COUNT) ** 0.5))
    sample_mask = context_mask[::step, ::step]
    if sample_mask.sum() < 16:
        return edited
    source, target = (apply_gaussian_blur(image[::step, ::step], 1 / step)[sample_mask] for image in (edited, original))
    positions = np.c_[np.argwhere(sample_mask), np.ones(len(target))]
    gain = np.ones(3, np.float32)
    offset = np.median(target - source, 0)
    for _ in range(3):
        errors = np.abs(target - source * gain - offset).max(1)
        inliers = errors <= _get_inlier_threshold(errors)
        # Without detrending, an offset that varies linearly across the crop would bias the gain.
        source_detail, target_detail = (_detrend_colors(each[inliers], positions[inliers]) for each in (source, target))
        covariance = (source_detail * target_detail).mean(0) + GAIN_PRIOR_VARIANCE
        gain = np.clip(covariance / (source_detail.var(0) + GAIN_PRIOR_VARIANCE), 0.5, 2).astype(np.float32)
        offset = target[inliers].mean(0) - gain * source[inliers].mean(0)
    corrected = (edited * gain + offset).astype(np.float32, copy=False)
    residual = np.subtract(original, corrected)
    errors = reduce_channel_max(np.abs(residual))
    inlier_mask = context_mask & (errors <= _get_inlier_threshold(errors[context_mask]))
    return np.clip(corrected + _interpolate_offset(residual, inlier_mask), 0, 1, dtype=np.float32)


def _get_inlier_threshold(errors: NDArray[np.float32]) -> float:
    return max(3 * float(np.median(errors)), 0.03)


def _detrend_colors(colors: NDArray[np.float32], positions: NDArray[np.float64]) -> NDArray[np.float64]:
    return colors - positions @ np.linalg.lstsq(positions, colors, rcond=None)[0]


def _interpolate_offset(residual: ImageArray, known_mask: BinaryMask) -> ImageArray:
    """Average `residual` over cells where `known_mask` is set, and inpaint the other cells."""
    size = Size.from_image(residual)
    grid_size = [math.ceil(length / OFFSET_CELL_SIZE) for length in size]
    weights = known_mask.astype(np.float32)
    totals = cv2.resize(residual * weights[..., None], grid_size, interpolation=cv2.INTER_AREA)
    weights = cv2.resize(weights, grid_size, interpolation=cv2.INTER_AREA)
    offsets = inpaint_push_pull(totals / np.maximum(weights, 1e-6)[..., None], weights >= 0.25 * weights.max())
    return np.asarray(cv2.resize(offsets, size, interpolation=cv2.INTER_LINEAR), np.float32)
