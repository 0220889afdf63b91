import json

import torch
from comfy_api.latest import io, ui

from ..critic_core import evaluation
from ..critic_core.agent.inspection import detect_defects
from ..critic_core.errors import CriticError
from .backend.model_management import get_model_store
from .backend.progress import map_with_progress
from .common.conversion import get_broadcast_item, to_images
from .common.image_inputs import to_references
from .common.input_definitions import create_reference_mask_input
from .common.socket_types import CATEGORY

_METRIC_TOOLTIPS = {
    "clip": "CLIP-I: similarity in OpenAI's CLIP ViT-B/32. Downloads 600 MB once.",
    "dino": "DINO: similarity in DINOv2 small.",
    "dreamsim": "DreamSim: a perceptual distance, so lower is better. Needs the dreamsim package.",
    "ocr": "How much of the reference's text can be read without error in the image.",
}


class CriticScore(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="CriticScore",
            display_name="Critic Score",
            category=CATEGORY,
            description="Measures a product's similarity to its reference, before and after correction.",
            is_output_node=True,
            inputs=[
                io.Image.Input("reference", tooltip="A photo of the real product: one, or one for each image."),
                io.Image.Input("before", tooltip="The generated image, or a batch of them."),
                io.Image.Input("after", optional=True, tooltip="The same images, corrected."),
                create_reference_mask_input(),
                io.Combo.Input(
                    "region",
                    ["subject", "whole"],
                    default="subject",
                    tooltip="Score the product alone, found in the image before correction, or the whole image.",
                ),
                *(
                    io.Boolean.Input(name, default=name != "dreamsim", tooltip=tip)
                    for name, tip in _METRIC_TOOLTIPS.items()
                ),
            ],
            outputs=[
                io.String.Output("table", display_name="table", tooltip="The batch's means, as Markdown."),
                io.String.Output("json", display_name="json", tooltip="Every metric, as `critic eval` writes it."),
            ],
        )

    @classmethod
    def execute(
        cls,
        reference: torch.Tensor,
        before: torch.Tensor,
        region: str,
        after: torch.Tensor | None = None,
        reference_mask: torch.Tensor | None = None,
        **metric_flags: bool,
    ) -> io.NodeOutput:
        batches = {"before": before} | ({} if after is None else {"after": after})
        if len(reference) not in (1, len(before)) or any(len(batch) != len(before) for batch in batches.values()):
            sizes = ", ".join(f"{name}={len(batch)}" for name, batch in (batches | {"reference": reference}).items())
            raise CriticError(
                f"Batch size mismatch: {sizes}. after must equal before; reference must be 1 or equal before."
            )
        scorer = evaluation.Scorer(
            get_model_store(), [name for name, is_selected in metric_flags.items() if is_selected]
        )
        references = to_references(reference, reference_mask)
        frames = {name: to_images(batch) for name, batch in batches.items()}

        def score_frame(index: int) -> evaluation.ResultRow:
            view = get_broadcast_item(references, index)
            images = {name: frames[name][index] for name in frames}
            try:
                box = None
                if region == "subject":
                    inspection = detect_defects(images["before"], [view], models=get_model_store())
                    box = evaluation.require_subject(inspection.subject)
                return {"subject_box": box, "scores": scorer.score_images(view, images, box)}
            except CriticError as error:
                return {"error": str(error)}

        result = evaluation.summarize_rows(scorer, region, map_with_progress(score_frame, range(len(before))))
        table = evaluation.format_table(result)
        return io.NodeOutput(table, json.dumps(result), ui=ui.PreviewText(table))
