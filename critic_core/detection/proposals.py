"""Print in the generated image that no element of the reference explains."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from ..imaging.curved_box import CurvedBox
from ..imaging.geometry import Box
from ..imaging.resampling import make_pixel_grid, resize_image
from ..ocr.reader import recognize_boxes
from ..ocr.recognition import TextLine
from ..registration.aligned_pair import AlignedPair
from ..registration.element_alignment import align_element, extract_aligned_pair
from ..registration.elements import (
    ReferenceElement,
    find_graphics,
    is_legible,
    rasterize_curved_boxes,
    tighten_text_box,
)
from ..registration.instance import RegisteredInstance

# A graphic is proposed where the generated image certainly has print and the reference has none.
_MIN_GENERATED_PRINT_LOGIT, _MAX_REFERENCE_PRINT_LOGIT = 1.5, -1.0


def propose_extra_elements(
    instance: RegisteredInstance, pairs: Sequence[AlignedPair]
) -> Iterator[tuple[AlignedPair, TextLine | None]]:
    """Yield the crops of each text line and graphic on the product that `pairs` do not cover, with its reading."""
    text_boxes = [_get_generated_box(pair) for pair in pairs if pair.element.is_text]
    matched_lines = {match.generated for match in instance.line_matches.values()}
    reference_text = "|".join(line.letters for line in instance.product.lines)
    for line in instance.lines:
        if line in matched_lines or len(line.letters) < 3 or line.letters in reference_text:
            continue
        if not _is_on_product(instance, line.curved_box):
            continue
        curved_box = tighten_text_box(line.curved_box, instance.sample_image)
        if all(curved_box.box.intersection_over_area(box) < 0.5 for box in text_boxes):
            text_boxes.append(curved_box.box)
            yield _align_extra_line(instance, curved_box), line
    for curved_box in _find_extra_graphics(instance, [*text_boxes, *map(_get_generated_box, pairs)]):
        if _is_on_product(instance, curved_box):
            yield extract_aligned_pair(instance, curved_box), None


def _align_extra_line(instance: RegisteredInstance, curved_box: CurvedBox) -> AlignedPair:
    """Align the line with whatever the reference has there, which may be a line that the text detector missed."""
    pair = extract_aligned_pair(instance, curved_box, is_text=True)
    reference_box = pair.element.curved_box
    lines = recognize_boxes(
        instance.models, [reference_box.pad(0.35 * reference_box.height)], instance.product.sample_image
    )
    if len(lines) == 1 and is_legible(lines[0]) and len(lines[0].letters) > 2:
        tight_box = tighten_text_box(lines[0].curved_box, instance.product.sample_image)
        return align_element(instance, ReferenceElement(tight_box, lines[0], True))
    aligned = align_element(instance, pair.element)
    is_same_position = curved_box.contains_points(aligned.centerline).mean() > 0.5
    return aligned if is_same_position and aligned.correlation > max(0.45, pair.correlation) else pair


def _find_extra_graphics(instance: RegisteredInstance, covered_boxes: Sequence[Box]) -> list[CurvedBox]:
    product = instance.product
    patch_size = product.frame.size.xy / Box.from_image(instance.print_logits).size.xy
    reference_points = instance.field.backward(make_pixel_grid(Box.from_image(instance.print_logits)) * patch_size)
    is_extra = product.sample_map(product.print_logits, reference_points) < _MAX_REFERENCE_PRINT_LOGIT
    is_extra &= instance.print_logits > _MIN_GENERATED_PRINT_LOGIT
    mask = product.sample_map(product.mask, reference_points)
    if not (is_extra & (mask > 0.9)).any():
        return []
    is_covered = rasterize_curved_boxes([CurvedBox.from_box(box.pad(6)) for box in covered_boxes], product.frame.size)
    graphics = find_graphics(instance.pixels, resize_image(mask, product.frame.size), instance.print_logits, is_covered)
    boxes = [graphic.curved_box for graphic in graphics]
    return [box for box in boxes if product.sample_map(is_extra.astype(np.float32), box.make_grid(4)).mean() > 0.4]


def _is_on_product(instance: RegisteredInstance, generated_box: CurvedBox) -> bool:
    """Return whether the box lies on the product, at a position that the reference shows."""
    points = generated_box.pad(4).make_grid(4)
    if instance.has_yaw and np.abs(instance.product.cylinder.get_azimuth(points) - instance.yaw).max() > np.radians(45):
        return False
    return bool(instance.product.sample_map(instance.product.mask, instance.field.backward(points)).min() > 0.5)


def _get_generated_box(pair: AlignedPair) -> Box:
    return Box.from_points(pair.generated_grid[pair.inner_box.slices])
