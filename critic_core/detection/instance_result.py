"""Measures every element of one registered instance."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..imaging.geometry import Box
from ..imaging.types import ImageArray
from ..ocr.reader import recognize_boxes
from ..registration.element_alignment import align_element
from ..registration.instance import RegisteredInstance
from ..utils.progress import track_progress
from .identity import Identity, IdentityEvidence, classify_identity, measure_identity
from .measurements import Measurement, measure_element
from .proposals import propose_extra_elements


@dataclass(frozen=True, eq=False)
class InstanceResult:
    instance: RegisteredInstance
    measurements: tuple[Measurement, ...]
    identity_evidence: IdentityEvidence

    @property
    def identity(self) -> Identity:
        return classify_identity(self.identity_evidence)[0]


def measure_instance(instance: RegisteredInstance) -> InstanceResult:
    measurements = [measure_element(align_element(instance, e)) for e in track_progress(instance.product.elements)]
    proposals = propose_extra_elements(instance, [measurement.pair for measurement in measurements])
    measurements += [measure_element(pair, is_extra=True, extra_line=line) for pair, line in proposals]
    identity_evidence = measure_identity(instance, [measurement.evidence for measurement in measurements])
    return InstanceResult(instance, tuple(measurements), identity_evidence)


def remeasure_instance(result: InstanceResult, image: ImageArray, changed_boxes: Sequence[Box]) -> InstanceResult:
    """Measure again the elements that overlap `changed_boxes` of the opaque `image`. The registration is kept."""

    def is_changed(box: Box) -> bool:
        return any(box.intersect(changed_box).area for changed_box in changed_boxes)

    old = result.instance
    stale_lines = [line for line in old.lines if is_changed(Box.from_points(old.to_image(line.box.corners)))]
    instance = replace(old, image=image)
    lines = [line for line in old.lines if line not in stale_lines]
    lines += recognize_boxes(old.models, [line.curved_box for line in stale_lines], instance.sample_image)
    instance = replace(instance, lines=tuple(lines), line_matches=old.match_lines(lines))

    def remeasure(measurement: Measurement) -> Measurement:
        pair, is_extra = measurement.pair, measurement.evidence.is_extra
        if not is_changed(Box.from_points(pair.image_points)):
            return measurement
        if is_extra and not pair.element.line:
            return measure_element(replace(pair, instance=instance), is_extra=True)
        return measure_element(align_element(instance, pair.element, pair), is_extra=is_extra)

    measurements = tuple(map(remeasure, track_progress(result.measurements)))
    return InstanceResult(instance, measurements, result.identity_evidence)
