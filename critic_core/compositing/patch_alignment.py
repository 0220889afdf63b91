"""Aligns an editor's crop with the generated image, removes its color shift, and computes its opacity."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from .. import defaults
from ..crops import crop_opaque, crop_padded
from ..imaging.affine import transform_points
from ..imaging.conversion import to_gray
from ..imaging.filters import VISIBLE_CHANGE, get_changed_mask, reduce_channel_max
from ..imaging.geometry import Box, Size
from ..imaging.morphology import compute_distance_transform, label_components
from ..imaging.resampling import get_in_bounds_mask, make_pixel_grid, remap_image, resize_image
from ..imaging.types import BinaryMask, ImageArray, Mask
from ..regions import AlignedPatch, AnyPatch, Patch, RejectedPatch, rasterize_findings
from ..registration.affine_alignment import estimate_affine, get_max_displacement
from ..utils.progress import check_cancelled
from ..utils.validation import check_range
from .color_correction import correct_color_shift

# Pixels this close to a changed one are fully replaced, to cover the antialiased edges of old glyphs.
OPAQUE_MARGIN = 3
# How far new content may extend past its finding. With OPAQUE_MARGIN and MAX_FEATHER it stays under MAX_REACH.
MIN_OVERHANG = 16
MAX_OVERHANG = 40
MIN_CONTEXT_CORRELATION = 0.7
MAX_ASPECT_DISTANCE = 0.1


def align_patch(image: ImageArray, patch: AnyPatch, feather: int = defaults.FEATHER) -> AlignedPatch | RejectedPatch:
    """Return `patch` aligned with `image`, or its rejection. An aligned or rejected patch is returned unchanged."""
    check_range("feather", feather, 0, defaults.MAX_FEATHER)
    if not isinstance(patch, Patch):
        return patch
    check_cancelled()
    box = patch.box
    patch_size = Size.from_image(patch.pixels)

    def reject_patch(reason: str) -> RejectedPatch:
        return RejectedPatch(patch.findings, box, reason, patch.engine)

    if not np.isfinite(patch.pixels).all():
        return reject_patch("the patch holds values that are not numbers; run the model at a higher precision")
    if patch_size.aspect_distance(box.size) > MAX_ASPECT_DISTANCE:
        return reject_patch(
            f"the patch is {patch_size.width}x{patch_size.height}, not the shape of its crop; keep the aspect ratio"
        )

    original = crop_opaque(image, box)
    pixels = _composite_over(patch.pixels, original)
    distance = compute_distance_transform(rasterize_findings(patch.findings, box))
    context_mask = distance > OPAQUE_MARGIN
    transform, correlation = estimate_affine(to_gray(original), to_gray(pixels), context_mask)
    displacement = get_max_displacement(transform, box.size)
    if correlation < MIN_CONTEXT_CORRELATION or displacement > 0.2 * max(box.size):
        return reject_patch("the patch does not line up with the image around the region; try another seed or editor")
    if displacement > 0.15:
        points = transform_points(transform, make_pixel_grid(Box.from_image(original)))
        valid_mask = get_in_bounds_mask(points, pixels)
        pixels = np.where(valid_mask[..., None], remap_image(pixels, points, "bicubic"), original)
        context_mask &= valid_mask
    pixels = correct_color_shift(pixels, original, context_mask)

    content_mask, neighbor_mask = _classify_changes(original, pixels, patch, distance)
    # A neighbor that the editor also redrew would appear twice under the feather.
    neighbor_weight = np.clip(compute_distance_transform(neighbor_mask) / 2 - 0.75, 0, 1)
    opacity = _feather_mask(content_mask, feather, box, Box.from_image(image))
    opacity = np.where(content_mask, opacity, opacity * neighbor_weight)
    if image.shape[2] == 4:
        rgba = crop_padded(image, box)
        alpha = rgba[..., 3:]
        # The editor received the flattened image, so only its change is applied to the straight colors.
        straight_colors = rgba[..., :3] + (pixels - original) / np.maximum(alpha, 0.05)
        pixels = np.where(alpha == 1, pixels, straight_colors).clip(0, 1)
        opacity = opacity * (alpha[..., 0] > 0)
    return AlignedPatch(patch.findings, box, pixels, opacity, patch.engine)


def _composite_over(pixels: ImageArray, background: ImageArray) -> ImageArray:
    """Return RGB or RGBA `pixels`, resized to `background` and composited over it."""
    pixels = np.clip(pixels, 0, 1)
    size = Size.from_image(background)
    if pixels.shape[2] == 3:
        return resize_image(pixels, size)
    alpha = pixels[..., 3:]
    premultiplied = resize_image(pixels[..., :3] * alpha, size)
    return np.add(premultiplied, (1 - resize_image(alpha, size)) * background, dtype=np.float32)


def _classify_changes(
    original: ImageArray, edited: ImageArray, patch: Patch, distance: Mask
) -> tuple[BinaryMask, BinaryMask]:
    """Return the mask of the findings with the redrawn strokes that continue them, and that of other redrawn strokes.

    `distance` is the distance to the findings.
    """
    overhang = int(np.clip(max(min(finding.box.size) for finding in patch.findings), MIN_OVERHANG, MAX_OVERHANG))
    line_mask = np.zeros(distance.shape, bool)
    for finding in patch.findings:
        x0, y0, x1, y1 = finding.box
        width, height = finding.box.size
        dx = overhang if 1.5 * width > height else OPAQUE_MARGIN
        dy = overhang if 1.5 * height > width else OPAQUE_MARGIN
        line_mask[Box(x0 - dx, y0 - dy, x1 + dx, y1 + dy).intersect(patch.box).relative_to(patch.box).slices] = True
    labels, label_count = label_components(reduce_channel_max(np.abs(edited - original)) > VISIBLE_CHANGE)
    areas = np.bincount(labels.ravel(), minlength=label_count + 1).clip(1)

    def compute_overlap(mask: BinaryMask) -> NDArray[np.float64]:
        return np.bincount(labels[mask], minlength=label_count + 1) / areas

    is_redrawn = (compute_overlap(get_changed_mask(original, edited)) > 0) & (np.arange(label_count + 1) > 0)
    is_content = is_redrawn & ((compute_overlap(distance == 0) > 0) | (compute_overlap(line_mask) > 0.7))
    return (distance == 0) | (is_content[labels] & (distance <= overhang)), (is_redrawn & ~is_content)[labels]


def _feather_mask(content_mask: BinaryMask, feather: int, box: Box, image_box: Box) -> Mask:
    """Return an opacity of 1 on `content_mask` that falls to 0 within `feather` pixels and inside `box`."""
    distance = np.maximum(compute_distance_transform(content_mask) - OPAQUE_MARGIN, 0)
    x, y = np.moveaxis(make_pixel_grid(box), 2, 0)
    ramp_width = np.full_like(distance, feather + 1)
    for edge_distance, is_interior_edge in (
        (x - box.x0, box.x0 > image_box.x0),
        (y - box.y0, box.y0 > image_box.y0),
        (box.x1 - x, box.x1 < image_box.x1),
        (box.y1 - y, box.y1 < image_box.y1),
    ):
        if is_interior_edge:
            ramp_width = np.minimum(ramp_width, distance + edge_distance - 0.5)
    ramp = np.clip(1 - distance / np.maximum(ramp_width, 1e-6), 0, 1)
    return (ramp * ramp * (3 - 2 * ramp)).astype(np.float32)
