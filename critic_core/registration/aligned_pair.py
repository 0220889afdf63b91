"""Rectified crops of one element from both images, with the coordinates of each pixel."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ..imaging.affine import fit_affine
from ..imaging.correlation import compute_ncc
from ..imaging.curved_box import make_local_grid
from ..imaging.filters import apply_gaussian_blur
from ..imaging.geometry import Box, Size
from ..imaging.resampling import estimate_grid_step, make_pixel_grid, remap_image
from ..imaging.types import BinaryMask, ImageArray
from ..regions import Correspondence
from .elements import ReferenceElement
from .instance import RegisteredInstance
from .optical_flow import normalize_local_contrast

# The context around an element, in crop pixels.
MARGIN = 19
GOOD_CORRELATION = 0.8


@dataclass(frozen=True, eq=False)
class AlignedPair:
    instance: RegisteredInstance
    element: ReferenceElement
    # For each crop pixel, its frame coordinates in the reference and in the generated image.
    reference_grid: NDArray[np.float32]
    generated_grid: NDArray[np.float32]
    reference: ImageArray

    @cached_property
    def generated(self) -> ImageArray:
        return self.instance.sample_image(self.generated_grid)

    @cached_property
    def correlation(self) -> float:
        """The correlation of the two crops' local contrast over the element."""
        first, second = (
            normalize_local_contrast(apply_gaussian_blur(crop, 1), 4)[self.inner_box.pad(4).slices]
            for crop in (self.reference, self.generated)
        )
        return compute_ncc(first, second, zero_mean=False)

    @property
    def inner_box(self) -> Box:
        """The element within the crops."""
        return Box.from_image(self.reference).pad(-MARGIN)

    def rasterize_inner_box(self, margin: int) -> BinaryMask:
        """Return the crop's mask of `inner_box`, padded by `margin` pixels."""
        mask = np.zeros(self.reference.shape[:2], bool)
        mask[self.inner_box.pad(margin).slices] = True
        return mask

    @property
    def centerline(self) -> NDArray[np.float32]:
        """The element's centerline in the generated image, in frame coordinates."""
        return self.generated_grid[len(self.generated_grid) // 2, self.inner_box.slices[1]]

    @cached_property
    def upsampling_factor(self) -> float:
        """The number of crop pixels along one pixel of the generated image."""
        return 1 / max(estimate_grid_step(self.instance.to_image(self.generated_grid)), 1e-3)

    @property
    def resolution_sigma(self) -> float:
        """The Gaussian blur that reduces the reference crop to the resolution of the generated image."""
        return float(0.5 * np.clip(self.upsampling_factor**2 - 1, 0, 200) ** 0.5)

    @cached_property
    def image_points(self) -> NDArray[np.float32]:
        """Each crop pixel's position in the generated image. It is smoothed, because wrong glyphs distort the flow."""
        degree = 3 if self.correlation > GOOD_CORRELATION else 2
        return self.instance.to_image(smooth_grid(self.generated_grid, degree))

    @cached_property
    def reference_points(self) -> NDArray[np.float32]:
        """Each crop pixel's position in the reference view."""
        return self.instance.product.to_reference(self.reference_grid)

    @cached_property
    def image_box(self) -> Box:
        """The element's bounding box in the generated image, which it may exceed."""
        return Box.from_points(sample_control_points(self.inner_box, self.image_points))


def smooth_grid(points: NDArray, degree: int = 2) -> NDArray[np.float32]:
    """Fit a crop's grid of points with a polynomial of `degree` along its length that is linear across it."""
    u, v = np.moveaxis(make_pixel_grid(Box.from_image(points)) / Size.from_image(points).xy - 0.5, -1, 0)
    powers = range(1 + (degree if points.shape[1] > 1.8 * points.shape[0] else 1))
    terms = np.stack([*(u**power for power in powers), v, u * v], -1)
    inner = np.s_[MARGIN:-MARGIN:2, MARGIN:-MARGIN:2]
    coefficients = np.linalg.lstsq(terms[inner].reshape(-1, terms.shape[2]), points[inner].reshape(-1, 2))[0]
    return (terms @ coefficients).astype(np.float32)


def sample_control_points(box: Box, grid: NDArray) -> NDArray[np.float32]:
    """Return the values of `grid` at 3 rows of evenly spaced points that span `box`."""
    column_count = int(np.clip(2 * box.width / max(box.height, 1) + 1, 3, 13))
    return remap_image(grid, (make_local_grid(Size(column_count, 3)) + 1) / 2 * box.size + box[:2])


def create_correspondence(pairs: list[AlignedPair], reference_points: NDArray) -> Correspondence | None:
    """Return the mapping of `pairs`, with a box around `reference_points`, or None if they lie outside the view."""
    instance = pairs[0].instance
    box = Box.from_points(reference_points).intersect(Box.from_image(instance.product.reference))
    control_points = np.concatenate(
        [
            sample_control_points(pair.inner_box, np.dstack([pair.image_points, pair.reference_points])).reshape(-1, 4)
            for pair in pairs
        ]
    )
    matrix = fit_affine(control_points[:, :2], control_points[:, 2:])
    return Correspondence(instance.view, box, matrix, control_points) if box.area else None
