"""2x3 affine transforms of (x, y) points."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from .geometry import Box
from .opencv import cv2

Affine = NDArray[np.float64]


def transform_points(matrix: Affine, points: NDArray) -> NDArray[np.float32]:
    """Apply `matrix` to (..., 2) points."""
    row = np.asarray(points, np.float32).reshape(1, -1, 2)
    return np.asarray(cv2.transform(row, np.asarray(matrix, float)) if row.size else row).reshape(points.shape)


def get_box_transform(source: Box, target: Box) -> Affine:
    """Return the scale and translation that map `source` onto `target`."""
    scale_x = target.width / source.width
    scale_y = target.height / source.height
    return np.array([[scale_x, 0, target.x0 - scale_x * source.x0], [0, scale_y, target.y0 - scale_y * source.y0]])


def compose_transforms(first: Affine, second: Affine) -> Affine:
    """Return the transform that applies `first` and then `second`."""
    return second @ np.vstack([first, [0, 0, 1]])


def invert_transform(matrix: Affine) -> Affine:
    """Return the inverse, or the pseudoinverse if `matrix` is singular."""
    return np.linalg.pinv(np.vstack([matrix, [0, 0, 1]]))[:2]


def fit_affine(sources: NDArray, targets: NDArray, weights: NDArray | None = None) -> Affine:
    """Return the transform from `sources` to `targets` with the least weighted squared error."""
    sources, targets = sources.reshape(-1, 2).astype(float), targets.reshape(-1, 2).astype(float)
    row_scales = np.ones((len(sources), 1)) if weights is None else np.sqrt(weights).reshape(-1, 1)
    design = np.hstack([sources, np.ones((len(sources), 1))])
    return np.linalg.lstsq(design * row_scales, targets * row_scales, rcond=None)[0].T.astype(np.float64)


def get_scale_factor(matrix: Affine) -> float:
    """Return the geometric mean of the scale factors along the two principal axes."""
    return float(np.sqrt(abs(np.linalg.det(matrix[:, :2]))))
