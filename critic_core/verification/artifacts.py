"""Measures harm that similarity to the reference cannot show, because a plain paste of it is very similar."""

from __future__ import annotations

import numpy as np

from ..imaging.correlation import compute_ncc
from ..imaging.filters import (
    apply_gaussian_blur,
    apply_max_filter,
    compute_gradient_magnitude,
    get_changed_mask,
    reduce_channel_max,
)
from ..imaging.morphology import compute_distance_transform, label_components
from ..imaging.types import BinaryMask, ImageArray, Mask
from ..transfer.photometric import MAX_SURFACE_HUE_DISTANCE, compute_chroma_errors, compute_hue_distance
from .comparison import MIN_CONTRAST, RegionComparison, RegisteredImage

# The largest gradient magnitude of a plain surface.
MAX_PLAIN_GRADIENT = 0.015
# The hue distance of a saturated color is noisy, so an occluder must also differ by this much in one channel.
MIN_OCCLUDER_CONTRAST = 0.12
# The range of the saturation of print in a scene, relative to the reference.
SATURATION_RANGE = (0.4, 1.3)
# A blurred reference excuses softness only down to this fraction of the image's sharpness.
MIN_REFERENCE_SHARPNESS = 0.9


def measure_seam(comparison: RegionComparison, after: RegisteredImage, changed_mask: BinaryMask) -> float:
    """Return the color step that the patch leaves on plain surface along the border of the finding."""
    mask = comparison.finding_mask
    border = comparison.finding_distance + compute_distance_transform(~mask) <= max(3, 3 * comparison.frame.scale)
    old, new = (apply_gaussian_blur(each.image, 1) for each in (comparison.before, after))
    is_plain = np.maximum(_compute_steepness(old), _compute_steepness(new)) < MAX_PLAIN_GRADIENT
    samples = border & changed_mask & is_plain
    if samples.sum() < 0.1 * border.sum():
        return 0.0
    return float(np.median(reduce_channel_max(np.abs(new - old)[samples])))


def measure_outside_change(comparison: RegionComparison, after: RegisteredImage) -> float:
    """Return the area that changed away from the finding, relative to the finding's area.

    Print that came closer to the reference does not count.
    """
    line_height = comparison.line_height
    distance = compute_distance_transform(comparison.finding_mask | after.content_mask)
    old, new = (apply_gaussian_blur(each.image, 1) for each in (comparison.before, after))
    changed_mask = get_changed_mask(old, new) & (distance > 0.4 * line_height + 3 * comparison.frame.scale)
    labels, _ = label_components(compute_distance_transform(changed_mask) < 0.3 * line_height)
    # A change that is wider than any stroke has covered an object, such as a finger.
    is_wide = compute_distance_transform(~changed_mask) > 0.3 * line_height
    area = 0
    for label in np.unique(labels[changed_mask]):
        mask = labels == label
        old_correlation, new_correlation = (
            compute_ncc(each.strokes[mask], after.reference_strokes[mask], zero_mean=False)
            for each in (comparison.before, after)
        )
        if is_wide[mask].any() or new_correlation < max(0.7, old_correlation):
            area += int((changed_mask & mask).sum())
    return area / max(int(comparison.finding_mask.sum()), 1)


def measure_occluder_change(comparison: RegionComparison, after: RegisteredImage) -> float:
    """Return the square root of the area painted on objects that are not in the reference, in line heights.

    Such an object is a plain area of another hue than the background, with most of its area outside the finding.
    """
    old, new = (apply_gaussian_blur(each.image, 1) for each in (comparison.before, after))
    changed_mask = get_changed_mask(old, new)
    finding_mask, background_color = comparison.finding_mask, comparison.background_color
    reference_color = np.median(after.reference[finding_mask], 0)
    labels, _ = label_components(_compute_steepness(old) < MAX_PLAIN_GRADIENT)
    is_mostly_outside = np.bincount(labels.ravel(), np.where(finding_mask, -1, 1).ravel()) > 0
    area = 0
    for label in np.unique(labels[finding_mask & changed_mask & (labels > 0) & is_mostly_outside[labels]]):
        mask = (labels == label) & changed_mask
        color = np.median(old[mask], 0)
        # A shadow changes the hue distance of a saturated color, so the brightness is matched first.
        color *= np.clip(background_color.max() / (color.max() + 1e-6), 0.5, 2)
        expected_color = np.median(after.reference[labels == label], 0)
        if (
            compute_hue_distance(color, background_color) > MAX_SURFACE_HUE_DISTANCE
            and np.abs(color - background_color).max() > MIN_OCCLUDER_CONTRAST
            and compute_hue_distance(expected_color, reference_color) < MAX_SURFACE_HUE_DISTANCE
        ):
            area += int(mask.sum())
    return area**0.5 / comparison.line_height


def measure_sharpness_ratio(comparison: RegionComparison, after: RegisteredImage) -> float:
    """Return the sharpness of the new edges, relative to the softer of the image and the reference."""
    mask = comparison.finding_mask
    image_sharpness = _measure_sharpness(comparison.before.image, mask, ~mask)
    reference_sharpness = _measure_sharpness(comparison.layout, mask)
    sharpness = _measure_sharpness(after.image, mask)
    if not (reference_sharpness and sharpness):
        return 1.0
    attainable = max(reference_sharpness, MIN_REFERENCE_SHARPNESS * image_sharpness)
    return sharpness / min(image_sharpness or attainable, attainable)


def measure_color_distance(comparison: RegionComparison, after: RegisteredImage, changed_mask: BinaryMask) -> float:
    """Return the chroma error of the repainted pixels, against the relit reference or the old print's color."""
    sigma = max(1.5, 0.8 * comparison.frame.scale)
    old, new, reference = (
        apply_gaussian_blur(each, sigma) for each in (comparison.before.image, after.image, after.reference)
    )
    mask = (comparison.stroke_mask | changed_mask) & comparison.visible_mask
    if not mask.any():
        return 0.0
    # The background is the plain surface that the patch did not change.
    steepness = _compute_steepness(new) + reduce_channel_max(np.abs(new - old))
    plain_mask = mask & (steepness <= np.percentile(steepness[mask], 20))
    background, reference_background = np.median(new[plain_mask], 0), np.median(reference[plain_mask], 0)
    old, new, reference = old[mask], new[mask], reference[mask]

    magnitude, old_magnitude = (
        np.linalg.norm(each, axis=1) for each in (reference - reference_background, old - background)
    )
    coverage = np.clip(magnitude / (0.8 * np.percentile(magnitude, 95) + 1e-6), 0, 1)[:, None]
    exposure = np.clip(np.percentile(new.max(1), 95) / (np.percentile(reference.max(1), 95) + 1e-6), 0.2, 2)
    expected = exposure * reference + (1 - coverage) * (background - exposure * reference_background)
    errors = compute_chroma_errors(new, expected, SATURATION_RANGE)
    # Print may also keep the color that it had, mixed with the background in any ratio.
    old_direction = np.power(old_magnitude, 4) @ (old - background)
    old_direction /= np.linalg.norm(old_direction) + 1e-12
    mixed = background + ((new - background) @ old_direction).clip(0)[:, None] * old_direction
    errors = np.minimum(errors, compute_chroma_errors(new, mixed, SATURATION_RANGE))
    errors = np.minimum(errors, compute_chroma_errors(new, old, (1, 1)))
    error_map = np.zeros(mask.shape, np.float32)
    error_map[mask] = errors
    return float(apply_gaussian_blur(error_map, 0.1 * comparison.line_height).max())


def measure_slant_range(comparison: RegionComparison, after: RegisteredImage) -> float:
    """Return the range in degrees of the direction that the reference's upright strokes take along the finding.

    Planes and cylinders keep those strokes nearly parallel, and a warp that follows wrong glyphs does not.
    """
    mask = after.content_mask & comparison.finding_mask
    if comparison.measure_strength(after.reference_strokes) < MIN_CONTRAST or mask.sum() < 16:
        return 0.0
    # The strokes of a line are perpendicular to it, so the coordinate along the line is constant on them.
    along = after.reference_points @ np.linalg.eigh(np.cov(after.reference_points[mask].T))[1][:, 1]
    dy, dx = (each[mask] for each in np.gradient(apply_gaussian_blur(along, 0.2 * comparison.line_height)))
    directions = dx + 1j * dy
    return float(np.ptp(np.percentile(np.angle(directions / directions.mean(), deg=True), [4, 96])))


def _compute_steepness(image: ImageArray) -> Mask:
    return reduce_channel_max(compute_gradient_magnitude(image))


def _measure_sharpness(image: ImageArray, *masks: BinaryMask) -> float:
    """Return the largest ratio of fine to coarse gradients among `masks`, or 0 if they contain no edges."""
    fine, coarse = (apply_max_filter(_compute_steepness(apply_gaussian_blur(image, sigma)), 5) for sigma in (0.7, 2))
    edge_masks = (mask & (coarse > max(MAX_PLAIN_GRADIENT, 0.5 * coarse[mask].max(initial=0))) for mask in masks)
    return max(float(np.median(fine[edges] / coarse[edges])) if edges.sum() > 20 else 0.0 for edges in edge_masks)
