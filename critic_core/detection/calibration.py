"""The logistic models that combine an element's evidence into one calibrated probability.

scripts/detector_training/fit_calibration.py fits the coefficients. Every feature increases with the risk of a defect.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from .evidence import Evidence

LINE_COEFFICIENTS = {
    "bias": -3.09,
    "peak_logit": 0.12,
    "contrast_change": 1.17,
    "decorrelation": 1.03,
    "small_edit": 1.08,
    "any_edit": 1.76,
    "confirmed_edit": 0.41,
    "text_distance": 2.57,
    "edit_logit": 0.36,
}
GRAPHIC_COEFFICIENTS = {
    "bias": -4.77,
    "peak_logit": 0.22,
    "mean_probability": 4.19,
    "contrast_change": 0.32,
    "smallness": 2.41,
    "decorrelation": 1.28,
    "print_logit": 0.46,
    "is_text": 0.5,
    "rigid_decorrelation": 1.37,
}
FIDELITY_COEFFICIENTS = {"bias": -0.72, "log_risk": 0.91}
# On well aligned crops, the change detector's peak and the text's log ratio that make a defect probable.
_DECISIVE_PEAK_LOGIT, _DECISIVE_LOG_RATIO = 2.7, 4.0
# The defect probability that is assumed for detail that could not be compared.
_UNCOMPARED_PROBABILITY = 0.5


def extract_features(evidence: Evidence) -> dict[str, float]:
    features = {
        "bias": 1.0,
        "peak_logit": float(np.clip(evidence.peak_logit, -6, 6)),
        "mean_probability": evidence.mean_probability**0.5,
        "contrast_change": float(np.clip(abs(math.log(evidence.contrast_ratio + 1e-3)) - 0.8, 0, 1.5)),
        "smallness": -math.log(np.clip(evidence.size, 12, 40) / 24),
        "decorrelation": 1 - max(evidence.correlation, 0.3),
    }
    if evidence.is_line:
        text_evidence = math.log1p(evidence.text_log_ratio)
        confirmation = 1 / (1 + math.exp(-1.5 * (evidence.peak_logit + 2)))
        return features | {
            # A small edit in a line that otherwise reads alike counts alone. A large one may be a failure of the
            # recognizer, so it counts as far as the change detector confirms it.
            "small_edit": min(evidence.text_log_ratio, 10) / 4 * evidence.text_similarity**2,
            "any_edit": min(evidence.text_log_ratio, 2) / 2,
            "confirmed_edit": text_evidence * confirmation,
            "text_distance": (1 - evidence.text_similarity) * confirmation,
            "edit_logit": float(np.clip(evidence.edit_logit, -2, 3)),
        }
    return features | {
        "print_logit": float(np.clip(max(evidence.print_logit, evidence.generated_print_logit), -2, 4)),
        "is_text": float(evidence.is_text and evidence.print_logit > -1),
        "rigid_decorrelation": (1 - max(evidence.rigid_correlation, 0.4)) * (evidence.size < 64),
    }


def compute_defect_logit(evidence: Evidence) -> float:
    features = extract_features(evidence)
    coefficients = LINE_COEFFICIENTS if evidence.is_line else GRAPHIC_COEFFICIENTS
    logit = sum(coefficient * features[name] for name, coefficient in coefficients.items())
    if not evidence.is_well_aligned:
        return logit
    # Most labelled defects are wholly garbled, so the fit underrates one malformed part or one certain character edit.
    is_small_edit = evidence.text_log_ratio > 2 and evidence.size >= 10 and evidence.text_similarity >= 0.75
    text_logit = (min(evidence.text_log_ratio, 10) - _DECISIVE_LOG_RATIO) / 2 if is_small_edit else -math.inf
    return max(logit, 2 * (evidence.peak_logit - _DECISIVE_PEAK_LOGIT), text_logit)


def compute_log_risk(probabilities: Sequence[float], uncompared_fraction: float) -> float:
    """Return the logarithm of the summed hazard of the elements, which keeps increasing with each further defect."""
    probabilities = [*probabilities, uncompared_fraction * _UNCOMPARED_PROBABILITY]
    return math.log(1e-4 - sum(math.log1p(-min(probability, 0.999)) for probability in probabilities))


def compute_fidelity(probabilities: Sequence[float], uncompared_fraction: float) -> float:
    """Return the probability that an image with these element probabilities has no defect."""
    log_risk = compute_log_risk(probabilities, uncompared_fraction)
    return 1 / (1 + math.exp(FIDELITY_COEFFICIENTS["bias"] + FIDELITY_COEFFICIENTS["log_risk"] * log_risk))
