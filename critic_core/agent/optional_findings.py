"""Creates findings for elements that the detector did not report. Only their verified repairs are reported."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from itertools import compress

from ..regions import Element, Finding, Inspection
from ..utils.parallel import map_in_threads
from ..verification.verifier import is_worth_redrawing

# An element is a suspect from this fraction of the probability at which it would be a defect.
MIN_SUSPECT_PROBABILITY_FRACTION = 0.2
# A larger fraction of the product's box is artwork, which takes long to transfer and rarely passes verification.
MAX_SUSPECT_AREA_FRACTION = 0.12
MAX_SUSPECT_COUNT = 8


def create_enlargement_findings(inspection: Inspection) -> list[Finding]:
    """Return a finding for each visible element without a defect, because enlarging adds no detail to it."""
    elements = [element for element in inspection.elements if element.state in ("matches", "unverified")]
    return _create_findings(inspection, elements, "redrawn from the reference at the new size")


def find_suspects(inspection: Inspection) -> list[Finding]:
    """Return a finding for each element that narrowly passed the detector, but that the verifier finds different.

    Call it only for an image that is known to be faulty. An enlarged one already has a finding for every element.
    """
    if inspection.scale > 1 or inspection.subject is None:
        return []
    min_probability = MIN_SUSPECT_PROBABILITY_FRACTION * (1 - inspection.sensitivity)
    elements = [
        element
        for element in inspection.elements
        if element.state == "matches"
        and (element.defect_probability or 0) >= min_probability
        and element.box.area < MAX_SUSPECT_AREA_FRACTION * inspection.subject.area
    ]
    elements.sort(key=lambda element: element.defect_probability or 0, reverse=True)
    reason = "it passed the detector, but differs from the reference in an image that has other defects"
    findings = _create_findings(inspection, elements, reason)[:MAX_SUSPECT_COUNT]
    return list(compress(findings, map_in_threads(partial(is_worth_redrawing, inspection), findings)))


def _create_findings(inspection: Inspection, elements: Iterable[Element], reason: str) -> list[Finding]:
    """Return a finding for each registered element that no finding of `inspection` covers."""
    return [
        Finding(
            element.box,
            "appearance",
            element.defect_probability or 0,
            reason,
            expected=element.expected,
            source=element.source,
            optional=True,
        )
        for element in elements
        if element.source
        and element.box.area
        and not any(element.box.intersection_over_area(finding.box) > 0.5 for finding in inspection.findings)
    ]
