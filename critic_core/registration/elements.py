"""Lists what there is to check on a product: its text lines, isolated emblems and remaining artwork."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from ..imaging.curved_box import CurvedBox
from ..imaging.filters import apply_gaussian_blur, apply_max_filter, compute_gradient_magnitude, reduce_channel_max
from ..imaging.geometry import Box, Size
from ..imaging.morphology import dilate_mask, erode_mask, find_components, get_bounding_box
from ..imaging.opencv import cv2
from ..imaging.resampling import make_pixel_grid, remap_image
from ..imaging.strokes import compute_stroke_response, estimate_stroke_contrast, select_components
from ..imaging.types import BinaryMask, ImageArray, Mask
from ..ocr.recognition import TextLine
from ..ocr.text_detection import ImageSampler

# The range of an emblem's longer side, and the smallest side of other artwork, in frame pixels.
_MIN_EMBLEM_SIDE, MAX_EMBLEM_SIDE, _MIN_ARTWORK_SIDE = 14, 260, 30
# An isolated emblem is evidence of print in itself, so it needs a lower logit than other edges do.
_MIN_EMBLEM_PRINT_LOGIT, _MIN_ARTWORK_PRINT_LOGIT = -2.0, 0.5
_MIN_GRADIENT = 0.018


@dataclass(frozen=True, eq=False)
class ReferenceElement:
    # Tight around the strokes.
    curved_box: CurvedBox
    # The reading, if it is legible.
    line: TextLine | None
    # Whether the text detector found it.
    is_text: bool

    @property
    def area(self) -> float:
        return self.curved_box.length * self.curved_box.height


def is_legible(line: TextLine) -> bool:
    return line.confidence > 0.85 and len(line.letters) >= 2


def find_elements(
    pixels: ImageArray, mask: Mask, print_logits: Mask, lines: Sequence[TextLine], sample_image: ImageSampler
) -> tuple[ReferenceElement, ...]:
    """Return the elements in a frame. `sample_image` reads the frame at full resolution."""
    elements = [
        ReferenceElement(tighten_text_box(line.curved_box, sample_image), line, True)
        for line in lines
        if is_legible(line) and not _is_line_fragment(line, lines)
    ]
    logits = _upsample_logits(print_logits, Size.from_image(mask))
    illegible_boxes = [
        line.curved_box
        for line in lines
        if not is_legible(line)
        and (line.confidence > 0.5 or is_elongated(line.curved_box))
        and line.curved_box.height < MAX_EMBLEM_SIDE
        and np.percentile(remap_image(logits, line.curved_box.make_grid(4)), 75) > _MIN_EMBLEM_PRINT_LOGIT
    ]
    is_covered = rasterize_curved_boxes([line.curved_box for line in lines if is_legible(line)], Size.from_image(mask))
    graphics = list(find_graphics(pixels, mask, print_logits, is_covered, illegible_boxes))
    for curved_box in illegible_boxes:
        tight_box = tighten_text_box(curved_box, sample_image)
        if not any(
            tight_box.box.intersection_over_area(other.curved_box.box.pad(4)) > 0.5
            for other in elements + graphics
            if other.area < 4 * tight_box.box.area or not is_elongated(tight_box)
        ):
            elements.append(ReferenceElement(tight_box, None, True))
    return (*elements, *graphics)


def find_graphics(
    pixels: ImageArray, mask: Mask, print_logits: Mask, is_covered: BinaryMask, text_boxes: Sequence[CurvedBox] = ()
) -> Iterator[ReferenceElement]:
    """Yield the print in `mask` that is outside `is_covered`. An emblem inside one of `text_boxes` counts as text."""
    size = Size.from_image(mask)
    logits = _upsample_logits(print_logits, size)
    gradient = reduce_channel_max(compute_gradient_magnitude(apply_gaussian_blur(pixels, 0.8)))
    local_peak = apply_max_filter(gradient, 41)
    is_interior = erode_mask(mask > 0.5, 17)
    emblems = []
    for box, edges in _find_edge_clusters(gradient, local_peak, is_interior):
        points = make_pixel_grid(box)[edges]
        is_text = any(text_box.contains_points(points).mean() > 0.6 for text_box in text_boxes)
        is_print = is_text or np.percentile(logits[box.slices], 75) > _MIN_EMBLEM_PRINT_LOGIT
        if is_print and is_covered[box.slices][edges].mean() < 0.6:
            emblems.append(ReferenceElement(CurvedBox.from_box(box), None, is_text))
    is_covered = is_covered | rasterize_curved_boxes([*text_boxes, *(e.curved_box.pad(3) for e in emblems)], size)
    is_artwork = (gradient > np.maximum(_MIN_GRADIENT, 0.25 * local_peak)) & (logits > _MIN_EMBLEM_PRINT_LOGIT)
    artwork_boxes = list(_group_edges(is_artwork & is_interior & ~is_covered, logits > _MIN_ARTWORK_PRINT_LOGIT))
    for emblem in emblems:
        box = emblem.curved_box.box
        is_fragment = max(box.size) < _MIN_ARTWORK_SIDE and any(
            box.intersection_over_area(b) > 0.9 for b in artwork_boxes
        )
        if emblem.is_text or not is_fragment:
            yield emblem
    yield from (ReferenceElement(CurvedBox.from_box(box), None, False) for box in artwork_boxes)


def rasterize_curved_boxes(curved_boxes: Sequence[CurvedBox], size: Size) -> BinaryMask:
    mask = np.zeros(size[::-1], bool)
    for curved_box in curved_boxes:
        box = curved_box.box.intersect(Box(0, 0, *size))
        mask[box.slices] |= curved_box.contains_points(make_pixel_grid(box))
    return mask


def tighten_text_box(curved_box: CurvedBox, sample_image: ImageSampler) -> CurvedBox:
    """Return the box of a line's strokes. The text detector's margin varies, and may include part of the next line."""
    padded_box = curved_box.pad(curved_box.height / 6)
    local_grid = padded_box.make_local_pixel_grid(64)
    points = padded_box.to_image_coordinates(local_grid)
    along, across = np.moveaxis(np.abs(curved_box.to_local_coordinates(points)), -1, 0)
    region, core = ((along < 1) & (across < limit) for limit in (0.85, 0.7))
    response = compute_stroke_response(sample_image(points), region, 24)
    strokes = select_components(response > 0.4 * estimate_stroke_contrast(response, region), core, 0.6)
    strokes &= np.maximum(along, across) < 1.1
    for box, component in find_components(strokes):
        is_underline = box.width > 3 * component.sum(0).max() and across[box.slices][component].min() > 0.45
        strokes[box.slices] &= ~(component & is_underline)
    if strokes.any():
        half_pixel = (local_grid[1, 1] - local_grid[0, 0]) / 2
        tight_box = padded_box.crop(np.stack([local_grid[strokes] - half_pixel, local_grid[strokes] + half_pixel]))
        if (
            tight_box.height > 0.3 * curved_box.height
            and tight_box.length > curved_box.length - 1.3 * curved_box.height
        ):
            return tight_box
    return curved_box.pad(-0.16 * min(curved_box.height, curved_box.length))


def is_elongated(curved_box: CurvedBox) -> bool:
    return curved_box.length > 2.5 * curved_box.height


def _is_line_fragment(line: TextLine, lines: Sequence[TextLine]) -> bool:
    """Return whether a longer legible line contains `line`, as happens with detections at two resolutions."""
    return any(
        is_legible(other)
        and len(other.letters) > len(line.letters)
        and line.letters in other.letters
        and other.curved_box.contains_points(line.letter_points).mean() > 0.6
        for other in lines
    )


def _upsample_logits(print_logits: Mask, size: Size) -> Mask:
    return np.asarray(cv2.resize(print_logits, size, interpolation=cv2.INTER_CUBIC))


def _group_edges(edges: BinaryMask, is_certain_print: BinaryMask) -> Iterator[Box]:
    """Yield the bounding box of each group of nearby `edges` that is large enough and partly certain print."""
    for box, component in find_components(dilate_mask(edges, 13)):
        group = edges[box.slices] & component
        tight_box = get_bounding_box(group).translate(box.x0, box.y0)
        if (
            max(tight_box.size) >= _MIN_ARTWORK_SIDE
            and (group & is_certain_print[box.slices]).sum() > max(150, 0.25 * group.sum())
            and _is_two_dimensional(np.argwhere(group), 150)
        ):
            yield tight_box


def _find_edge_clusters(gradient: Mask, local_peak: Mask, is_interior: BinaryMask) -> list[tuple[Box, BinaryMask]]:
    """Return the box and the edge mask of each cluster of strong edges that a smooth surface surrounds."""
    is_claimed = np.zeros(gradient.shape, bool)
    clusters = []
    # The second pass uses stronger edges and a smaller gap, for small emblems that nearly touch a rim or a rule.
    for peak_fraction, gap, max_side in ((0.3, 7, MAX_EMBLEM_SIDE), (0.45, 3, MAX_EMBLEM_SIDE // 3)):
        is_strong = (gradient > np.maximum(_MIN_GRADIENT, peak_fraction * local_peak)) & ~is_claimed
        for outer_box, component in find_components(dilate_mask(is_strong, gap)):
            box = outer_box.pad(-(gap // 2))
            if not (_MIN_EMBLEM_SIDE <= max(box.size) <= max_side and min(box.size) > max(box.size) / 4):
                continue
            edges = component[box.relative_to(outer_box).slices] & is_strong[box.slices]
            is_candidate = edges.sum() > 2 and is_interior[box.slices][edges].all()
            if is_candidate and _is_isolated(gradient, box, edges) and _is_two_dimensional(np.argwhere(edges), 25):
                clusters.append((box, edges))
                is_claimed[outer_box.slices] |= np.asarray(ndimage.binary_fill_holes(component), bool)
    return [(box, edges) for box, edges in clusters if not any(_is_enclosed(box, *other) for other in clusters)]


def _is_isolated(gradient: Mask, box: Box, edges: BinaryMask) -> bool:
    """Return whether `edges` are much stronger than the gradient in a ring around `box`."""
    strength = np.percentile(gradient[box.slices][edges], 75)
    outer_box = box.pad(max(4, max(box.size) // 6)).intersect(Box.from_image(gradient))
    ring = np.ones(outer_box.size[::-1], bool)
    ring[box.pad(2).intersect(outer_box).relative_to(outer_box).slices] = False
    return bool(strength > 0.03 and ring.any() and np.percentile(gradient[outer_box.slices][ring], 65) < 0.2 * strength)


def _is_two_dimensional(points: NDArray, max_variance_ratio: float) -> bool:
    """Return False for a single stroke or highlight, which has too little shape to compare."""
    smaller, larger = np.linalg.eigvalsh(np.cov(points.T))
    return bool(smaller * max_variance_ratio > larger)


def _is_enclosed(box: Box, other_box: Box, other_edges: BinaryMask) -> bool:
    """Return whether the edges of the other cluster surround `box` in at least 10 of 12 directions."""
    if other_box.area <= box.area or box.intersection_over_area(other_box) < 0.9:
        return False
    angles = np.arctan2(*(make_pixel_grid(other_box)[other_edges] - box.center).T)
    return len(np.unique(np.floor(angles * 6 / np.pi))) >= 10
