"""Binary morphology and connected components."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from .filters import apply_max_filter
from .geometry import Box
from .opencv import cv2
from .types import BinaryMask, Mask


def label_components(mask: NDArray) -> tuple[NDArray[np.int32], int]:
    """Return the labels of the 8-connected components, numbered from 1, and the component count."""
    if not mask.size:
        return np.zeros(mask.shape, np.int32), 0
    label_count, labels = cv2.connectedComponents(_to_uint8(mask), connectivity=8)
    return np.asarray(labels, np.int32), label_count - 1


def find_components(mask: NDArray) -> list[tuple[Box, BinaryMask]]:
    """Return the bounding box of each 8-connected component, and the component's mask within that box."""
    if not mask.size:
        return []
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(_to_uint8(mask), connectivity=8)
    boxes = [Box(x, y, x + width, y + height) for x, y, width, height, _ in statistics[1:].tolist()]
    return [(box, labels[box.slices] == label) for label, box in enumerate(boxes, 1)]


def get_bounding_box(mask: NDArray) -> Box:
    """Return the bounding box of the nonzero pixels, or an empty box if there are none."""
    x, y, width, height = cv2.boundingRect(_to_uint8(mask))
    return Box(x, y, x + width, y + height)


def compute_distance_transform(mask: BinaryMask) -> Mask:
    """Return each pixel's Euclidean distance to the nearest set pixel, or 1e9 if `mask` is empty."""
    if not mask.any():
        return np.full(mask.shape, 1e9, np.float32)
    return np.asarray(cv2.distanceTransform(_to_uint8(~mask), cv2.DIST_L2, cv2.DIST_MASK_PRECISE), np.float32)


def dilate_mask(mask: NDArray, size: int) -> BinaryMask:
    """Dilate with a `size` x `size` square."""
    return apply_max_filter(_to_uint8(mask), size).view(bool)


def erode_mask(mask: NDArray, size: int) -> BinaryMask:
    """Erode with a `size` x `size` square. The image border does not erode the mask."""
    return ~dilate_mask(np.logical_not(mask), size)


def _to_uint8(mask: NDArray) -> NDArray[np.uint8]:
    return np.ascontiguousarray(mask, bool).view(np.uint8)
