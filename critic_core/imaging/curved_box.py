"""A rotated box with a parabolic centerline, which encloses a text line or a graphic.

Local coordinates run from -1 to 1, along the centerline (x) and across it (y).
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from .affine import transform_points
from .filters import reduce_channel_max
from .geometry import Box, Size
from .resampling import make_pixel_grid
from .types import BinaryMask

_GRID_WIDTH_MULTIPLE = 8


@dataclass(frozen=True)
class CurvedBox:
    center: tuple[float, float]
    # In radians, clockwise from the x axis.
    angle: float
    length: float
    height: float
    # The centerline's offset is `bend` times the squared distance from the center, in pixels.
    bend: float = 0.0

    @classmethod
    def from_box(cls, box: Box) -> CurvedBox:
        return cls(box.center, 0, box.width, box.height)

    @property
    def _axes(self) -> NDArray[np.float64]:
        return np.array([[np.cos(self.angle), np.sin(self.angle)], [-np.sin(self.angle), np.cos(self.angle)]])

    @property
    def box(self) -> Box:
        """The axis-aligned bounding box."""
        return Box.from_points(self.to_image_coordinates(make_local_grid(Size(9, 2))))

    def to_image_coordinates(self, local_points: NDArray) -> NDArray[np.float32]:
        along = local_points[..., 0] * (self.length / 2)
        across = local_points[..., 1] * (self.height / 2) + self.bend * along**2
        return transform_points(np.column_stack([self._axes.T, self.center]), np.stack([along, across], -1))

    def to_local_coordinates(self, points: NDArray) -> NDArray[np.float32]:
        along, across = np.moveaxis((points - self.center) @ self._axes.T, -1, 0)
        local_points = np.stack([along * 2 / self.length, (across - self.bend * along**2) * 2 / self.height], -1)
        return local_points.astype(np.float32)

    def contains_points(self, points: NDArray) -> BinaryMask:
        return reduce_channel_max(np.abs(self.to_local_coordinates(points))) <= 1

    def crop(self, local_points: NDArray) -> CurvedBox:
        """Return the smallest section of this box that contains `local_points`."""
        lower, upper = local_points.reshape(-1, 2).min(0), local_points.reshape(-1, 2).max(0)
        x, y = self.to_image_coordinates((lower + upper) / 2).tolist()
        length, height = ((upper - lower) / 2 * (self.length, self.height)).tolist()
        slope = self.bend * (lower[0] + upper[0]) / 2 * self.length
        return CurvedBox((x, y), self.angle + float(np.arctan(slope)), length, height, self.bend)

    def pad(self, margin: float) -> CurvedBox:
        return replace(self, length=self.length + 2 * margin, height=self.height + 2 * margin)

    def rotate_180(self) -> CurvedBox:
        """Return the same region with the opposite reading direction."""
        return replace(self, angle=self.angle + np.pi, bend=-self.bend)

    def make_grid(self, height: int) -> NDArray[np.float32]:
        """Return the image coordinates of each pixel of a rectified strip that is `height` pixels high."""
        return self.to_image_coordinates(self.make_local_pixel_grid(height))

    def make_local_pixel_grid(self, height: int) -> NDArray[np.float32]:
        """Return the local coordinates of the points of `make_grid`."""
        width = max(1, round(self.length / self.height * height / _GRID_WIDTH_MULTIPLE)) * _GRID_WIDTH_MULTIPLE
        to_local = np.array([[2 / width, 0, -1], [0, 2 / height, -1]])
        return transform_points(to_local, make_pixel_grid(Box(0, 0, width, height)))


def make_local_grid(size: Size) -> NDArray[np.float32]:
    """Return a (height, width, 2) grid of local coordinates that spans a curved box from corner to corner."""
    return np.stack(np.meshgrid(*(np.linspace(-1, 1, count, dtype=np.float32) for count in size)), -1)
