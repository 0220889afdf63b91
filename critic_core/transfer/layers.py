"""Decomposes one finding's area, in both images, into a background and print."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..crops import crop_opaque
from ..imaging.affine import get_box_transform, transform_points
from ..imaging.geometry import Box
from ..imaging.morphology import compute_distance_transform, dilate_mask
from ..imaging.opencv import cv2
from ..imaging.resampling import estimate_grid_step, get_in_bounds_mask, make_pixel_grid
from ..imaging.types import BinaryMask, ImageArray, Mask
from ..regions import Finding, Inspection, rasterize_findings
from .photometric import compute_hue_distance, find_stroke_direction, measure_color_spread
from .reference_warp import (
    PointMap,
    count_lines,
    estimate_background_color,
    estimate_thickness,
    get_source_mask,
    sample_reference,
)
from .segmentation import Segmentation, TransferError, estimate_background, segment_generated, segment_reference

MAX_MARGIN = 64
# Enlarged by more than this, the reference's print is blurred next to the image's.
MAX_ENLARGEMENT = 3.0
# Thinner print is segmented in a supersampled reference, where glyphs do not merge with their neighbors.
MIN_SEGMENTATION_THICKNESS = 32
# The smallest RGB distance from its background at which a detected element is redrawn.
MIN_PRINT_CONTRAST = 0.12
# Print whose colors spread further has several colors.
MAX_SINGLE_COLOR_SPREAD = 0.17
# As a natural logarithm.
MAX_ASPECT_CHANGE = 0.15


@dataclass(frozen=True, eq=False)
class PrintLayers:
    """All arrays cover `box` of the generated image."""

    box: Box
    thickness: float
    # `thickness` divided among the finding's text lines.
    line_thickness: float
    # The finding, and the area where the reference's content lands.
    region_mask: BinaryMask
    visible_mask: BinaryMask
    image: ImageArray
    background: ImageArray
    # Where `background` is the image itself, rather than inpainted.
    background_mask: BinaryMask
    old: Segmentation
    reference: ImageArray
    reference_background: ImageArray
    new: Segmentation
    # The reference minus its background on the new strokes, and 0 elsewhere.
    new_layer: ImageArray
    # The fraction of each pixel that the new print covers.
    new_coverage: Mask

    @property
    def stroke_margin(self) -> float:
        return get_stroke_margin(self.thickness)

    @cached_property
    def has_single_color(self) -> bool:
        """Whether there is new print, and all of it has one color."""
        colors = self.new_layer[self.new.strokes]
        return (
            bool(len(colors)) and measure_color_spread(colors, find_stroke_direction(colors)) <= MAX_SINGLE_COLOR_SPREAD
        )


def get_stroke_margin(thickness: float) -> float:
    """Return the width in pixels of the blur and ringing around a stroke."""
    return float(np.clip(0.1 * thickness, 2, 4 + 0.03 * thickness))


def extract_layers(inspection: Inspection, finding: Finding, point_map: PointMap, padding: float = 0) -> PrintLayers:
    """Return the layers of `finding`, whose outline is dilated by `padding` times its thickness."""
    source = finding.source
    assert source
    view = inspection.references[source.view]
    thickness = estimate_thickness(finding)
    box = finding.box.pad(int(np.clip(thickness, 8, MAX_MARGIN))).intersect(Box.from_image(inspection.generated))
    image = crop_opaque(inspection.generated, box)
    factor = int(np.clip(np.ceil(MIN_SEGMENTATION_THICKNESS / thickness), 1, 4))
    fine_box = Box(0, 0, factor * box.width, factor * box.height)
    points = point_map(transform_points(get_box_transform(fine_box, box), make_pixel_grid(fine_box)))
    if estimate_grid_step(points) * factor * inspection.scale < 1 / MAX_ENLARGEMENT:
        raise TransferError("the reference shows this detail far smaller than the image does; use a larger photo")

    def reduce(values: np.ndarray) -> ImageArray:
        return np.asarray(cv2.resize(values.astype(np.float32), box.size, interpolation=cv2.INTER_AREA), np.float32)

    distance = compute_distance_transform(rasterize_findings([finding], box))
    is_near = (distance <= min(0.6 * thickness, MAX_MARGIN / 2)).repeat(factor, 0).repeat(factor, 1)
    content_mask = get_source_mask(source, points) & is_near & get_in_bounds_mask(points, view)
    if content_mask.sum() < 4:
        raise TransferError("the reference does not show this region; add a view that does")
    reference = sample_reference(view, points, estimate_background_color(inspection.generated, finding))
    fine = segment_reference(reference, content_mask, factor * thickness)
    if finding.kind == "invented":
        # What the reference shows here is the texture of the surface.
        fine = replace(fine, strokes=np.zeros_like(fine.strokes))
    margin = get_stroke_margin(thickness)
    reference_background, _ = estimate_background(reference, fine.strokes | fine.others, factor * margin)
    to_strokes = compute_distance_transform(fine.strokes)
    is_own = to_strokes <= np.minimum(compute_distance_transform(fine.others), factor * margin)
    new_layer = (reference - reference_background) * is_own[..., None]
    new = Segmentation(*(reduce(mask) > 0.3 for mask in (fine.strokes, fine.others, fine.other_surfaces)))

    magnitude = np.linalg.norm(new_layer, axis=2)
    contrast = float(np.percentile(magnitude[fine.strokes], 80)) if fine.strokes.any() else 0.0
    if 0 < contrast < MIN_PRINT_CONTRAST and finding.kind != "given" and not finding.decision:
        raise TransferError("this is too faint in the reference to tell from a watermark or a reflection")
    region_mask = (distance <= padding * thickness) | dilate_mask(new.strokes, 3)
    if finding.outline is None and not padding and new.strokes.any() and thickness < 0.7 * min(finding.box.size):
        # The box of a tilted line includes its neighbors.
        region_mask &= compute_distance_transform(new.strokes) <= 0.5 * thickness
    # Where the outline crosses several surfaces, the one that the reference's print lies on is the background.
    background_color = np.median(reference_background[content_mask], 0)
    sample_masks = (region_mask, reduce(content_mask) > 0)
    sample_mask = min(sample_masks, key=lambda mask: _compare_surroundings(image, mask, background_color))
    neighbor_layer = reduce((reference - reference_background) * fine.others[..., None])
    old = segment_generated(image, region_mask, sample_mask, thickness, new, neighbor_layer, 0.035 * contrast)
    visible_mask = inspection.get_surface_mask(box)
    background, background_mask = estimate_background(
        image, old.strokes | old.others | new.strokes | ~visible_mask, margin
    )
    return PrintLayers(
        box=box,
        thickness=thickness,
        line_thickness=thickness / count_lines(finding),
        region_mask=region_mask,
        visible_mask=visible_mask,
        image=image,
        background=background,
        background_mask=background_mask,
        old=old,
        reference=reduce(reference),
        reference_background=reduce(reference_background),
        new=new,
        new_layer=reduce(new_layer),
        new_coverage=reduce(np.clip(magnitude / (0.6 * contrast + 1e-6), 0, 1)),
    )


def fit_to_old_print(layers: PrintLayers, point_map: PointMap) -> PointMap | None:
    """Return `point_map` scaled and shifted so that the new print fills the extent of the old print.

    Returns None if either print is absent, or if the extents already agree.
    """
    old_points, new_points = (
        np.argwhere(each.strokes)[:, ::-1] + layers.box[:2] + 0.5 for each in (layers.old, layers.new)
    )
    if min(len(old_points), len(new_points)) < 10:
        return None
    variances, axes = np.linalg.eigh(np.cov(new_points.T))
    axes = axes if variances[1] > 4 * variances[0] else np.eye(2)
    old_range, new_range = (np.percentile(each @ axes, [0.5, 99.5], axis=0) for each in (old_points, new_points))
    if np.abs(old_range - new_range).max() < 0.08 * layers.thickness + 0.5:
        return None
    log_scales = np.log((np.ptp(new_range, axis=0) + 1) / (np.ptp(old_range, axis=0) + 1))
    # The print shrinks until it fits along both axes, and keeps nearly its aspect ratio.
    scales = np.exp(np.maximum(log_scales, log_scales.max() - MAX_ASPECT_CHANGE).clip(-0.25, 0.3))
    linear = axes @ np.diag(scales) @ axes.T
    transform = np.column_stack([linear, axes @ new_range.mean(0) - linear @ axes @ old_range.mean(0)])
    return lambda points: point_map(transform_points(transform, points))


def _compare_surroundings(image: ImageArray, mask: BinaryMask, color: np.ndarray) -> int:
    """Return the hue distance between `color` and the surroundings of `mask`, in steps that ignore light."""
    ring = dilate_mask(mask, 5) & ~mask
    return int(compute_hue_distance(np.median(image[ring if ring.any() else mask], 0), color) / 0.3)
