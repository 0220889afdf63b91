"""Measures how far a region's strokes are from the reference's, in tiles of about one glyph."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..imaging.alpha import flatten_alpha
from ..imaging.correlation import compute_ncc_map
from ..imaging.filters import apply_gaussian_blur
from ..imaging.geometry import Box, Size
from ..imaging.inpainting import inpaint_push_pull
from ..imaging.morphology import erode_mask, get_bounding_box
from ..imaging.opencv import cv2
from ..imaging.resampling import estimate_grid_step, remap_antialiased, resize_image
from ..imaging.types import ImageArray
from ..registration.template_matching import apply_band_pass
from ..transfer.photometric import compute_hue_distance
from ..transfer.reference_warp import WorkingFrame, create_curved_map, estimate_thickness, sample_reference
from .comparison import MIN_CONTRAST, RegionComparison, RegisteredImage

TILE_SIZE = 16
TILE_STRIDE = 4
# Each tile may shift by this many pixels of the working frame.
MAX_TILE_SHIFT = 2
# The thickness of a finding, in pixels, at which its context is compared.
CONTEXT_THICKNESS = 10
# The hue distance up to which plain surfaces of the two images have the same color.
MAX_PLAIN_HUE_DISTANCE = 0.4


@dataclass(frozen=True, eq=False)
class SimilarityResult:
    # For each tile: about 0 where the strokes agree, and about 1 where only one image has a stroke.
    tile_errors: NDArray[np.float32]
    # The error over the whole region, in [0, 1].
    mismatch: float


def compare_strokes(comparison: RegionComparison, registered: RegisteredImage) -> SimilarityResult:
    """Compare the strokes of `registered` with its reference, after matching their contrast."""
    mask = comparison.stroke_mask & comparison.visible_mask
    strokes = registered.strokes
    strength, reference_strength = map(comparison.measure_strength, (strokes, registered.reference_strokes))
    gain = np.clip(strength / max(reference_strength, 1e-6), 0.4, 2)
    # White balance weighs the channels differently, but never so far that one color passes for another.
    energy, reference_energy = (
        np.sqrt(np.square(each[mask]).sum(0)) + 1e-6 for each in (strokes, registered.reference_strokes)
    )
    expected = registered.reference_strokes * np.clip(energy / reference_energy, gain / 1.4, gain * 1.4)
    contrast = _estimate_contrast(comparison)
    total_energy = strength**2 + comparison.measure_strength(expected) ** 2 + (0.4 * contrast) ** 2
    errors, weights = _compute_tile_errors(comparison, strokes, expected.astype(np.float32), MAX_TILE_SHIFT)
    mismatch = float(errors.sum() / max(weights.sum(), 1e-6) / total_energy)
    return SimilarityResult(errors / max(total_energy, contrast**2), min(mismatch, 1))


def measure_change(comparison: RegionComparison, after: RegisteredImage) -> NDArray[np.float32]:
    """Return how much of each tile the patch redrew, on the scale of `SimilarityResult.tile_errors`."""
    errors, _ = _compute_tile_errors(comparison, after.strokes, comparison.before.strokes, 1)
    return errors / (2 * _estimate_contrast(comparison) ** 2)


def measure_shift(comparison: RegionComparison, after: RegisteredImage) -> float:
    """Return the distance in pixels of the frame from the new print to the old print or its expected position."""
    before = comparison.before
    strengths = [comparison.measure_strength(each.strokes) for each in (before, after)]
    has_old_print, has_new_print = (each > 0.35 * max(*strengths, 2 * MIN_CONTRAST) for each in strengths)
    if not has_new_print:
        return 0.0
    offsets = [after.offset]
    if has_old_print:
        old_center, new_center = (
            np.argwhere(np.linalg.norm(each.strokes, axis=2) > strength).mean(0)
            for each, strength in zip((before, after), strengths, strict=True)
        )
        offsets += [new_center - old_center, after.offset - before.offset]
    return float(np.linalg.norm(offsets, axis=1).min())


def measure_drift(comparison: RegionComparison, after: RegisteredImage) -> float:
    """Return the distance across the finding, in pixels of the frame, between the registrations before and after."""
    mask = comparison.finding_mask
    before = comparison.before
    axis = np.linalg.eigh(np.cov(before.reference_points[mask].T))[1][:, 0]
    distances = np.abs((after.reference_points - before.reference_points)[mask] @ axis)
    return float(np.percentile(distances, 90)) / estimate_grid_step(before.reference_points)


def measure_context_correlation(comparison: RegionComparison) -> float:
    """Return the NCC of the coarse layout around the finding with the reference, in the unrepaired image.

    Wrong glyphs still form the right layout, and a region that was located on the wrong part does not. The window
    grows until it contains edges. If it never does, the result is 1 where the two surfaces have a similar color.
    """
    inspection, finding = comparison.inspection, comparison.finding
    thickness = min(estimate_thickness(finding), 0.5 * max(finding.box.size))
    point_map = create_curved_map(comparison.source)
    for unit in (thickness, 3 * thickness):
        box = finding.box.pad(round(2.5 * unit) + 8).intersect(Box.from_image(inspection.generated))
        size = box.size.scale(min(CONTEXT_THICKNESS / unit, 400 / max(box.size), 1))
        size = Size(*(max(length, 12) for length in size))
        grid = WorkingFrame(box, size, CONTEXT_THICKNESS).make_grid()
        view = inspection.references[comparison.source.view]
        image = remap_antialiased(inspection.generated, grid)
        images = (flatten_alpha(image, 1.0), sample_reference(view, point_map(grid), comparison.background_color))
        distance = np.linalg.norm((np.abs(grid - finding.box.center) - finding.box.size.xy / 2).clip(0), axis=2) / unit
        is_context = distance > 0.15 * thickness / unit
        weights = np.exp(-np.square(distance / 1.5))
        # Invented or missing print differs by definition, so the context is also compared without the finding.
        contexts = [inpaint_push_pull(each, is_context) for each in images] if is_context.any() else images
        strength = max(np.average(np.square(apply_band_pass(each, 1.5, 6)).sum(2), None, weights) for each in contexts)
        if strength**0.5 > MIN_CONTRAST:
            # The outline of the product is context too, but the two images can have unlike backdrops.
            on_product = inspection.get_surface_mask(box) if inspection.surfaces else None
            layouts = [images, contexts]
            if on_product is not None and not on_product.all():
                is_inner = erode_mask(resize_image(on_product.astype(np.float32), size) > 0.5, 5)
                if is_inner.any():
                    layouts.append([inpaint_push_pull(each, is_inner) for each in images])
            return max(_correlate_layouts(*each, weights) for each in layouts)
    return float(compute_hue_distance(*(np.median(each, (0, 1)) for each in contexts)) < MAX_PLAIN_HUE_DISTANCE)


def _correlate_layouts(image: ImageArray, reference: ImageArray, weights: NDArray) -> float:
    """Return the best NCC within 3 pixels, after equalizing the local contrast so that no single edge dominates."""

    def normalize_contrast(values: ImageArray) -> ImageArray:
        detail = apply_band_pass(values, 1.5, 6)
        energy = np.square(detail).sum(2, keepdims=True)
        return detail / np.sqrt(apply_gaussian_blur(energy, 5) + 0.1 * energy.mean() + MIN_CONTRAST**2)

    inner = Box.from_image(image).pad(-3).slices
    return float(compute_ncc_map(normalize_contrast(reference), normalize_contrast(image)[inner], weights[inner]).max())


def _estimate_contrast(comparison: RegionComparison) -> float:
    before = comparison.before
    strength, reference_strength = map(comparison.measure_strength, (before.strokes, before.reference_strokes))
    return max(strength, 0.7 * reference_strength, MIN_CONTRAST)


def _compute_tile_errors(
    comparison: RegionComparison, first: ImageArray, second: ImageArray, max_shift: int
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Return each tile's mean squared difference at its best shift, and the fraction of it that is compared."""
    box = get_bounding_box(comparison.stroke_mask)
    weights = (comparison.stroke_mask & comparison.visible_mask)[box.slices].astype(np.float32)
    padded = np.pad(second, ((max_shift, max_shift), (max_shift, max_shift), (0, 0)), "edge")
    grid_size = [math.ceil(length / TILE_STRIDE) for length in box.size]

    def average_tiles(values: NDArray) -> NDArray[np.float32]:
        cells = cv2.resize(values * weights, grid_size, interpolation=cv2.INTER_AREA)
        return np.asarray(cv2.blur(cells, (TILE_SIZE // TILE_STRIDE,) * 2, borderType=cv2.BORDER_CONSTANT), np.float32)

    differences = (
        padded[box.translate(dx, dy).slices] - first[box.slices]
        for dx, dy in itertools.product(range(2 * max_shift + 1), repeat=2)
    )
    errors = np.min([average_tiles(np.einsum("yxc,yxc->yx", each, each)) for each in differences], 0)
    return errors, average_tiles(np.ones_like(weights))
