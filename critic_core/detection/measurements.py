"""The scalar evidence about one aligned element. `decision` turns it into a state."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from ..imaging.conversion import to_gray
from ..imaging.correlation import compute_ncc
from ..imaging.curved_box import make_local_grid
from ..imaging.filters import apply_gaussian_blur, compute_gradient_magnitude
from ..imaging.geometry import Size
from ..imaging.morphology import dilate_mask
from ..imaging.resampling import estimate_grid_step
from ..imaging.strokes import compute_stroke_response, estimate_stroke_contrast, select_components
from ..imaging.types import BinaryMask, ImageArray, Mask
from ..models.change_detector import predict_changes
from ..ocr.recognition import TextLine
from ..registration.aligned_pair import AlignedPair, smooth_grid
from .evidence import Evidence
from .text_comparison import TextComparison, compare_text
from .visibility import get_occlusion_mask, get_out_of_view_mask

_MIN_LOGIT = -8.0


@dataclass(frozen=True, eq=False)
class Measurement:
    """The maps have the size of the crops."""

    pair: AlignedPair
    evidence: Evidence
    # The strokes of either image.
    strokes: BinaryMask
    # What an object covers, and all that cannot be compared.
    is_occluded: BinaryMask
    is_hidden: BinaryMask
    # The local mean of the change detector's logit.
    defect_logits: Mask


def measure_element(pair: AlignedPair, *, is_extra: bool = False, extra_line: TextLine | None = None) -> Measurement:
    """`is_extra` marks print that was found in the generated image, and `extra_line` is its reading."""
    instance, element, inner_box = pair.instance, pair.element, pair.inner_box
    region = _get_element_region(pair)
    max_stroke_width = 0.7 * min(inner_box.size) if element.line else max(inner_box.size)
    reference_response, reference_contrast, reference_strokes = _find_strokes(pair.reference, region, max_stroke_width)
    _, generated_contrast, generated_strokes = _find_strokes(pair.generated, region, max_stroke_width)
    blur_sigma = min(0.6 * pair.upsampling_factor, 10)
    expected_contrast = estimate_stroke_contrast(apply_gaussian_blur(reference_response, blur_sigma), region)
    exposure = min(
        1, (np.percentile(pair.generated[region], 90) + 0.05) / (np.percentile(pair.reference[region], 90) + 0.05)
    )

    changes = predict_changes(instance.models, pair.reference, pair.generated)
    # Invented print is as unlike the product as an occluder is. `decision` tells them apart by their background.
    is_occluded = np.zeros_like(region) if is_extra else get_occlusion_mask(pair, changes.occlusion_probability)
    is_out_of_view = get_out_of_view_mask(pair)
    # Beside an occluder, a glyph is cut or shadowed.
    is_hidden = dilate_mask(is_occluded, 7) | is_out_of_view
    strokes = reference_strokes | generated_strokes
    element_strokes = (generated_strokes if is_extra else reference_strokes) & region
    is_compared = dilate_mask(strokes, 3) & region & ~is_hidden
    # Beyond the image border the crop repeats the last pixel, so the whole glyph that the border cuts looks wrong.
    is_ignored = is_hidden | dilate_mask(is_out_of_view, 27)
    logits = apply_gaussian_blur(np.where(is_ignored, _MIN_LOGIT, np.maximum(changes.defect_logit, _MIN_LOGIT)), 2.5)
    # Neighboring elements intrude into the border of the box.
    is_central = is_compared & pair.rasterize_inner_box(-min(*inner_box.size, 30) // 6)
    text = compare_text(pair, is_hidden[inner_box.slices[0]].mean(0) > 0.4) if element.line else None
    correlation = _compute_stroke_correlation(pair, pair.generated, region & ~is_hidden)
    polarities = [
        _compute_mean(gray := to_gray(crop), mask) - np.median(gray)
        for crop, mask in ((pair.reference, reference_strokes), (pair.generated, generated_strokes))
    ]
    crop_size = inner_box.height if element.line else inner_box.area**0.5
    evidence = Evidence(
        is_line=element.line is not None,
        is_text=element.is_text,
        is_extra=is_extra,
        expected=element.line.text if element.line else None,
        read=text.text if text else extra_line.text if extra_line else None,
        size=crop_size / pair.upsampling_factor,
        reference_size=crop_size * estimate_grid_step(pair.reference_points),
        visible_detail=float((element_strokes & ~is_hidden).sum() / pair.upsampling_factor**2),
        in_view_fraction=1 - _compute_mean(is_out_of_view, element_strokes),
        visible_fraction=1 - _compute_mean(is_hidden, element_strokes),
        print_logit=_get_print_logit(pair, instance.product.print_logits, pair.reference_grid[region]),
        generated_print_logit=_get_print_logit(pair, instance.print_logits, pair.generated_grid[region]),
        contrast=reference_contrast,
        contrast_ratio=float((generated_contrast + 0.003) / (expected_contrast * exposure + 0.003)),
        sharpness_ratio=_compute_sharpness(pair.reference, region) / _compute_sharpness(pair.generated, region),
        correlation=correlation,
        rigid_correlation=_compute_stroke_correlation(
            pair, instance.sample_image(smooth_grid(pair.generated_grid)), region & ~is_hidden
        ),
        hue_mismatch=_compute_hue_mismatch(pair, reference_strokes & generated_strokes & ~is_hidden),
        background_distance=_compute_background_distance(pair, dilate_mask(region, 9) & ~dilate_mask(strokes, 3)),
        context_similarity=_compute_context_similarity(pair),
        yaw=abs(float(np.degrees(instance.yaw))) * instance.has_yaw,
        surface_similarity=float(instance.product.sample_map(instance.relative_similarity, pair.centerline).mean()),
        is_inverted=bool(polarities[0] * polarities[1] < -0.01),
        peak_logit=float(logits[is_central].max(initial=_MIN_LOGIT)),
        mean_probability=_compute_mean_probability(pair, logits, is_compared, correlation),
        text_log_ratio=text.log_ratio if text else 0,
        text_similarity=text.similarity if text else 1,
        edit_logit=_get_edit_logit(pair, logits, text),
    )
    return Measurement(pair, evidence, strokes, is_occluded, is_hidden, logits)


def _get_element_region(pair: AlignedPair) -> BinaryMask:
    """Return the element's box in the crop. For a graphic it omits the smaller elements, which are checked apart."""
    region, element = pair.rasterize_inner_box(2), pair.element
    remainder = region.copy()
    for other in () if element.is_text else pair.instance.product.elements:
        if other.area < 0.6 * element.area and other.curved_box.box.intersect(element.curved_box.box).area:
            remainder &= ~other.curved_box.pad(5).contains_points(pair.reference_grid)
    return remainder if remainder.sum() > 0.15 * region.sum() else region


def _compute_sharpness(crop: ImageArray, region: BinaryMask) -> float:
    """Return how much the steepest edges flatten under a blur, which is near 0 if they are blurred already."""
    gray = to_gray(crop)
    fine, coarse = (
        np.percentile(compute_gradient_magnitude(apply_gaussian_blur(gray, s))[region], 98) for s in (0.6, 2)
    )
    return float(max(fine / (coarse + 1e-4) - 1, 0.05))


def _compute_background_distance(pair: AlignedPair, is_background: BinaryMask) -> float:
    """Return the largest channel difference of the median background colors, in which brightness counts little."""
    if not is_background.any():
        return 0
    first, second = (np.median(crop[is_background][::5], 0) + 0.1 for crop in (pair.reference, pair.generated))
    brightness_distance = abs(np.log(first.mean() / second.mean())) / 5
    return float(max(np.abs(first / first.mean() - second / second.mean()).max(), brightness_distance))


def _compute_context_similarity(pair: AlignedPair) -> float:
    """Return the similarity of the matched patches around the element, which is low if it is misregistered."""
    points = pair.element.curved_box.pad(45).to_image_coordinates(make_local_grid(Size(5, 5)))
    return float(np.percentile(pair.instance.product.sample_map(pair.instance.match_similarity, points), 65))


def _compute_mean_probability(pair: AlignedPair, logits: Mask, is_compared: BinaryMask, correlation: float) -> float:
    """Return the mean over the strokes. For artwork that is well aligned, it is the mean over its worst part."""
    probabilities = expit(logits)
    mean = _compute_mean(probabilities, is_compared)
    if pair.element.is_text or max(pair.inner_box.size) < 80:
        return mean
    sums, counts = (apply_gaussian_blur(values * is_compared, 8) for values in (probabilities, np.float32(1)))
    return max(mean, float((sums / np.maximum(counts, 0.3)).max() * np.clip((correlation - 0.6) / 0.2, 0, 1)))


def _find_strokes(crop: ImageArray, region: BinaryMask, max_stroke_width: float) -> tuple[Mask, float, BinaryMask]:
    """Return the stroke response, the contrast of a solid stroke, and the mask of the strokes in `region`."""
    response = compute_stroke_response(crop, region, max_stroke_width)
    contrast = estimate_stroke_contrast(response, region)
    strokes = select_components(response > 0.4 * contrast, dilate_mask(region, 5))
    return response, contrast, strokes | ((response >= 0.6 * contrast) & region)


def _compute_stroke_correlation(pair: AlignedPair, generated: ImageArray, region: BinaryMask) -> float:
    """Return the correlation of the band-passed crops at the generated image's resolution."""
    extra_sigma = pair.resolution_sigma
    crops = apply_gaussian_blur(pair.reference, np.hypot(0.8, extra_sigma)), apply_gaussian_blur(generated, 0.8)
    first, second = (crop - apply_gaussian_blur(crop, 2.5 + extra_sigma / 2) for crop in crops)
    return compute_ncc(first, second, region, zero_mean=False)


def _get_print_logit(pair: AlignedPair, print_logits: Mask, points: NDArray) -> float:
    return float(np.percentile(pair.instance.product.sample_map(print_logits, points[::7]), 75))


def _get_edit_logit(pair: AlignedPair, logits: Mask, text: TextComparison | None) -> float:
    """Return the highest defect logit within half a line height of the most certain character edit."""
    if text is None or text.edit_column is None:
        return _MIN_LOGIT
    radius, column = pair.inner_box.height // 2, round(text.edit_column)
    return float(logits[pair.inner_box.slices[0], max(column - radius, 0) : column + radius].max())


def _compute_hue_mismatch(pair: AlignedPair, strokes: BinaryMask) -> float:
    """Return the fraction of `strokes` with opposite, saturated hues, which a change of lighting cannot cause."""
    first, second = (crop[strokes] - crop[strokes].mean(1, keepdims=True) for crop in (pair.reference, pair.generated))
    is_saturated = (np.linalg.norm(first, axis=1) > 0.2) & (np.linalg.norm(second, axis=1) > 0.15)
    return float((is_saturated & ((first * second).sum(1) < 0)).sum() / max(strokes.sum(), 0.1 * pair.inner_box.area))


def _compute_mean(values: NDArray, mask: BinaryMask) -> float:
    return float(values[mask].mean()) if mask.any() else 0.0
