"""Aligns two band-passed renderings of one region: a grid search, ECC refinement and a smooth residual flow."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..imaging.affine import Affine, compose_transforms, get_box_transform, invert_transform, transform_points
from ..imaging.correlation import compute_ncc, compute_ncc_map
from ..imaging.filters import apply_gaussian_blur
from ..imaging.geometry import Box, Size
from ..imaging.morphology import get_bounding_box
from ..imaging.opencv import cv2
from ..imaging.resampling import make_pixel_grid, remap_image
from ..imaging.types import BinaryMask, ImageArray, Mask
from .affine_alignment import estimate_ecc_step

# The grid search and ECC sample every second pixel.
SEARCH_STRIDE = 2
# Groups of rotations, horizontal scales, vertical scales and shears. The search takes the best of each in turn.
AFFINE_PERTURBATIONS = (
    [np.array([[1, -angle], [angle, 1]]) for angle in (-0.1, -0.05, 0.05, 0.1)],
    [np.diag([factor, 1]) for factor in (0.9, 0.95, 1.05, 1.11)],
    [np.diag([1, factor]) for factor in (0.85, 1.17)],
    [np.array([[1, shear], [0, 1]]) for shear in (-0.15, 0.15)],
)
# A pure shift with this score leaves so little that ECC converges from it.
SUFFICIENT_SCORE = 0.8
_MIN_FLOW_SIDE = 32


class _Match(NamedTuple):
    score: float
    linear: NDArray[np.float64]
    transform: Affine


def apply_band_pass(image: ImageArray, fine_sigma: float = 1.0, coarse_sigma: float = 5.0) -> ImageArray:
    """Return the difference of Gaussians, which keeps strokes and removes noise and shading."""
    return apply_gaussian_blur(image, fine_sigma) - apply_gaussian_blur(image, coarse_sigma)


def match_template(
    fixed: ImageArray, moving: ImageArray, mask: BinaryMask, radius: Size, initial_linears: Sequence[NDArray] = ()
) -> Affine:
    """Return the transform from `fixed` to `moving` that maximizes their NCC within `mask`.

    Both are band-passed and have one size. `radius` limits the shift. The search starts from the identity and from
    each 2x2 matrix of `initial_linears`, applied about the center of `mask`.
    """
    box = get_bounding_box(mask)
    center = np.array(box.center)
    axis = _find_color_axis(fixed, mask)
    template = fixed[box.slices][::SEARCH_STRIDE, ::SEARCH_STRIDE] @ axis
    moving = moving @ axis
    weights = mask[box.slices][::SEARCH_STRIDE, ::SEARCH_STRIDE].astype(np.float32)
    energy_floor = 0.1 * float(np.square(template).ravel() @ weights.ravel())
    dx, dy = (SEARCH_STRIDE * max(1, length // SEARCH_STRIDE) for length in radius)
    grid = make_pixel_grid(Box(box.x0 - dx, box.y0 - dy, box.x1 + dx, box.y1 + dy))[::SEARCH_STRIDE, ::SEARCH_STRIDE]
    shifts = make_pixel_grid(Box(-dx, -dy, dx + 1, dy + 1))[::SEARCH_STRIDE, ::SEARCH_STRIDE] - 0.5
    # Among equal scores, as along a stripe, the smallest shift wins.
    prior = 1 - 0.1 * np.linalg.norm(shifts / (dx, dy), axis=2)

    def find_shift(linear: NDArray) -> _Match:
        transform = np.column_stack([linear, center - linear @ center])
        window = remap_image(moving, transform_points(transform, grid))
        scores = compute_ncc_map(window, template, weights, energy_floor=energy_floor) * prior
        transform[:, 2] += linear @ shifts[np.unravel_index(scores.argmax(), scores.shape)]
        return _Match(float(scores.max()), linear, transform)

    best = find_shift(np.eye(2))
    if best.score > SUFFICIENT_SCORE:
        return best.transform
    best = max([best, *map(find_shift, initial_linears)], key=lambda match: match.score)
    for _ in range(2):
        initial = best
        for group in AFFINE_PERTURBATIONS:
            best = max([best, *(find_shift(best.linear @ each) for each in group)], key=lambda match: match.score)
        if best is initial:
            break
    return best.transform


def refine_affine(fixed: ImageArray, moving: ImageArray, mask: BinaryMask, initial: Affine, max_step: float) -> Affine:
    """Return `initial` refined by ECC, unless that lowers the NCC or moves `mask` by over `max_step` pixels."""
    box = get_bounding_box(mask).pad(round(max_step) + 2).intersect(Box.from_image(mask))
    samples = np.s_[::SEARCH_STRIDE, ::SEARCH_STRIDE]
    grid, fixed, mask = make_pixel_grid(box)[samples], fixed[box.slices][samples], mask[box.slices][samples]
    axis = _find_color_axis(fixed, mask)
    warped = remap_image(moving, transform_points(initial, grid))
    step = estimate_ecc_step(fixed @ axis, warped @ axis, mask, cv2.MOTION_AFFINE, 1)
    corners = get_bounding_box(mask).corners
    if (
        step is None
        or SEARCH_STRIDE * np.linalg.norm(transform_points(step, corners) - corners, axis=1).max() > max_step
    ):
        return initial
    from_samples = np.column_stack([SEARCH_STRIDE * np.eye(2), grid[0, 0] - SEARCH_STRIDE / 2])
    step = compose_transforms(compose_transforms(invert_transform(from_samples), step), from_samples)
    refined = compose_transforms(step, initial)
    rewarped = remap_image(moving, transform_points(refined, grid))
    before, after = (compute_ncc(fixed, each, mask, zero_mean=False) for each in (warped, rewarped))
    return refined if after > before else initial


def estimate_smooth_flow(
    fixed: ImageArray, moving: ImageArray, mask: BinaryMask, sigma: float, *, across_only: bool = False
) -> tuple[NDArray[np.float32], Mask]:
    """Return the offset from each pixel of `fixed` to `moving`, smoothed by a Gaussian of `sigma` pixels.

    Also returns each pixel's weight. Pixels that still disagree after dense optical flow get none, so that a wrong
    glyph follows its neighbors. It does keep some weight across a text line, because it shares the line's baseline.
    `across_only` drops the component along the line, which would stretch glyphs to the widths of wrong ones.
    """
    axis = _find_color_axis(fixed, mask)
    box = get_bounding_box(mask).pad(_MIN_FLOW_SIDE // 2).intersect(Box.from_image(mask))
    padding = [(box.y0, len(mask) - box.y1), (box.x0, mask.shape[1] - box.x1)]
    fixed, moving, mask = fixed[box.slices], moving[box.slices], mask[box.slices]

    def quantize(image: ImageArray) -> NDArray[np.uint8]:
        values = image @ axis
        gray = np.clip(128 + 45 * values / (np.sqrt(np.square(values[mask]).mean()) + 1e-6), 0, 255).astype(np.uint8)
        return np.pad(gray, [(0, max(0, _MIN_FLOW_SIDE - length)) for length in gray.shape], "edge")

    solver = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
    solver.setFinestScale(0)
    solver.setPatchSize(12)
    solver.setPatchStride(7)
    solver.setGradientDescentIterations(6)
    first, second = quantize(fixed), quantize(moving)
    flow = np.asarray(solver.calc(first, second, np.zeros((*first.shape, 2), np.float32)), np.float32)
    flow = flow[: box.height, : box.width]
    warped = remap_image(moving, make_pixel_grid(Box.from_image(fixed)) + flow)
    fixed_energy, warped_energy, product = (
        apply_gaussian_blur(np.einsum("yxc,yxc->yx", a, b), 4)
        for a, b in ((fixed, fixed), (warped, warped), (fixed, warped))
    )
    correlation = product / np.sqrt(fixed_energy * warped_energy + 1e-12)
    strength = np.minimum(fixed_energy / (fixed_energy[mask].mean() + 1e-9), 1)
    along, across = (np.clip((correlation - low) / (1 - low), 0, 1) ** 2 * strength * mask for low in (0.6, 0.1))
    axes = np.linalg.eigh(np.cov(np.nonzero(mask)[::-1]))[1].astype(np.float32)
    weights = np.dstack([across, along])
    smoothed = _blur_coarsely(flow @ axes * weights, sigma) / (_blur_coarsely(weights, sigma) + 0.005)
    if across_only:
        smoothed[..., 1] = 0
    return np.pad(smoothed @ axes.T, [*padding, (0, 0)], "edge"), np.pad(along, padding)


def generate_tilts(size: Size) -> Iterator[NDArray[np.float64]]:
    """Yield the linear maps between a tilted line with a bounding box of `size` and a line that fills that box."""
    for angle in np.linspace(-0.8, 0.8, 16) * np.arctan(min(size) / max(size)):
        cos, sin = np.cos(angle), np.sin(angle)
        sides = np.linalg.solve([[cos, abs(sin)], [abs(sin), cos]], size)
        upright = np.diag(size / sides) @ np.array([[cos, sin], [-sin, cos]])
        yield from (upright, np.linalg.inv(upright))


def _find_color_axis(image: ImageArray, mask: BinaryMask) -> NDArray[np.float32]:
    """Return the principal component of the band-passed colors within `mask`."""
    colors = (image * mask[..., None]).reshape(-1, image.shape[2])
    return np.linalg.eigh(colors.T @ colors)[1][:, -1].astype(np.float32)


def _blur_coarsely(values: NDArray, sigma: float) -> Mask:
    """Apply a wide Gaussian blur at a reduced resolution."""
    box = Box.from_image(values)
    size = box.size.scale(min(1, 3 / sigma))
    reduced = np.atleast_3d(cv2.resize(values.astype(np.float32), size, interpolation=cv2.INTER_AREA))
    points = transform_points(get_box_transform(box, Box(0, 0, *size)), make_pixel_grid(box))
    return remap_image(apply_gaussian_blur(reduced, min(sigma, 3)), points)
