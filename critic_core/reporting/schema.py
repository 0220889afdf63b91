"""The JSON form of a report. Key order is part of the format: new keys go last."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, Required, TypedDict

# `critic review` reads reports without importing torch.
if TYPE_CHECKING:
    from ..regions import ElementState, Kind, Status

FORMAT = 1

Verdict = Literal["found", "doubtful", "not_located", "fixed", "improved", "rolled_back", "skipped", "accepted"]


class AttemptReport(TypedDict):
    round: int
    engine: str
    way: str
    kept: bool
    reason: str
    figures: dict[str, float]


class RegionReport(TypedDict):
    box: list[int]
    reference_box: list[int] | None
    reference_view: int | None
    kind: Kind
    score: float
    reason: str
    read: str | None
    expected: str | None
    verdict: Verdict
    attempts: list[AttemptReport]
    decision: str | None
    advice: str | None


class ElementReport(TypedDict):
    box: list[int]
    reference_box: list[int]
    reference_view: int
    kind: str
    state: ElementState
    reason: str
    expected: str | None
    defect_probability: float | None


class CornerPinReport(TypedDict):
    generated: list[list[float]]
    reference: list[list[float]]
    view: int


class DecisionsReport(TypedDict):
    add_boxes: list[list[int]]
    reject_boxes: list[list[int]]
    accept_boxes: list[list[int]]
    corner_pins: list[CornerPinReport]


class Report(TypedDict):
    format: int
    status: Status
    reason: str
    size: list[int]
    engine: str | None
    tag: str | None
    rounds: int
    regions: list[RegionReport]
    elements: list[ElementReport]
    coverage: float | None
    fidelity: float | None
    scale: float
    decisions: DecisionsReport


class ReportLine(TypedDict, total=False):
    """One line of a batch's report: the keys of `Report`, or `error`, and those of the job."""

    format: Required[int]
    generated: Required[str]
    status: Required[Status]
    regions: Required[list[RegionReport]]
    reason: str
    fidelity: float | None
    output: str
    error: str
    seconds: float
    # The resume key.
    job: str
    # The job in the form of a job file's line, with paths relative to the report.
    spec: dict[str, Any]
    best: bool
