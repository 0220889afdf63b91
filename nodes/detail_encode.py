import torch
from comfy.sd import CLIP, VAE
from comfy_api.latest import io
from comfy_execution.graph_utils import ExecutionBlocker

from ..critic_core import defaults
from ..critic_core.errors import CriticError
from ..critic_core.kontext.corrector import encode_crops
from ..critic_core.kontext.schedule import get_schedule
from .backend.encoders import ComfyEncoders, ManagedDetailEncoder
from .backend.sampler import make_conditioning
from .common import model_inputs
from .common.socket_types import CATEGORY, CROPS, ENCODED_CROPS, Crops

_SAMPLER_OUTPUT_TOOLTIP = "For ComfyUI's samplers, at crop_index. With no crops, downstream nodes do not run."


class DetailEncode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="DetailEncode",
            display_name="Detail Encode",
            category=CATEGORY,
            description="Encodes each crop pair: the critic's prompt with both images fused in, and their latents.",
            inputs=[
                CROPS.Input("crops", tooltip="From ReferenceFind."),
                model_inputs.create_clip_input(),
                model_inputs.create_vae_input(),
                model_inputs.create_detail_encoder_input(),
                model_inputs.create_tag_input(),
                io.Int.Input(
                    "crop_index",
                    default=0,
                    min=0,
                    advanced=True,
                    tooltip="Which crop the CONDITIONING, LATENT and SIGMAS are for, counted from 0 through the batch.",
                ),
                model_inputs.create_steps_input(
                    "Steps in the SIGMAS output. CriticCorrect has its own setting.", advanced=True
                ),
            ],
            outputs=[
                ENCODED_CROPS.Output(display_name="encoded", tooltip="Every crop, for CriticCorrect."),
                io.Conditioning.Output(tooltip=_SAMPLER_OUTPUT_TOOLTIP),
                io.Latent.Output(tooltip=_SAMPLER_OUTPUT_TOOLTIP),
                io.Sigmas.Output(tooltip=_SAMPLER_OUTPUT_TOOLTIP),
            ],
        )

    @classmethod
    def check_lazy_status(cls, crops: Crops, **inputs: object) -> list[str]:
        return model_inputs.get_unevaluated_inputs(inputs) if any(item.pairs for item in crops) else []

    @classmethod
    def execute(
        cls,
        crops: Crops,
        clip: CLIP,
        vae: VAE,
        detail_encoder: ManagedDetailEncoder,
        tag: str,
        crop_index: int,
        steps: int,
    ) -> io.NodeOutput:
        crop_count = sum(len(item.pairs) for item in crops)
        if not crop_count:
            return io.NodeOutput(((),) * len(crops), *[ExecutionBlocker(None)] * 3)
        if crop_index >= crop_count:
            raise CriticError(f"crop_index is {crop_index}, but the last crop is number {crop_count - 1}. Lower it.")
        encoded = encode_crops(ComfyEncoders(clip, vae, detail_encoder), crops, tag)
        condition = [crop for image_crops in encoded for crop in image_crops][crop_index].condition
        return io.NodeOutput(
            encoded,
            make_conditioning(condition, defaults.GUIDANCE),
            {"samples": torch.zeros_like(condition.generated)},
            get_schedule(condition.generated, steps),
        )
