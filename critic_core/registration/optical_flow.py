"""Smooth displacement fields between two images of one size, estimated by block matching of local contrast."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from scipy import linalg

from ..imaging.conversion import to_tensor
from ..imaging.filters import apply_gaussian_blur
from ..imaging.geometry import Box, Size
from ..imaging.resampling import make_pixel_grid, remap_image, resize_image
from ..imaging.types import ImageArray

# Each term is (order of the vertical difference, order of the horizontal difference, weight).
_BENDING_TERMS, _MEMBRANE_TERMS = ((2, 0, 1), (0, 2, 1), (1, 1, 2)), ((1, 0, 1), (0, 1, 1))
_SOFTMAX_INVERSE_TEMPERATURE = 14


class PyramidLevel(NamedTuple):
    """One round of block matching. Lengths are in pixels of the downsampled images."""

    downsampling: int
    cell_size: int
    search_radius: int
    # The penalties on curvature, and on stretching or rotation.
    bending_weight: float
    membrane_weight: float = 0


@dataclass(frozen=True, eq=False)
class FlowField:
    """Maps a point of the fixed image to its position in the moving image."""

    size: Size
    # At the centers of a regular grid of cells, as (rows, columns, 2).
    offsets: NDArray

    @classmethod
    def identity(cls, size: Size) -> FlowField:
        return cls(size, np.zeros((1, 1, 2), np.float32))

    @cached_property
    def _extrapolated_offsets(self) -> NDArray[np.float32]:
        """Linear extrapolation keeps the field straight beyond the outer cells. OpenCV remaps 4 channels fastest."""
        padded = np.pad(self.offsets, ((2, 2), (2, 2), (0, 0)), "reflect", reflect_type="odd")
        return np.pad(padded.astype(np.float32), ((0, 0), (0, 0), (0, 2)))

    def forward(self, points: NDArray) -> NDArray[np.float32]:
        grid = points if points.ndim == 3 else points.reshape(1, -1, 2)
        offsets = remap_image(self._extrapolated_offsets, grid * (Size.from_image(self.offsets).xy / self.size.xy) + 2)
        return np.add(points, offsets[..., :2].reshape(points.shape), dtype=np.float32)

    def backward(self, points: NDArray) -> NDArray[np.float32]:
        """Invert `forward` by damped fixed-point iteration."""
        estimate = points
        for _ in range(10):
            estimate = estimate + 0.7 * (points - self.forward(estimate))
        return estimate


def normalize_local_contrast(image: ImageArray, sigma: float = 2.0) -> NDArray[np.float32]:
    """Return the high-pass of `image` at about unit local energy, which removes shading, tint and exposure."""
    detail = image - apply_gaussian_blur(image, sigma)
    energy = apply_gaussian_blur(np.einsum("yxc,yxc->yx", detail, detail) / detail.shape[2], 2 * sigma)
    return np.divide(detail, np.sqrt(energy + 0.012**2)[..., None], dtype=np.float32)


def refine_flow(fixed: ImageArray, moving: ImageArray, field: FlowField, levels: Sequence[PyramidLevel]) -> FlowField:
    """Return `field` after one round of block matching and thin-plate fitting for each of `levels`."""
    for level in levels:
        cell_size = level.cell_size
        cell_counts = Size(*(max(2, round(side / level.downsampling / cell_size)) for side in field.size))
        size = Size(cell_counts.width * cell_size, cell_counts.height * cell_size)
        step = field.size.xy / size.xy
        points = field.forward(make_pixel_grid(Box(0, 0, *size)) * step) / step
        images = resize_image(fixed, size), remap_image(resize_image(moving, size), points, "bicubic")
        cost_volume = _compute_cost_volume(
            normalize_local_contrast(images[0]), normalize_local_contrast(images[1]), level
        )
        shifts, precisions = _estimate_shifts(cost_volume, level.search_radius)
        centers = make_pixel_grid(Box(0, 0, *cell_counts)) * cell_size
        initial, target = (field.forward(points * step) / step - centers for points in (centers, centers + shifts))
        offsets = fit_thin_plate(target, precisions, initial, 1.5, level.bending_weight, level.membrane_weight)
        field = FlowField(field.size, offsets * step)
    return field


def fit_thin_plate(
    target: NDArray,
    precisions: NDArray,
    initial: NDArray,
    tolerance: float,
    bending_weight: float,
    membrane_weight: float = 0,
) -> NDArray[np.float32]:
    """Fit a smooth grid of offsets to `target`, given a 2x2 precision for each, by IRLS with scale `tolerance`."""
    rows, columns = target.shape[:2]
    regularizer = _make_energy_bands(rows, columns, _BENDING_TERMS) * bending_weight
    regularizer += _make_energy_bands(rows, columns, _MEMBRANE_TERMS) * membrane_weight
    # A weak prior keeps `initial` where nothing matches.
    prior = 0.004 * np.eye(2)
    offsets, robust_weights = initial, np.ones((rows, columns))
    for _ in range(3):
        weighted = precisions * robust_weights[..., None, None]
        bands, blocks = regularizer.copy(), (weighted + prior).reshape(-1, 2, 2)
        bands[0] += blocks[:, [0, 1], [0, 1]].ravel()
        bands[1, ::2] += blocks[:, 0, 1]
        right_side = (weighted @ target[..., None])[..., 0] + initial @ prior
        offsets = linalg.solveh_banded(bands, right_side.ravel(), lower=True, check_finite=False).reshape(target.shape)
        robust_weights = 1 / (1 + np.square(offsets - target).sum(-1) / tolerance**2)
    return offsets.astype(np.float32)


@lru_cache(128)
def _make_energy_bands(rows: int, columns: int, terms: tuple[tuple[int, int, int], ...]) -> NDArray[np.float64]:
    """Return the lower bands of the quadratic form of `terms`, over interleaved x and y offsets."""
    bands = np.zeros((4 * columns + 5, rows, columns, 2))
    for y_order, x_order, weight in terms:
        vertical, horizontal = (np.diff(np.eye(n), order, axis=0) for n, order in ((rows, y_order), (columns, x_order)))
        vertical, horizontal = vertical.T @ vertical, horizontal.T @ horizontal
        for dy, dx in product(range(y_order + 1), range(-x_order, x_order + 1)):
            if (dy, dx) >= (0, 0) and dy < rows and abs(dx) < columns:
                coupling = np.outer(np.diagonal(vertical, dy), np.diagonal(horizontal, dx))[..., None]
                bands[2 * (dy * columns + dx), : rows - dy, max(-dx, 0) : columns - max(dx, 0)] += weight * coupling
    return bands.reshape(len(bands), -1)[: min(4 * columns + 1, 2 * rows * columns)]


def _compute_cost_volume(fixed: NDArray, moving: NDArray, level: PyramidLevel) -> NDArray[np.float32]:
    """Return the normalized correlation around each cell for each shift, as (rows, columns, shifts)."""
    height, width = fixed.shape[:2]
    diameter = 2 * level.search_radius + 1
    first = to_tensor(fixed)[0].contiguous()
    second = F.pad(to_tensor(moving)[0].contiguous(), (level.search_radius,) * 4)

    def pool_cells(values: torch.Tensor) -> torch.Tensor:
        row_means = values.unflatten(-2, (-1, level.cell_size)).mean(-2)
        cells = row_means.unflatten(-1, (-1, level.cell_size)).mean(-1).flatten(0, -3)
        return cells + 2 * F.avg_pool2d(cells[None], 3, 1, 1, count_include_pad=True)[0]

    def get_shifted_views(plane: torch.Tensor) -> torch.Tensor:
        return plane.unfold(0, height, 1).unfold(1, width, 1)

    def multiply_row(row: int) -> torch.Tensor:
        total = first.new_zeros(diameter, height, width)
        for fixed_plane, moving_plane in zip(first, second, strict=True):
            total.addcmul_(fixed_plane, get_shifted_views(moving_plane)[row])
        return total

    # One row of shifts at a time fits in the CPU cache.
    products = torch.cat([pool_cells(multiply_row(row)) for row in range(diameter)])
    energies = pool_cells(first.square().sum(0)[None]) * pool_cells(get_shifted_views(second.square().sum(0)))
    return (products / (energies.sqrt() + 0.5)).permute(1, 2, 0).numpy()


def _estimate_shifts(cost_volume: NDArray, search_radius: int) -> tuple[NDArray, NDArray]:
    """Return each cell's soft-argmax shift and its precision, which is low along an edge and where peaks compete."""
    shifts = make_pixel_grid(Box(0, 0, 1, 1).pad(search_radius)).reshape(-1, 2) - 0.5
    peak = cost_volume.max(-1, keepdims=True)
    probabilities = np.exp((cost_volume - peak) * _SOFTMAX_INVERSE_TEMPERATURE)
    probabilities /= probabilities.sum(-1, keepdims=True)
    mean = probabilities @ shifts
    moments = (probabilities @ (shifts[:, :, None] * shifts[:, None]).reshape(-1, 4)).reshape(*mean.shape, 2)
    covariance = moments - mean[..., None] * mean[..., None, :] + 0.3 * np.eye(2)
    return mean, np.linalg.inv(covariance) * np.square(peak.clip(0))[..., None]
