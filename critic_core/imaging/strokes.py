"""Separation of printed strokes from their background."""

from __future__ import annotations

import numpy as np

from .filters import apply_top_hat
from .morphology import dilate_mask, label_components
from .types import BinaryMask, ImageArray, Mask


def compute_stroke_response(image: ImageArray, region: BinaryMask, max_stroke_width: float) -> Mask:
    """Return each pixel's color distance from the background around `region`, for strokes up to `max_stroke_width`."""
    border = dilate_mask(region, 2 * max(1, round(max_stroke_width / 10)) + 1) & ~region
    background_color = np.median(image[border if border.any() else region], axis=0)
    offsets = (image - background_color) / np.float32(3**0.5)
    window_size = 2 * max(1, round(max_stroke_width / 2)) + 1
    # Shading and panel edges are wider than any stroke, so the top-hat transform removes them.
    distance_response = apply_top_hat(np.sqrt(np.einsum("yxc,yxc->yx", offsets, offsets)), window_size)
    # Shading can cancel the distance of a pale stroke from the background color, but not its direction.
    direction = offsets[region & (distance_response >= np.percentile(distance_response[region], 90))].mean(0)
    direction_response = apply_top_hat(offsets @ direction / (np.linalg.norm(direction) + 1e-6), window_size)
    return np.maximum(distance_response, direction_response * region).astype(np.float32)


def estimate_stroke_contrast(response: Mask, region: BinaryMask) -> float:
    """Return the response of a solid stroke: the 96th percentile within `region`."""
    return float(np.percentile(response[region], 96))


def select_components(strokes: BinaryMask, region: BinaryMask, min_fraction: float = 0.55) -> BinaryMask:
    """Return the connected components of `strokes` that have more than `min_fraction` of their area in `region`."""
    labels, component_count = label_components(strokes)
    areas = np.maximum(np.bincount(labels.ravel()), 1)
    fractions = np.bincount(labels[region], minlength=component_count + 1) / areas
    return (fractions > min_fraction)[labels] & strokes
