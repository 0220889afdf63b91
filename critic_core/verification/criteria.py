"""The measurements of a repair, and the limits that decide whether it is kept."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field

import numpy as np

from ..imaging.filters import reduce_channel_max
from ..ocr.recognition import normalize_text
from ..transfer.reference_warp import is_single_line
from .artifacts import (
    measure_color_distance,
    measure_occluder_change,
    measure_outside_change,
    measure_seam,
    measure_sharpness_ratio,
    measure_slant_range,
)
from .comparison import RegionComparison, RegisteredImage
from .edges import measure_edge_errors
from .legibility import Legibility
from .similarity import SimilarityResult, compare_strokes, measure_change, measure_drift, measure_shift

# The edge lengths are in line heights. docs/agent.md describes each metric.
MIN_CONTEXT_CORRELATION = 0.35
# New print that lands on old print of similar contrast is itself evidence for the correspondence.
MIN_REPLACEMENT_CONTEXT_CORRELATION = 0.2
REPLACEMENT_CONTRAST_RANGE = (0.5, 2.5)
# Print with a smaller mismatch confirms its own correspondence.
MAX_CORRESPONDENCE_ERROR = 0.25
MAX_SEAM = 0.035
MAX_OUTSIDE_CHANGE = 0.05
MAX_OCCLUDER_CHANGE = 0.15
MAX_COLOR_DISTANCE = 0.08
MIN_SHARPNESS = 0.8
MAX_SPURIOUS_LENGTH = 0.7
MAX_REMNANT_LENGTH = 0.65
MAX_MISSING_LENGTH = 0.55
MAX_BROKEN_LENGTH = 0.5
# In degrees.
MAX_SLANT_RANGE = 30
MAX_SHIFT = 0.15
MAX_DRIFT = 0.3
# Print with a smaller mismatch is registered accurately.
MAX_POSITION_ERROR = 0.2
# In pixels of the image. A diffusion model moves everything that it redraws by about 2.
MIN_SHIFT_TOLERANCE = 3
MAX_NEW_ERROR = 0.35
# The limit rises to this as the error of the worst old glyph crosses the range.
MAX_NEW_ERROR_IF_GARBLED = 0.45
GARBLED_ERROR_RANGE = (0.7, 1.2)
MIN_OLD_ERROR = 0.08
MAX_ERROR_RATIO = 0.75
# The less evidence there is that the original was wrong, the more of its mismatch a repair must remove.
MAX_GRAPHIC_ERROR_RATIO = 0.6
MAX_MISREAD_ERROR_RATIO = 0.4
MAX_SUSPECT_ERROR_RATIO = 0.3
# Light and viewpoint alone cause smaller differences, so a detected finding must improve by one of these.
MIN_MISMATCH_GAIN = 0.05
MIN_WORST_TILE_GAIN = 0.22
MAX_LEGIBILITY_LOSS = 0.1
MIN_LEGIBILITY_RATIO = 0.55
MIN_LEGIBILITY_GAIN = 0.15


@dataclass(frozen=True)
class VerificationResult:
    kept: bool
    reason: str
    # Reported as `figures`.
    metrics: dict[str, float] = field(default_factory=dict)


def measure_repair(
    comparison: RegionComparison, after: RegisteredImage, old: SimilarityResult, context_correlation: float
) -> dict[str, float]:
    """Return the metrics of `after`, by their keys in the report. `old` describes the unrepaired region."""
    changed_mask = reduce_channel_max(np.abs(after.image - comparison.before.image)) > 1e-3
    new = compare_strokes(comparison, after)
    metrics = {
        "mismatch_before": old.mismatch,
        "mismatch_after": new.mismatch,
        "worst_before": old.tile_errors.max(),
        "worst_after": new.tile_errors.max(),
        "new_error": np.minimum(new.tile_errors, measure_change(comparison, after)).max(),
        "shift": measure_shift(comparison, after) / comparison.line_height,
        "drift": measure_drift(comparison, after) / comparison.line_height,
        "sharpness": measure_sharpness_ratio(comparison, after),
        "strange_colour": measure_color_distance(comparison, after, changed_mask),
        "seam": measure_seam(comparison, after, changed_mask),
        "spill": measure_outside_change(comparison, after),
        "occluder": measure_occluder_change(comparison, after),
        "slant": measure_slant_range(comparison, after),
        "contrast_ratio": comparison.measure_strength(after.strokes)
        / max(comparison.measure_strength(comparison.before.strokes), 1e-3),
        "context": context_correlation,
        **asdict(measure_edge_errors(comparison, after, changed_mask)),
    }
    return {name: round(float(value), 3) for name, value in metrics.items()}


def is_well_located(mismatch: float, context_correlation: float) -> bool:
    """Return whether the unrepaired print, or the layout around it, agrees with the reference."""
    return mismatch < MAX_CORRESPONDENCE_ERROR or context_correlation > MIN_CONTEXT_CORRELATION


def find_artifact(comparison: RegionComparison, metrics: dict[str, float]) -> str | None:
    """Return the reason for a rollback that no reading of the text can override, if there is one."""
    finding = comparison.finding
    tolerance = MIN_SHIFT_TOLERANCE * comparison.frame.scale / comparison.line_height
    # The old print marks the right position if it is one line, however garbled, or if it resembles the reference.
    has_known_position = not _is_located_by_user(comparison) and (
        is_single_line(finding) or metrics["mismatch_before"] < MAX_POSITION_ERROR
    )
    max_mismatch = metrics["mismatch_before"] * 1.1 + 0.01 * finding.optional
    is_replacement = REPLACEMENT_CONTRAST_RANGE[0] < metrics["contrast_ratio"] < REPLACEMENT_CONTRAST_RANGE[1]
    is_faded = (
        finding.kind == "appearance"
        and metrics["mismatch_before"] < MAX_CORRESPONDENCE_ERROR
        and metrics["contrast_ratio"] < REPLACEMENT_CONTRAST_RANGE[0]
    )
    is_located = (
        _is_located_by_user(comparison)
        or is_well_located(metrics["mismatch_before"], metrics["context"])
        or (is_replacement and metrics["context"] > MIN_REPLACEMENT_CONTEXT_CORRELATION)
    )
    violations = {
        "its surroundings do not match the reference, so it may be located wrongly": not is_located,
        "it leaves a seam": metrics["seam"] > MAX_SEAM,
        "it changes the surroundings": metrics["spill"] > MAX_OUTSIDE_CHANGE,
        "it paints over an object in front of the product": metrics["occluder"] > MAX_OCCLUDER_CHANGE,
        "its colors are neither the image's nor the reference's": metrics["strange_colour"] > MAX_COLOR_DISTANCE,
        "it is blurred": metrics["sharpness"] < MIN_SHARPNESS,
        "it is much fainter than the mark that it replaces": is_faded,
        "it is out of place": metrics["shift"] > max(MAX_SHIFT, tolerance),
        "it leaves the baseline of the old print": has_known_position and metrics["drift"] > max(MAX_DRIFT, tolerance),
        "it is distorted": metrics["slant"] > MAX_SLANT_RANGE and finding.decision != "pinned",
        "it is farther from the reference": metrics["mismatch_after"] > max_mismatch,
        "it breaks a rule, a rim or another edge": metrics["broken"] > MAX_BROKEN_LENGTH,
        "it adds specks or marks that the reference does not have": (
            metrics["spurious"] + metrics["broken"] > MAX_SPURIOUS_LENGTH
        ),
        "parts of the old print remain": metrics["remnant"] > MAX_REMNANT_LENGTH,
        "part of the reference's print is missing": metrics["missing"] > MAX_MISSING_LENGTH,
    }
    return next((reason for reason, is_violated in violations.items() if is_violated), None)


def find_lack_of_improvement(
    comparison: RegionComparison, metrics: dict[str, float], legibility: Legibility | None
) -> str | None:
    """Return why a repair without artifacts is no improvement, if it is none."""
    finding = comparison.finding
    is_enlargement = finding.optional and comparison.inspection.scale > 1
    error_ratio = metrics["mismatch_after"] / max(metrics["mismatch_before"], 1e-3)
    has_worse_glyph = metrics["worst_after"] > max(metrics["worst_before"], MAX_NEW_ERROR)
    if finding.optional and not is_enlargement and error_ratio > MAX_SUSPECT_ERROR_RATIO:
        return "it is not much closer to the reference, and the detector found no defect here"
    if legibility:
        if legibility.is_other_element and not _is_located_by_user(comparison):
            return "it already reads as another line of the reference, so it may be located wrongly"
        if legibility.after < min(legibility.before, legibility.reference) - MAX_LEGIBILITY_LOSS:
            return "it is less legible than before"
        # Correct small print can be too blurred to read, so a clear gain suffices.
        if legibility.after < min(MIN_LEGIBILITY_RATIO * legibility.reference, legibility.before + MIN_LEGIBILITY_GAIN):
            return "it does not read as the reference does"
        # Text that was misread and now reads correctly may be drawn slightly unlike the reference.
        if legibility.after == 1 > legibility.before and not has_worse_glyph:
            return None
    is_closer = metrics["worst_before"] > MIN_OLD_ERROR and (
        error_ratio < (MAX_GRAPHIC_ERROR_RATIO if finding.kind == "appearance" or has_worse_glyph else MAX_ERROR_RATIO)
        or metrics["worst_after"] < MAX_ERROR_RATIO * metrics["worst_before"]
    )
    if not (is_closer or is_enlargement):
        return "it is no closer to the reference"
    # A panel or an emblem is not read again, so the detector's reading is the evidence that its text was wrong.
    is_misread = finding.kind == "text" and normalize_text(finding.read or "") != normalize_text(finding.expected or "")
    is_much_closer = error_ratio < MAX_MISREAD_ERROR_RATIO
    is_significant = (
        metrics["mismatch_before"] - metrics["mismatch_after"] > MIN_MISMATCH_GAIN
        or metrics["worst_before"] - metrics["worst_after"] > MIN_WORST_TILE_GAIN
        or (legibility.after > legibility.before if legibility else is_misread and is_much_closer)
    )
    if not (is_significant or is_enlargement or finding.kind == "given" or finding.decision):
        return "the original differs from the reference no more than a change of light can explain"
    max_new_error = np.interp(metrics["worst_before"], GARBLED_ERROR_RANGE, (MAX_NEW_ERROR, MAX_NEW_ERROR_IF_GARBLED))
    return "its strokes differ from the reference's" if metrics["new_error"] > max_new_error else None


def compute_cost(metrics: dict[str, float]) -> float:
    """Return the cost by which alternative patches of one finding are ranked."""
    edge_error = sum(metrics[name] for name in ("spurious", "remnant", "missing", "broken"))
    return metrics["mismatch_after"] + 0.1 * metrics["new_error"] + 0.05 * edge_error + 0.3 * metrics["strange_colour"]


def _is_located_by_user(comparison: RegionComparison) -> bool:
    return comparison.source.control_points is None or comparison.finding.decision == "pinned"
