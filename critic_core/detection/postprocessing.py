"""Converts verdicts into findings and elements, in the coordinates of the generated image and the reference view."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy.sparse.csgraph import connected_components

from .. import defaults
from ..imaging.curved_box import make_local_grid
from ..imaging.geometry import Box, Size
from ..imaging.morphology import dilate_mask, get_bounding_box
from ..imaging.opencv import cv2
from ..imaging.strokes import select_components
from ..regions import Element, Finding
from ..registration.aligned_pair import AlignedPair, create_correspondence, sample_control_points
from ..registration.elements import MAX_EMBLEM_SIDE, is_elongated, tighten_text_box
from .decision import BLURRED_REFERENCE, NOT_LOCATED, Verdict
from .measurements import Measurement

Result = tuple[Measurement, Verdict]

# A graphic with a longer side, in crop pixels, is artwork, of which only the wrong part is reported.
_MAX_EMBLEM_CROP_SIDE = 130


def create_element(measurement: Measurement, verdict: Verdict) -> Element:
    pair = measurement.pair
    reference_points = sample_control_points(pair.inner_box.pad(1), pair.reference_points)
    return Element(
        box=pair.image_box.intersect(Box.from_image(pair.instance.image)),
        reference_view=pair.instance.view,
        reference_box=Box.from_points(reference_points).intersect(Box.from_image(pair.instance.product.reference)),
        kind="text" if pair.element.is_text else "graphic",
        state=verdict.state,
        reason=verdict.reason,
        expected=measurement.evidence.expected,
        defect_probability=None if verdict.probability is None else round(verdict.probability, 3),
        source=create_correspondence([pair], reference_points),
    )


def create_findings(results: Sequence[Result]) -> Iterator[Finding]:
    """Yield the findings of one instance. A panel without a correct line, or an emblem with wrong text, is one."""
    groups: list[list[Result]] = []
    lines = [result for result in results if _is_text_line(result[0]) and result[1].state != "not_visible"]
    for panel in _group_panels(lines):
        # Lines that could not be compared belong to the finding of the defective lines beside them.
        for run in _group_panels([line for line in panel if line[1].state != "matches"]):
            is_garbled = len(run) == len(panel) or not all(verdict.kind for _, verdict in run)
            is_garbled &= any(verdict.state == "defective" for _, verdict in run)
            groups += [run] if is_garbled else [[line] for line in run if line[1].kind]
    for graphic in results:
        if _is_text_line(graphic[0]) or graphic[1].state == "not_visible":
            continue
        contained = [group for group in groups if _is_emblem_text(group, graphic[0])]
        if contained or graphic[1].kind:
            groups = [group for group in groups if not any(group is other for other in contained)]
            groups.append([graphic, *(result for group in contained for result in group)])
    for group in groups:
        yield from _create_finding(group)


def _is_text_line(measurement: Measurement) -> bool:
    element = measurement.pair.element
    return bool(element.line) or (element.is_text and is_elongated(element.curved_box))


def _is_artwork(measurement: Measurement) -> bool:
    """Return whether the element is a graphic that is larger than an emblem, in its crop or on the product."""
    pair = measurement.pair
    is_large = (
        max(pair.inner_box.size) > _MAX_EMBLEM_CROP_SIDE or max(pair.element.curved_box.box.size) > MAX_EMBLEM_SIDE
    )
    return is_large and not pair.element.is_text


def _can_be_copied(measurement: Measurement, verdict: Verdict) -> bool:
    """Return False where the reference's print would be blurred or misplaced, or would distort the product."""
    has_other_layout = _is_artwork(measurement) and not measurement.evidence.is_well_aligned
    return verdict not in (BLURRED_REFERENCE, NOT_LOCATED) and not has_other_layout


def _is_emblem_text(group: Sequence[Result], graphic: Measurement) -> bool:
    """Return whether `group` is defective text that makes up a good part of the emblem `graphic`."""
    if _is_artwork(graphic) or all(v.state != "defective" for _, v in group):
        return False
    box, emblem_box = Box.union(m.pair.element.curved_box.box for m, _ in group), graphic.pair.element.curved_box.box
    is_inside = box.intersection_over_area(emblem_box) > 0.8 and box.area > 0.2 * emblem_box.area
    return is_inside and all(_is_text_line(measurement) for measurement, _ in group)


def suppress_duplicates(findings: Sequence[Finding]) -> tuple[Finding, ...]:
    """Apply non-maximum suppression by outline, since the boxes of tilted lines overlap. Sort from top to bottom."""
    kept: list[Finding] = []
    for finding in sorted(findings, key=lambda finding: (finding.doubtful, not finding.expected, -finding.score)):
        if all(_compute_overlap(other, finding) <= 0.7 * finding.mask.sum() for other in kept):
            kept.append(finding)
    return tuple(sorted(kept[: defaults.MAX_REGIONS], key=lambda finding: (finding.box.y0, finding.box.x0)))


def _compute_overlap(first: Finding, second: Finding) -> float:
    box = first.box.intersect(second.box)
    if not box.area:
        return 0
    return float(
        (first.mask[box.relative_to(first.box).slices] * second.mask[box.relative_to(second.box).slices]).sum()
    )


def _group_panels(lines: Sequence[Result]) -> Iterator[list[Result]]:
    """Yield the groups of lines that are stacked less than 1.5 line heights apart."""
    boxes = [measurement.pair.element.curved_box for measurement, _ in lines]
    is_adjacent = np.zeros((len(boxes), len(boxes)), bool)
    for i, j in np.ndindex(is_adjacent.shape):
        first, second = boxes[i], boxes[j]
        along, across = np.abs(first.to_local_coordinates(np.array(second.center)))
        gap = (across * first.height - first.height - second.height) / 2
        is_adjacent[i, j] = (
            along < 1 and gap < 1.5 * min(first.height, second.height) and np.cos(first.angle - second.angle) > 0.95
        )
    group_count, labels = connected_components(is_adjacent, directed=False) if lines else (0, [])
    for group in range(group_count):
        yield [line for line, label in zip(lines, labels, strict=True) if label == group]


def _create_finding(results: Sequence[Result]) -> Iterator[Finding]:
    """Yield the finding that covers `results`, unless it lies outside the image."""
    pairs = [measurement.pair for measurement, _ in results]
    crop_boxes = [_get_defect_box(measurement) for measurement, _ in results]
    polygons, reference_points = [], []
    for pair, crop_box in zip(pairs, crop_boxes, strict=True):
        padded_box = crop_box.pad(min(max(2, round(pair.upsampling_factor)), 6))
        polygons += [_to_polygon(sample_control_points(padded_box, pair.image_points)), *_find_overhangs(pair)]
        reference_box = pair.inner_box if pair.element.line else crop_box
        reference_points.append(sample_control_points(reference_box.pad(1), pair.reference_points).reshape(-1, 2))
    box = Box.from_points(np.concatenate(polygons)).intersect(Box.from_image(pairs[0].instance.image))
    if not box.area:
        return
    outline = np.zeros(box.size[::-1], np.uint8)
    for polygon in polygons:
        cv2.fillPoly(outline, [(polygon - box[:2]).astype(np.int32)], (1,))
    verdict = max((verdict for _, verdict in results if verdict.kind), key=lambda verdict: verdict.probability or 0)
    assert verdict.kind and verdict.probability is not None
    read, expected = (
        "\n".join(filter(None, texts))
        for texts in zip(*((m.evidence.read, m.evidence.expected) for m, _ in results), strict=True)
    )
    yield Finding(
        box,
        verdict.kind,
        round(verdict.probability, 3),
        "; ".join(dict.fromkeys(verdict.reason for _, verdict in results if verdict.kind)),
        outline.astype(np.float32),
        read=read or None,
        expected=expected or None,
        source=create_correspondence(pairs, np.concatenate(reference_points)),
        doubtful=verdict.state != "defective" or not all(_can_be_copied(*result) for result in results),
    )


def _get_defect_box(measurement: Measurement) -> Box:
    """Return the part of the crop to report: the visible strokes of a line or emblem, or the wrong part of artwork."""
    inner_box, strokes = measurement.pair.inner_box, measurement.strokes & ~measurement.is_hidden
    if _is_artwork(measurement) and measurement.evidence.is_well_aligned:
        logits = np.where(dilate_mask(strokes, 5), measurement.defect_logits, -np.inf)
        box = get_bounding_box(dilate_mask(logits >= min(logits.max() - 2, 0), 19)).intersect(inner_box)
    else:
        box = get_bounding_box(strokes) if measurement.evidence.is_text else inner_box
    if not measurement.evidence.is_line:
        # A wrong shape can extend beyond the reference's.
        excess = get_bounding_box(dilate_mask(select_components(measurement.defect_logits > -1, strokes, 0), 5))
        box = (
            Box.union([box, excess.intersect(inner_box.pad(min(12, max(inner_box.size) // 8)))])
            if excess.area and box.area
            else box
        )
    if measurement.evidence.is_line:
        box = box._replace(y0=max(box.y0, inner_box.y0 - 2), y1=min(box.y1, inner_box.y1 + 2))
    return box if box.area else inner_box


def _to_polygon(grid: NDArray) -> NDArray:
    return np.concatenate([grid[0], grid[-1, ::-1]])


def _find_overhangs(pair: AlignedPair) -> Iterator[NDArray]:
    """Yield the outline of each generated line at the element's position, which may be longer than the right text."""
    instance, line = pair.instance, pair.element.line
    if not line:
        return
    other_lines = {match.generated for reference, match in instance.line_matches.items() if reference is not line}
    for generated in instance.lines:
        is_here = generated.curved_box.contains_points(pair.centerline).mean() > 0.6
        if is_here and generated not in other_lines and generated.curved_box.height < 1.6 * line.curved_box.height:
            box = tighten_text_box(generated.curved_box, instance.sample_image)
            box = replace(box, height=min(box.height, 1.25 * pair.element.curved_box.height))
            yield _to_polygon(
                instance.to_image(box.pad(0.08 * box.height).to_image_coordinates(make_local_grid(Size(9, 2))))
            )
