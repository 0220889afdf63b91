import numpy as np
import torch
from comfy_api.latest import io

from ..critic_core.agent.inspection import Assistant, localize_findings
from ..critic_core.crops import cut, plan_crops
from ..critic_core.detection.annotations import parse_boxes
from .backend.progress import map_with_progress
from .common import input_definitions
from .common.conversion import to_batch
from .common.scaling import create_scale_inputs, scale_batch
from .common.socket_types import CATEGORY, CROPS, FINDINGS, Findings, ImageCrops

_CROPS_TOOLTIP = "One for each crop, for any editor. Without crops it is one gray square, which PatchComposite ignores."


class ReferenceFind(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="ReferenceFind",
            display_name="Reference Find",
            category=CATEGORY,
            description="Pairs each finding with the same area of the reference, as two crops of one size.",
            inputs=[
                FINDINGS.Input("findings", tooltip="From InconsistencyDetect or CriticReview."),
                input_definitions.create_vlm_input("It is asked only about findings that registration cannot locate."),
                input_definitions.create_resolution_input(),
                io.Float.Input(
                    "context",
                    default=1,
                    min=0.25,
                    max=4,
                    step=0.25,
                    advanced=True,
                    tooltip="Scales the margin that a corrector sees around each finding.",
                ),
                *input_definitions.create_localization_inputs(),
                *create_scale_inputs(),
            ],
            outputs=[
                CROPS.Output(display_name="crops", tooltip="For DetailEncode or DetailTransfer, and PatchComposite."),
                *(
                    io.Image.Output(name, display_name=name, is_output_list=True, tooltip=_CROPS_TOOLTIP)
                    for name in ("image_crops", "reference_crops")
                ),
            ],
        )

    @classmethod
    def execute(
        cls,
        findings: Findings,
        resolution: int,
        context: float,
        reference_boxes: str = "",
        reference_view: int = 0,
        vlm: Assistant | None = None,
        scale: float = 1,
        upscaled: torch.Tensor | None = None,
    ) -> io.NodeOutput:
        boxes = parse_boxes(reference_boxes)
        inspections = map_with_progress(lambda each: localize_findings(each, boxes, reference_view, vlm), findings)
        inspections = scale_batch(inspections, scale, upscaled)
        crops = tuple(ImageCrops(each, plan_crops(each, resolution, context)) for each in inspections)
        pairs = [(inspection, pair) for inspection, image_pairs in crops for pair in image_pairs]
        # An empty list would crash the next node.
        placeholder = np.full((64, 64, 3), 0.5, np.float32)
        images = map_with_progress(lambda arguments: cut(*arguments), pairs) or [(placeholder, placeholder)]
        return io.NodeOutput(
            crops,
            [to_batch([generated]) for _, generated in images],
            [to_batch([reference]) for reference, _ in images],
        )
