"""Turns the evidence about elements into states, and the states into a status. Nothing here reads an image."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..regions import ElementState, Kind
from .calibration import compute_defect_logit, compute_fidelity
from .evidence import Evidence


@dataclass(frozen=True)
class Thresholds:
    """Sizes are in pixels of the generated image."""

    # An element is defective from the first probability, and reported for review from that fraction of it.
    defect_probability: float = 0.5
    review_fraction: float = 0.9
    # An image is faulty, and is painted, only if one element gets this fraction of the way from `defect_probability`
    # to 1. Correct print that is misaligned looks wrong, so a poorly aligned shape with no other evidence needs more.
    confident_fraction: float = 0.5
    confident_shape_fraction: float = 0.8
    # An image model that got one element wrong has probably got others wrong. So in a faulty image their logits are
    # raised, and smaller ones are compared.
    faulty_image_logit: float = 1.0
    faulty_image_size_factor: float = 0.6
    min_visible_fraction: float = 0.3
    # A graphic that is partly out of view is foreshortened, and has no letters by which to align it.
    min_graphic_in_view_fraction: float = 0.8
    # Beyond this many degrees, a graphic that differs may only be distorted.
    max_graphic_yaw: float = 25.0
    # An element is located if its crops correlate, its text is similar, or its surroundings match.
    min_correlation: float = 0.45
    min_text_similarity: float = 0.4
    min_context_similarity: float = 0.6
    # Extra print is on the product if it has the reference's background, which must match closely on foreign patches.
    max_background_distance: float = 0.35
    max_foreign_background_distance: float = 0.1
    min_surface_similarity: float = 0.7
    # Below these, correct and wrong print look alike.
    min_line_height: float = 4.5
    min_numeral_side: float = 7.0
    min_graphic_side: float = 11.0
    # A reference that is less sharp than this, relative to the generated image, cannot verify it.
    min_sharpness_ratio: float = 0.3
    # Print is missing below this ratio of stroke contrasts, and invented above its reciprocal.
    missing_contrast_ratio: float = 0.25
    max_hue_mismatch: float = 0.4
    # These fractions of the visible detail prevent `clean`: in one element that was not compared, or in all of them.
    prominent_fraction: float = 0.2
    max_skipped_fraction: float = 0.35
    # So does one legible line of this height that was not compared.
    prominent_line_height: float = 10.0

    @classmethod
    def from_sensitivity(cls, sensitivity: float) -> Thresholds:
        return cls(defect_probability=min(max(1 - sensitivity, 0.1), 0.95))

    def get_confident_probability(self, evidence: Evidence) -> float:
        is_missing_or_invented = (
            not self.missing_contrast_ratio < evidence.contrast_ratio < 1 / self.missing_contrast_ratio
        )
        is_corroborated = evidence.text_log_ratio > 1 or evidence.is_well_aligned or is_missing_or_invented
        fraction = self.confident_fraction if is_corroborated else self.confident_shape_fraction
        return self.defect_probability + (1 - self.defect_probability) * fraction


@dataclass(frozen=True)
class Verdict:
    state: ElementState
    reason: str = ""
    # None where the element was not compared.
    probability: float | None = None
    # Set where the element is reported as a finding: a defective one, or an unverified one that is probably wrong.
    kind: Kind | None = None


BLURRED_REFERENCE = Verdict("unverified", "it is too blurred in the reference to check; supply a sharper photo")
NOT_LOCATED = Verdict("unverified", "it could not be located in the image; supply a photo from the same angle")


def decide_elements(evidence: Sequence[Evidence], thresholds: Thresholds) -> list[Verdict]:
    """Return the verdict of each element of one instance."""
    verdicts = [decide_element(item, thresholds) for item in evidence]
    is_confident = [
        (verdict.probability or 0) >= thresholds.get_confident_probability(item)
        for item, verdict in zip(evidence, verdicts, strict=True)
    ]
    if not any(is_confident):
        return list(map(demote_verdict, verdicts))
    return [
        verdict if confident else decide_element(item, thresholds, is_image_faulty=True)
        for item, verdict, confident in zip(evidence, verdicts, is_confident, strict=True)
    ]


def decide_element(evidence: Evidence, thresholds: Thresholds, is_image_faulty: bool = False) -> Verdict:
    is_foreshortened = evidence.yaw > 0 and not evidence.is_line
    if evidence.in_view_fraction < (
        thresholds.min_graphic_in_view_fraction if is_foreshortened else thresholds.min_visible_fraction
    ):
        return Verdict("not_visible", "it is outside the image, or on a side that faces away")
    if evidence.visible_fraction < thresholds.min_visible_fraction:
        return Verdict("not_visible", "something covers it")
    is_foreign = evidence.surface_similarity < thresholds.min_surface_similarity
    max_distance = thresholds.max_foreign_background_distance if is_foreign else thresholds.max_background_distance
    if evidence.is_extra and evidence.background_distance > max_distance:
        return Verdict("not_visible", "the reference does not show this surface")
    min_side = thresholds.min_numeral_side if evidence.is_text else thresholds.min_graphic_side
    min_size = thresholds.min_line_height if evidence.is_line else min_side
    if evidence.size < min_size * (thresholds.faulty_image_size_factor if is_image_faulty else 1):
        return Verdict("unverified", "it is too small in the image to check; generate a larger image")
    is_invented = evidence.is_extra and evidence.contrast_ratio > 1 / thresholds.missing_contrast_ratio
    is_blurred = evidence.sharpness_ratio < thresholds.min_sharpness_ratio or evidence.reference_size < 1.5 * min_side
    if is_blurred and not (evidence.is_line or is_invented):
        return BLURRED_REFERENCE

    logit_offset = thresholds.faulty_image_logit * is_image_faulty
    probability = float(1 / (1 + np.exp(-compute_defect_logit(evidence) - logit_offset)))
    kind, reason = _describe_defect(evidence, thresholds, is_invented)
    is_correlated = evidence.correlation >= thresholds.min_correlation
    if (
        probability < thresholds.defect_probability
        and is_correlated
        and evidence.hue_mismatch > thresholds.max_hue_mismatch
    ):
        probability, kind = max(probability, evidence.hue_mismatch**0.5), "appearance"
        reason = "its shape is right, but its color is not the reference's"
    if probability < thresholds.defect_probability * thresholds.review_fraction:
        return Verdict("matches", "", probability)
    has_similar_text = (
        bool(evidence.is_line and evidence.read) and evidence.text_similarity >= thresholds.min_text_similarity
    )
    # Around a rotated product, the surroundings stay in place while the print moves.
    has_context = evidence.context_similarity >= thresholds.min_context_similarity and not is_foreshortened
    is_distorted = is_foreshortened and evidence.yaw > thresholds.max_graphic_yaw
    if is_distorted or not (is_correlated or has_similar_text or has_context):
        return NOT_LOCATED
    return Verdict(
        "defective" if probability >= thresholds.defect_probability else "unverified", reason, probability, kind
    )


def demote_verdict(verdict: Verdict) -> Verdict:
    """Return `verdict` with a defect reduced to a finding for review, which is never painted."""
    return replace(verdict, state="unverified") if verdict.state == "defective" else verdict


def _describe_defect(evidence: Evidence, thresholds: Thresholds, is_invented: bool) -> tuple[Kind, str]:
    read, expected = evidence.read, evidence.expected
    if is_invented:
        return (
            "invented",
            f'reads "{read}" where the reference has no text' if read else "the reference has no mark here",
        )
    if evidence.contrast_ratio < thresholds.missing_contrast_ratio:
        return "missing", f'"{expected}" is missing' if expected else "a mark that the reference shows here is missing"
    if not expected:
        return "appearance", "the shape of this mark differs from the reference's"
    if read == expected:
        return "text", f'reads "{read}", but some strokes are malformed'
    return "text", (f'reads "{read}"' if read else "cannot be read") + f'; the reference says "{expected}"'


@dataclass(frozen=True)
class Summary:
    coverage: float
    fidelity: float
    # Why the image cannot be `clean` even without findings, or empty.
    review_reason: str


def summarize_verdicts(evidence: Sequence[Evidence], verdicts: Sequence[Verdict], thresholds: Thresholds) -> Summary:
    visible = [(item, v) for item, v in zip(evidence, verdicts, strict=True) if v.state != "not_visible"]
    total_detail = sum(item.visible_detail for item, _ in visible) or 1
    verified_detail = sum(item.visible_detail for item, verdict in visible if verdict.state != "unverified")
    coverage = verified_detail / total_detail
    probabilities = [verdict.probability for verdict in verdicts if verdict.probability is not None]
    skipped = [(item, verdict) for item, verdict in visible if verdict.probability is None]
    skipped_fraction = sum(item.visible_detail for item, _ in skipped) / total_detail if probabilities else 1

    def is_prominent(item: Evidence) -> bool:
        is_large_line = item.is_line and item.size >= thresholds.prominent_line_height
        return is_large_line or item.visible_detail >= thresholds.prominent_fraction * total_detail

    item, verdict = max(skipped, key=lambda e: (is_prominent(e[0]), e[0].visible_detail), default=(None, None))
    reason = ""
    if not evidence:
        reason = "the reference has no text or logo to check; supply a sharper photo that shows the product's print"
    elif not visible:
        reason = "none of the reference's text or logos is visible; supply a photo of the side that the image shows"
    elif item and verdict and (is_prominent(item) or skipped_fraction > thresholds.max_skipped_fraction):
        name = f'"{item.expected or item.read}"' if item.expected or item.read else "a mark"
        reason = f"{name} was not verified: {verdict.reason}"
    return Summary(coverage, compute_fidelity(probabilities, skipped_fraction), reason)
