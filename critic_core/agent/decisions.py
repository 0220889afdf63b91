"""The user's overrides: added, rejected and accepted regions, and corner pins.

Findings are matched to boxes by overlap, so stored decisions remain valid when the detector's boxes change.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..compositing.patch_masks import exclude_mask
from ..detection.annotations import (
    BoxesLike,
    apply_reference_boxes,
    create_box_findings,
    create_mask_findings,
    list_boxes,
    parse_box,
)
from ..detection.corner_pins import CornerPinsLike, apply_corner_pins, parse_corner_pins
from ..imaging.geometry import Box, Size
from ..imaging.types import ImageArray, Mask
from ..regions import AlignedPatch, Decisions, Finding, Inspection, rasterize_findings
from ..utils.validation import check_region_count

# The minimum intersection over the area of the smaller party for a box to match a finding.
MIN_MATCH_OVERLAP = 0.5
# An added region replaces the automatic findings that it covers by at least this fraction.
MIN_REPLACED_OVERLAP = 0.9


def parse_decisions(
    generated: ImageArray,
    references: Sequence[ImageArray],
    *,
    add_boxes: BoxesLike = (),
    add_mask: Mask | None = None,
    reject_boxes: BoxesLike = (),
    accept_boxes: BoxesLike = (),
    corner_pins: CornerPinsLike = (),
) -> Decisions:
    """Validate the decisions against the images. Boxes and pins are lists, or their text forms."""
    size = Size.from_image(generated)

    def parse_all(boxes: BoxesLike, name: str) -> tuple[Box, ...]:
        values = list_boxes(boxes)
        check_region_count(len(values))
        return tuple(parse_box(value, Box(0, 0, *size), name) for value in values)

    added_boxes = parse_all(add_boxes, "add_boxes")
    added = create_box_findings(added_boxes, size) + (() if add_mask is None else create_mask_findings(add_mask, size))
    return Decisions(
        add_boxes=added_boxes,
        reject_boxes=parse_all(reject_boxes, "reject_boxes"),
        accept_boxes=parse_all(accept_boxes, "accept_boxes"),
        corner_pins=parse_corner_pins(corner_pins, [Size.from_image(view) for view in references], size),
        added=tuple(replace(finding, decision="added") for finding in added),
    )


def apply_decisions(
    inspection: Inspection, decisions: Decisions, reference_boxes: BoxesLike = (), reference_view: int = 0
) -> Inspection:
    """Return `inspection` with the decisions applied and attached. Call it between detection and localization.

    `reference_boxes` index the findings of `inspection` and then the added ones, before any is rejected.
    """
    extended = replace(inspection, findings=(*inspection.findings, *decisions.added))
    findings = [
        finding
        for finding in apply_reference_boxes(extended, list_boxes(reference_boxes), reference_view).findings
        if finding.decision == "added" or not any(_is_replaced(finding, added) for added in decisions.added)
    ]
    findings = apply_corner_pins(inspection, findings, decisions.corner_pins)
    check_region_count(len(findings))
    decided = _filter_findings(inspection, findings, decisions)
    if decided.status == "clean" and any(finding.kind == "given" for finding in inspection.findings):
        reason = "every given region is rejected, so nothing was checked; run it again without boxes, mask or part"
        return replace(decided, status="needs_review", reason=reason)
    return decided


def filter_reinspection(reinspection: Inspection, decisions: Decisions) -> Inspection:
    """Apply `reject_boxes` and `accept_boxes` to the inspection of a repaired image."""
    return _filter_findings(reinspection, reinspection.findings, decisions)


def protect_rejected(patch: AlignedPatch, decisions: Decisions) -> AlignedPatch:
    """Return `patch` with opacity 0 inside `reject_boxes`."""
    rejected_mask = np.zeros(patch.opacity.shape, bool)
    for box in decisions.reject_boxes:
        rejected_mask[box.intersect(patch.box).relative_to(patch.box).slices] = True
    return exclude_mask(patch, rejected_mask)


def scale_decisions(decisions: Decisions, factor: float) -> Decisions:
    """Return the decisions for a generated image that was enlarged by `factor` after `apply_decisions`."""

    def scale_boxes(boxes: Sequence[Box]) -> tuple[Box, ...]:
        return tuple(Box.from_points(box.corners * factor) for box in boxes)

    return Decisions(
        add_boxes=scale_boxes(decisions.add_boxes),
        reject_boxes=scale_boxes(decisions.reject_boxes),
        accept_boxes=scale_boxes(decisions.accept_boxes),
        corner_pins=tuple(
            replace(pin, generated=tuple(map(tuple, np.multiply(pin.generated, factor).tolist())))
            for pin in decisions.corner_pins
        ),
    )


def match_findings(findings: Sequence[Finding], boxes: Sequence[Box]) -> set[Finding]:
    """Return the findings that each box mostly covers or, if it covers none, the one that best contains the box."""
    matches: set[Finding] = set()
    for box in boxes:
        covered = [finding for finding in findings if finding.box.intersection_over_area(box) > MIN_MATCH_OVERLAP]
        containing = [finding for finding in findings if box.intersection_over_area(finding.box) > MIN_MATCH_OVERLAP]
        matches.update(covered or sorted(containing, key=lambda finding: finding.box.area)[:1])
    return matches


def _is_replaced(finding: Finding, added: Finding) -> bool:
    """Return whether the outline of `added` covers `finding`, which would otherwise be repaired twice."""
    if finding.box.intersection_over_area(added.box) < MIN_REPLACED_OVERLAP:
        return False
    return bool(rasterize_findings([added], finding.box)[finding.mask > 0].mean() >= MIN_REPLACED_OVERLAP)


def _filter_findings(inspection: Inspection, findings: Sequence[Finding], decisions: Decisions) -> Inspection:
    """Drop the rejected findings, mark the accepted ones and update the status."""
    rejected = match_findings(findings, decisions.reject_boxes)
    accepted = match_findings(findings, decisions.accept_boxes)
    kept = tuple(
        replace(finding, doubtful=False, decision=finding.decision or "accepted") if finding in accepted else finding
        for finding in findings
        if finding not in rejected
    )
    if kept == inspection.findings:
        return replace(inspection, decisions=decisions)
    # `reason` holds the causes for review that no finding represents, such as an unverified element.
    had_confirmed_findings = any(not finding.doubtful for finding in inspection.findings)
    if any(not finding.doubtful for finding in kept):
        status = inspection.status if had_confirmed_findings else "defects"
    elif inspection.status == "no_match":
        status = "no_match"
    else:
        status = "needs_review" if kept or inspection.reason else "clean"
    return replace(inspection, status=status, findings=kept, decisions=decisions)
