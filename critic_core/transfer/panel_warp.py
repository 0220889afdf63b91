"""Selects the warp of each finding. A more flexible model is used only where the glyphs confirm it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.sparse.csgraph import connected_components

from ..crops import crop_opaque
from ..imaging.affine import get_scale_factor, invert_transform, transform_points
from ..imaging.correlation import compute_ncc
from ..imaging.geometry import Box, Size
from ..imaging.morphology import compute_distance_transform
from ..imaging.resampling import remap_image, resize_image
from ..regions import Correspondence, Finding, Inspection, rasterize_findings
from ..registration.template_matching import (
    apply_band_pass,
    estimate_smooth_flow,
    generate_tilts,
    match_template,
    refine_affine,
)
from .reference_warp import (
    MIN_LINE_ASPECT,
    PointMap,
    WorkingFrame,
    create_affine_map,
    create_curved_map,
    estimate_background_color,
    estimate_line_height,
    estimate_thickness,
    fit_cylinder,
    is_single_line,
    sample_reference,
)

# The NCC with the generated image above which a refined warp, or a warp with folds, is trusted.
MIN_REFINED_CORRELATION = 0.6
MIN_FOLD_CORRELATION = 0.72
# The same for a warp with folds, on the glyphs that match.
MIN_MATCHED_GLYPH_CORRELATION = 0.9
# Above this NCC the context confirms the initial warp, which then gives way only to nearly identical glyphs.
MIN_CONTEXT_CORRELATION = 0.85
# The gain in NCC that a more flexible model must achieve.
MIN_CORRELATION_GAIN = 0.04
# A refinement that scales the print by more than this along any axis is trusted only for nearly identical glyphs.
MAX_REFINEMENT_SCALE = 1.15
# The largest distance between a finding's own warp and its panel's, in line heights.
MAX_PANEL_DEVIATION = 0.25
# The weight of an element without a defect in a panel's fit, relative to a finding.
MATCHED_ELEMENT_WEIGHT = 3
# A shorter finding does not constrain a curvature.
MIN_CURVED_ASPECT = 4
# The smoothness of each pass that follows folds, in line heights.
FOLD_SIGMA = 0.3
FOLD_PASS_COUNT = 2


def fit_panel_maps(inspection: Inspection, findings: Sequence[Finding]) -> dict[Finding, PointMap]:
    """Fit one map to each group of adjacent findings and elements. Findings that disagree with it are left out."""
    members = [(each.box, each.source, 1) for each in findings if each.decision != "pinned"]
    members += [
        (each.box, each.source, MATCHED_ELEMENT_WEIGHT) for each in inspection.elements if each.state == "matches"
    ]
    members = [(box, source, weight) for box, source, weight in members if source and source.control_points is not None]
    if len(members) < 2:
        return {}
    adjacency = [[_is_same_panel(*first[:2], *second[:2]) for second in members] for first in members]
    panel_count, labels = connected_components(np.array(adjacency), directed=False)
    maps = {}
    for label in range(panel_count):
        panel = {source: weight for (_, source, weight), each in zip(members, labels, strict=True) if each == label}
        if len(panel) < 2:
            continue
        points = [np.asarray(source.control_points) for source in panel]
        weights = np.repeat(list(panel.values()), [len(each) for each in points])
        panel_map = fit_cylinder(np.concatenate(points), weights)
        maps |= {each: panel_map for each in findings if each.source in panel and _is_consistent(each, panel_map)}
    return maps


def estimate_warp(
    inspection: Inspection, finding: Finding, panel_map: PointMap | None, *, is_rigid: bool = False
) -> PointMap:
    """Return the map that places the reference's content on `finding`.

    `is_rigid` skips the alignment to the old glyphs, unless two boxes are all that is known.
    """
    source = finding.source
    assert source
    thickness = estimate_thickness(finding)
    is_line = max(finding.box.size) > MIN_LINE_ASPECT * thickness
    is_long = max(finding.box.size) > MIN_CURVED_ASPECT * thickness
    if finding.decision == "pinned":
        return create_curved_map(source)
    initial = panel_map or (create_curved_map(source) if is_long else create_affine_map(source))
    # Two boxes say nothing about the tilt of their content.
    has_boxes_only = source.control_points is None
    if is_rigid and not has_boxes_only:
        return initial
    box = finding.box.pad(round(estimate_line_height(finding)) + 4).intersect(Box.from_image(inspection.generated))
    frame = WorkingFrame.from_finding(finding, box)
    grid = frame.make_grid()
    to_frame = invert_transform(frame.to_image)
    background_color = estimate_background_color(inspection.generated, finding)
    mask = compute_distance_transform(frame.resize_mask(rasterize_findings([finding], box))) <= 0.1 * frame.line_height
    fixed = apply_band_pass(resize_image(crop_opaque(inspection.generated, box), frame.size), 1.3)

    def render(point_map: PointMap) -> NDArray:
        return apply_band_pass(
            sample_reference(inspection.references[source.view], point_map(grid), background_color), 1.3
        )

    def prepend(frame_map: PointMap, point_map: PointMap) -> PointMap:
        return lambda points: point_map(transform_points(frame.to_image, frame_map(transform_points(to_frame, points))))

    moving = render(initial)
    radius = Size(*[round(0.4 * frame.line_height)] * 2)
    tilts = list(generate_tilts(finding.box.size)) if has_boxes_only else []
    transform = match_template(fixed, moving, mask, radius, tilts)
    transform = refine_affine(fixed, moving, mask, transform, 0.3 * frame.line_height)
    refined = prepend(lambda points: transform_points(transform, points), initial)

    def correlate(rendered: NDArray, weights: NDArray = mask) -> float:
        return compute_ncc(fixed, rendered, weights, zero_mean=False)

    is_confirmed = (
        correlate(moving, compute_distance_transform(mask) > 0.3 * frame.line_height) > MIN_CONTEXT_CORRELATION
    )
    is_rescaled = np.abs(np.log(np.linalg.svd(transform[:, :2], compute_uv=False))).max() > np.log(MAX_REFINEMENT_SCALE)
    if is_confirmed or (is_rescaled and not has_boxes_only):
        min_correlation = MIN_CONTEXT_CORRELATION
    else:
        min_correlation = 0.3 if has_boxes_only and is_line else MIN_REFINED_CORRELATION
    best = initial
    if correlate(rendered := render(refined)) > max(min_correlation, correlate(moving) + MIN_CORRELATION_GAIN):
        best, moving = refined, rendered

    # The flow is smoothed along one baseline, and a panel has several.
    if not is_single_line(finding):
        return best

    def follow_flow(point_map: PointMap, rendered: NDArray, across_only: bool) -> tuple[PointMap, NDArray, NDArray]:
        flow, weights = estimate_smooth_flow(
            fixed, rendered, mask, FOLD_SIGMA * frame.line_height, across_only=across_only
        )
        point_map = prepend(lambda points: points + remap_image(flow, points), point_map)
        return point_map, render(point_map), weights

    folded, rendered = best, moving
    for pass_number in range(1, FOLD_PASS_COUNT + 1):
        folded, rendered, weights = follow_flow(folded, rendered, True)
        # Bending a glyph towards a wrong one also raises the NCC, so the gain is measured on the glyphs that match.
        gain = correlate(rendered, weights) - correlate(moving, weights)
        if correlate(rendered) < MIN_REFINED_CORRELATION or gain < MIN_CORRELATION_GAIN * pass_number / FOLD_PASS_COUNT:
            return best
    if correlate(rendered) < MIN_FOLD_CORRELATION or correlate(rendered, weights) < MIN_MATCHED_GLYPH_CORRELATION:
        return best
    # A surface that is folded across the line is also stretched along it.
    for _ in range(FOLD_PASS_COUNT):
        folded, rendered, _ = follow_flow(folded, rendered, False)
    return folded


def _is_same_panel(first_box: Box, first: Correspondence, second_box: Box, second: Correspondence) -> bool:
    """Return whether two regions are adjacent and the map of the first predicts the position of the second."""
    scale = get_scale_factor(first.to_reference)
    thickness = max(min(first.box.size), min(second.box.size)) / max(scale, 1e-6)
    if first.view != second.view or not first_box.pad(round(1.5 * thickness)).intersect(second_box).area:
        return False
    center = np.array([second_box.center])
    error = transform_points(first.to_reference, center) - transform_points(second.to_reference, center)
    return bool(np.linalg.norm(error) < scale * thickness)


def _is_consistent(finding: Finding, panel_map: PointMap) -> bool:
    assert finding.source
    generated_points, reference_points = np.split(np.asarray(finding.source.control_points), 2, 1)
    errors = np.linalg.norm(panel_map(generated_points) - reference_points, axis=1)
    max_error = MAX_PANEL_DEVIATION * estimate_line_height(finding) * get_scale_factor(finding.source.to_reference)
    return bool(np.percentile(errors, 90) < max_error)
