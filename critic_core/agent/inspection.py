"""Detection and localization from the user's regions, the detector and a VLM. A VLM's boxes are always verified."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from .. import defaults, vlm
from ..detection.annotations import apply_reference_boxes
from ..errors import CriticError
from ..imaging.geometry import Box, Size
from ..imaging.types import ImageArray
from ..model_store import ModelStore, get_default_store
from ..regions import Correspondence, Finding, Inspection
from ..utils.validation import check_region_count, check_size, check_view_count
from ..verification.verifier import differs_from_reference, has_valid_correspondence

Role = Literal["detect", "find", "tag"]
ROLES: tuple[Role, ...] = ("detect", "find", "tag")

# A VLM's box that covers a larger fraction of the product does not mark a detail.
MAX_PROPOSAL_FRACTION = 0.35


@dataclass(frozen=True)
class Assistant:
    """A VLM and its roles. It also grounds a `part` whenever one is named."""

    model: vlm.Vlm
    roles: Collection[Role] = ROLES


def detect_defects(
    generated: ImageArray,
    references: Sequence[ImageArray],
    manual_findings: Sequence[Finding] = (),
    *,
    sensitivity: float = defaults.SENSITIVITY,
    assistant: Assistant | None = None,
    part: str = "",
    models: ModelStore | None = None,
) -> Inspection:
    """Return the findings of `generated`. `manual_findings` replace detection, and otherwise a `part` does."""
    check_view_count(len(references))
    check_region_count(len(manual_findings))
    check_size(Size.from_image(generated), "The generated image")
    for reference in references:
        check_size(Size.from_image(reference), "The reference")
    models = models or get_default_store()
    inspection = Inspection(generated, tuple(references), "needs_review", models=models, sensitivity=sensitivity)
    if manual_findings:
        return replace(inspection, status="defects", findings=tuple(manual_findings))
    if part.strip():
        return _ground_part(inspection, assistant, part)
    from ..detection.detector import inspect_image

    inspection = inspect_image(generated, inspection.references, sensitivity=sensitivity, models=models)
    inspection = replace(inspection, sensitivity=sensitivity)
    if assistant and "detect" in assistant.roles and inspection.status != "no_match":
        return _add_vlm_findings(inspection, assistant.model)
    return inspection


def localize_findings(
    inspection: Inspection,
    reference_boxes: Sequence[Sequence[float] | None] = (),
    view: int = 0,
    assistant: Assistant | None = None,
) -> Inspection:
    """Give each finding a correspondence: from `reference_boxes`, else from registration, else from the VLM."""
    inspection = _locate_by_registration(apply_reference_boxes(inspection, reference_boxes, view))
    if not (assistant and "find" in assistant.roles):
        return inspection
    findings = tuple(
        finding if finding.source or finding.doubtful else _locate_by_vlm(assistant.model, inspection, finding)
        for finding in inspection.findings
    )
    return replace(inspection, findings=findings)


def is_overlapping(first: Box, second: Box) -> bool:
    """Return whether more than half of either box lies inside the other."""
    return max(first.intersection_over_area(second), second.intersection_over_area(first)) > 0.5


def _locate_by_registration(inspection: Inspection) -> Inspection:
    if all(finding.source or finding.doubtful for finding in inspection.findings):
        return inspection
    from ..detection.localization import locate_findings

    return locate_findings(inspection)


def _locate_by_vlm(model: vlm.Vlm, inspection: Inspection, finding: Finding) -> Finding:
    for view, reference in enumerate(inspection.references):
        if box := vlm.find_in_reference(model, inspection.generated, finding.box, reference):
            located = replace(finding, source=Correspondence.from_boxes(finding.box, view, box))
            if has_valid_correspondence(inspection, located):
                return located
    return finding


def _ground_part(inspection: Inspection, assistant: Assistant | None, part: str) -> Inspection:
    if assistant is None:
        raise CriticError(f"Finding {part!r} by its name needs a VLM. Name one, or give a box or a mask.")
    box = vlm.ground(assistant.model, inspection.generated, part)
    if box is None:
        return replace(inspection, reason=f"the VLM gave no box for {part!r}; reword the part, or give a box")
    proposal = Finding(box, "given", 0.5, f"the VLM's box for {part!r}")
    return _merge_vlm_proposals(replace(inspection, status="clean"), [proposal])


def _add_vlm_findings(inspection: Inspection, model: vlm.Vlm) -> Inspection:
    view = next((finding.source.view for finding in inspection.findings if finding.source), 0)
    answer = vlm.find_inconsistencies(model, inspection.generated, inspection.references[view])
    proposals: list[Finding] = []
    for box, label in zip(answer.boxes, answer.labels, strict=True):
        known_findings = [finding for finding in (*inspection.findings, *proposals) if not finding.doubtful]
        if not any(is_overlapping(box, finding.box) for finding in known_findings):
            proposals.append(
                Finding(box, "appearance", 0.5, f"the VLM says: {label}" if label else "marked by the VLM")
            )
    inspection = _merge_vlm_proposals(inspection, proposals)
    if answer.complete:
        return inspection
    reason = "the VLM's reply could not be read in full; run it again, or without the VLM's detect role"
    return replace(inspection, status="needs_review", reason=reason)


def _merge_vlm_proposals(inspection: Inspection, proposals: Sequence[Finding]) -> Inspection:
    """Add `proposals` to the findings. Those that the images do not confirm are marked doubtful."""
    if not proposals:
        return inspection
    located = _locate_by_registration(replace(inspection, findings=tuple(proposals)))
    checked_proposals = []
    for proposal in located.findings:
        reason = _get_rejection_reason(inspection, proposal)
        checked_proposals.append(
            replace(proposal, doubtful=True, reason=f"{proposal.reason}, but {reason}") if reason else proposal
        )
    confirmed_boxes = [proposal.box for proposal in checked_proposals if not proposal.doubtful]
    # A confirmed proposal replaces the doubtful findings that it overlaps.
    findings = [
        finding
        for finding in inspection.findings
        if not (finding.doubtful and any(is_overlapping(finding.box, box) for box in confirmed_boxes))
    ]
    status = "defects" if confirmed_boxes or inspection.status == "defects" else "needs_review"
    return replace(located, findings=(*findings, *checked_proposals), status=status)


def _get_rejection_reason(inspection: Inspection, proposal: Finding) -> str | None:
    if proposal.box.area > MAX_PROPOSAL_FRACTION * (inspection.subject or Box.from_image(inspection.generated)).area:
        return "the box is too large to be a detail"
    if proposal.source is None:
        return "the box is not on a part of the product that a reference shows"
    if not differs_from_reference(inspection, proposal):
        return "it looks the same in the reference"
    return None
