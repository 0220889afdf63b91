"""Estimates the small affine transform between two renderings of one crop, with OpenCV's ECC alignment."""

from __future__ import annotations

import numpy as np

from ..imaging.affine import Affine, compose_transforms, get_box_transform, invert_transform, transform_points
from ..imaging.correlation import compute_ncc
from ..imaging.filters import apply_gaussian_blur, compute_gradient_magnitude
from ..imaging.geometry import Box, Size
from ..imaging.morphology import dilate_mask
from ..imaging.opencv import cv2
from ..imaging.resampling import get_in_bounds_mask, make_pixel_grid, remap_image, resize_image
from ..imaging.types import BinaryMask, Mask

MAX_WORKING_SIZE = Size(512, 512)
MIN_EDGE_COUNT = 24
# Pixels with a smaller gradient magnitude do not constrain the transform.
MIN_GRADIENT = 0.01
# Converts OpenCV's coordinates, in which pixel centers are integers, to this package's.
_FROM_OPENCV = np.array([[1, 0, 0.5], [0, 1, 0.5]])


def estimate_affine(source: Mask, target: Mask, context_mask: BinaryMask) -> tuple[Affine, float]:
    """Return the transform from gray image `source` to `target`, and their correlation on the context's edges.

    The pixels outside `context_mask` are used only where they agree with the context, as on a plain label. The
    correlation is 1 if the context has no edges.
    """
    box = Box.from_image(source)
    size = box.size.fit_within(MAX_WORKING_SIZE) if max(box.size) > max(MAX_WORKING_SIZE) else box.size
    source, target = (apply_gaussian_blur(resize_image(image, size), 0.8) for image in (source, target))
    context_mask = apply_gaussian_blur(resize_image(context_mask.astype(np.float32), size), 0.8) > 0.97
    edge_mask = compute_gradient_magnitude(source) > MIN_GRADIENT
    context_edges = edge_mask & context_mask

    transform = np.eye(2, 3)
    for mask, max_ratio in ((context_mask, 0.75), (np.ones_like(context_mask), 0.6)):
        edges = edge_mask & mask
        if edges.sum() < MIN_EDGE_COUNT:
            continue
        shift = _refine_transform(source, target, mask, context_mask, transform, cv2.MOTION_TRANSLATION)
        affine = _refine_transform(source, target, mask, context_mask, shift, cv2.MOTION_AFFINE)
        initial_residual, shift_residual, affine_residual = (
            _compute_residual(source, target, edges, each) for each in (transform, shift, affine)
        )
        # Parallel edges leave some affine parameters unconstrained, so the shift is preferred on a tie.
        candidate, residual = (
            (affine, affine_residual) if affine_residual < 0.9 * shift_residual else (shift, shift_residual)
        )
        before, after = (_compute_residual(source, target, context_edges, each) for each in (transform, candidate))
        if residual < max_ratio * initial_residual and after < 1.1 * before + 0.002:
            transform = candidate

    to_working = get_box_transform(box, Box(0, 0, *size))
    full_transform = compose_transforms(compose_transforms(to_working, transform), invert_transform(to_working))
    if context_edges.sum() < MIN_EDGE_COUNT:
        return full_transform, 1.0
    warped, _ = _warp_target(target, transform)
    # New content can extend past its finding, so the fifth of the pixels with the largest errors is ignored.
    samples = dilate_mask(context_edges, 5) & context_mask
    errors = _compute_errors(source[samples], warped[samples])
    inliers = errors <= np.percentile(errors, 80)
    return full_transform, compute_ncc(source[samples][inliers], warped[samples][inliers])


def get_max_displacement(transform: Affine, size: Size) -> float:
    """Return the largest distance by which `transform` moves a pixel of an image of `size`."""
    corners = Box(0, 0, *size).corners
    return float(np.linalg.norm(transform_points(transform, corners) - corners, axis=1).max())


def estimate_ecc_step(source: Mask, target: Mask, mask: BinaryMask, motion_type: int, blur_size: int) -> Affine | None:
    """Return the small transform from `source` to `target` within `mask`, or None if ECC does not converge."""
    criteria = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 20, 1e-5)
    identity = np.eye(2, 3, dtype=np.float32)
    try:
        # The mask applies to the second image, so this estimates the inverse.
        _, inverse = cv2.findTransformECC(
            target, source, identity, motion_type, criteria, mask.astype(np.uint8), blur_size
        )
    except cv2.error:
        return None
    step = compose_transforms(invert_transform(_FROM_OPENCV), invert_transform(inverse.astype(float)))
    return compose_transforms(step, _FROM_OPENCV)


def _refine_transform(
    source: Mask, target: Mask, mask: BinaryMask, context_mask: BinaryMask, initial: Affine, motion_type: int
) -> Affine:
    """Run ECC from coarse to fine. After each level, pixels with large errors are removed from `mask`."""
    transform = initial
    inlier_mask = mask
    edge_mask = mask & (compute_gradient_magnitude(source) > MIN_GRADIENT)
    for blur_size in (21, 9, 3, 1, 1, 1, 1):
        warped, valid_mask = _warp_target(target, transform)
        if blur_size < 9:
            errors = _compute_errors(source.ravel(), warped.ravel()).reshape(source.shape)
            # The findings are expected to differ, so their pixels are removed at a lower threshold than the context.
            context_threshold = 0.08 * (blur_size + 1) * float(np.ptp(source[mask]))
            threshold = np.where(context_mask, context_threshold, 3 * np.median(errors[edge_mask])).clip(0.02)
            inlier_mask = mask & ~dilate_mask(errors > threshold, 5)
        step = estimate_ecc_step(source, warped, inlier_mask & valid_mask, motion_type, blur_size)
        # A much larger step than the blur can support means that ECC has diverged along an edge.
        if step is not None and get_max_displacement(step, Size.from_image(source)) < 2 * blur_size + 4:
            transform = compose_transforms(step, transform)
    return transform


def _warp_target(target: Mask, transform: Affine) -> tuple[Mask, BinaryMask]:
    points = transform_points(transform, make_pixel_grid(Box.from_image(target)))
    return remap_image(target, points), get_in_bounds_mask(points, target)


def _compute_errors(source_values: Mask, target_values: Mask) -> Mask:
    """Return the absolute differences after matching the mean and the contrast."""
    gain = np.clip(source_values.std() / max(float(target_values.std()), 1e-6), 0.5, 2)
    return np.abs(source_values - source_values.mean() - gain * (target_values - target_values.mean()))


def _compute_residual(source: Mask, target: Mask, mask: BinaryMask, transform: Affine) -> float:
    warped, valid_mask = _warp_target(target, transform)
    mask = mask & valid_mask
    return float(_compute_errors(source[mask], warped[mask]).mean()) if mask.any() else 0.0
