"""Which pixels of an element, and of the product's surface, both images show."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from ..imaging.geometry import Box, Size
from ..imaging.morphology import find_components
from ..imaging.opencv import cv2
from ..imaging.resampling import get_in_bounds_mask, make_pixel_grid
from ..imaging.types import BinaryMask, Mask
from ..regions import Surface
from ..registration.aligned_pair import AlignedPair
from ..registration.instance import RegisteredInstance

# On a product with yaw, the viewing angles in degrees beyond which a graphic, or a legible line, is not compared.
_OBLIQUE_ANGLE, _GRAZING_ANGLE = 36, 55
# The similarity of a generated patch to the product, as a fraction of the instance's median. Below the first the patch
# shows something else. Above the second it shows the product, whatever the change detector predicts.
_FOREIGN_SIMILARITY, _PRODUCT_SIMILARITY = 0.55, 0.88
_MAX_SURFACE_SIDE = 768


def get_out_of_view_mask(pair: AlignedPair) -> BinaryMask:
    """Return the crop pixels that lie outside either image, or on a surface that faces away."""
    instance, line = pair.instance, pair.element.line
    reference_angle = _GRAZING_ANGLE if line else _OBLIQUE_ANGLE
    generated_angle = _GRAZING_ANGLE if line in instance.line_matches else _OBLIQUE_ANGLE
    is_out_of_view = instance.get_oblique_mask(pair.reference_grid, reference_angle, generated_angle)
    is_out_of_view |= ~get_in_bounds_mask(instance.to_image(pair.generated_grid), instance.image)
    return is_out_of_view | ~get_in_bounds_mask(pair.reference_points, instance.product.reference)


def get_occlusion_mask(pair: AlignedPair, occlusion_probability: Mask) -> BinaryMask:
    """Return the occluded crop pixels, by the change detector and the patch features together.

    The change detector alone can mistake a missing or garbled element for an occluded one.
    """
    similarity = pair.instance.product.sample_map(pair.instance.relative_similarity, pair.generated_grid)
    is_occluded = np.zeros(similarity.shape, bool)
    for box, component in find_components(occlusion_probability > 0.5):
        # An occluder enters from outside the crop, and one that covers most of the element is unlike the product.
        touches_border = box.intersect(Box.from_image(similarity).pad(-2)) != box
        is_large = component[pair.inner_box.intersect(box).relative_to(box).slices].sum() > 0.5 * pair.inner_box.area
        is_product = is_large and similarity[box.slices][component].mean() > _PRODUCT_SIMILARITY
        is_occluded[box.slices] |= component & (touches_border and not is_product)
    return is_occluded | (similarity < _FOREIGN_SIMILARITY)


def create_surface(instance: RegisteredInstance, occlusions: Sequence[tuple[AlignedPair, BinaryMask]]) -> Surface:
    """Return the reference's product mask, warped into the generated image, without what covers the product."""
    box = instance.box.pad(max(instance.box.size) // 20 + 1)
    size = box.size.scale(min(1, _MAX_SURFACE_SIDE / max(box.size)))
    coarse_size = size.scale(1 / 6)
    points = instance.to_frame(make_pixel_grid(Box(0, 0, *coarse_size)) * box.size.xy / coarse_size.xy + box[:2])
    reference_points = instance.field.backward(points)
    on_product = instance.product.sample_map(instance.product.mask, reference_points) > 0.5
    on_product &= get_in_bounds_mask(reference_points, instance.product.mask)
    similarity = instance.product.sample_map(instance.relative_similarity, points) * on_product
    similarity = np.asarray(cv2.resize(similarity, size))
    mask = similarity > _FOREIGN_SIMILARITY
    for pair, is_occluded in occlusions:
        # An element can lie outside the dense field's estimate of the product.
        mask |= _project_mask(pair, ~is_occluded, box, size)
    for pair, is_occluded in occlusions:
        mask &= ~_project_mask(pair, is_occluded, box, size)
    # A hole that resembles the product is garbled print that was taken for an occluder.
    for hole_box, hole in find_components(ndimage.binary_fill_holes(mask) & ~mask):
        mask[hole_box.slices] |= hole & (similarity[hole_box.slices][hole].mean() > _PRODUCT_SIMILARITY)
    return Surface(box, mask.astype(np.float32))


def _project_mask(pair: AlignedPair, crop_mask: BinaryMask, box: Box, size: Size) -> BinaryMask:
    """Rasterize `crop_mask` on a canvas of `size` that covers `box` of the generated image."""
    canvas, near = np.zeros(size[::-1], np.uint8), pair.rasterize_inner_box(10)
    contours, _ = cv2.findContours((crop_mask & near).astype(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)
    points = [pair.instance.to_image(pair.generated_grid[c[:, 0, 1], c[:, 0, 0]]) for c in contours]
    if points:
        cv2.fillPoly(canvas, [((p - box[:2]) * size.xy / box.size.xy).astype(np.int32) for p in points], (1,))
    return canvas.astype(bool)
