"""The outputs that CriticVerify and CriticAgent share, and the reports in `/history`."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from comfy_api.latest import io

from ...critic_core.regions import Inspection
from ...critic_core.reporting.report import Outcome
from ...critic_core.reporting.visualization import draw_sheet, make_layer
from . import review
from .conversion import to_batch

HISTORY_KEY = "critic_report"


class _FormatVersion(int):
    """Serializes as an integer, and implements the one string method that ComfyUI calls on it.

    `/api/jobs` treats `format` of every dict in a `ui` list as a MIME type, and fails for all jobs on a plain integer.
    """

    def startswith(self, _prefix: str | tuple[str, ...]) -> bool:
        return False


def create_report_output() -> io.Output:
    tooltip = f"JSON Lines, one for each image. The reports are also under {HISTORY_KEY} in /history."
    return io.String.Output("report", display_name="report", is_output_list=True, tooltip=tooltip)


def create_result_outputs() -> list[io.Output]:
    return [
        io.Image.Output("image", display_name="image", is_output_list=True, tooltip="With the verified repairs."),
        io.Mask.Output("mask", display_name="mask", is_output_list=True, tooltip="No pixel outside it has changed."),
        create_report_output(),
        io.Image.Output(
            "sheet", display_name="sheet", is_output_list=True, tooltip="Before, after and reference, for each region."
        ),
        io.Image.Output(
            "layer", display_name="layer", is_output_list=True, tooltip="The repairs alone, as RGBA, for a retoucher."
        ),
    ]


def format_reports(outcomes: Iterable[Outcome]) -> str:
    return "\n".join(json.dumps(outcome.report(), ensure_ascii=False) for outcome in outcomes)


def create_history_entry(batches: Sequence[Sequence[Outcome]]) -> dict[str, Any]:
    reports = [outcome.report() for batch in batches for outcome in batch]
    return {HISTORY_KEY: [{**report, "format": _FormatVersion(report["format"])} for report in reports]}


def build_result(inspections: Iterable[Inspection], batches: Sequence[Sequence[Outcome]]) -> io.NodeOutput:
    """Return the values of `create_result_outputs`. `inspections` has the input of each outcome, in order."""
    outcomes = [outcome for batch in batches for outcome in batch]
    review_items = [
        review.format_review_item(inspection, outcome)
        for inspection, outcome in zip(inspections, outcomes, strict=True)
        if isinstance(inspection, review.ReviewedInspection)
    ]
    return io.NodeOutput(
        [to_batch([outcome.image for outcome in batch]) for batch in batches],
        [to_batch([outcome.mask for outcome in batch]) for batch in batches],
        [format_reports(batch) for batch in batches],
        # Sheets differ in height, so they cannot share a batch.
        [to_batch([draw_sheet(outcome)]) for outcome in outcomes],
        [to_batch([make_layer(outcome) for outcome in batch]) for batch in batches],
        ui=create_history_entry(batches) | {review.UI_KEY: review_items},
    )
