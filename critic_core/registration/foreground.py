"""Segmentation of the product in a reference view."""

from __future__ import annotations

import numpy as np

from ..imaging.affine import get_box_transform, transform_points
from ..imaging.filters import apply_max_filter
from ..imaging.geometry import Box, Size
from ..imaging.morphology import dilate_mask, label_components
from ..imaging.resampling import make_pixel_grid, remap_antialiased, resize_image
from ..imaging.types import BinaryMask, ImageArray
from ..model_store import ModelStore
from .features import extract_region_features, get_feature_input_size

_MIN_BORDER_DISTANCE = 0.38


def segment_foreground(models: ModelStore, view: ImageArray, opaque_view: ImageArray) -> BinaryMask:
    """Return a low-resolution mask: the alpha channel if it has one, or else what differs from the image border."""
    canvas = Box(0, 0, *get_feature_input_size(Size.from_image(view), 200))
    points = transform_points(get_box_transform(canvas, Box.from_image(view)), make_pixel_grid(canvas))
    if view.shape[2] == 4:
        is_opaque = remap_antialiased(view, points)[..., 3] > 0.1
        if 0 < is_opaque.mean() < 0.98:
            return _fill_spans(dilate_mask(is_opaque, 3))
    grid = extract_region_features(models, opaque_view, Box.from_image(view), 400).grid
    border = np.concatenate([grid[0], grid[-1], grid[:, 0], grid[:, -1]])
    border_distance = 1 - np.sort(grid @ border.T, -1)[..., -len(border) // 6 :].mean(-1)
    is_distinct = resize_image(border_distance.clip(0, 1), canvas.size) > _MIN_BORDER_DISTANCE
    is_candidate = is_distinct & ~_find_flat_background(remap_antialiased(opaque_view, points))
    labels, component_count = label_components(dilate_mask(is_candidate, 5))
    if not component_count:
        return np.ones(is_candidate.shape, bool)
    areas = np.bincount(labels.ravel())[1:]
    return _fill_spans(np.isin(labels, 1 + np.flatnonzero(areas > areas.max() / 20)))


def _find_flat_background(image: ImageArray) -> BinaryMask:
    """Return the flat areas that touch the border. Patch features alone extend the product into them."""
    local_range = apply_max_filter(image, 3) + apply_max_filter(-image, 3)
    labels, _ = label_components(local_range.max(-1) < 0.025)
    border_labels = np.concatenate([labels[0], labels[-1], labels[:, 0], labels[:, -1]])
    return np.isin(labels, border_labels[border_labels > 0])


def _fill_spans(mask: BinaryMask) -> BinaryMask:
    """Set every pixel that lies between two set pixels of its row or of its column."""
    vertical, horizontal = (
        np.logical_or.accumulate(mask, axis) & np.flip(np.logical_or.accumulate(np.flip(mask, axis), axis), axis)
        for axis in (0, 1)
    )
    return vertical | horizontal
