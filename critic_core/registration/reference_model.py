"""Everything that is computed once for a reference view: its frame, features, text lines and elements."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import cachetools
import numpy as np
from numpy.typing import NDArray

from ..imaging.affine import Affine, compose_transforms, get_box_transform, invert_transform, transform_points
from ..imaging.alpha import flatten_alpha
from ..imaging.curved_box import CurvedBox
from ..imaging.geometry import Box, Size
from ..imaging.morphology import get_bounding_box
from ..imaging.resampling import make_pixel_grid, remap_antialiased, remap_image, resize_image
from ..imaging.types import ImageArray, Mask
from ..model_store import ModelStore
from ..models.print_classifier import predict_print_logits
from ..ocr.reader import recognize_boxes
from ..ocr.recognition import TextLine
from ..ocr.text_detection import detect_small_text, detect_text_boxes, lift_shadows
from .cylinder import Cylinder
from .elements import ReferenceElement, find_elements
from .features import PatchFeatures, extract_region_features
from .foreground import segment_foreground
from .keypoints import Keypoints, detect_keypoints

# Both images are compared in a frame of this many pixels around the product, upright as in the reference.
FRAME_PIXELS = 800 * 800
# Patch counts over the frame: for a product that is tiny in the scene, for the pose search, and for dense matching.
TINY, COARSE, FINE = 49, 300, 720
_FRAME_MARGIN = 0.1
_KEYPOINT_PIXELS = 480 * 480
_CACHE_SIZE = 6


@dataclass(frozen=True, eq=False)
class ReferenceModel:
    """All coordinates are in the frame."""

    # The whole view, opaque, at full resolution.
    reference: ImageArray
    frame: Box
    frame_to_reference: Affine
    # The product's mask, accurate to one or two patches, and the frame's pixels.
    mask: Mask
    pixels: ImageArray
    # By patch count.
    features: dict[int, PatchFeatures]
    keypoints: Keypoints
    # For each FINE patch, the logit that it shows print.
    print_logits: Mask
    lines: tuple[TextLine, ...] = ()
    elements: tuple[ReferenceElement, ...] = ()
    cache_key: str = ""

    @cached_property
    def cylinder(self) -> Cylinder:
        return Cylinder.from_mask(self.mask)

    @cached_property
    def extent(self) -> float:
        """The side of a square with the product's area."""
        return float(self.mask.sum()) ** 0.5

    def to_reference(self, points: NDArray) -> NDArray[np.float32]:
        return transform_points(self.frame_to_reference, points)

    def sample_image(self, points: NDArray) -> ImageArray:
        """Sample the full-resolution view at a grid of frame `points`."""
        return remap_antialiased(self.reference, self.to_reference(points))

    def sample_map(self, values: NDArray, points: NDArray) -> NDArray[np.float32]:
        """Interpolate `values`, which cover the frame at any resolution, at (..., 2) frame `points`."""
        grid = points if points.ndim == 3 else points.reshape(1, -1, 2)
        samples = remap_image(values, grid * (Size.from_image(values).xy / self.frame.size.xy))
        return samples.reshape(points.shape[:-1] + values.shape[2:])

    def contains_points(self, points: NDArray) -> bool:
        return bool(self.sample_map(self.mask, points).mean() > 0.75)

    def get_patch_weights(self, patch_count: int) -> Mask:
        """Return the fraction of each patch that the product covers."""
        return self._patch_weights[patch_count]

    @cached_property
    def _patch_weights(self) -> dict[int, Mask]:
        return {count: resize_image(self.mask, Size.from_image(f.grid)).ravel() for count, f in self.features.items()}


def get_reference_model(models: ModelStore, view: ImageArray) -> ReferenceModel:
    reference = flatten_alpha(view)
    key = hashlib.sha256(np.ascontiguousarray(view).data).hexdigest() + str(view.shape)
    return _get_cached_model(models, key, reference, lambda: _build_reference_model(models, view, reference))


def add_small_text(models: ModelStore, product: ReferenceModel) -> ReferenceModel:
    """Return `product` with the lines that are legible only at twice the frame's resolution."""

    def build_model() -> ReferenceModel:
        curved_boxes = detect_small_text(models, product.frame, product.lines, product.sample_image)
        return _add_lines(models, product, curved_boxes)

    return _get_cached_model(models, f"{product.cache_key} small text", product.reference, build_model)


def _get_cached_model(
    models: ModelStore, key: str, reference: ImageArray, build_model: Callable[[], ReferenceModel]
) -> ReferenceModel:
    """A batch checks many images against one reference. The cache omits the full-resolution view, which is large."""
    cache = models.get(_create_cache)
    if key not in cache:
        cache[key] = replace(build_model(), reference=reference[:0].copy(), cache_key=key)
    return replace(cache[key], reference=reference)


def _create_cache(models: ModelStore) -> cachetools.LRUCache[str, ReferenceModel]:
    return cachetools.LRUCache(_CACHE_SIZE)


def _build_reference_model(models: ModelStore, view: ImageArray, reference: ImageArray) -> ReferenceModel:
    foreground = segment_foreground(models, view, reference)
    foreground_to_reference = get_box_transform(Box.from_image(foreground), Box.from_image(view))
    product_box = Box.from_points(transform_points(foreground_to_reference, get_bounding_box(foreground).corners))
    framed_box = product_box.pad(round(_FRAME_MARGIN * product_box.area**0.5))
    scale = (FRAME_PIXELS / framed_box.area) ** 0.5
    frame = Box(0, 0, *(max(64, 32 * round(side * scale / 32)) for side in framed_box.size))
    to_reference, grid = get_box_transform(frame, framed_box), make_pixel_grid(frame)
    to_foreground = compose_transforms(to_reference, invert_transform(foreground_to_reference))
    mask = remap_image(np.pad(foreground.astype(np.float32), 1), transform_points(to_foreground, grid) + 1)
    pixels = remap_antialiased(reference, transform_points(to_reference, grid))
    features = {count: extract_region_features(models, pixels, frame, count) for count in (TINY, COARSE, FINE)}
    keypoints = detect_keypoints(pixels, _KEYPOINT_PIXELS)
    keypoints = keypoints.select(remap_image(mask, keypoints.points[None])[0] > 0.5)
    print_logits = predict_print_logits(models, features[FINE].grid)
    product = ReferenceModel(reference, frame, to_reference, mask, pixels, features, keypoints, print_logits)
    return _add_lines(models, product, detect_text_boxes(models, lift_shadows(mask, pixels)))


def _add_lines(models: ModelStore, product: ReferenceModel, curved_boxes: Sequence[CurvedBox]) -> ReferenceModel:
    on_product = [curved_box for curved_box in curved_boxes if product.contains_points(np.array(curved_box.center))]
    lines = (*product.lines, *recognize_boxes(models, on_product, product.sample_image))
    elements = find_elements(product.pixels, product.mask, product.print_logits, lines, product.sample_image)
    return replace(product, lines=lines, elements=elements)
