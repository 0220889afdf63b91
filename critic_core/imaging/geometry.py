"""Pixel boxes. A pixel (x, y) covers [x, x + 1) by [y, y + 1), so its center is at (x + 0.5, y + 0.5)."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Size(NamedTuple):
    width: int
    height: int

    @classmethod
    def from_image(cls, image: NDArray) -> Size:
        return cls(image.shape[1], image.shape[0])

    @property
    def xy(self) -> NDArray[np.float32]:
        return np.array(self, np.float32)

    def scale(self, factor: float) -> Size:
        """Multiply both sides by `factor`, and round each to at least 1."""
        return Size(max(round(self.width * factor), 1), max(round(self.height * factor), 1))

    def fit_within(self, bounds: Size) -> Size:
        """Return the largest size with this aspect ratio that fits in `bounds`. It may be larger than this one."""
        return self.scale(min(bounds.width / self.width, bounds.height / self.height))

    def aspect_distance(self, other: Size) -> float:
        """Return the absolute natural logarithm of the quotient of the two aspect ratios."""
        return abs(math.log(self.width * other.height / (self.height * other.width)))


class Box(NamedTuple):
    """End-exclusive, in whole pixels."""

    x0: int
    y0: int
    x1: int
    y1: int

    @classmethod
    def from_image(cls, image: NDArray) -> Box:
        """Return the box that covers an image or mask."""
        return cls(0, 0, image.shape[1], image.shape[0])

    @classmethod
    def from_points(cls, points: NDArray) -> Box:
        """Return the smallest box that contains the (..., 2) points, given as (x, y)."""
        xs, ys = points[..., 0], points[..., 1]
        return cls(math.floor(xs.min()), math.floor(ys.min()), math.ceil(xs.max()), math.ceil(ys.max()))

    @classmethod
    def union(cls, boxes: Iterable[Box]) -> Box:
        """Return the smallest box that contains all `boxes`."""
        x0, y0, x1, y1 = zip(*boxes, strict=True)
        return cls(min(x0), min(y0), max(x1), max(y1))

    @property
    def width(self) -> int:
        return max(self.x1 - self.x0, 0)

    @property
    def height(self) -> int:
        return max(self.y1 - self.y0, 0)

    @property
    def size(self) -> Size:
        return Size(self.width, self.height)

    @property
    def area(self) -> int:
        return self.width * self.height

    @property
    def center(self) -> tuple[float, float]:
        return (self.x0 + self.x1) / 2, (self.y0 + self.y1) / 2

    @property
    def corners(self) -> NDArray[np.float64]:
        """The four corners, clockwise from the top left."""
        return np.array([[self.x0, self.y0], [self.x1, self.y0], [self.x1, self.y1], [self.x0, self.y1]], float)

    @property
    def slices(self) -> tuple[slice, slice]:
        """The index for `image[box.slices]`. The box must lie inside the image."""
        return slice(self.y0, self.y1), slice(self.x0, self.x1)

    def pad(self, margin: int) -> Box:
        return Box(self.x0 - margin, self.y0 - margin, self.x1 + margin, self.y1 + margin)

    def translate(self, dx: int, dy: int) -> Box:
        return Box(self.x0 + dx, self.y0 + dy, self.x1 + dx, self.y1 + dy)

    def relative_to(self, outer: Box) -> Box:
        return self.translate(-outer.x0, -outer.y0)

    def intersect(self, bounds: Box) -> Box:
        """Return the part inside `bounds`. Its area is 0 if the boxes do not overlap."""
        x0, y0 = min(max(self.x0, bounds.x0), bounds.x1), min(max(self.y0, bounds.y0), bounds.y1)
        return Box(x0, y0, max(min(self.x1, bounds.x1), x0), max(min(self.y1, bounds.y1), y0))

    def intersection_over_area(self, other: Box) -> float:
        """Return the fraction of this box that lies inside `other`."""
        return self.intersect(other).area / max(self.area, 1)

    def iou(self, other: Box) -> float:
        intersection_area = self.intersect(other).area
        return intersection_area / max(self.area + other.area - intersection_area, 1)
