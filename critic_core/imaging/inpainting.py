"""Smooth inpainting."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from .opencv import cv2
from .types import BinaryMask, ImageArray

_SMOOTHING_ITERATIONS = 4


def inpaint_push_pull(values: ImageArray, known: BinaryMask) -> ImageArray:
    """Return `values` where `known`, and a smooth interpolation of them elsewhere, as (height, width, channels).

    Unlike cv2.inpaint, this continues gradients without streaks and takes floating-point color.
    """
    weights = known.astype(np.float32)[..., None]
    return _fill_level(np.atleast_3d(values).astype(np.float32) * weights, weights)


def _fill_level(weighted_values: NDArray, weights: NDArray) -> NDArray[np.float32]:
    """Normalize one pyramid level, and fill its pixels of low weight from the next coarser level."""
    height, width, _ = weights.shape
    values = weighted_values / np.maximum(weights, 1e-9)
    if max(height, width) == 1:
        return values
    coarse = _fill_level(_downsample(weighted_values), _downsample(weights))
    estimate = np.atleast_3d(cv2.resize(coarse, None, fx=2, fy=2, interpolation=cv2.INTER_LINEAR))[:height, :width]
    confidence = np.broadcast_to(np.minimum(weights * 3, 1), values.shape)
    data_term, estimate_weight = values * confidence, 1 - confidence
    window_areas = np.broadcast_to(_sum_windows(np.ones_like(weights)), values.shape).copy()
    for _ in range(_SMOOTHING_ITERATIONS):
        estimate = _sum_windows(data_term + estimate * estimate_weight) / window_areas
    return data_term + estimate * estimate_weight


def _downsample(values: NDArray) -> NDArray[np.float32]:
    """Average 2x2 blocks, after padding odd sides with zeros."""
    padded = cv2.copyMakeBorder(values, 0, values.shape[0] % 2, 0, values.shape[1] % 2, cv2.BORDER_CONSTANT)
    return np.atleast_3d(cv2.resize(padded, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA))


def _sum_windows(values: NDArray) -> NDArray[np.float32]:
    ones = np.ones(3, np.float32)
    return np.atleast_3d(cv2.sepFilter2D(values, -1, ones, ones, borderType=cv2.BORDER_CONSTANT))
