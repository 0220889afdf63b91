"""Verifies patches against the reference, selects among alternatives, and keeps only what improved."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from ..compositing.blending import blend_patches
from ..compositing.patch_masks import get_painted_box, select_findings
from ..imaging.alpha import flatten_alpha, select_background_value
from ..imaging.geometry import Box
from ..regions import AlignedPatch, Finding, Inspection, RejectedPatch
from ..utils.parallel import map_in_threads
from ..utils.progress import check_cancelled
from .comparison import RegionComparison, RegisteredImage
from .criteria import (
    MAX_NEW_ERROR,
    VerificationResult,
    compute_cost,
    find_artifact,
    find_lack_of_improvement,
    is_well_located,
    measure_repair,
)
from .legibility import measure_legibility
from .similarity import SimilarityResult, compare_strokes, measure_context_correlation

type Candidate = AlignedPatch | RejectedPatch

# The differences from which an element that passed the detector is worth a transfer.
MIN_SUSPECT_MISMATCH = 0.08
MIN_SUSPECT_TILE_ERROR = 0.3
# A kept patch with a smaller cost, absolute or relative to the old mismatch, ends the search among the alternatives.
SUFFICIENT_COST = 0.032
SUFFICIENT_COST_RATIO = 0.15
# Added to the cost of each later alternative, because correctors list their preferred one first.
ORDER_COST = 0.012
# The cost of text that the recognizer cannot read at all.
ILLEGIBILITY_COST = 0.3


def verify_patches(
    inspection: Inspection, patches: Iterable[Candidate]
) -> tuple[list[AlignedPatch], dict[Finding, VerificationResult]]:
    """Return the parts of `patches` that pass verification, and a result for each of their findings.

    Patches that share a finding are alternatives, of which at most one is kept for it.
    """
    patches = list(patches)
    selections = select_patches(inspection, patches)
    results = {finding: result for finding, (_, result) in selections.items()}
    verified_patches = []
    for patch in patches:
        kept_findings = [each for each in patch.findings if selections[each][0] is patch and results[each].kept]
        if kept_findings and isinstance(patch, AlignedPatch):
            verified_patches.append(select_findings(patch, kept_findings))
    return verified_patches, results


def select_patches(
    inspection: Inspection, patches: Sequence[Candidate]
) -> dict[Finding, tuple[Candidate, VerificationResult]]:
    """Return for each finding of `patches` the candidate that verification ranks first, and its result."""
    findings = list(dict.fromkeys(finding for patch in patches for finding in patch.findings))
    selections = map_in_threads(
        lambda finding: _select_candidate(inspection, finding, [each for each in patches if finding in each.findings]),
        findings,
    )
    return dict(zip(findings, selections, strict=True))


def differs_from_reference(inspection: Inspection, finding: Finding) -> bool:
    """Return whether any glyph-sized tile of a located finding differs visibly from the reference."""
    comparison = RegionComparison(inspection, finding)
    return bool(compare_strokes(comparison, comparison.before).tile_errors.max() > MAX_NEW_ERROR)


def is_worth_redrawing(inspection: Inspection, finding: Finding) -> bool:
    """Return whether a located finding differs from the reference both overall and at its worst glyph."""
    comparison = RegionComparison(inspection, finding)
    similarity = compare_strokes(comparison, comparison.before)
    return bool(similarity.mismatch > MIN_SUSPECT_MISMATCH and similarity.tile_errors.max() > MIN_SUSPECT_TILE_ERROR)


def has_valid_correspondence(inspection: Inspection, finding: Finding) -> bool:
    """Return whether a located finding, or the layout around it, agrees with its place in the reference."""
    comparison = RegionComparison(inspection, finding)
    return is_well_located(
        compare_strokes(comparison, comparison.before).mismatch, measure_context_correlation(comparison)
    )


def _select_candidate(
    inspection: Inspection, finding: Finding, candidates: Sequence[Candidate]
) -> tuple[Candidate, VerificationResult]:
    parts = {patch: select_findings(patch, [finding]) for patch in candidates if isinstance(patch, AlignedPatch)}
    if not parts:
        rejected = candidates[0]
        assert isinstance(rejected, RejectedPatch)
        return rejected, VerificationResult(False, rejected.reason)
    if finding.source is None:
        return candidates[0], VerificationResult(False, "no reference view shows this region, so it cannot be verified")
    verifier = _RegionVerifier(inspection, finding, Box.union(map(get_painted_box, parts.values())))
    ranked = []
    for index, (patch, part) in enumerate(parts.items()):
        check_cancelled()
        best_cost = min((entry[1] for entry in ranked if not entry[0]), default=np.inf)
        result, cost = verifier.verify_patch(part, best_cost - ORDER_COST * index)
        ranked.append((not result.kept, cost + ORDER_COST * index, patch, result))
        if result.kept and cost < max(SUFFICIENT_COST, SUFFICIENT_COST_RATIO * result.metrics["mismatch_before"]):
            break
    return min(ranked, key=lambda entry: entry[:2])[2:]


class _RegionVerifier:
    """Verifies the alternative patches of one finding, and measures the unrepaired region only once."""

    def __init__(self, inspection: Inspection, finding: Finding, painted_box: Box) -> None:
        self._comparison = RegionComparison(inspection, finding, painted_box)

    @cached_property
    def _context_correlation(self) -> float:
        return measure_context_correlation(self._comparison)

    @cached_property
    def _old_similarity(self) -> SimilarityResult:
        return compare_strokes(self._comparison, self._comparison.before)

    def verify_patch(self, patch: AlignedPatch, max_cost: float) -> tuple[VerificationResult, float]:
        """Return the result and the cost of `patch`. Above `max_cost` it fails without being read."""
        comparison = self._comparison
        if not comparison.visible_mask[comparison.finding_mask].any():
            return VerificationResult(False, "it is hidden, or not on the product"), np.inf
        after = self._apply_patch(patch)
        if after is None:
            return VerificationResult(False, "the patch changes nothing"), np.inf
        metrics = measure_repair(comparison, after, self._old_similarity, self._context_correlation)
        cost = compute_cost(metrics)
        if reason := find_artifact(comparison, metrics):
            return VerificationResult(False, reason, metrics), cost
        if cost > max_cost:
            return VerificationResult(False, "another patch is closer to the reference", metrics), cost
        if legibility := measure_legibility(comparison, after):
            metrics |= {"text_before": round(legibility.before, 3), "text_after": round(legibility.after, 3)}
            cost += ILLEGIBILITY_COST * max(legibility.reference - legibility.after, 0)
        if reason := find_lack_of_improvement(comparison, metrics, legibility):
            return VerificationResult(False, reason, metrics), cost
        return VerificationResult(True, "it is closer to the reference, and fits its surroundings", metrics), cost

    def _apply_patch(self, patch: AlignedPatch) -> RegisteredImage | None:
        """Return the repaired region, or None if it is unchanged."""
        image = self._comparison.inspection.generated
        box = self._comparison.frame.box
        crop, _ = blend_patches(image[box.slices], [replace(patch, box=patch.box.relative_to(box))])
        if np.abs(crop - image[box.slices]).max() < 1 / 255:
            return None
        return self._comparison.register_image(flatten_alpha(crop, select_background_value(image)))
