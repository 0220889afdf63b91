"""Finds an element of the reference in the generated image, and aligns the two crops."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..imaging.affine import Affine, fit_affine, get_scale_factor, transform_points
from ..imaging.conversion import to_gray
from ..imaging.correlation import compute_ncc_map
from ..imaging.curved_box import CurvedBox, make_local_grid
from ..imaging.filters import apply_gaussian_blur
from ..imaging.geometry import Box, Size
from ..imaging.opencv import cv2
from ..imaging.resampling import make_pixel_grid, remap_image, resize_image
from ..imaging.types import ImageArray, Mask
from ..ocr.recognition import TextLine
from .affine_alignment import estimate_ecc_step
from .aligned_pair import GOOD_CORRELATION, MARGIN, AlignedPair, smooth_grid
from .elements import ReferenceElement, is_elongated
from .instance import RegisteredInstance
from .optical_flow import FlowField, PyramidLevel, normalize_local_contrast, refine_flow
from .reference_model import FINE

# The sizes in crop pixels that the change detector was trained on.
LINE_HEIGHT, MIN_GRAPHIC_SIDE, MAX_GRAPHIC_SIDE = 26, 36, 150
_MAX_CROP_WIDTH = 1600
# The radius in frame pixels within which the dense field is distorted by a wrong element.
_NEIGHBORHOOD = 40
# Only large graphics need the first level.
_FLOW_LEVELS = (PyramidLevel(3, 8, 6, 2), PyramidLevel(2, 8, 4, 4), PyramidLevel(1, 12, 3, 2))
_GRID_PADDING = 24
_MIN_DEFORMED_CORRELATION = 0.68


class _Hypothesis(NamedTuple):
    generated_grid: NDArray
    min_correlation: float
    # By how much its correlation must exceed that of the earlier hypotheses.
    min_improvement: float = 0


def align_element(
    instance: RegisteredInstance, element: ReferenceElement, previous: AlignedPair | None = None
) -> AlignedPair:
    """Refine each hypothesis of the element's position by optical flow, and return the best correlated one.

    `previous` is an earlier alignment of the element, which is tried first.
    """
    local_grid = _make_crop_grid(instance, element)
    reference_grid = element.curved_box.to_image_coordinates(local_grid)
    reference = instance.product.sample_image(reference_grid)
    # Without a membrane penalty, a wrong numeral is stretched until it resembles the right one.
    membrane_weight = 1.5 if max(reference.shape[:2]) < 2 * (MARGIN + MIN_GRAPHIC_SIDE) else 0.03
    levels = _FLOW_LEVELS if min(reference.shape[:2]) > 2 * (MARGIN + MIN_GRAPHIC_SIDE) else _FLOW_LEVELS[1:]
    levels = [level._replace(membrane_weight=membrane_weight) for level in levels]
    identity, pixel_grid = FlowField.identity(Size.from_image(reference)), make_pixel_grid(Box.from_image(reference))

    def refine_grid(grid: NDArray) -> AlignedPair:
        flow = refine_flow(reference, instance.sample_image(grid), identity, levels)
        return AlignedPair(instance, element, reference_grid, _sample_grid(grid, flow.forward(pixel_grid)), reference)

    best: AlignedPair | None = None
    initial = [_Hypothesis(smooth_grid(previous.generated_grid, 3), 0.2)] if previous else []
    for hypothesis in chain(initial, _propose_positions(instance, element, local_grid, reference)):
        pair = refine_grid(hypothesis.generated_grid)
        # Tiny print is blurred, so it correlates weakly even at the right position.
        threshold = hypothesis.min_correlation / max(1, pair.upsampling_factor / 1.3)
        if pair.correlation > max(threshold, best.correlation + hypothesis.min_improvement if best else 0):
            best = best if _is_another_line(pair) else pair
        # A line that was positioned by its own letters needs no search.
        if best and best.correlation > (GOOD_CORRELATION if hypothesis.min_correlation or not element.line else 0.55):
            return best
    if best is None:
        generated_grid = _interpolate_from_neighbors(instance, element.curved_box, reference_grid)
        best = AlignedPair(instance, element, reference_grid, generated_grid, reference)
    if element.line:
        return best
    # A foreshortened graphic needs a larger deformation than the flow allows. Only a close match justifies one.
    pair = refine_grid(_fit_affine_grid(best))
    return pair if pair.correlation > max(best.correlation + 0.1, _MIN_DEFORMED_CORRELATION) else best


def _fit_affine_grid(pair: AlignedPair) -> NDArray[np.float32]:
    """Return the affine grid that maximizes the crops' enhanced correlation coefficient, from coarse to fine."""
    grid, pixel_grid = smooth_grid(pair.generated_grid, 1), make_pixel_grid(Box.from_image(pair.reference))
    region = pair.rasterize_inner_box(6)
    for blur_size in (21, 11, 5):
        generated = to_gray(pair.instance.sample_image(grid))
        step = estimate_ecc_step(to_gray(pair.reference), generated, region, cv2.MOTION_AFFINE, blur_size)
        if step is not None and np.abs(step[:, :2] - np.eye(2)).max() < 0.5:
            grid = _sample_grid(grid, transform_points(step, pixel_grid))
    return grid


def extract_aligned_pair(instance: RegisteredInstance, generated_box: CurvedBox, is_text: bool = False) -> AlignedPair:
    """Return the crops of a region of the generated image, mapped to the reference by the dense field alone."""
    axis_ends = generated_box.to_image_coordinates(np.array([[-1, 0], [1, 0], [0, -1], [0, 1]], np.float32))
    left, right, top, bottom = instance.field.backward(axis_ends)
    (dx, dy), (x, y) = (right - left).tolist(), ((left + right + top + bottom) / 4).tolist()
    length, height = max(float(np.hypot(dx, dy)), 1), max(float(np.linalg.norm(bottom - top)), 1)
    curved_box = CurvedBox((x, y), float(np.arctan2(dy, dx)), length, height, generated_box.bend)
    element = ReferenceElement(curved_box, None, is_text)
    local_grid = _make_crop_grid(instance, element)
    reference_grid, generated_grid = (box.to_image_coordinates(local_grid) for box in (curved_box, generated_box))
    return AlignedPair(instance, element, reference_grid, generated_grid, instance.product.sample_image(reference_grid))


def _make_crop_grid(instance: RegisteredInstance, element: ReferenceElement) -> NDArray[np.float32]:
    """Return the local coordinates in `element.curved_box` of each crop pixel."""
    length, height = element.curved_box.length, element.curved_box.height
    if element.line or (element.is_text and is_elongated(element.curved_box)):
        scale = LINE_HEIGHT / height
    else:
        side = (length * height) ** 0.5
        image_side = side * get_scale_factor(instance.pose.frame_to_image)
        scale = np.clip(min(image_side, side) * 0.9, MIN_GRAPHIC_SIDE, MAX_GRAPHIC_SIDE) / side
    scale = min(scale, _MAX_CROP_WIDTH / length)
    inner_box = Box(0, 0, max(8, round(length * scale)), max(8, round(height * scale)))
    return make_pixel_grid(inner_box.pad(MARGIN)) / inner_box.size.xy * 2 - 1


def _propose_positions(
    instance: RegisteredInstance, element: ReferenceElement, local_grid: NDArray, reference: ImageArray
) -> Iterator[_Hypothesis]:
    reference_grid = element.curved_box.to_image_coordinates(local_grid)
    expected_grid = _apply_dense_field(instance, element.curved_box, reference_grid)
    yield _Hypothesis(expected_grid, 0.2)
    if instance.has_yaw:
        expected_grid = smooth_grid(instance.warp_cylindrical(reference_grid))
        yield _Hypothesis(expected_grid, 0.2)
    if element.line and (match := instance.line_matches.get(element.line)):
        yield _Hypothesis(match.map_points(reference_grid), 0)
    elif element.line and (substitute := _find_substitute_line(instance, element.line, expected_grid)):
        line_coordinates = element.line.curved_box.to_local_coordinates(reference_grid)
        yield _Hypothesis(substitute.curved_box.to_image_coordinates(line_coordinates), 0.05, 0.03)
    # On a rotated or redrawn product, an element moves relative to its surroundings.
    local_to_generated = fit_affine(local_grid[::4, ::4], expected_grid[::4, ::4])
    yield _Hypothesis(
        _match_template(instance, element.curved_box, local_grid, reference, local_to_generated), 0.4, 0.12
    )


def _apply_dense_field(instance: RegisteredInstance, curved_box: CurvedBox, grid: NDArray) -> NDArray[np.float32]:
    """Map `grid` by the dense field, with the scale and angle of a wider neighborhood, which a defect distorts less."""
    surrounding_points = curved_box.pad(_NEIGHBORHOOD).to_image_coordinates(make_local_grid(Size(9, 5)))
    affine_grid = transform_points(fit_affine(surrounding_points, instance.field.forward(surrounding_points)), grid)
    residual = smooth_grid(instance.field.forward(grid)) - affine_grid
    return affine_grid + (residual.mean(0) if curved_box.length > 2 * _NEIGHBORHOOD else residual.mean((0, 1)))


def _interpolate_from_neighbors(instance: RegisteredInstance, curved_box: CurvedBox, grid: NDArray) -> NDArray:
    """Map the `grid` of an element that matches nothing by an affine fit to the matching patches and letters nearby."""
    if instance.has_yaw:
        return smooth_grid(instance.warp_cylindrical(grid))
    centers = instance.product.features[FINE].get_centers(instance.product.frame.size)
    weights = instance.match_similarity.ravel().clip(0) ** 4 * (instance.product.get_patch_weights(FINE) + 0.01)
    weights *= ~curved_box.pad(_NEIGHBORHOOD).contains_points(centers)
    sources = np.concatenate([centers, instance.matched_letters[0]])
    targets = np.concatenate([instance.field.forward(centers), instance.matched_letters[1]])
    weights = np.pad(weights + 1e-9, (0, len(sources) - len(centers)), constant_values=3)
    weights /= (1 + np.square(sources - curved_box.center).sum(1) / 120**2) ** 2
    return transform_points(fit_affine(sources, targets, weights), grid)


def _find_substitute_line(instance: RegisteredInstance, line: TextLine, expected_grid: NDArray) -> TextLine | None:
    """Return the unmatched generated line that is nearest to `line` in position and size, if one is near enough."""
    matched_lines = {match.generated for match in instance.line_matches.values()}

    def compute_distance(other: TextLine) -> float:
        box, other_box = line.curved_box, other.curved_box
        along, across = np.abs(other_box.to_local_coordinates(expected_grid.mean((0, 1))))
        size_differences = np.abs(np.log([other_box.length / box.length, other_box.height / box.height]))
        return max(along, across / 2, *size_differences / 0.6)

    candidates = [other for other in instance.lines if other not in matched_lines and compute_distance(other) < 1]
    return min(candidates, key=compute_distance, default=None)


def _is_another_line(pair: AlignedPair) -> bool:
    """Return whether an unmatched line was aligned with the match of another, as happens when it is missing."""
    line_matches = pair.instance.line_matches
    if pair.element.line is None or pair.element.line in line_matches:
        return False
    boxes = [
        match.generated.curved_box
        for match in line_matches.values()
        if match.is_reliable and len(match.generated_indices) > 0.75 * len(match.generated.letters)
    ]
    return any(box.pad(-box.height / 5).contains_points(pair.centerline).mean() > 0.5 for box in boxes)


def _sample_grid(grid: NDArray, points: NDArray) -> NDArray[np.float32]:
    """Interpolate a grid of coordinates at `points`, extrapolating linearly beyond its border."""
    padding = (_GRID_PADDING, _GRID_PADDING)
    return remap_image(np.pad(grid, (padding, padding, (0, 0)), "reflect", reflect_type="odd"), points + _GRID_PADDING)


def _match_template(
    instance: RegisteredInstance,
    curved_box: CurvedBox,
    local_grid: NDArray,
    reference: ImageArray,
    to_generated: Affine,
) -> NDArray:
    """Search around the expected position over translations, scales and angles, at half the crop's resolution."""
    template_crop = reference[Box.from_image(reference).pad(8 - MARGIN).slices]
    template = _apply_band_pass(resize_image(template_crop, Size.from_image(template_crop).scale(0.5)))
    template_box, template_center = Box.from_image(template), Size.from_image(template).xy / 2
    to_local = np.diag(4 / Box.from_image(reference).pad(-MARGIN).size.xy)
    frame_pixel_size = np.mean(to_local @ (curved_box.length, curved_box.height)) / 2
    radius = max(1, round(min((curved_box.length * curved_box.height) ** 0.5, 150) / frame_pixel_size))
    window_grid = make_pixel_grid(template_box.pad(radius)) - template_center
    area_grid = make_pixel_grid(template_box.pad(radius + int(template_center.max() / 2))) - template_center
    area = _apply_band_pass(instance.sample_image(transform_points(to_generated, area_grid @ to_local)))

    angles = (0,) if curved_box.length > 4 * curved_box.height else (0, -0.22, 0.22)
    is_small = curved_box.length < 2 * _NEIGHBORHOOD
    x_scales, y_scales = (
        ((1, 0.6, 0.75, 0.87, 1.15), (1, 0.87, 1.15)) if is_small else ((1, 0.78, 0.89, 1.13, 1.3), (1, 0.82, 1.22))
    )
    shifts = make_pixel_grid(Box(0, 0, 1, 1).pad(radius)) - 0.5
    shift_penalty = 0.1 * np.square(shifts / radius).sum(-1)

    def score_deformation(angle: float, x_scale: float, y_scale: float) -> tuple[float, NDArray, NDArray]:
        linear = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]) * (x_scale, y_scale)
        window = remap_image(area, transform_points(np.column_stack([linear, 0.5 - area_grid[0, 0]]), window_grid))
        scores = compute_ncc_map(window, template, energy_floor=0.05 * template.size) - shift_penalty
        return scores.max() - 0.05 * np.abs(linear - np.eye(2)).sum(), linear, shifts.reshape(-1, 2)[scores.argmax()]

    candidates = (score_deformation(*deformation) for deformation in product(angles, x_scales, y_scales))
    _, linear, shift = max(candidates, key=lambda candidate: candidate[0])
    return transform_points(to_generated, (local_grid @ np.linalg.inv(to_local) + shift) @ linear.T @ to_local)


def _apply_band_pass(image: ImageArray) -> Mask:
    return normalize_local_contrast(apply_gaussian_blur(to_gray(image), 0.7)[..., None], 3)[..., 0]
