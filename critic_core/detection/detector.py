"""Finds what is wrong with a product in a generated image. docs/detection.md describes the stages."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from .. import defaults
from ..imaging.alpha import flatten_alpha
from ..imaging.geometry import Box
from ..imaging.types import ImageArray
from ..model_store import ModelStore, get_default_store
from ..regions import Finding, Inspection
from ..registration.instance import register_instances
from ..registration.pose_estimation import MAX_INSTANCES
from ..utils.progress import enter_stage
from ..utils.validation import check_range
from .decision import Thresholds, decide_elements, demote_verdict, summarize_verdicts
from .identity import classify_identity
from .instance_result import InstanceResult, measure_instance, remeasure_instance
from .postprocessing import Result, create_element, create_findings, suppress_duplicates
from .views import has_better_view, select_results
from .visibility import create_surface


@dataclass(frozen=True, eq=False)
class DetectorState:
    """The measurements behind an inspection of `generated`, which reinspection and localization reuse."""

    generated: ImageArray
    results: tuple[InstanceResult, ...]


def inspect_image(
    generated: ImageArray,
    references: Sequence[ImageArray],
    *,
    sensitivity: float = defaults.SENSITIVITY,
    models: ModelStore | None = None,
) -> Inspection:
    """Check every element of `references`. One is defective from a probability of 1 - `sensitivity`."""
    check_range("sensitivity", sensitivity, 0, 1)
    models = models or get_default_store()
    with enter_stage("registering the product", 0, 0.7):
        instances = register_instances(models, generated, references)
    results = []
    for index, instance in enumerate(instances):
        with enter_stage(
            "comparing details", 0.7 + 0.3 * index / len(instances), 0.7 + 0.3 * (index + 1) / len(instances)
        ):
            results.append(measure_instance(instance))
    blank = Inspection(generated, tuple(references), "no_match", models=models, sensitivity=sensitivity)
    return _decide_inspection(blank, results)


def reinspect_image(
    inspection: Inspection, generated: ImageArray, changed_boxes: Sequence[Box], *, sensitivity: float
) -> Inspection:
    """Return the inspection of `generated`, which differs from `inspection.generated` only inside `changed_boxes`."""
    state = get_detector_state(inspection)
    if state is None:
        return inspect_image(generated, inspection.references, sensitivity=sensitivity, models=inspection.models)
    image = flatten_alpha(generated)
    results = [remeasure_instance(result, image, changed_boxes) for result in state.results]
    blank = Inspection(generated, inspection.references, "no_match", models=inspection.models, sensitivity=sensitivity)
    return _decide_inspection(blank, results)


def get_detector_state(inspection: Inspection) -> DetectorState | None:
    """Return the state of `inspection`, unless detection did not run or its image was replaced since."""
    state = inspection.detector_state
    return state if isinstance(state, DetectorState) and state.generated is inspection.generated else None


def _decide_inspection(blank: Inspection, results: Sequence[InstanceResult]) -> Inspection:
    blank = replace(blank, detector_state=DetectorState(blank.generated, tuple(results)))
    selected = select_results(results)
    if not selected:
        reason = (
            classify_identity(results[0].identity_evidence)[1]
            if results
            else "nothing in the image is like the reference"
        )
        return replace(blank, reason=reason, coverage=0.0, fidelity=0.0)

    thresholds = Thresholds.from_sensitivity(blank.sensitivity)
    decided: list[Result] = []
    findings: list[Finding] = []
    for result in selected:
        measurements = [m for m in result.measurements if not has_better_view(m, selected)]
        verdicts = decide_elements([measurement.evidence for measurement in measurements], thresholds)
        verdicts = verdicts if result.identity == "same" else map(demote_verdict, verdicts)
        instance_results = list(zip(measurements, verdicts, strict=True))
        findings += create_findings(instance_results)
        decided += instance_results
    summary = summarize_verdicts([m.evidence for m, _ in decided], [verdict for _, verdict in decided], thresholds)
    doubts = [classify_identity(result.identity_evidence)[1] for result in selected]
    if len(results) >= MAX_INSTANCES * len(blank.references):
        doubts.append(f"only {MAX_INSTANCES} copies of the product were checked; check the image in parts")
    reason = "; ".join(dict.fromkeys(filter(None, [*doubts, summary.review_reason])))
    kept = suppress_duplicates(findings)
    has_defects = any(not finding.doubtful for finding in kept)
    return replace(
        blank,
        status="defects" if has_defects else "needs_review" if kept or reason else "clean",
        findings=kept,
        reason=reason,
        subject=Box.union(result.instance.box for result in selected),
        elements=tuple(
            create_element(m, verdict)
            for m, verdict in decided
            if verdict.kind or not m.evidence.is_extra or m.evidence.is_text
        ),
        coverage=round(summary.coverage, 3),
        fidelity=round(summary.fidelity * (0.5 if any(doubts) else 1), 4),
        surfaces=tuple(create_surface(r.instance, [(m.pair, m.is_occluded) for m in r.measurements]) for r in selected),
    )
