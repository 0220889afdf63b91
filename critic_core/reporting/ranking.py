"""Ordering of reports from worst to best."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from .schema import ReportLine

STATUSES_WORST_FIRST = ("error", "no_match", "defects", "needs_review", "fixed", "clean")


def get_review_rank(line: ReportLine) -> tuple[int, float, int]:
    """Return a key that sorts the worst status first, then the lowest fidelity, then the most regions."""
    status, fidelity = line["status"], line.get("fidelity")
    status_index = STATUSES_WORST_FIRST.index(status) if status in STATUSES_WORST_FIRST else 0
    return status_index, 1 if fidelity is None else fidelity, -len(line["regions"])


def select_best_index(reports: Sequence[Mapping[str, Any]]) -> int:
    """Return the index of the report with the highest `fidelity`. Ties go to the better status, then to the first.

    A failed job or an image of another product ranks below every other.
    """

    def get_rank(index: int) -> tuple[bool, float, int]:
        status, fidelity = reports[index]["status"], reports[index].get("fidelity")
        return status not in ("error", "no_match"), fidelity or 0, STATUSES_WORST_FIRST.index(status)

    return max(range(len(reports)), key=get_rank)


def mark_best_lines(lines: Sequence[ReportLine]) -> None:
    """Set `best` in each line that is not an error. Lines with the same references are candidates for one product."""
    candidates = defaultdict(list)
    for line in lines:
        if line["status"] != "error":
            candidates[tuple(line.get("spec", {}).get("reference", ()))].append(line)
    for group in candidates.values():
        best_index = select_best_index(group)
        for index, line in enumerate(group):
            line["best"] = index == best_index
