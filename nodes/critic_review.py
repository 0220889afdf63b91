from collections.abc import Sequence

from comfy_api.latest import io
from comfy_execution.graph_utils import ExecutionBlocker

from ..critic_core.reporting.report import Outcome
from .backend.progress import map_with_progress
from .common.review import ID_UI_KEY, UI_KEY, Review, format_review_item
from .common.socket_types import CATEGORY, DECISIONS, FINDINGS, Findings


class CriticReview(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="CriticReview",
            display_name="Critic Review",
            category=CATEGORY,
            description="Shows each region's verdict, before, after and reference, and lets you overrule it.",
            is_input_list=True,
            is_output_node=True,
            inputs=[
                FINDINGS.Input("findings", optional=True, tooltip="From InconsistencyDetect. Not for CriticAgent."),
                io.String.Input(
                    "decisions",
                    default="{}",
                    socketless=True,
                    extra_dict={"widgetType": "CRITIC_REVIEW"},
                    tooltip="Your decisions as JSON, by image id. The widget edits them.",
                ),
            ],
            outputs=[
                FINDINGS.Output(
                    display_name="findings", is_output_list=True, tooltip="With your decisions, for ReferenceFind."
                ),
                DECISIONS.Output(display_name="decisions", tooltip="For CriticAgent."),
            ],
        )

    @classmethod
    def execute(cls, decisions: Sequence[str], findings: Sequence[Findings] = ()) -> io.NodeOutput:
        review = Review.from_json(decisions[0])
        batches = map_with_progress(lambda batch: tuple(map_with_progress(review.apply_to, batch)), findings)
        items = [format_review_item(each, Outcome.from_inspection(each)) for batch in batches for each in batch]
        blocker = ExecutionBlocker("Connect InconsistencyDetect to the findings input of CriticReview.")
        return io.NodeOutput(batches or [blocker], review, ui={ID_UI_KEY: [review.id], UI_KEY: items})
