from typing import Any

from comfy_api.latest import io

from ..critic_core.reporting.report import Outcome
from ..critic_core.reporting.visualization import draw_preview, get_findings_mask
from .backend.progress import map_with_progress
from .common import input_definitions, outputs
from .common.conversion import to_batch
from .common.detection import inspect_batch
from .common.socket_types import CATEGORY, FINDINGS


class InconsistencyDetect(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="InconsistencyDetect",
            display_name="Inconsistency Detect",
            category=CATEGORY,
            description="Finds the text, logos and details of a product that differ from its reference photo.",
            is_input_list=True,
            has_intermediate_output=True,
            inputs=[
                *input_definitions.create_image_inputs(),
                *input_definitions.create_detection_inputs(),
                *input_definitions.create_decision_inputs(),
            ],
            outputs=[
                FINDINGS.Output(
                    display_name="findings", is_output_list=True, tooltip="For CriticReview or ReferenceFind."
                ),
                io.Mask.Output(display_name="mask", is_output_list=True, tooltip="The findings that are not doubtful."),
                io.Image.Output(display_name="preview", is_output_list=True, tooltip="With the findings numbered."),
                outputs.create_report_output(),
            ],
        )

    @classmethod
    def execute(cls, **inputs: Any) -> io.NodeOutput:
        batches = map_with_progress(lambda index: tuple(inspect_batch(inputs, index)), range(len(inputs["image"])))
        outcomes = [list(map(Outcome.from_inspection, batch)) for batch in batches]
        return io.NodeOutput(
            batches,
            [to_batch(list(map(get_findings_mask, batch))) for batch in batches],
            [to_batch(list(map(draw_preview, batch))) for batch in batches],
            list(map(outputs.format_reports, outcomes)),
            ui=outputs.create_history_entry(outcomes),
        )
