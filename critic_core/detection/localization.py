"""Finds the reference content that corresponds to a region that a user or a VLM marked."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..imaging.affine import get_scale_factor
from ..imaging.curved_box import CurvedBox
from ..imaging.geometry import Box
from ..imaging.morphology import dilate_mask
from ..imaging.resampling import remap_image
from ..imaging.strokes import compute_stroke_response, estimate_stroke_contrast, select_components
from ..imaging.types import BinaryMask
from ..models.change_detector import predict_changes
from ..regions import Correspondence, Finding, Inspection, Surface
from ..registration.aligned_pair import AlignedPair, create_correspondence
from ..registration.element_alignment import align_element, extract_aligned_pair
from ..registration.elements import ReferenceElement
from ..registration.instance import RegisteredInstance, register_instances
from ..utils.progress import enter_stage, track_progress
from .detector import get_detector_state
from .visibility import create_surface, get_occlusion_mask

# A region that contains this fraction of a line or of a graphic means all of it.
_WHOLE_LINE_FRACTION, _WHOLE_GRAPHIC_FRACTION = 0.7, 0.45

Aligner = Callable[[RegisteredInstance, ReferenceElement], AlignedPair]


class _Candidate(NamedTuple):
    quality: float
    source: Correspondence
    pairs: list[AlignedPair]


def locate_findings(inspection: Inspection) -> Inspection:
    """Give a source to each finding that lacks one, unless no view shows its position."""
    if all(finding.source for finding in inspection.findings):
        return inspection
    if state := get_detector_state(inspection):
        instances = [result.instance for result in state.results]
    else:
        with enter_stage("registering the product", 0, 0.8):
            instances = register_instances(inspection.models, inspection.generated, inspection.references)
    align = cache(align_element)
    findings, pairs = [], []
    for finding in track_progress(inspection.findings):
        candidates = [] if finding.source else [_locate_in_instance(finding, instance, align) for instance in instances]
        best = max(filter(None, candidates), key=lambda candidate: candidate.quality, default=None)
        findings.append(replace(finding, source=best.source) if best else finding)
        pairs += best.pairs if best else []
    return replace(
        inspection,
        findings=tuple(findings),
        subject=inspection.subject or (Box.union(instance.box for instance in instances) if instances else None),
        surfaces=inspection.surfaces or tuple(_create_surface(instance, pairs) for instance in instances),
    )


def _create_surface(instance: RegisteredInstance, pairs: Sequence[AlignedPair]) -> Surface:
    occlusions = []
    for pair in dict.fromkeys(pair for pair in pairs if pair.instance is instance):
        changes = predict_changes(instance.models, pair.reference, pair.generated)
        occlusions.append((pair, get_occlusion_mask(pair, changes.occlusion_probability)))
    return create_surface(instance, occlusions)


def _locate_in_instance(finding: Finding, instance: RegisteredInstance, align: Aligner) -> _Candidate | None:
    product = instance.product
    generated_box = CurvedBox.from_box(Box.from_points(instance.to_frame(finding.box.corners)).pad(1))
    expected_points = instance.field.backward(generated_box.make_grid(8))
    search_box = Box.from_points(expected_points).pad(round(0.15 * product.frame.area**0.5))
    nearby = [element for element in product.elements if element.curved_box.box.intersect(search_box).area]
    pairs, reference_points = _select_elements(finding, [align(instance, element) for element in nearby])
    if not pairs:
        if remap_image(np.pad(product.mask, 1), expected_points + 1).mean() < 0.3:
            return None
        pairs = [_align_region(instance, generated_box)]
        reference_points = _get_stroke_points(pairs[0], _get_finding_mask(finding, pairs[0]))
    if not len(reference_points) or not (source := create_correspondence(pairs, reference_points)):
        return None
    similarity = product.sample_map(instance.match_similarity, expected_points).mean()
    correlation = np.mean([pair.correlation for pair in pairs])
    resolution = min(get_scale_factor(source.to_reference), 2)
    return _Candidate(float(correlation + similarity + 0.15 * resolution), source, pairs)


def _select_elements(finding: Finding, pairs: Sequence[AlignedPair]) -> tuple[list[AlignedPair], NDArray]:
    """Return the elements in `finding` and their reference points, or nothing if they leave most of it empty."""
    selected, reference_points, covered_boxes = [], [], []
    for pair in pairs:
        is_inside, is_line = _get_finding_mask(finding, pair)[pair.inner_box.slices], bool(pair.element.line)
        # A region can take some words out of a line, but a sliver of the next line is accidental.
        columns = (is_inside.mean(0) > 0.5) & is_line
        columns |= is_inside.mean() > (_WHOLE_LINE_FRACTION if is_line else _WHOLE_GRAPHIC_FRACTION)
        is_artwork = not pair.element.is_text and pair.image_box.area > 1.6 * finding.box.area
        if columns.sum() >= min(0.7 * len(is_inside), len(columns)) and not is_artwork:
            region = np.zeros(pair.reference.shape[:2], bool)
            region[pair.inner_box.pad(1).slices] = np.pad(columns, 1, "edge")
            selected.append(pair)
            reference_points.append(_get_stroke_points(pair, region))
            covered_boxes.append(Box.from_points(pair.image_points[pair.inner_box.slices][:, columns]))
    if not selected or finding.box.intersection_over_area(Box.union(covered_boxes)) < 0.45:
        return [], np.zeros((0, 2))
    return selected, np.concatenate(reference_points)


def _get_stroke_points(pair: AlignedPair, region: BinaryMask) -> NDArray:
    """Return the reference points of `region`: only those of its strokes, if the rest is a plain background."""
    if region.any():
        response = compute_stroke_response(pair.reference, region, min(pair.inner_box.size))
        contrast = estimate_stroke_contrast(response, region)
        strokes = dilate_mask(select_components(response > 0.3 * contrast, dilate_mask(region, 5)), 3) & region
        background = response[region & ~strokes]
        if contrast > 0.1 and strokes.any() and background.size and np.percentile(background, 90) < 0.25 * contrast:
            region = strokes
    return pair.reference_points[region]


def _align_region(instance: RegisteredInstance, generated_box: CurvedBox) -> AlignedPair:
    coarse = extract_aligned_pair(instance, generated_box)
    refined = align_element(instance, coarse.element)
    return refined if refined.correlation > max(0.45, coarse.correlation) else coarse


def _get_finding_mask(finding: Finding, pair: AlignedPair) -> BinaryMask:
    return remap_image(np.pad(finding.mask, 1), pair.image_points - finding.box[:2] + 1) > 0.5
