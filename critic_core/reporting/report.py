"""The result of a check or a fix, its status and its conversion to a report."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import cast

import numpy as np

from ..imaging.geometry import Box, Size
from ..imaging.types import ImageArray, Mask
from ..regions import AlignedPatch, Decisions, Element, Finding, Inspection, Status
from .schema import FORMAT, AttemptReport, DecisionsReport, ElementReport, RegionReport, Report, Verdict

# What the user can do about a region that is not repaired.
_ADVICE: dict[Verdict, str] = {
    "doubtful": "compare it with the reference, then list its box in accept_boxes or reject_boxes",
    "not_located": "mark an area on the product, add a view that shows it, or give reference_boxes or corner_pins",
    "rolled_back": "try a sharper reference, corner_pins or another engine, or apply the repair with accept_boxes",
    "improved": "retouch it by hand, or try a larger scale or another engine",
    "skipped": "give its box again to repair it",
}
_MAX_REGIONS_IN_REASON = 3


@dataclass(frozen=True)
class Attempt:
    round: int
    engine: str
    way: str
    kept: bool
    reason: str
    figures: dict[str, float] = field(default_factory=dict)

    def report(self) -> AttemptReport:
        return cast("AttemptReport", asdict(self))


@dataclass(frozen=True, eq=False)
class Region:
    finding: Finding
    verdict: Verdict
    attempts: tuple[Attempt, ...] = ()

    @classmethod
    def from_finding(cls, finding: Finding) -> Region:
        """Return the region of a finding that no corrector has attempted."""
        return cls(finding, "doubtful" if finding.doubtful else "found" if finding.source else "not_located")

    @property
    def changed(self) -> bool:
        return self.verdict in ("fixed", "improved", "accepted")

    @property
    def repaired(self) -> bool:
        return self.verdict in ("fixed", "accepted")

    @property
    def reason(self) -> str:
        """Why the region has its verdict."""
        match self.verdict:
            case "not_located":
                return f"{self.finding.reason}, but it is not on a part of the product that a reference view shows"
            case "improved":
                return "it is closer to the reference, but still differs from it"
            case "skipped":
                return "the user replaced it with another region"
            case "rolled_back" | "accepted" if self.attempts:
                return self.attempts[-1].reason
            case _:
                return self.finding.reason

    @property
    def advice(self) -> str | None:
        return _ADVICE.get(self.verdict)

    def report(self) -> RegionReport:
        finding = self.finding
        source = None if finding.kind == "invented" else finding.source
        return {
            "box": _encode_box(finding.box),
            "reference_box": _encode_box(source.box) if source else None,
            "reference_view": int(source.view) if source else None,
            "kind": finding.kind,
            "score": round(float(finding.score), 3),
            # The reason for any other verdict is in the last attempt.
            "reason": self.reason if self.verdict in ("not_located", "skipped") else finding.reason,
            "read": finding.read,
            "expected": finding.expected,
            "verdict": self.verdict,
            "attempts": [attempt.report() for attempt in self.attempts],
            "decision": finding.decision,
            "advice": self.advice,
        }


@dataclass(frozen=True, eq=False)
class Outcome:
    """`image` differs from `inspection.generated` only where `mask` is above 0."""

    inspection: Inspection
    image: ImageArray
    mask: Mask
    regions: tuple[Region, ...]
    # None if the image was only checked.
    engine: str | None = None
    tag: str | None = None
    # The inspection of `image`. None if nothing changed, or if nothing was registered.
    final_inspection: Inspection | None = None
    # The patches that were blended into `image`, in order.
    patches: tuple[AlignedPatch, ...] = ()

    @classmethod
    def from_inspection(cls, inspection: Inspection) -> Outcome:
        """Return the outcome of `inspection` without any correction."""
        mask = np.zeros(inspection.generated.shape[:2], np.float32)
        return cls(inspection, inspection.generated, mask, tuple(map(Region.from_finding, inspection.findings)))

    @property
    def status(self) -> Status:
        if self.engine is None or not self.regions:
            return self.inspection.status
        is_repaired = all(region.repaired for region in self.regions) and self.inspection.status != "needs_review"
        is_clean = self.final_inspection is None or self.final_inspection.status == "clean"
        return "fixed" if is_repaired and is_clean else "needs_review"

    @property
    def reason(self) -> str:
        """Why the image has its status. For `needs_review` it is never empty, and says what to do."""
        if self.status == "fixed":
            return "" if self.final_inspection else "only the given regions were checked"
        if self.status != "needs_review":
            return self.inspection.reason
        final = self.final_inspection or self.inspection
        reasons = [final.reason or self.inspection.reason, *self._describe_open_regions()]
        if any(reasons):
            return "; ".join(filter(None, reasons))
        remaining = final.findings if self.final_inspection else ()
        cause = f"{_encode_box(remaining[0].box)} still differs" if remaining else "the image could not be verified"
        return f"{cause}: compare it with the reference, and mark any defect with add_boxes"

    @property
    def summary(self) -> str:
        """A one-line verdict, such as "2 fixed, 1 needs review"."""
        status = self.status.replace("_", " ")
        if not self.regions:
            return status
        if self.engine is None:
            return f"{status}: {len(self.regions)} region{'s' * (len(self.regions) != 1)}"
        fixed_count = sum(region.repaired for region in self.regions)
        if open_count := len(self.regions) - fixed_count:
            return f"{fixed_count} fixed, {open_count} need{'s' * (open_count == 1)} review"
        return f"{fixed_count} fixed" + ("" if self.status == "fixed" else ", the image needs review")

    def report(self) -> Report:
        final = self.final_inspection or self.inspection
        return {
            "format": FORMAT,
            "status": self.status,
            "reason": self.reason,
            "size": list(Size.from_image(self.image)),
            "engine": self.engine,
            "tag": self.tag,
            "rounds": max((attempt.round for region in self.regions for attempt in region.attempts), default=0),
            "regions": [region.report() for region in self.regions],
            "elements": [_encode_element(element) for element in final.elements],
            "coverage": _round_score(final.coverage),
            "fidelity": _round_score(final.fidelity),
            "scale": self.inspection.scale,
            "decisions": _encode_decisions(self.inspection.decisions, self.inspection.scale),
        }

    def _describe_open_regions(self) -> list[str]:
        """Return the reason and advice for the first regions that are not repaired."""
        descriptions = [
            f"region {number} is {region.verdict.replace('_', ' ')} ({region.reason}): "
            f"{region.advice or 'run a corrector on it'}"
            for number, region in enumerate(self.regions, 1)
            if not region.repaired
        ]
        omitted_count = len(descriptions) - _MAX_REGIONS_IN_REASON
        return descriptions[:_MAX_REGIONS_IN_REASON] + [f"and {omitted_count} more"] * (omitted_count > 0)


def _encode_box(box: Box) -> list[int]:
    return [int(edge) for edge in box]


def _round_score(score: float | None) -> float | None:
    return None if score is None else round(float(score), 4)


def _encode_element(element: Element) -> ElementReport:
    return {
        "box": _encode_box(element.box),
        "reference_box": _encode_box(element.reference_box),
        "reference_view": int(element.reference_view),
        "kind": element.kind,
        "state": element.state,
        "reason": element.reason,
        "expected": element.expected,
        "defect_probability": _round_score(element.defect_probability),
    }


def _encode_decisions(decisions: Decisions, scale: float) -> DecisionsReport:
    """Return the decisions as job keys, in pixels of the input image."""

    def encode_boxes(boxes: Iterable[Box]) -> list[list[int]]:
        return [[round(edge / scale) for edge in box] for box in boxes]

    return {
        "add_boxes": encode_boxes(decisions.add_boxes),
        "reject_boxes": encode_boxes(decisions.reject_boxes),
        "accept_boxes": encode_boxes(decisions.accept_boxes),
        "corner_pins": [
            {
                "generated": (np.array(pin.generated) / scale).round(2).tolist(),
                "reference": np.array(pin.reference).round(2).tolist(),
                "view": pin.view,
            }
            for pin in decisions.corner_pins
        ],
    }
