"""The decision logic, on evidence that needs no image."""

from dataclasses import replace

import pytest

from critic_core.detection.decision import Thresholds, decide_element, decide_elements, summarize_verdicts
from critic_core.detection.evidence import Evidence

THRESHOLDS = Thresholds()
CORRECT = Evidence(expected="SPF 50", read="SPF 50")
MISSPELLED = replace(CORRECT, read="SPF 30", text_log_ratio=15, text_similarity=0.8, peak_logit=2, edit_logit=2)
GRAPHIC = Evidence(is_line=False, is_text=False, size=40)
WRONG_GRAPHIC = replace(GRAPHIC, peak_logit=4, mean_probability=0.8, correlation=0.3, rigid_correlation=0.2)


def summarize(*evidence):
    return summarize_verdicts(evidence, decide_elements(evidence, THRESHOLDS), THRESHOLDS)


@pytest.mark.parametrize(
    ("evidence", "state", "kind", "reason"),
    [
        (CORRECT, "matches", None, ""),
        (GRAPHIC, "matches", None, ""),
        (MISSPELLED, "defective", "text", 'reads "SPF 30"; the reference says "SPF 50"'),
        (replace(MISSPELLED, read="", contrast_ratio=0.05), "defective", "missing", '"SPF 50" is missing'),
        (WRONG_GRAPHIC, "defective", "appearance", "shape"),
        (replace(WRONG_GRAPHIC, is_extra=True, contrast_ratio=20), "defective", "invented", "no mark"),
        (replace(CORRECT, read="SPF 5Q", text_log_ratio=7, text_similarity=0.8), "defective", "text", "5Q"),
        (replace(CORRECT, peak_logit=4), "defective", "text", "malformed"),
        (replace(CORRECT, peak_logit=4, correlation=0.7, visible_fraction=0.7), "matches", None, ""),
        (replace(CORRECT, peak_logit=4, size=5), "matches", None, ""),
        (replace(CORRECT, hue_mismatch=0.8), "defective", "appearance", "color"),
        (replace(MISSPELLED, visible_fraction=0.1), "not_visible", None, "covers"),
        (replace(MISSPELLED, visible_fraction=0, in_view_fraction=0), "not_visible", None, "outside the image"),
        (replace(WRONG_GRAPHIC, yaw=40), "unverified", None, "same angle"),
        (replace(GRAPHIC, reference_size=10), "unverified", None, "sharper photo"),
        (replace(CORRECT, size=3), "unverified", None, "too small"),
        (replace(GRAPHIC, sharpness_ratio=0.2), "unverified", None, "sharper photo"),
    ],
)
def test_element_state(evidence, state, kind, reason):
    verdict = decide_element(evidence, THRESHOLDS)
    assert (verdict.state, verdict.kind) == (state, kind)
    assert reason in verdict.reason
    assert bool(verdict.reason) == (state != "matches")


def test_partly_occluded_line_is_still_compared():
    assert decide_element(replace(MISSPELLED, visible_fraction=0.5), THRESHOLDS).state == "defective"


def test_probability_below_the_threshold_is_reported_for_review():
    probability = decide_element(MISSPELLED, THRESHOLDS).probability
    verdict = decide_element(MISSPELLED, Thresholds(defect_probability=probability + 0.001))
    assert (verdict.state, verdict.kind) == ("unverified", "text")


def test_lone_uncertain_defect_is_not_painted():
    probability = decide_element(MISSPELLED, THRESHOLDS).probability
    (verdict,) = decide_elements([MISSPELLED], Thresholds(defect_probability=probability - 0.001))
    assert (verdict.state, verdict.kind) == ("unverified", "text")


def test_element_that_cannot_be_located_is_not_a_finding():
    verdict = decide_element(replace(WRONG_GRAPHIC, context_similarity=0.3), THRESHOLDS)
    assert (verdict.state, verdict.kind) == ("unverified", None)


def test_confident_defect_raises_the_probability_of_other_elements():
    (alone,), (beside_defect, _) = (decide_elements(items, THRESHOLDS) for items in ([GRAPHIC], [GRAPHIC, MISSPELLED]))
    assert beside_defect.probability > 1.5 * alone.probability


def test_prominent_unverified_element_needs_review():
    summary = summarize(CORRECT, replace(CORRECT, expected="SOLARA", size=3))
    assert summary.coverage == 0.5
    assert '"SOLARA"' in summary.review_reason and "larger image" in summary.review_reason


def test_many_small_unverified_elements_need_review():
    assert "too small" in summarize(*[CORRECT] * 6, *[replace(CORRECT, size=3)] * 4).review_reason


def test_legible_line_that_cannot_be_located_needs_review():
    lost = replace(MISSPELLED, read="", correlation=0.1, context_similarity=0.3, visible_detail=10)
    assert "could not be located" in summarize(CORRECT, lost).review_reason


def test_minor_unverified_element_only_lowers_coverage():
    summary = summarize(replace(CORRECT, visible_detail=950), replace(CORRECT, size=3, visible_detail=50))
    assert (summary.coverage, summary.review_reason) == (0.95, "")


def test_occluded_element_does_not_count_for_coverage():
    summary = summarize(CORRECT, replace(CORRECT, visible_fraction=0.1))
    assert (summary.coverage, summary.review_reason) == (1, "")


@pytest.mark.parametrize("evidence", [[], [replace(CORRECT, visible_fraction=0)], [replace(CORRECT, size=3)] * 9])
def test_image_without_a_compared_element_needs_review(evidence):
    summary = summarize(*evidence)
    assert summary.coverage == 0
    assert summary.review_reason


def test_fidelity_falls_with_each_defect():
    fidelities = [summarize(*[MISSPELLED] * count, *[CORRECT] * (3 - count)).fidelity for count in range(4)]
    assert fidelities[0] > 0.8 > 0.5 > fidelities[1] > fidelities[2] > fidelities[3] > 0
