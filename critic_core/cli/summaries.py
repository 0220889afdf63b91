"""The text form of a batch's results."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from ..reporting.ranking import STATUSES_WORST_FIRST
from ..reporting.schema import ReportLine


def format_line(line: ReportLine, is_resumed: bool) -> list[str]:
    """Return a row for the image, and one for each of its regions."""
    if line["status"] == "error":
        return [f"{line['generated'] or 'job'}: error: {line.get('error')}"]
    heading = f"{line['generated']}: {line['status']}"
    heading += f" ({reason})" if (reason := line.get("reason")) else ""
    heading += f" -> {output}" if (output := line.get("output")) else ""
    rows = [heading + " (done earlier)" * is_resumed]
    for region in line["regions"]:
        failures = [attempt["reason"] for attempt in region["attempts"][-1:] if not attempt["kept"]]
        rows.append(
            f"  {region['box']} {region['verdict'].replace('_', ' ')}: {'; '.join([region['reason'], *failures])}"
        )
    return rows


def format_status_counts(lines: Sequence[ReportLine], job_count: int) -> str:
    """Return a summary such as `5 images: 3 clean, 1 fixed, 1 needs_review`."""
    counts = Counter(line["status"] for line in lines)
    parts = [f"{counts[status]} {status}" for status in reversed(STATUSES_WORST_FIRST) if status in counts]
    if job_count > len(lines):
        parts.append(f"{job_count - len(lines)} not run")
    return f"{job_count} images: {', '.join(parts)}"


def format_best(line: ReportLine) -> str:
    fidelity = "not measured" if line.get("fidelity") is None else f"{line.get('fidelity'):.3f}"
    return f"best: {line.get('output', line['generated'])} ({line['status']}, fidelity {fidelity})"
