from dataclasses import replace

import torch
from comfy_api.latest import io

from ..critic_core.agent.outcome import apply_verified_patches
from ..critic_core.compositing.edited_image import extract_edit_patches
from ..critic_core.errors import CriticError
from ..critic_core.reporting.report import Outcome
from .backend.progress import map_with_progress
from .common import input_definitions, outputs
from .common.conversion import to_images
from .common.provenance import get_record
from .common.socket_types import CATEGORY, CROPS, Crops


class CriticVerify(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="CriticVerify",
            display_name="Critic Verify",
            category=CATEGORY,
            description="Compares each region before and after against the reference, and keeps only what improved.",
            has_intermediate_output=True,
            inputs=[
                CROPS.Input("crops", tooltip="From ReferenceFind. It carries the original image and the reference."),
                io.Image.Input(
                    "edited",
                    tooltip="The whole image after PatchComposite or any editor. Changes elsewhere are reverted.",
                ),
                input_definitions.create_feather_input(),
            ],
            outputs=outputs.create_result_outputs(),
        )

    @classmethod
    def execute(cls, crops: Crops, edited: torch.Tensor, feather: int) -> io.NodeOutput:
        if len(edited) != len(crops):
            raise CriticError(f"Batch size mismatch: edited={len(edited)}, crops={len(crops)}. They must be equal.")
        record = get_record(edited, crops)

        def verify_frame(index: int) -> Outcome:
            inspection = crops[index].inspection
            if record:
                return replace(apply_verified_patches(inspection, record.patches[index]), engine=record.engine)
            (frame,) = to_images(edited[index : index + 1])
            return apply_verified_patches(inspection, extract_edit_patches(inspection, frame, feather))

        outcomes = map_with_progress(verify_frame, range(len(crops)))
        return outputs.build_result([each.inspection for each in crops], [outcomes])
