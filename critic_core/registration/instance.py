"""One instance of the product in a generated image, densely registered with one reference view."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

from ..imaging.affine import get_scale_factor, invert_transform, transform_points
from ..imaging.alpha import flatten_alpha
from ..imaging.geometry import Box, Size
from ..imaging.resampling import make_pixel_grid, remap_antialiased
from ..imaging.types import BinaryMask, ImageArray, Mask
from ..model_store import ModelStore
from ..models.print_classifier import predict_print_logits
from ..ocr.line_matching import LineMatch, match_lines
from ..ocr.reader import recognize_boxes
from ..ocr.recognition import TextLine
from ..ocr.text_detection import detect_small_text, detect_text_boxes, lift_shadows
from ..utils.progress import enter_stage, track_progress
from .features import PatchFeatures, extract_region_features
from .optical_flow import FlowField, PyramidLevel, fit_thin_plate, refine_flow
from .pose_estimation import Pose, Scene, find_poses
from .reference_model import FINE, ReferenceModel, add_small_text, get_reference_model

_FLOW_LEVELS = (PyramidLevel(4, 6, 4, 1.5), PyramidLevel(2, 10, 3, 1.5))
# The search radius in patches and the bending weight of each round of patch matching.
_MATCHING_ROUNDS = ((6.0, 3.0), (3.0, 0.7), (1.5, 0.5))
# Small text is searched for if both images have this many pixels for each pixel of the frame.
_MIN_SMALL_TEXT_SCALE = 1.5
_MIN_YAW = np.radians(12)


@dataclass(frozen=True, eq=False)
class RegisteredInstance:
    """Coordinates are in the reference's frame. The generated image is warped into that frame by `pose`."""

    models: ModelStore
    # The whole generated image, opaque.
    image: ImageArray
    view: int
    product: ReferenceModel
    pose: Pose
    # The generated image in the frame, its text lines, and for each patch the logit that it shows print.
    pixels: ImageArray
    lines: tuple[TextLine, ...]
    print_logits: Mask
    # From reference points to generated points.
    field: FlowField
    # For each reference patch, the feature similarity to its generated match. Low where it is occluded or changed.
    match_similarity: Mask
    # For each generated patch, the feature similarity to the nearest patch of the product. Low off the product.
    product_similarity: Mask
    line_matches: dict[TextLine, LineMatch]

    def to_image(self, points: NDArray) -> NDArray[np.float32]:
        return transform_points(self.pose.frame_to_image, points)

    def to_frame(self, image_points: NDArray) -> NDArray[np.float32]:
        return transform_points(invert_transform(self.pose.frame_to_image), image_points)

    def sample_image(self, points: NDArray) -> ImageArray:
        """Sample the full-resolution generated image at a grid of frame `points`."""
        return remap_antialiased(self.image, self.to_image(points))

    @cached_property
    def relative_similarity(self) -> Mask:
        """`product_similarity` as a fraction of its median over the product."""
        is_product = self.product.get_patch_weights(FINE) >= min(0.9, self.product.get_patch_weights(FINE).max())
        return self.product_similarity / max(float(np.median(self.product_similarity.ravel()[is_product])), 0.3)

    def match_lines(self, lines: Sequence[TextLine]) -> dict[TextLine, LineMatch]:
        """Match the reference's lines with the generated `lines`, by the dense field and by the yaw."""
        yaw_warps = [partial(self.product.cylinder.rotate_points, self.yaw)] if self.has_yaw else []
        return match_lines(self.product.lines, lines, self.field.forward, *yaw_warps)

    @cached_property
    def matched_letters(self) -> tuple[NDArray, NDArray]:
        """The reference points and the generated points of the letters of reliable line matches."""
        matches = [match for match in self.line_matches.values() if match.is_reliable]
        empty = np.zeros((0, 2), np.float32)
        return (
            np.concatenate([empty, *(match.reference.letter_points[match.reference_indices] for match in matches)]),
            np.concatenate([empty, *(match.generated.letter_points[match.generated_indices] for match in matches)]),
        )

    @cached_property
    def yaw(self) -> float:
        """The rotation of the print about the product's vertical axis, in radians."""
        reference_azimuths, generated_azimuths = map(self.product.cylinder.get_azimuth, self.matched_letters)
        return float(np.median(generated_azimuths - reference_azimuths)) if len(reference_azimuths) else 0.0

    @property
    def has_yaw(self) -> bool:
        return bool(abs(self.yaw) > _MIN_YAW)

    def warp_cylindrical(self, points: NDArray) -> NDArray[np.float32]:
        """Map reference `points` by `yaw`. The dense field follows the silhouette instead, which yaw leaves fixed."""
        sources, targets = self.matched_letters
        weights = 1 / (np.square(sources - points.reshape(-1, 2).mean(0)).sum(1) + 30**2) ** 2
        residual = np.average(targets - self.product.cylinder.rotate_points(self.yaw, sources), 0, weights)
        return self.product.cylinder.rotate_points(self.yaw, points) + residual.astype(np.float32)

    def get_oblique_mask(self, points: NDArray, max_reference_angle: float, max_generated_angle: float) -> BinaryMask:
        """Return which reference `points` either image shows beyond its limit, in degrees. None without yaw."""
        if not self.has_yaw:
            return np.zeros(points.shape[:-1], bool)
        azimuths = np.degrees(self.product.cylinder.get_azimuth(points))
        return (np.abs(azimuths) > max_reference_angle) | (
            np.abs(azimuths + np.degrees(self.yaw)) > max_generated_angle
        )

    @cached_property
    def box(self) -> Box:
        """The product's bounding box in the generated image."""
        points = np.argwhere(self.product.mask[::8, ::8] >= self.product.mask.max() / 2)[:, ::-1] * 8.0
        return Box.from_points(self.to_image(self.field.forward(points))).intersect(Box.from_image(self.image))


def register_instances(
    models: ModelStore, image: ImageArray, references: Sequence[ImageArray]
) -> list[RegisteredInstance]:
    """Register every instance of the product with every reference view that resembles it."""
    with enter_stage("reading the reference", 0, 0.4):
        products = [get_reference_model(models, view) for view in track_progress(references)]
    with enter_stage("finding the product", 0.4, 0.7):
        scene = Scene(models, flatten_alpha(image))
        poses = [(view, pose) for view, product in enumerate(products) for pose in find_poses(scene, product)]
    with enter_stage("registering the product", 0.7, 1):
        return [register_instance(scene, view, products[view], pose) for view, pose in track_progress(poses)]


def register_instance(scene: Scene, view: int, product: ReferenceModel, pose: Pose) -> RegisteredInstance:
    """Register coarse to fine: by patch features, then by matching text lines, then by local contrast."""
    models = scene.models

    def sample_image(points: NDArray) -> ImageArray:
        return remap_antialiased(scene.image, transform_points(pose.frame_to_image, points))

    pixels = sample_image(make_pixel_grid(product.frame))
    lines = recognize_boxes(models, detect_text_boxes(models, lift_shadows(product.mask, pixels)), sample_image)
    if min(map(get_scale_factor, (pose.frame_to_image, product.frame_to_reference))) > _MIN_SMALL_TEXT_SCALE:
        product = add_small_text(models, product)
        lines += recognize_boxes(models, detect_small_text(models, product.frame, lines, sample_image), sample_image)
    features = extract_region_features(models, pixels, product.frame, FINE)
    similarity = product.features[FINE].vectors @ features.vectors.T
    field, line_matches = _match_patches(product, features, similarity, lines)
    field = refine_flow(product.pixels, pixels, field, _FLOW_LEVELS)

    grid_shape = features.grid.shape[:2]
    matched_centers = field.forward(features.get_centers(product.frame.size).reshape(*grid_shape, 2))
    instance = RegisteredInstance(
        models=models,
        image=scene.image,
        view=view,
        product=product,
        pose=pose,
        pixels=pixels,
        lines=tuple(lines),
        print_logits=predict_print_logits(models, features.grid),
        field=field,
        match_similarity=(product.features[FINE].grid * product.sample_map(features.grid, matched_centers)).sum(-1),
        product_similarity=similarity[product.get_patch_weights(FINE) > 0.5].max(0, initial=0).reshape(grid_shape),
        line_matches=line_matches,
    )
    return replace(instance, line_matches=instance.match_lines(lines)) if instance.has_yaw else instance


def _match_patches(
    product: ReferenceModel, features: PatchFeatures, similarity: NDArray, lines: Sequence[TextLine]
) -> tuple[FlowField, dict[TextLine, LineMatch]]:
    """Alternate between fitting a field to patch and letter matches, and matching text lines under that field."""
    patch_size = product.frame.size.xy / Size.from_image(features.grid).xy
    centers = make_pixel_grid(Box.from_image(features.grid))
    offsets, line_matches = np.zeros_like(centers), {}
    for search_radius, bending_weight in _MATCHING_ROUNDS:
        target, weights = _find_best_matches(similarity, centers, offsets, search_radius)
        weights *= product.get_patch_weights(FINE).reshape(weights.shape)
        for match in line_matches.values():
            if match.is_reliable:
                is_near = match.is_near(centers * patch_size, float(patch_size.max()) * 0.7)
                target[is_near] = (match.map_points(centers * patch_size) / patch_size - centers)[is_near]
                weights[is_near] = 6
        precisions = weights[..., None, None] * np.eye(2)
        offsets = fit_thin_plate(target, precisions, offsets, search_radius / 2.5, bending_weight)
        line_matches = match_lines(product.lines, lines, FlowField(product.frame.size, offsets * patch_size).forward)
    return FlowField(product.frame.size, offsets * patch_size), line_matches


def _find_best_matches(
    similarity: NDArray, centers: NDArray, offsets: NDArray, search_radius: float
) -> tuple[NDArray, NDArray]:
    """Return each patch's sub-patch offset to its dual-softmax match near `offsets`, and that match's weight."""
    points, expected_points = centers.reshape(-1, 2), (centers + offsets).reshape(-1, 2)
    scores = (similarity - 0.06 * _compute_squared_distances(expected_points, points) / search_radius**2) * 30
    # The floor avoids denormal numbers, which are slow.
    forward, backward = (np.exp(np.maximum(scores - scores.max(axis, keepdims=True), -25)) for axis in (1, 0))
    probabilities = forward / forward.sum(1, keepdims=True) * np.sqrt(backward / backward.sum(0))
    best_indices = probabilities.argmax(1)
    local = probabilities * (_compute_squared_distances(points[best_indices], points) < 2.5) + 1e-12
    weights = local.sum(1) * similarity[np.arange(len(points)), best_indices].clip(0) ** 2
    target = local @ points / local.sum(1, keepdims=True) - points
    return target.reshape(centers.shape), weights.reshape(centers.shape[:2]) * 3


def _compute_squared_distances(first: NDArray, second: NDArray) -> NDArray:
    return np.square(first[:, None, 0] - second[:, 0]) + np.square(first[:, None, 1] - second[:, 1])
