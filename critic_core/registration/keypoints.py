"""SIFT keypoints, which propose poses at any rotation, mirrored, and for many copies of the product at once."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..imaging.affine import Affine, compose_transforms, fit_affine, get_scale_factor, transform_points
from ..imaging.conversion import to_gray
from ..imaging.geometry import Box, Size
from ..imaging.opencv import cv2
from ..imaging.resampling import make_pixel_grid, remap_antialiased
from ..imaging.types import ImageArray

MIN_INLIERS = 8
_MAX_MATCHES = 2000
_MIN_DESCRIPTOR_SIMILARITY = 0.86
# The reprojection error of an inlier, as a fraction of the product's extent.
_INLIER_TOLERANCE = 0.025


@dataclass(frozen=True, eq=False)
class Keypoints:
    # Positions as x + iy, and scales and orientations as size * exp(i * angle).
    positions: NDArray[np.complex64]
    axes: NDArray[np.complex64]
    # RootSIFT unit vectors.
    descriptors: NDArray[np.float32]

    @property
    def points(self) -> NDArray[np.float32]:
        return _to_points(self.positions)

    def select(self, indices: NDArray) -> Keypoints:
        return Keypoints(self.positions[indices], self.axes[indices], self.descriptors[indices])

    def mirror(self) -> Keypoints:
        """Return the keypoints of the image in which y is negated. Its descriptors are a permutation of these."""
        histograms = self.descriptors.reshape(-1, 4, 4, 8)[:, ::-1, :, -np.arange(8)]
        return Keypoints(self.positions.conj(), self.axes.conj(), histograms.reshape(-1, 128))


class KeypointPose(NamedTuple):
    matrix: Affine
    inlier_count: int


def detect_keypoints(image: ImageArray, max_pixels: int) -> Keypoints:
    """Detect at a resolution of at most `max_pixels`, and return the keypoints in the coordinates of `image`."""
    size = Size.from_image(image).scale(min(1, (max_pixels / Box.from_image(image).area) ** 0.5))
    step = Size.from_image(image).xy / size.xy
    gray = to_gray(remap_antialiased(image, make_pixel_grid(Box(0, 0, *size)) * step))
    detector = cv2.SIFT.create(max_pixels // 300, contrastThreshold=0.025, enable_precise_upscale=True)
    keypoints, descriptors = detector.detectAndCompute((np.sqrt(gray) * 255).astype(np.uint8), None)
    x, y, diameter, angle = np.array([(*k.pt, k.size, k.angle) for k in keypoints], np.float32).reshape(-1, 4).T
    descriptors = np.asarray(descriptors if keypoints else [], np.float32).reshape(-1, 128)
    return Keypoints(
        ((x + 0.5) * step[0] + 1j * (y + 0.5) * step[1]).astype(np.complex64),
        (diameter * step.mean() * np.exp(1j * np.radians(angle))).astype(np.complex64),
        np.sqrt(descriptors / (descriptors.sum(1, keepdims=True) + 1e-6)),
    )


def propose_keypoint_poses(reference: Keypoints, generated: Keypoints, extent: float) -> list[KeypointPose]:
    """Return reference-to-generated transforms, by descending inlier count. `extent` is the product's side length."""
    poses = list(_cluster_matches(reference, generated, extent))
    for matrix, inlier_count in _cluster_matches(reference.mirror(), generated, extent):
        # Symmetric glyphs and outlines also match their mirror images, so a mirrored pose needs more support.
        if (discounted_count := inlier_count * 2 // 3) >= MIN_INLIERS:
            poses.append(KeypointPose(compose_transforms(np.diag([1.0, -1, 0])[:2], matrix), discounted_count))
    return sorted(poses, key=lambda pose: -pose.inlier_count)


def _cluster_matches(reference: Keypoints, generated: Keypoints, extent: float) -> Iterator[KeypointPose]:
    """Run sequential RANSAC, in which each match is one similarity hypothesis."""
    if min(len(reference.positions), len(generated.positions)) < MIN_INLIERS:
        return
    # Each generated keypoint picks its own match, so that copies of the product do not compete for a reference one.
    similarity = generated.descriptors @ reference.descriptors.T
    best_similarity = similarity.max(1)
    indices = np.argsort(-best_similarity)[: min(_MAX_MATCHES, (best_similarity > _MIN_DESCRIPTOR_SIMILARITY).sum())]
    sources, targets = reference.select(similarity[indices].argmax(1)), generated.select(indices)
    ratios = targets.axes / sources.axes
    predicted_offsets = ratios[:, None] * (sources.positions - sources.positions[:, None])
    errors = np.abs(predicted_offsets - (targets.positions - targets.positions[:, None]))
    is_consistent = np.abs(ratios / ratios[:, None] - 1) < 0.45
    is_consistent &= errors < 0.2 * np.abs(predicted_offsets) + 0.01 * extent * np.abs(ratios)[:, None]
    votes = is_consistent.sum(1)
    is_unused = np.ones(len(indices), bool)
    while votes.max(initial=0) >= MIN_INLIERS:
        members = np.flatnonzero(is_consistent[votes.argmax()] & is_unused)
        matrix, is_inlier = _fit_inliers(sources.select(members), targets.select(members), extent)
        # SIFT returns one keypoint for each orientation of a position.
        if (inlier_count := len(np.unique(sources.positions[members[is_inlier]]))) >= MIN_INLIERS:
            yield KeypointPose(matrix, inlier_count)
        is_unused[members] = False
        votes -= is_consistent[:, members].sum(1)
        votes[members] = 0


def _fit_inliers(sources: Keypoints, targets: Keypoints, extent: float) -> tuple[Affine, NDArray[np.bool_]]:
    """Fit an affine transform by iteratively reweighted least squares, regularized towards the median similarity."""
    ratios = targets.axes / sources.axes
    ratio = np.median(ratios.real) + 1j * np.median(ratios.imag)
    offsets = _to_points(targets.positions - ratio * sources.positions)
    matrix = np.column_stack([[ratio.real, ratio.imag], [-ratio.imag, ratio.real], np.median(offsets, 0)])
    # Virtual correspondences constrain the fit where the keypoints are collinear.
    corners = sources.points.mean(0) + extent / 2 * np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])
    all_sources = np.vstack([sources.points, corners])
    all_targets = np.vstack([targets.points, transform_points(matrix, corners)])
    tolerance = _INLIER_TOLERANCE * extent * get_scale_factor(matrix) + 1e-6
    errors = np.zeros(len(ratios))
    for _ in range(4):
        matrix = fit_affine(all_sources, all_targets, np.append(1 / (1 + errors**2), [0.02] * 4))
        errors = np.linalg.norm(transform_points(matrix, sources.points) - targets.points, axis=1) / tolerance
    return matrix, errors < 1


def _to_points(positions: NDArray) -> NDArray[np.float32]:
    return np.stack([positions.real, positions.imag], -1, dtype=np.float32)
