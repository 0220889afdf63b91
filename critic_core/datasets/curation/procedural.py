"""Scene generation and degradation without generative models."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from ...imaging.alpha import flatten_alpha
from ...imaging.conversion import to_gray
from ...imaging.distortion import apply_elastic_transform
from ...imaging.filters import apply_gaussian_blur, compute_gradient_magnitude
from ...imaging.geometry import Box, Size
from ...imaging.morphology import erode_mask, get_bounding_box, label_components
from ...imaging.resampling import make_pixel_grid, resize_image
from ...imaging.types import ImageArray, Mask
from ..synthetic import artwork, rendering
from ..synthetic.pairs import make_pair

_MAX_SEGMENTATION_SIDE = 1500


@dataclass(frozen=True, eq=False)
class Scene:
    reference: ImageArray
    # The scene with a correct product.
    target: ImageArray
    # Known only for a procedural scene.
    subject: Mask | None = None
    # The same scene with a defect in every element. Known only for a synthetic product.
    defective: ImageArray | None = None


def create_synthetic_scene(rng: Generator, size: Size) -> Scene:
    pair = make_pair(int(rng.integers(2**31)), 6, size, height=rng.uniform(0.6, 0.9))
    return Scene(pair.reference, pair.truth, pair.subject, pair.generated)


def create_staged_scene(reference: ImageArray, rng: Generator, size: Size) -> Scene:
    """Cut the product out of `reference`, and render it warped, rotated and relit on a random background."""
    cutout = _extract_cutout(reference, artwork.SIZE)
    padding_x, padding_y = np.subtract(artwork.SIZE, Size.from_image(cutout))
    margins = [(padding // 2, padding - padding // 2) for padding in (padding_y, padding_x)]
    # Edge replication keeps resampling from adding a dark fringe.
    canvas = np.dstack([np.pad(cutout[..., :3], [*margins, (0, 0)], "edge"), np.pad(cutout[..., 3], margins)])
    height = min(size) * rng.uniform(0.6, 0.9) * artwork.SIZE.height / max(Size.from_image(cutout))
    x, y = np.array(size) * rng.uniform(0.45, 0.55, 2)
    projection = rendering.sample_projection(rng, size, (x, y), height, rng.uniform(0.3, 0.7), 1)
    return Scene(flatten_alpha(reference), *projection.render_artwork(rendering.draw_background(rng, size), canvas))


def distort_region(image: ImageArray, box: Box, rng: Generator) -> ImageArray:
    """Apply an elastic transform at the scale of small text inside `box`. It fades to zero at the box's border."""
    amplitude = max(box.area**0.5 * rng.uniform(0.008, 0.02), 1.5)
    points = make_pixel_grid(box)
    border_distance = np.minimum(points - box[:2], box[2:] - points).min(-1, keepdims=True)
    result = image.copy()
    result[box.slices] = apply_elastic_transform(
        image, box, rng, 1.5 * amplitude, np.minimum(amplitude, border_distance / 3)
    )
    return result


def measure_sharpness(image: ImageArray) -> float:
    """Return the ratio of the peak gradient before and after a blur of sigma 2. It is near 1 for a blurry image."""
    gray = to_gray(image)
    original_peak, blurred_peak = (
        np.percentile(compute_gradient_magnitude(values), 99.9) for values in (gray, apply_gaussian_blur(gray, 2))
    )
    return float(original_peak / max(blurred_peak, 1e-3))


def _extract_cutout(reference: ImageArray, max_size: Size) -> ImageArray:
    """Return the product as RGBA, scaled to fit `max_size`. A large photo is subsampled for segmentation."""
    stride = max(max(Size.from_image(reference)) // _MAX_SEGMENTATION_SIDE, 1)
    alpha = _segment_foreground(reference[::stride, ::stride])
    box = get_bounding_box(alpha > 0.5)
    box = box if box.area else Box.from_image(alpha)
    colors = flatten_alpha(reference)[Box(*(edge * stride for edge in box)).slices]
    size = Size.from_image(colors).fit_within(max_size)
    return np.dstack([resize_image(colors, size), resize_image(alpha[box.slices], size)])


def _segment_foreground(reference: ImageArray) -> Mask:
    """Return the alpha channel, or the complement of a uniform background. Without either, all is foreground."""
    if reference.shape[2] == 4 and reference[..., 3].min() < 0.5:
        return reference[..., 3]
    colors = reference[..., :3]
    labels, _ = label_components(np.abs(colors - np.median(_get_border(colors), 0)).max(-1) < 0.04)
    border_labels = _get_border(labels)
    is_background = np.isin(labels, border_labels[border_labels > 0]) & ((border_labels > 0).mean() > 0.6)
    return erode_mask(~is_background, 3).astype(np.float32)


def _get_border[Scalar: np.generic](values: NDArray[Scalar]) -> NDArray[Scalar]:
    return np.concatenate([values[0], values[-1], values[:, 0], values[:, -1]])
