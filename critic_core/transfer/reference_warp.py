"""Maps from the generated image to a reference view, and the working frame in which a finding is compared."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..crops import crop_opaque
from ..imaging.affine import Affine, get_box_transform, get_scale_factor, transform_points
from ..imaging.geometry import Box, Size
from ..imaging.morphology import compute_distance_transform
from ..imaging.resampling import estimate_grid_step, make_pixel_grid, remap_antialiased, resize_image
from ..imaging.types import BinaryMask, ImageArray
from ..regions import Correspondence, Finding, rasterize_findings

# Maps (..., 2) points of the generated image to a reference view.
PointMap = Callable[[NDArray], NDArray[np.float32]]

MAX_FRAME_SIDE = 900
# The least height of each line of a panel, in pixels of the frame.
MIN_PANEL_LINE_HEIGHT = 24
# A finding is a text line if it is this many times longer than thick.
MIN_LINE_ASPECT = 2.5


@dataclass(frozen=True)
class WorkingFrame:
    """`box` of the generated image, resampled to `size` so that strokes have a known width."""

    box: Box
    size: Size
    # The height of a text line, or the equivalent for an emblem, in pixels of the frame.
    line_height: float

    @classmethod
    def from_finding(cls, finding: Finding, box: Box) -> WorkingFrame:
        thickness = estimate_thickness(finding)
        # A compact region is an emblem or several lines, so its detail is finer than its thickness.
        is_line = max(finding.box.size) > MIN_LINE_ASPECT * thickness
        target = np.clip(thickness, 28, 40) if is_line else np.clip(thickness, 48, 176)
        panel_scale = min(MIN_PANEL_LINE_HEIGHT * count_lines(finding), 132) / min(finding.box.size)
        scale = float(min(max(target / thickness, panel_scale), MAX_FRAME_SIDE / max(box.size), 4))
        size = Size(*(max(length, 8) for length in box.size.scale(scale)))
        return cls(box, size, max(thickness * scale if is_line else min(thickness * scale / 2, 40), 8))

    @property
    def scale(self) -> float:
        return self.size.width / self.box.width

    @property
    def to_image(self) -> Affine:
        return get_box_transform(Box(0, 0, *self.size), self.box)

    def make_grid(self) -> NDArray[np.float32]:
        """Return the image coordinates of each pixel of the frame."""
        return transform_points(self.to_image, make_pixel_grid(Box(0, 0, *self.size)))

    def resize_mask(self, mask: BinaryMask) -> BinaryMask:
        return resize_image(mask.astype(np.float32), self.size) > 0.25


def estimate_thickness(finding: Finding) -> float:
    """Return the height of the finding's content in pixels. A tilted line is much thinner than its box."""
    side = min(finding.box.size)
    stride = max(1, side // 128)
    estimates = [2 * stride * float(compute_distance_transform(np.pad(finding.mask[::stride, ::stride], 1) == 0).max())]
    if finding.source and finding.kind != "invented":
        estimates.append(1.1 * min(finding.source.box.size) / max(get_scale_factor(finding.source.to_reference), 1e-6))
    return float(max(min(side, estimates[0], max(estimates[-1], estimates[0] / 3)), 4))


def count_lines(finding: Finding) -> int:
    """Return the number of text lines of a panel or an emblem, and 1 for any other finding."""
    return (finding.expected or "").count("\n") + 1


def is_single_line(finding: Finding) -> bool:
    return count_lines(finding) == 1 and max(finding.box.size) > MIN_LINE_ASPECT * estimate_thickness(finding)


def estimate_line_height(finding: Finding) -> float:
    """Return the height in pixels of a text line of `finding`, or the equivalent for an emblem."""
    frame = WorkingFrame.from_finding(finding, finding.box)
    return frame.line_height / frame.scale


def create_affine_map(source: Correspondence) -> PointMap:
    return functools.partial(transform_points, source.to_reference)


def create_curved_map(source: Correspondence) -> PointMap:
    """Return the cylinder model of the control points, or the affine map if there are none."""
    return create_affine_map(source) if source.control_points is None else fit_cylinder(source.control_points)


def fit_cylinder(control_points: NDArray, weights: NDArray | None = None) -> PointMap:
    """Fit a cubic polynomial, which approximates a plane or a cylinder in perspective, with robust ridge regression.

    Both axes share one unit, so the ridge term suppresses curvature across a thin line.
    """
    generated_points, reference_points = np.split(control_points.astype(float), 2, 1)
    center = generated_points.mean(0)
    axes = np.linalg.eigh(np.cov(generated_points.T))[1]
    extent = np.abs((generated_points - center) @ axes).max(0) + 1e-3

    def compute_basis(points: NDArray) -> NDArray:
        local = ((points.reshape(-1, 2) - center) @ axes / extent.max()).astype(np.float32)
        # Outside the control points the map continues linearly.
        limit = (extent / extent.max() + 0.15).astype(np.float32)
        v, u = np.clip(local, -limit, limit).T
        return np.stack([np.ones_like(u), *local.T, u * u, u * v, v * v, u * u * u, u * u * v, u * v * v, v**3], 1)

    basis = compute_basis(generated_points).astype(float)
    prior_weights = np.ones(len(basis)) if weights is None else weights
    ridge = np.diag([0, 0, 0, 1, 12, 6, 2, 20, 20, 20]) * 5e-4 * prior_weights.sum() + 1e-9 * np.eye(10)
    row_weights = prior_weights
    coefficients = np.zeros((10, 2))
    for _ in range(4):
        weighted = basis.T * row_weights
        coefficients = np.linalg.solve(weighted @ basis + ridge, weighted @ reference_points)
        residuals = np.linalg.norm(basis @ coefficients - reference_points, axis=1)
        row_weights = prior_weights / (1 + np.square(residuals / (2 * np.median(residuals) + 1e-3)))
    return lambda points: (compute_basis(points) @ coefficients.astype(np.float32)).reshape(points.shape)


def estimate_background_color(image: ImageArray, finding: Finding) -> NDArray[np.float32]:
    """Return the median color of `image` along the outline of `finding`."""
    box = finding.box.pad(3).intersect(Box.from_image(image))
    mask = rasterize_findings([finding], box)
    ring = ~mask & (compute_distance_transform(mask) <= 3)
    return np.median(crop_opaque(image, box)[ring if ring.any() else mask], 0)


def sample_reference(view: ImageArray, points: NDArray, background_color: NDArray) -> ImageArray:
    """Return the RGB of `view` at `points`. A transparent view is composited over `background_color`."""
    if view.shape[2] == 3:
        return remap_antialiased(view, points)
    bounds = Box.from_image(view)
    box = Box.from_points(points).intersect(bounds).pad(int(2 * estimate_grid_step(points)) + 4).intersect(bounds)
    # The border lets a logo that touches the edge of its file end there.
    crop = np.pad(view[box.slices], ((16, 16), (16, 16), (0, 0)))
    flattened = (crop[..., :3] - background_color) * crop[..., 3:] + background_color
    return remap_antialiased(flattened.astype(np.float32), points - np.array(box[:2], np.float32) + 16)


def get_source_mask(source: Correspondence, points: NDArray) -> BinaryMask:
    """Return which reference `points` lie inside the box of `source`."""
    x0, y0, x1, y1 = source.box
    x, y = points[..., 0], points[..., 1]
    return (x >= x0) & (x <= x1) & (y >= y0) & (y <= y1)
