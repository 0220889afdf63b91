"""Finds each instance of the product in an image, as an affine transform from the reference frame."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..imaging.affine import (
    Affine,
    compose_transforms,
    fit_affine,
    get_scale_factor,
    invert_transform,
    transform_points,
)
from ..imaging.geometry import Box
from ..imaging.morphology import compute_distance_transform, label_components
from ..imaging.resampling import get_in_bounds_mask, remap_image
from ..imaging.types import BinaryMask, ImageArray
from ..model_store import ModelStore
from .features import PatchFeatures, extract_region_features
from .keypoints import Keypoints, detect_keypoints, propose_keypoint_poses
from .reference_model import COARSE, TINY, ReferenceModel

MAX_INSTANCES = 48
# Mean feature similarity over the product. Below the first nothing is there; above the second a similar object is.
MIN_SIMILARITY, CONFIDENT_SIMILARITY = 0.36, 0.57
CONFIDENT_INLIERS = 20
# The fewer patches suffice if a known instance covers the given fraction of the image.
_SCENE_PATCH_COUNT, _REDUCED_PATCH_COUNT, _LARGE_INSTANCE_FRACTION = 900, 300, 0.06
# The keypoint resolution for a typical scene, and for one with many small instances.
_KEYPOINT_PIXELS, _CROWDED_KEYPOINT_PIXELS = 800 * 800, 1800 * 1800


@dataclass(frozen=True, eq=False)
class Pose:
    frame_to_image: Affine
    similarity: float
    # The keypoint matches that support it.
    inlier_count: int = 0

    @property
    def is_mirrored(self) -> bool:
        return bool(np.linalg.det(self.frame_to_image[:, :2]) < 0)

    @property
    def confidence(self) -> float:
        """`similarity`, raised by keypoint support, which patch features lack for orientation."""
        return self.similarity + 0.15 * min(self.inlier_count / CONFIDENT_INLIERS, 1)


class ScenePatches(NamedTuple):
    features: PatchFeatures
    centers: NDArray[np.float32]
    size: float


class Scene:
    """The features of a generated image, which all reference views share."""

    def __init__(self, models: ModelStore, image: ImageArray) -> None:
        self.models, self.image = models, image
        self.keypoints = detect_keypoints(image, _KEYPOINT_PIXELS)
        self._patches: dict[int, ScenePatches] = {}

    def get_patches(self, patch_count: int) -> ScenePatches:
        if patch_count not in self._patches:
            box = Box.from_image(self.image)
            features = extract_region_features(self.models, self.image, box, patch_count)
            centers = features.get_centers(box.size)
            self._patches[patch_count] = ScenePatches(features, centers, (box.area / len(centers)) ** 0.5)
        return self._patches[patch_count]

    @cached_property
    def dense_keypoints(self) -> Keypoints:
        return detect_keypoints(self.image, _CROWDED_KEYPOINT_PIXELS)


def find_poses(scene: Scene, product: ReferenceModel) -> list[Pose]:
    """Return the pose of each instance, by descending confidence. Reflections of an instance are omitted."""
    poses = _find_keypoint_poses(scene, product)
    confident = [p for p in poses if p.inlier_count >= CONFIDENT_INLIERS / 2 and p.similarity > CONFIDENT_SIMILARITY]
    min_side = (_LARGE_INSTANCE_FRACTION * Box.from_image(scene.image).area) ** 0.5
    is_large = any(get_scale_factor(pose.frame_to_image) * product.extent > min_side for pose in confident)
    patches = scene.get_patches(_REDUCED_PATCH_COUNT if is_large else _SCENE_PATCH_COUNT)
    reference_vectors = [product.features[n].vectors[product.get_patch_weights(n) > 0.7] for n in (TINY, COARSE)]
    similarity_map = (patches.features.vectors @ np.concatenate(reference_vectors).T).max(1, initial=0)
    is_free = np.ones(len(patches.centers), bool)
    for pose in confident:
        is_free &= ~_get_covered_patches(patches, product, pose)

    def get_peak(selection: BinaryMask) -> float:
        return float(np.sort(similarity_map * selection)[-4:].mean())

    while len(poses) < 2 * MAX_INSTANCES and get_peak(is_free) > 0.85 * get_peak(~is_free):
        pose = _refine_pose(scene, product, _propose_poses(patches, product, similarity_map * is_free, is_free))
        is_covered = _get_covered_patches(patches, product, pose)
        min_similarity = max([MIN_SIMILARITY, *(other.similarity - 0.1 for other in poses)])
        if pose.similarity < min_similarity or (is_covered & is_free).sum() <= is_covered.sum() / 2:
            break
        poses.append(pose if poses else _resolve_half_turn(scene, product, pose))
        is_free &= ~is_covered
    return _suppress_duplicates(product, poses)[:MAX_INSTANCES]


def _find_keypoint_poses(scene: Scene, product: ReferenceModel) -> list[Pose]:
    def get_distinct_poses(keypoints: Keypoints) -> list[Pose]:
        distinct: list[Pose] = []
        for matrix, inlier_count in propose_keypoint_poses(product.keypoints, keypoints, product.extent):
            pose = Pose(matrix, 0, inlier_count)
            if not any(_is_same_instance(product, pose, other) for other in distinct):
                distinct.append(pose)
        return distinct[:MAX_INSTANCES]

    proposals = get_distinct_poses(scene.keypoints)
    if len(proposals) > 2 and Box.from_image(scene.image).area > 2 * _KEYPOINT_PIXELS:
        proposals = get_distinct_poses(scene.dense_keypoints)
    poses = []
    for proposal in proposals:
        pose = replace(_refine_pose(scene, product, [proposal.frame_to_image]), inlier_count=proposal.inlier_count)
        # Patch features that move the pose far from its keypoints have matched something else.
        if not _is_same_instance(product, pose, proposal):
            continue
        if pose.confidence >= MIN_SIMILARITY + 0.05:
            poses.append(pose)
    return poses


def _suppress_duplicates(product: ReferenceModel, poses: Iterable[Pose]) -> list[Pose]:
    """Apply non-maximum suppression, and drop weak poses and mirrored ones beside an unmirrored instance."""
    kept: list[Pose] = []
    for pose in sorted(poses, key=lambda pose: -pose.confidence):
        is_weak = bool(kept) and pose.similarity < kept[0].similarity - (0.15 if pose.inlier_count else 0.1)
        is_weak |= bool(kept) and not pose.inlier_count and pose.similarity < CONFIDENT_SIMILARITY - 0.05
        if not is_weak and not any(_is_same_instance(product, pose, other) for other in kept):
            kept.append(pose)
    return [pose for pose in kept if not pose.is_mirrored] or kept


def _is_same_instance(product: ReferenceModel, first: Pose, second: Pose) -> bool:
    """Return whether the product's mask under either pose lies mostly inside its mask under the other."""
    points = product.features[COARSE].get_centers(product.frame.size)[product.get_patch_weights(COARSE) > 0.5]
    for source, target in ((first, second), (second, first)):
        matrix = compose_transforms(source.frame_to_image, invert_transform(target.frame_to_image))
        mapped = transform_points(matrix, points)
        is_inside = (remap_image(product.mask, mapped[None])[0] > 0.5) & get_in_bounds_mask(mapped, product.mask)
        if is_inside.sum() > 0.5 * len(points):
            return True
    return False


def _get_covered_patches(patches: ScenePatches, product: ReferenceModel, pose: Pose) -> BinaryMask:
    """Return which scene patches lie within one patch of the product under `pose`."""
    points = transform_points(invert_transform(pose.frame_to_image), patches.centers)
    mask_distance = remap_image(compute_distance_transform(product.mask[::8, ::8] >= 0.5) * 8, points[None] / 8)[0]
    frame_distance = np.linalg.norm(points - np.clip(points, 0, product.frame.size), axis=1)
    return (mask_distance + frame_distance) * get_scale_factor(pose.frame_to_image) < patches.size


def _propose_poses(
    patches: ScenePatches, product: ReferenceModel, similarity_map: NDArray, is_free: BinaryMask
) -> Iterator[Affine]:
    vectors, centers = patches.features.vectors[is_free], patches.centers[is_free]
    for patch_count in (COARSE, TINY):
        if (matrix := _estimate_affine_ransac(product, patch_count, vectors, centers, patches.size, 3)) is not None:
            yield matrix
    # A product of a few patches has too few matches for RANSAC, so the blob around the peak is proposed, upright.
    threshold = (similarity_map.max() + np.median(similarity_map)) / 2 + 0.2 * similarity_map.std()
    labels = label_components(similarity_map.reshape(patches.features.grid.shape[:2]) > threshold)[0].ravel()
    blob = patches.centers[labels == labels[similarity_map.argmax()]]
    scale = patches.size * max(len(blob), 4) ** 0.5 / product.extent
    yield np.column_stack([np.eye(2) * scale, blob.mean(0) - scale * np.array(product.frame.center)])


def _resolve_half_turn(scene: Scene, product: ReferenceModel, pose: Pose) -> Pose:
    """Return `pose` or its rotation by 180 degrees. RANSAC on patch features confuses them on a symmetric outline."""
    half_turn = np.column_stack([-np.eye(2), product.frame.size.xy])
    rotated, _ = _update_pose(scene, product, compose_transforms(half_turn, pose.frame_to_image))
    return rotated if rotated.similarity > pose.similarity + 0.02 else pose


def _refine_pose(scene: Scene, product: ReferenceModel, proposals: Iterable[Affine]) -> Pose:
    """Iterate `_update_pose` from the best proposal. Features match best at equal scale and orientation."""
    attempts = []
    for proposal in proposals:
        pose, displacement = _update_pose(scene, product, proposal)
        attempts.append((pose, displacement))
        if pose.similarity > CONFIDENT_SIMILARITY and displacement < 3:
            break
    pose, displacement = max(attempts, key=lambda attempt: attempt[0].similarity)
    for _ in range(3):
        if displacement < 1 or pose.similarity < 0.25:
            break
        # The shear estimated from a distant proposal is noise, which would accumulate.
        matrix = pose.frame_to_image if displacement < 2 else _remove_shear(pose.frame_to_image, product.frame.center)
        pose, displacement = _update_pose(scene, product, matrix)
    return pose


def _update_pose(scene: Scene, product: ReferenceModel, matrix: Affine) -> tuple[Pose, float]:
    """Match the image as warped by `matrix`. Return the corrected pose and its mean displacement in patches."""
    reference, weights = product.features[COARSE], product.get_patch_weights(COARSE)
    centers = reference.get_centers(product.frame.size)
    patch_size = (product.frame.area / len(centers)) ** 0.5
    generated = extract_region_features(scene.models, scene.image, product.frame, COARSE, matrix).vectors
    in_image = get_in_bounds_mask(transform_points(matrix, centers), scene.image)
    correction = _estimate_affine_ransac(product, COARSE, generated[in_image], centers[in_image], patch_size, 0.1)
    if correction is None:
        return Pose(matrix, 0), 0
    corrected = transform_points(correction, centers)
    is_near = (np.linalg.norm(corrected[:, None] - centers, axis=-1) < 1.6 * patch_size) & in_image
    visible_weights = weights * is_near.any(1)
    best_similarities = ((reference.vectors @ generated.T) * is_near).max(1)
    similarity = float(best_similarities @ visible_weights / max(visible_weights.sum(), 0.4 * weights.sum()))
    displacement = np.average(np.linalg.norm(corrected - centers, axis=1), weights=weights) / patch_size
    return Pose(compose_transforms(correction, matrix), similarity), float(displacement)


def _remove_shear(matrix: Affine, center: tuple[float, float]) -> Affine:
    """Return the nearest similarity transform that maps `center` to the same point."""
    left, _, right = np.linalg.svd(matrix[:, :2])
    linear = left @ right * get_scale_factor(matrix)
    return np.column_stack([linear, transform_points(matrix, np.array(center)) - linear @ center])


def _estimate_affine_ransac(
    product: ReferenceModel, patch_count: int, vectors: NDArray, points: NDArray, patch_size: float, rigidity: float
) -> Affine | None:
    """Estimate the transform from the frame to `points`, or return None if there are fewer than 4 matches.

    Runs 2-point similarity RANSAC on mutual nearest neighbors, then 5 IRLS iterations of an affine fit. `rigidity`
    weights the similarity transform in that fit.
    """
    reference = product.features[patch_count]
    similarity = reference.vectors @ vectors.T
    if not similarity.size:
        return None
    nearest = similarity.argmax(1)
    weights = product.get_patch_weights(patch_count) * similarity.max(1).clip(0) ** 2
    is_mutual = (similarity.argmax(0)[nearest] == np.arange(len(nearest))) & (weights > 0.03)
    if is_mutual.sum() < 4:
        return None
    sources, targets = reference.get_centers(product.frame.size)[is_mutual], points[nearest[is_mutual]]
    weights = weights[is_mutual]
    # As complex numbers, a similarity transform is w = ratio * z + offset.
    z, w = sources @ [1, 1j], targets @ [1, 1j]
    first, second = np.random.default_rng(0).integers(len(z), size=(2, 600))
    first, second = first[first != second], second[first != second]
    ratios = (w[first] - w[second]) / (z[first] - z[second])
    errors = np.abs(ratios[:, None] * (z - z[first, None]) + w[first, None] - w)
    tolerances = np.maximum(patch_size * 0.8, 0.08 * product.extent * np.abs(ratios))
    # A wider tolerance collects more votes by chance, and most products are about as upright as their reference.
    votes = np.exp(-((errors / tolerances[:, None]) ** 2) / 2) @ weights * (patch_size / tolerances) ** 0.25
    best = (votes * (1 + 0.15 * np.cos(np.angle(ratios)))).argmax()
    ratio, offset = ratios[best], w[first[best]] - ratios[best] * z[first[best]]
    matrix = rigid = np.array([[ratio.real, -ratio.imag, offset.real], [ratio.imag, ratio.real, offset.imag]], float)
    # Virtual correspondences at the frame's corners constrain the fit where the matches are few or collinear.
    all_sources = np.vstack([sources, product.frame.corners])
    all_targets = np.vstack([targets, transform_points(rigid, product.frame.corners)])
    for _ in range(5):
        squared_errors = np.square(transform_points(matrix, sources) - targets).sum(1)
        robust_weights = weights * np.exp(-squared_errors / (4 * tolerances[best] ** 2))
        matrix = fit_affine(all_sources, all_targets, np.append(robust_weights, [rigidity] * 4))
    largest, smallest = np.linalg.svd(matrix[:, :2], compute_uv=False)
    return matrix if np.linalg.det(matrix[:, :2]) > 0 and largest < 2.5 * smallest else rigid
