import json
from collections.abc import Sequence

import torch
from comfy_api.latest import io, ui

from ..critic_core.errors import CriticError
from ..critic_core.reporting.ranking import STATUSES_WORST_FIRST, select_best_index
from ..critic_core.reporting.schema import Report
from .common.socket_types import CATEGORY


class CriticSelectBest(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="CriticSelectBest",
            display_name="Critic Select Best",
            category=CATEGORY,
            description="Selects the candidate with the highest fidelity to the reference.",
            is_input_list=True,
            inputs=[
                io.Image.Input("image", tooltip="The candidates, as a batch or a list."),
                io.String.Input(
                    "report",
                    force_input=True,
                    tooltip="Their reports, from InconsistencyDetect, CriticVerify or CriticAgent.",
                ),
            ],
            outputs=[
                io.Image.Output("best_image", display_name="image", tooltip="The best candidate."),
                io.String.Output("best_report", display_name="report", tooltip="Its report."),
                io.Int.Output("index", display_name="index", tooltip="Its index among the candidates, from 0."),
            ],
        )

    @classmethod
    def execute(cls, image: Sequence[torch.Tensor], report: Sequence[str]) -> io.NodeOutput:
        frames = [frame for batch in image for frame in batch]
        # `splitlines` would also split at Unicode line separators inside the OCR text.
        lines = [line for text in report for line in text.split("\n") if line.strip()]
        if len(lines) != len(frames):
            raise CriticError(f"Batch size mismatch: image={len(frames)}, report={len(lines)}. They must be equal.")
        reports = list(map(_parse_report, lines))
        index = select_best_index(reports)
        status, fidelity = reports[index]["status"], reports[index].get("fidelity")
        summary = (
            f"Image {index + 1} of {len(frames)}: {status}, fidelity {'unmeasured' if fidelity is None else fidelity}"
        )
        return io.NodeOutput(frames[index][None], lines[index], index, ui=ui.PreviewText(summary))


def _parse_report(line: str) -> Report:
    try:
        report = json.loads(line)
        STATUSES_WORST_FIRST.index(report["status"])
    except (ValueError, KeyError, TypeError):
        raise CriticError(f"report: expected the report output of an ImageCritic node, got {line[:80]!r}.") from None
    return report
