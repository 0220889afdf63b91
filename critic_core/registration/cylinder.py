"""A surface of revolution about the vertical axis, which predicts how print moves when a product is rotated."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..imaging.types import Mask


@dataclass(frozen=True, eq=False)
class Cylinder:
    # For each row of the frame: the x of the axis, and the radius.
    axis_x: NDArray[np.float32]
    radius: NDArray[np.float32]

    @classmethod
    def from_mask(cls, mask: Mask) -> Cylinder:
        is_inside = mask > 0.5
        radius = is_inside.sum(1, dtype=np.float32) / 2
        return cls(is_inside.argmax(1).astype(np.float32) + radius, np.maximum(radius, 1))

    def get_azimuth(self, points: NDArray) -> NDArray[np.float32]:
        """Return each point's angle from the viewing direction, in radians."""
        rows = self._get_rows(points)
        return np.arcsin(np.clip((points[..., 0] - self.axis_x[rows]) / self.radius[rows], -1, 1))

    def rotate_points(self, yaw: float, points: NDArray) -> NDArray[np.float32]:
        """Return the positions of `points` after a rotation by `yaw` radians, clamped to the silhouette."""
        rows = self._get_rows(points)
        azimuth = np.clip(self.get_azimuth(points) + yaw, -np.pi / 2, np.pi / 2)
        return np.stack([self.axis_x[rows] + self.radius[rows] * np.sin(azimuth), points[..., 1]], -1, dtype=np.float32)

    def _get_rows(self, points: NDArray) -> NDArray[np.intp]:
        return np.clip(points[..., 1].astype(np.intp), 0, len(self.radius) - 1)
