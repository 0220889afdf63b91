"""Region transfer: pastes a whole area of the reference, relit by the image's shading."""

from __future__ import annotations

import numpy as np

from ..imaging.conversion import to_gray
from ..imaging.filters import apply_gaussian_blur, apply_max_filter, compute_gradient_magnitude, reduce_channel_max
from ..imaging.inpainting import inpaint_push_pull
from ..imaging.morphology import compute_distance_transform
from ..imaging.types import BinaryMask, ImageArray, Mask
from .layers import PrintLayers
from .photometric import (
    estimate_blur_sigma,
    estimate_gain,
    estimate_shading,
    find_stroke_direction,
    has_wrong_color,
    match_saturation,
    synthesize_noise,
)
from .segmentation import NO_PRINT_REASON, TransferError


def replace_region(layers: PrintLayers, scale: float) -> tuple[ImageArray, Mask]:
    """Return the pixels and the opacity of the patch. `scale` is the factor by which the image was enlarged."""
    image, reference = layers.image, layers.reference
    region_mask = _close_mask(layers.old.strokes | layers.new.strokes, 0.4 * layers.thickness)
    if not region_mask.any():
        raise TransferError(NO_PRINT_REASON)
    distance = compute_distance_transform(region_mask)
    margin = layers.stroke_margin
    image_detail, reference_detail = (
        each - apply_gaussian_blur(each, min(0.3 * layers.thickness, 12)) for each in (image, reference)
    )
    sigma, _ = estimate_blur_sigma(
        image_detail, reference_detail, region_mask, distance > margin, layers.line_thickness
    )
    reference = apply_gaussian_blur(reference, min(sigma, 0.5) if scale > 1 else sigma)

    reference = reference * estimate_shading(layers.background, layers.reference_background, region_mask)
    exposure, cast = estimate_gain(image[region_mask].mean(0), reference[region_mask].mean(0))
    image_range, reference_range = (
        np.ptp(np.percentile(to_gray(each)[region_mask], [3, 97])) for each in (image, reference)
    )
    contrast = np.clip(image_range / max(reference_range, 0.02), 0.6 * exposure, 1.2 * exposure)
    relit = (reference * contrast * np.sqrt(cast)).astype(np.float32)
    relit = match_saturation(relit, relit[region_mask], image[region_mask])
    # The remaining difference is interpolated from the plain pixels of a ring, as in Poisson blending.
    steepness = apply_max_filter(
        np.maximum(*(reduce_channel_max(compute_gradient_magnitude(each)) for each in (image, relit))), 3
    )
    ring = (distance > 0) & (distance <= 2 * margin + 1) & layers.visible_mask
    if ring.sum() < 8:
        raise TransferError("too little plain surface shows around this region to match its light")
    residual = image - relit
    known_mask = ring & (steepness <= np.percentile(steepness[ring], 60))
    errors = reduce_channel_max(np.abs(residual - np.median(residual[known_mask], 0)))
    known_mask &= errors <= max(3 * np.median(errors[known_mask]), 0.06)
    # Inside the region, the image's own background is kept wherever neither image has print.
    is_bare = compute_distance_transform(layers.new.strokes | layers.new.others) > margin
    known_mask |= region_mask & layers.background_mask & is_bare
    # The blur removes old strokes that were too faint to segment.
    offset = apply_gaussian_blur(inpaint_push_pull(residual, known_mask), margin)
    # The offset's chroma belongs to the surface around the region, so print of another color gets only its luma.
    color_distance = reduce_channel_max(np.abs(reference - inpaint_push_pull(reference, known_mask)))
    similarity = np.clip(1.3 - color_distance / 0.25, 0, 1)[..., None]
    offset = similarity * offset + (1 - similarity) * to_gray(offset)[..., None]
    pixels = _match_print_color(layers, relit + offset, sigma) + 0.7 * synthesize_noise(image, known_mask)
    opacity = np.clip(1 - (distance - 1) / margin, 0, 1) * np.clip(
        compute_distance_transform(layers.old.other_surfaces) / 2, 0, 1
    )
    opacity *= np.clip(compute_distance_transform(layers.old.others & (distance > 0)) / 2, 0, 1)
    return np.clip(pixels, 0, 1, dtype=np.float32), opacity.astype(np.float32)


def _match_print_color(layers: PrintLayers, pixels: ImageArray, sigma: float) -> ImageArray:
    """Give single-color print in `pixels` the hue of the old print, unless that hue is wrong."""
    if not (layers.old.strokes.any() and layers.has_single_color):
        return pixels
    old_colors, new_colors = (
        (each - layers.background)[mask]
        for each, mask in ((layers.image, layers.old.strokes), (pixels, layers.new.strokes))
    )
    old_direction, new_direction = find_stroke_direction(old_colors), find_stroke_direction(new_colors)
    strength = np.percentile(new_colors @ new_direction, 90)
    background_color = np.median(layers.background[layers.new.strokes], 0)
    old_color, new_color = (background_color + strength * each for each in (old_direction, new_direction))
    if old_direction @ new_direction < 0.5 or has_wrong_color(old_color, new_color, background_color):
        return pixels
    coverage = apply_gaussian_blur(np.linalg.norm(layers.new_layer, axis=2), sigma)
    coverage /= np.percentile(coverage[layers.new.strokes], 90) + 1e-6
    return pixels + coverage.clip(0, 1)[..., None] * (old_color - new_color).astype(np.float32)


def _close_mask(mask: BinaryMask, radius: float) -> BinaryMask:
    """Apply a morphological closing with a disk of `radius`."""
    return mask | (compute_distance_transform(compute_distance_transform(mask) > radius) > radius)
