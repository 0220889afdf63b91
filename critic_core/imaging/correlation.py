"""Normalized cross-correlation (NCC)."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from .opencv import cv2

_EPSILON = 1e-9


def compute_ncc(first: NDArray, second: NDArray, weights: NDArray | None = None, *, zero_mean: bool = True) -> float:
    """Return the NCC of two arrays of one shape, in [-1, 1], or 0 if either has no energy.

    `weights` covers the leading axes. With `zero_mean=False` this is the cosine similarity, for band-passed input.
    """
    first, second = np.asarray(first, np.float64), np.asarray(second, np.float64)
    if weights is None:
        weights = np.ones(())
    weights = np.broadcast_to(weights.reshape(weights.shape + (1,) * (first.ndim - weights.ndim)), first.shape)
    if zero_mean:
        total_weight = max(weights.sum(), _EPSILON)
        first, second = (values - (values * weights).sum() / total_weight for values in (first, second))
    weighted = first * weights
    energy = np.vdot(weighted, first) * np.vdot(second * weights, second)
    return float(np.vdot(weighted, second) / (np.sqrt(energy) + _EPSILON))


def compute_ncc_map(
    image: NDArray, template: NDArray, weights: NDArray | None = None, *, energy_floor: float = 0.0
) -> NDArray[np.float32]:
    """Return the NCC of `template` at each position inside `image`, indexed by the template's top left corner.

    Both arrays are band-passed, with up to 4 channels: no mean is subtracted. `weights` has the template's height and
    width. `energy_floor` is added to the sum of squares of each image window, so that flat windows score near 0.
    """
    image, template = (np.atleast_3d(np.asarray(values, np.float32)) for values in (image, template))
    weights = np.ones(template.shape[:2], np.float32) if weights is None else np.asarray(weights, np.float32)
    weighted = template * weights[..., None]
    products = cv2.matchTemplate(image, weighted, cv2.TM_CCORR)
    image_energy = cv2.matchTemplate(np.einsum("yxc,yxc->yx", image, image), weights, cv2.TM_CCORR)
    # The DFT leaves rounding noise, of either sign, in windows that have no energy.
    image_energy = np.maximum(image_energy, 1e-5 * image_energy.max()) + energy_floor
    return (products / (np.sqrt(image_energy * np.vdot(weighted, template)) + _EPSILON)).astype(np.float32)
