"""Separates the print of one finding from its background and from neighboring structure, in both images."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..imaging.filters import apply_gaussian_blur, apply_max_filter, compute_gradient_magnitude, reduce_channel_max
from ..imaging.geometry import Size
from ..imaging.inpainting import inpaint_push_pull
from ..imaging.morphology import compute_distance_transform, dilate_mask, find_components, label_components
from ..imaging.resampling import resize_image
from ..imaging.strokes import compute_stroke_response, estimate_stroke_contrast, select_components
from ..imaging.types import BinaryMask, ImageArray
from ..utils.progress import check_cancelled
from .photometric import MAX_SURFACE_HUE_DISTANCE, compute_hue_distance

# A weaker stroke response is noise.
MIN_STROKE_CONTRAST = 0.02
# The stroke threshold, as a fraction of the contrast of a solid stroke.
STROKE_THRESHOLD = 0.3
# A connected component belongs to a region if more than this fraction of it lies inside.
MIN_COMPONENT_OVERLAP = 0.7

# Thicker regions are segmented at a reduced resolution, because the cost of the top-hat transform grows with them.
MAX_THICKNESS = 200
NO_PRINT_REASON = "there is no print here to transfer; a generative engine can redraw shapes"


class TransferError(Exception):
    """The transfer cannot repair a finding. The message is the reason in the report."""


@dataclass(frozen=True, eq=False)
class Segmentation:
    # The finding's own print.
    strokes: BinaryMask
    # Neighboring print, and surfaces of another color.
    others: BinaryMask
    # The subset of `others` that is wider than any stroke, such as a rim or a finger.
    other_surfaces: BinaryMask


def segment_reference(reference: ImageArray, content_mask: BinaryMask, thickness: float) -> Segmentation:
    """Segment the warped reference. The finding's print lies inside `content_mask`."""
    strokes, other_surfaces = _find_foreground(reference, content_mask, content_mask, thickness, 0, None)
    distance = compute_distance_transform(content_mask)
    own = select_components(strokes | other_surfaces, distance <= 0.08 * thickness + 1, MIN_COMPONENT_OVERLAP)
    own &= strokes
    # A glyph may protrude slightly. What continues further is a highlight or a seam that touches it.
    for box, part in find_components(own & (distance > 0)):
        if distance[box.slices][part].max() > 0.25 * thickness + 2:
            own[box.slices] &= ~part
    # Glyphs that touch a rule or a neighbor are cut at the border of the content.
    depth = compute_distance_transform(~content_mask)
    for box, part in find_components(strokes & ~own & content_mask):
        if depth[box.slices][part].max() > 0.6 * depth.max() and not _is_thin_line(part, thickness):
            own[box.slices] |= part
    return Segmentation(own, (strokes | other_surfaces) & ~own, other_surfaces & ~own)


def segment_generated(
    image: ImageArray,
    region_mask: BinaryMask,
    sample_mask: BinaryMask,
    thickness: float,
    reference: Segmentation,
    neighbor_layer: ImageArray,
    min_response: float,
) -> Segmentation:
    """Segment the generated image within `region_mask`. The background color is measured around `sample_mask`.

    `neighbor_layer` is the reference minus its background on `reference.others`. Strokes that match it are kept.
    """
    strokes, other_surfaces = _find_foreground(
        image, region_mask, sample_mask, thickness, min_response, dilate_mask(reference.strokes, 3)
    )
    to_new = compute_distance_transform(reference.strokes)
    distance = compute_distance_transform(region_mask)
    is_neighbor = compute_distance_transform(reference.others) < np.minimum(to_new, 0.2 * thickness + 1)
    neighbor_colors = apply_gaussian_blur(neighbor_layer, min(0.1 * thickness, 8))
    colors = image - np.median(
        image[region_mask & ~strokes] if (region_mask & ~strokes).any() else image[region_mask], 0
    )
    norms = np.linalg.norm(colors, axis=2) * np.linalg.norm(neighbor_colors, axis=2)
    is_neighbor &= (distance > 0) | (np.einsum("yxc,yxc->yx", colors, neighbor_colors) > 0.7 * norms)
    own = select_components(strokes | other_surfaces, (distance <= 1.5) & ~is_neighbor, 0.6) & strokes
    own &= (distance <= 0.4 * thickness + 1) & ~(is_neighbor & (distance > 0))
    # A component that joins glyphs with a neighbor is split by the distance to the two.
    shared = strokes & ~own
    to_outside = compute_distance_transform(shared & ((distance > 1.5) | is_neighbor))
    is_glyph = region_mask & ~is_neighbor & ((to_new < to_outside) | (to_outside > 0.3 * thickness))
    for box, part in find_components(shared & is_glyph):
        if not _is_thin_line(part, thickness):
            own[box.slices] |= part
    return Segmentation(own, (strokes | other_surfaces) & ~own, other_surfaces & ~own)


def estimate_background(image: ImageArray, occupied_mask: BinaryMask, margin: float) -> tuple[ImageArray, BinaryMask]:
    """Return `image` inpainted within `margin` of `occupied_mask`, and the mask of the pixels that were kept."""
    distance = compute_distance_transform(occupied_mask)
    # Between close lines there is no room for the whole margin.
    known_mask = distance > np.clip(np.percentile(distance, 75), 1.2, margin + 0.5)
    if known_mask.mean() < 0.03:
        raise TransferError("too little plain surface shows around this region to match its light")
    return inpaint_push_pull(image, known_mask), known_mask


def _find_foreground(
    image: ImageArray,
    region_mask: BinaryMask,
    sample_mask: BinaryMask,
    thickness: float,
    min_response: float,
    print_mask: BinaryMask | None,
) -> tuple[BinaryMask, BinaryMask]:
    """Return the masks of all strokes, and of the surfaces that differ from the background around `sample_mask`.

    The blurred border of a surface does not extend into `print_mask`, where strokes are expected.
    """
    check_cancelled()
    if thickness > MAX_THICKNESS:
        size = Size.from_image(image)
        reduced_size = size.scale(MAX_THICKNESS / thickness)

        def resize_mask(mask: BinaryMask, new_size: Size) -> BinaryMask:
            return resize_image(mask.astype(np.float32), new_size) > 0.3

        masks = _find_foreground(
            resize_image(image, reduced_size),
            resize_mask(region_mask, reduced_size),
            resize_mask(sample_mask, reduced_size),
            MAX_THICKNESS,
            min_response,
            None if print_mask is None else resize_mask(print_mask, reduced_size),
        )
        return resize_mask(masks[0], size), resize_mask(masks[1], size)
    # The top-hat transform turns noise into a positive offset, so noise is reduced first.
    denoised = apply_gaussian_blur(image, min(0.3 + 0.015 * thickness, 1.5))
    response = compute_stroke_response(denoised, sample_mask, 1.2 * thickness)
    response -= np.percentile(response[dilate_mask(region_mask, 5)], 20)
    contrast = estimate_stroke_contrast(response, region_mask)
    contrast = max(contrast, 0.6 * float(np.percentile(response[region_mask], 99.5)))
    threshold = max(STROKE_THRESHOLD * contrast, MIN_STROKE_CONTRAST, min_response)
    strokes = response > threshold
    other_surfaces, borders = _find_other_surfaces(image, strokes, sample_mask, max(contrast, 0.15))
    other_surfaces |= borders if print_mask is None else borders & ~print_mask
    # The top-hat response includes highlights and folds, which have no sharp edge.
    steepness = reduce_channel_max(compute_gradient_magnitude(image))
    window_size = 2 * round(0.06 * thickness + 1) + 1
    sharp = apply_max_filter(steepness, window_size) > 0.25 * np.percentile(steepness[region_mask], 95)
    soft = strokes & ~sharp & (response <= 2 * threshold)
    strokes &= ~select_components(soft, dilate_mask(~strokes, 3), 0) & ~other_surfaces
    # Hysteresis removes the components that are only texture.
    strokes = select_components(strokes, response > 1.3 * threshold, 0.05)
    return strokes, other_surfaces


def _find_other_surfaces(
    image: ImageArray, strokes: BinaryMask, region_mask: BinaryMask, contrast: float
) -> tuple[BinaryMask, BinaryMask]:
    """Return the areas of another color that an edge separates from the background, and their borders."""
    steepness = reduce_channel_max(compute_gradient_magnitude(apply_gaussian_blur(image, 0.7)))
    edges = steepness > max(0.3 * np.percentile(steepness[region_mask], 95), 0.02)
    plain = ~edges
    near = plain & ~strokes & dilate_mask(region_mask, 5)
    if not near.any():
        return np.zeros_like(strokes), np.zeros_like(strokes)
    labels, label_count = label_components(plain)
    areas = np.bincount(labels.ravel(), minlength=label_count + 1).clip(1)
    colors = np.stack([np.bincount(labels.ravel(), image[..., channel].ravel()) for channel in range(3)], 1)
    colors /= areas[:, None]
    background_color = np.median(image[near], 0)
    is_other = np.sqrt(np.square(colors - background_color).mean(1)) > 0.4 * contrast
    is_other |= compute_hue_distance(colors, background_color) > MAX_SURFACE_HUE_DISTANCE
    is_other[[0, np.bincount(labels[near]).argmax()]] = False
    # Only a surface that continues outside the region is foreign. One inside it is part of an emblem.
    is_other &= np.bincount(labels[region_mask], minlength=label_count + 1) / areas < 0.5
    is_other &= np.bincount(labels[strokes], minlength=label_count + 1) / areas < 0.8
    surfaces = is_other[labels]
    background = plain & ~strokes & ~surfaces
    is_nearer = compute_distance_transform(surfaces) <= np.minimum(compute_distance_transform(background) + 1, 4)
    return surfaces, is_nearer & ~background


def _is_thin_line(component: BinaryMask, thickness: float) -> bool:
    """Return whether `component` is a nearly straight line, and too long or too thin for a glyph."""
    points = np.argwhere(component)
    if len(points) < 4:
        return False
    width, length = np.sqrt(12 * np.linalg.eigvalsh(np.cov(points.T)).clip(0))
    return bool(length > 1.3 * thickness and width < 0.3 * thickness) or bool(length > 7 * width + 3)
