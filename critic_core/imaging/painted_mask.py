"""Separates transparency from painted strokes. ComfyUI stores both in a file's alpha channel."""

from __future__ import annotations

import numpy as np
from scipy import ndimage

from .filters import reduce_channel_max
from .geometry import Box
from .morphology import dilate_mask, erode_mask, find_components
from .opencv import cv2
from .types import BinaryMask, ImageArray, Mask

MIN_MASK_VALUE = 0.1
# Smaller components are matting noise. In pixels.
MIN_STROKE_AREA = 36
MIN_STROKE_WIDTH = 9
# Color differences, in [0, 1] for the channel that differs most.
MAX_FLAT_DEVIATION = 3 / 255
MIN_EDGE_STEP = 0.08
# The range of distances inside a component's border at which the step across it is measured, in pixels.
EDGE_DISTANCES = (2, 4)
MAX_SAMPLES_PER_SIDE = 512


def surrounds_subject(mask: Mask) -> bool:
    """Return whether `mask` covers at least three corners but not the whole image, as a cut-out's background does."""
    return bool((mask[[0, 0, -1, -1], [0, -1, 0, -1]] > 0.5).sum() >= 3 and mask.min() < MIN_MASK_VALUE)


def split_inverted_alpha(image: ImageArray, inverted_alpha: Mask) -> tuple[Mask, Mask]:
    """Return (transparency, painted mask), whose sum is `inverted_alpha`.

    Components that surround the subject are transparency. Elsewhere the colors under the mask decide: the image
    continues under a painted stroke, while a hole has the background's fill or ends at an edge of the subject.
    """
    colors = image[..., :3]
    is_masked = inverted_alpha >= MIN_MASK_VALUE
    is_background = np.zeros_like(is_masked)
    enclosed_components = []
    for box, component in find_components(is_masked):
        if _is_background(box, component, Box.from_image(image)):
            is_background[box.slices] |= component
        elif component.sum() >= MIN_STROKE_AREA:
            enclosed_components.append((box, component))

    has_background = bool(is_background.any())
    grid = (slice(None, None, max(colors.shape[:2]) // MAX_SAMPLES_PER_SIDE + 1),) * 2
    fill = _get_flat_color(colors[grid][is_background[grid] & (inverted_alpha[grid] > 0.99)])
    if fill is not None:
        enclosed_components += _find_crossing_strokes(colors, is_background, is_masked, fill)

    is_painted = np.zeros_like(is_masked)
    for box, component in enclosed_components:
        hidden_color = _get_flat_color(colors[box.slices][component])
        if has_background:
            has_fill = fill is not None and hidden_color is not None and _is_same_color(hidden_color, fill)
            is_hole = has_fill or _measure_edge_step(colors, is_masked, box, component) > MIN_EDGE_STEP
        else:
            is_erased = hidden_color is not None and any(_is_same_color(hidden_color, value) for value in (0, 1))
            is_hole = is_erased and _measure_edge_step(colors, is_masked, box, component) > MIN_EDGE_STEP
        if not is_hole:
            is_painted[box.slices] |= component
    if not is_painted.any():
        return inverted_alpha, np.zeros(inverted_alpha.shape, np.float32)
    # A soft brush continues below MIN_MASK_VALUE, and so does the subject's antialiased outline.
    is_fringe = (inverted_alpha > 0) & ~is_masked & ~dilate_mask(is_masked & ~is_painted, MIN_STROKE_WIDTH)
    for box, component in find_components(is_painted | is_fringe):
        if is_painted[box.slices][component].any():
            is_painted[box.slices] |= component
    painted_mask = inverted_alpha * is_painted
    return inverted_alpha - painted_mask, painted_mask


def _is_background(box: Box, component: BinaryMask, bounds: Box) -> bool:
    """Return whether the component contains a corner of the image, or covers half of one of its sides."""
    sides = [
        (box.y0 == 0, component[0], box.x0, bounds.width),
        (box.y1 == bounds.height, component[-1], box.x0, bounds.width),
        (box.x0 == 0, component[:, 0], box.y0, bounds.height),
        (box.x1 == bounds.width, component[:, -1], box.y0, bounds.height),
    ]
    for is_on_border, pixels, start, length in sides:
        positions = np.flatnonzero(pixels) + start
        if is_on_border and (positions[0] == 0 or positions[-1] == length - 1 or len(positions) > length / 2):
            return True
    return False


def _get_flat_color(pixels: ImageArray) -> ImageArray | None:
    """Return the median of (N, 3) `pixels` if at least 80% of them have that color, and otherwise None."""
    if not len(pixels):
        return None
    sample = pixels[:: len(pixels) // 100_000 + 1]
    median = np.median(sample, axis=0)
    return median if (reduce_channel_max(np.abs(sample - median)) <= MAX_FLAT_DEVIATION).mean() >= 0.8 else None


def _is_same_color(color: ImageArray, other: ImageArray | float) -> bool:
    return bool(np.abs(color - other).max() <= MAX_FLAT_DEVIATION)


def _find_crossing_strokes(
    colors: ImageArray, is_background: BinaryMask, is_masked: BinaryMask, fill: ImageArray
) -> list[tuple[Box, BinaryMask]]:
    """Return the parts of the background that hide something other than `fill`: strokes across the subject's edge."""
    fill_range = np.add.outer([-MIN_EDGE_STEP, MIN_EDGE_STEP], fill)
    is_hiding = is_background & (cv2.inRange(colors, *fill_range) == 0)
    # The closing includes print that has the color of `fill`. The opening removes the antialiased outline.
    is_hiding = is_background & erode_mask(dilate_mask(is_hiding | ~is_masked, MIN_STROKE_WIDTH), MIN_STROKE_WIDTH)
    is_thick = dilate_mask(erode_mask(is_hiding, MIN_STROKE_WIDTH), MIN_STROKE_WIDTH)
    is_hiding &= dilate_mask(is_thick, MIN_STROKE_WIDTH)
    # Some editors extend the subject's colors under the transparency along its whole outline.
    outline = is_background & dilate_mask(~is_masked, 3)
    return find_components(is_hiding) if 0 < is_hiding[outline].sum() < outline.sum() / 2 else []


def _measure_edge_step(colors: ImageArray, is_masked: BinaryMask, box: Box, component: BinaryMask) -> float:
    """Return the median color difference between hidden pixels and their visible mirror images across the border."""
    window = box.pad(2 * EDGE_DISTANCES[1]).intersect(Box.from_image(colors))
    inside = np.zeros((window.height, window.width), bool)
    inside[box.relative_to(window).slices] = component
    distances, nearest_outside = np.empty(inside.shape), np.empty((2, *inside.shape), np.int32)
    ndimage.distance_transform_edt(inside, return_indices=True, distances=distances, indices=nearest_outside)
    rows, columns = np.nonzero((distances >= EDGE_DISTANCES[0]) & (distances <= EDGE_DISTANCES[1]))
    mirrored_rows = np.clip(2 * nearest_outside[0, rows, columns] - rows, 0, window.height - 1)
    mirrored_columns = np.clip(2 * nearest_outside[1, rows, columns] - columns, 0, window.width - 1)
    is_visible = ~is_masked[window.slices][mirrored_rows, mirrored_columns]
    if not is_visible.any():
        return np.inf
    pixels = colors[window.slices]
    steps = reduce_channel_max(np.abs(pixels[rows, columns] - pixels[mirrored_rows, mirrored_columns]))
    return float(np.median(steps[is_visible]))
