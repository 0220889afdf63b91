"""Spatial filters over the first two axes. Borders are replicated."""

from __future__ import annotations

from functools import reduce

import numpy as np
from numpy.typing import NDArray

from .opencv import cv2
from .types import BinaryMask, ImageArray, Mask

# The smallest difference in a channel value that counts as a change.
VISIBLE_CHANGE = 0.06


def apply_gaussian_blur(values: NDArray, sigma: float) -> NDArray[np.float32]:
    """Blur each channel with a Gaussian that is truncated at 3 `sigma`."""
    size = 2 * int(3 * sigma + 0.5) + 1
    blurred = cv2.GaussianBlur(
        np.asarray(values, np.float32), (size, size), float(sigma), borderType=cv2.BORDER_REPLICATE
    )
    return np.asarray(blurred, np.float32).reshape(values.shape)


def apply_max_filter(values: NDArray, size: int) -> NDArray:
    """Return the maximum of each `size` x `size` window. `values` is uint8 or floating point."""
    if not values.size:
        return values
    return cv2.dilate(values, np.ones((size, size), np.uint8)).reshape(values.shape)


def apply_top_hat(values: NDArray, size: int) -> NDArray:
    """Return the white top-hat transform, which keeps bright structures narrower than `size` pixels."""
    return cv2.morphologyEx(values, cv2.MORPH_TOPHAT, np.ones((size, size), np.uint8)).reshape(values.shape)


def reduce_channel_max(values: NDArray) -> NDArray:
    """Return the maximum over a short last axis, for which `ndarray.max` is slow."""
    return reduce(np.maximum, np.moveaxis(values, -1, 0))


def compute_gradient_magnitude(values: NDArray) -> NDArray[np.float32]:
    """Return the length of the central-difference gradient, for each channel."""
    return np.sqrt(np.square(np.gradient(values, axis=0)) + np.square(np.gradient(values, axis=1)))


def get_changed_mask(before: ImageArray, after: ImageArray) -> BinaryMask:
    """Return where a color appeared or disappeared. An edge that only shifted by one pixel or softened is ignored."""
    return np.maximum(_compute_range_excess(before, after), _compute_range_excess(after, before)) > VISIBLE_CHANGE


def _compute_range_excess(image: ImageArray, other: ImageArray) -> Mask:
    """Return how far each pixel of `image` lies outside the range of its 3x3 neighborhood in `other`."""
    lower, upper = -apply_max_filter(-other, 3), apply_max_filter(other, 3)
    return reduce_channel_max(np.maximum(lower - image, image - upper))
