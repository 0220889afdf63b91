"""Accounts for each edge of a repaired region: it must come from the image or from the reference, and be complete."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..imaging.filters import apply_gaussian_blur
from ..imaging.geometry import Box
from ..imaging.morphology import compute_distance_transform, dilate_mask, label_components
from ..imaging.opencv import cv2
from ..imaging.resampling import make_pixel_grid
from ..imaging.types import BinaryMask, ImageArray
from .comparison import RegionComparison, RegisteredImage

# The weakest edge that counts, relative to the print's edges and as an absolute gradient.
MIN_RELATIVE_GRADIENT = 0.25
MIN_GRADIENT = 0.012
# Two edges match if the cosine of their color gradients, and the ratio of their magnitudes, exceed these.
MIN_MATCH_COSINE = 0.7
MIN_MATCH_RATIO = 0.35
REFERENCE_SEARCH_RADIUS = 2
DIRECTION_COUNT = 8
# A thick region can hold several lines, so lengths are never relative to more than this many pixels.
MAX_LINE_HEIGHT = 30
# The change of a long edge's gradient, relative to its magnitude, that interrupts it.
MAX_STRUCTURE_CHANGE = 0.6


@dataclass(frozen=True)
class EdgeErrors:
    """Each is the edge length in the worst window of one line height squared, in line heights."""

    # In neither the image nor the reference: specks, seams and fragments.
    spurious: float
    # Old glyphs that remain.
    remnant: float
    # The reference's print that was not drawn.
    missing: float
    # Rules, rims and other long edges that were interrupted.
    broken: float


class _Edges:
    """The color gradients of an image, and their ridges."""

    def __init__(self, image: ImageArray, sigma: float) -> None:
        blurred = apply_gaussian_blur(image, sigma)
        derivatives = [cv2.Sobel(blurred, cv2.CV_32F, *order, scale=1 / 8) for order in ((1, 0), (0, 1))]
        self.gradients = np.dstack(derivatives) / np.float32(3**0.5)
        self.magnitude = np.sqrt(np.einsum("yxc,yxc->yx", self.gradients, self.gradients))
        # Canny takes 16-bit derivatives, and uses the strongest channel of each pixel.
        dx, dy = ((each * 8192).astype(np.int16) for each in derivatives)
        self.ridge_mask = cv2.Canny(dx, dy, 20, 20, L2gradient=True) > 0

    def get_level(self, mask: BinaryMask) -> float:
        """Return the gradient magnitude of the strong edges within `mask`."""
        return float(np.percentile(self.magnitude[mask], 93)) if mask.any() else 0.0

    def find_matches(self, mask: BinaryMask, other: _Edges, radius: int, gain: float = 1) -> BinaryMask:
        """Return the pixels of `mask` whose gradient `other`, multiplied by `gain`, has within `radius` pixels."""
        rows, columns = np.nonzero(mask)
        dx, dy = (make_pixel_grid(Box(0, 0, 1, 1).pad(radius)) - 0.5).reshape(-1, 2).astype(int).T
        height, width = mask.shape
        window = (rows[:, None] + dy).clip(0, height - 1) * width + (columns[:, None] + dx).clip(0, width - 1)
        gradients = other.gradients.reshape(height * width, -1).take(window, 0)
        magnitude = self.magnitude[mask][:, None]
        projections = np.einsum("nkc,nc->nk", gradients, self.gradients[mask]) / (magnitude + 1e-9)
        is_match = (projections > MIN_MATCH_COSINE * other.magnitude.take(window)) & (
            gain * projections > MIN_MATCH_RATIO * magnitude
        )
        matches = np.zeros_like(mask)
        matches[rows, columns] = is_match.any(1)
        return matches


def measure_edge_errors(comparison: RegionComparison, after: RegisteredImage, changed_mask: BinaryMask) -> EdgeErrors:
    line_height = min(comparison.line_height, MAX_LINE_HEIGHT)
    sigma = max(0.8, 0.5 * comparison.frame.scale)
    old, new, reference = (_Edges(each, sigma) for each in (comparison.before.image, after.image, after.reference))
    finding_mask = comparison.finding_mask
    old_level, new_level, reference_level = (each.get_level(finding_mask) for each in (old, new, reference))
    gain = float(np.clip(new_level / max(reference_level, 1e-6), 0.25, 2.5))
    threshold = max(MIN_RELATIVE_GRADIENT * max(new_level, 0.5 * old_level), MIN_GRADIENT)
    new_edges = new.ridge_mask & (new.magnitude > threshold)
    # A faint edge of the reference can be its own highlight or texture.
    reference_edges = reference.ridge_mask & (gain * reference.magnitude > 1.6 * threshold)

    radius = max(1, round(comparison.frame.scale / 2))
    is_near_change = dilate_mask(changed_mask, 2 * round(3 * sigma) + 3)
    is_old = new.find_matches(new_edges & is_near_change, old, radius) | (new_edges & ~is_near_change)
    is_expected = new.find_matches(new_edges, reference, REFERENCE_SEARCH_RADIUS, gain)
    is_drawn = reference.find_matches(reference_edges, new, REFERENCE_SEARCH_RADIUS, 1 / gain)

    content_mask = after.content_mask & (comparison.finding_distance < line_height)
    content_edges = _select_edges(reference_edges, dilate_mask(content_mask, 5), 0.65)
    # A fragment of a neighbor in the reference is as wrong as a speck.
    fragments = _select_edges(reference_edges & ~content_edges, ~is_drawn, 0.3)
    is_fragment = compute_distance_transform(fragments) < np.minimum(compute_distance_transform(content_edges) - 1, 3)
    spurious = new_edges & ~is_old & (~is_expected | is_fragment)

    near_content = compute_distance_transform(content_edges & is_drawn) <= 0.1 * line_height
    is_inside = _select_edges(new_edges, dilate_mask(finding_mask, 3), 0.85)
    # The box of a tilted line includes neighbors, which the patch does not come near.
    is_inside &= content_mask | (compute_distance_transform(changed_mask) < 0.3 * line_height)
    remnant = new_edges & is_old & ~is_expected & (is_inside | near_content)
    missing = content_edges & ~is_drawn & (compute_distance_transform(~comparison.visible_mask) > 3)
    structure_edges = old.ridge_mask & (old.magnitude > max(threshold / 2, MIN_GRADIENT))
    broken = _find_long_edges(old, structure_edges, ~(finding_mask | changed_mask), line_height)
    changes = np.linalg.norm(new.gradients[broken] - old.gradients[broken], axis=1)
    broken[broken.copy()] = changes > MAX_STRUCTURE_CHANGE * old.magnitude[broken]

    window_size = round(line_height)
    return EdgeErrors(
        *(
            float(cv2.blur(mask.astype(np.float32), (window_size, window_size)).max()) * window_size
            for mask in (spurious, remnant, missing, broken)
        )
    )


def _select_edges(edges: BinaryMask, region_mask: BinaryMask, min_fraction: float) -> BinaryMask:
    """Return the contours of `edges` that have more than `min_fraction` of their length in `region_mask`."""
    labels, label_count = label_components(dilate_mask(edges, 2))
    lengths = np.bincount(labels[edges], minlength=label_count + 1).clip(1)
    return (
        edges & (np.bincount(labels[edges & region_mask], minlength=label_count + 1) / lengths > min_fraction)[labels]
    )


def _find_long_edges(edges: _Edges, mask: BinaryMask, context_mask: BinaryMask, line_height: float) -> BinaryMask:
    """Return the nearly straight edges of `mask` that are longer than a glyph and continue into `context_mask`."""
    channels = edges.gradients[mask].reshape(-1, 2, 3).sum(2)
    angles = np.arctan2(channels[:, 1], channels[:, 0])
    rows, columns = np.nonzero(mask)
    long_edges = np.zeros_like(mask)
    for angle in np.linspace(0, 2 * np.pi, DIRECTION_COUNT, endpoint=False):
        is_aligned = np.cos(angles - angle) > np.cos(1.3 * np.pi / DIRECTION_COUNT)
        points = rows[is_aligned], columns[is_aligned]
        aligned = np.zeros(mask.shape, np.uint8)
        aligned[points] = 1
        label_count, labels, statistics, _ = cv2.connectedComponentsWithStats(aligned, connectivity=8)
        _, _, widths, heights, areas = statistics.T
        context_areas = np.bincount(labels[points], context_mask[points], label_count)
        is_long = (np.hypot(widths, heights) > 1.2 * line_height) & (context_areas > 0.1 * areas)
        long_edges[points] |= is_long[labels[points]]
    return long_edges
