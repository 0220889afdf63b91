"""Verifies and applies patches, and decides the status of the result. The agent and CriticVerify share it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from ..compositing.blending import blend_patches
from ..compositing.patch_masks import exclude_findings, get_painted_box, restrict_to_surface, select_findings
from ..regions import AlignedPatch, Finding, Inspection, RejectedPatch
from ..reporting.report import Attempt, Outcome, Region
from ..utils.progress import enter_stage
from ..verification.criteria import VerificationResult
from ..verification.verifier import verify_patches
from .decisions import filter_reinspection, match_findings, protect_rejected
from .inspection import is_overlapping


class RepairSession:
    """The generated image of one inspection, with the patches that have been applied to it so far."""

    def __init__(self, inspection: Inspection) -> None:
        self.inspection = inspection
        self.image = inspection.generated
        self._mask = np.zeros(self.image.shape[:2], np.float32)
        self._patches: list[AlignedPatch] = []
        self._final_inspection: Inspection | None = None
        # The first patch proposed for each finding, which `accept_boxes` applies if verification keeps none.
        self._first_patches: dict[Finding, AlignedPatch] = {}

    def verify_patches(
        self, findings: Sequence[Finding], patches: Iterable[AlignedPatch | RejectedPatch]
    ) -> tuple[list[AlignedPatch], dict[Finding, VerificationResult]]:
        """Return the parts of `patches` that pass verification, and a result for each of `findings`."""
        inspection = replace(self.inspection, generated=self.image, findings=tuple(findings))
        repaired_findings = [finding for patch in self._patches for finding in patch.findings]
        restricted_patches = [
            protect_rejected(
                exclude_findings(restrict_to_surface(patch, inspection), repaired_findings), inspection.decisions
            )
            if isinstance(patch, AlignedPatch)
            else patch
            for patch in patches
        ]
        for patch in restricted_patches:
            if isinstance(patch, AlignedPatch):
                self._first_patches = dict.fromkeys(patch.findings, patch) | self._first_patches
        verified_patches, results = verify_patches(inspection, restricted_patches)
        no_proposal = VerificationResult(False, "the corrector proposed nothing")
        return verified_patches, {finding: results.get(finding, no_proposal) for finding in findings}

    def apply_patches(self, patches: Sequence[AlignedPatch]) -> None:
        if patches:
            self._patches += patches
            self.image, self._mask = blend_patches(self.inspection.generated, self._patches)
            self._final_inspection = None

    def reinspect(self) -> Inspection | None:
        """Return the detector's inspection of the current image.

        Returns None if nothing has changed, or if the product was never registered because the user supplied both
        boxes of every region.
        """
        if self._final_inspection is None and self._patches and self.inspection.subject is not None:
            from ..detection.detector import inspect_image, reinspect_image

            inspection = self.inspection
            sensitivity = inspection.sensitivity
            if inspection.scale == 1:
                changed_boxes = [get_painted_box(patch) for patch in self._patches]
                reinspection = reinspect_image(inspection, self.image, changed_boxes, sensitivity=sensitivity)
            else:
                # The first inspection saw the image at another size, so none of its results can be reused.
                reinspection = inspect_image(
                    self.image, inspection.references, sensitivity=sensitivity, models=inspection.models
                )
            self._final_inspection = filter_reinspection(reinspection, self.inspection.decisions)
        return self._final_inspection

    def build_outcome(self, regions: Sequence[Region], engine: str, tag: str | None = None) -> Outcome:
        """Return the outcome for `regions`. A repaired region that the detector still reports becomes `improved`."""
        regions = [each for each in self._apply_accepted_patches(regions) if each.changed or not each.finding.optional]
        final_inspection = self.reinspect()
        defects = [each for each in final_inspection.findings if not each.doubtful] if final_inspection else []
        regions = [
            replace(region, verdict="improved")
            if region.verdict == "fixed" and any(is_overlapping(region.finding.box, each.box) for each in defects)
            else region
            for region in regions
        ]
        patches = tuple(self._patches)
        return Outcome(self.inspection, self.image, self._mask, tuple(regions), engine, tag, final_inspection, patches)

    def _apply_accepted_patches(self, regions: Sequence[Region]) -> list[Region]:
        """Apply the rolled-back repairs under `accept_boxes`, and return `regions` with their verdicts updated."""
        accepted = match_findings([region.finding for region in regions], self.inspection.decisions.accept_boxes)
        findings = [
            region.finding
            for region in regions
            if region.verdict == "rolled_back" and region.finding in accepted & self._first_patches.keys()
        ]
        self.apply_patches([select_findings(self._first_patches[finding], [finding]) for finding in findings])
        return [replace(region, verdict="accepted") if region.finding in findings else region for region in regions]


def is_user_directed(inspection: Inspection) -> bool:
    """Return whether regions that the user gave replaced detection."""
    return any(finding.kind == "given" and finding.decision != "added" for finding in inspection.findings)


def record_attempt(
    region: Region, result: VerificationResult, round_number: int, engine: str, strategy_name: str
) -> Region:
    """Return `region` with one more attempt, and the verdict that follows from it."""
    attempt = Attempt(round_number, engine, strategy_name, result.kept, result.reason, result.metrics)
    return replace(region, verdict="fixed" if result.kept else "rolled_back", attempts=(*region.attempts, attempt))


def apply_verified_patches(inspection: Inspection, patches: Sequence[AlignedPatch | RejectedPatch]) -> Outcome:
    """Verify `patches` in one round, apply those that pass, and inspect the result."""
    session = RepairSession(inspection)
    engines = {finding: patch.engine for patch in patches for finding in patch.findings}
    with enter_stage("verify", 0, 0.5):
        verified_patches, results = session.verify_patches(list(engines), patches)
    session.apply_patches(verified_patches)
    regions = [
        record_attempt(region, results[region.finding], 1, engines[region.finding], "as found")
        if region.finding in engines
        else region
        for region in map(Region.from_finding, inspection.findings)
    ]
    with enter_stage("check the result", 0.5, 1):
        return session.build_outcome(regions, next(iter(engines.values()), "external"))
