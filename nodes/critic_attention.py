from comfy.model_patcher import ModelPatcher
from comfy.sd import VAE
from comfy_api.latest import io
from comfy_execution.graph_utils import ExecutionBlocker

from ..critic_core.kontext.attention.visualization import draw_attention_sheet, record_attention
from ..critic_core.kontext.corrector import EncodedCrops, SamplingConfig
from .backend.lora import get_kontext_shape
from .backend.sampler import ComfySampler
from .common import conversion, model_inputs
from .common.socket_types import CATEGORY, ENCODED_CROPS


class CriticAttention(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="CriticAttention",
            display_name="Critic Attention",
            category=CATEGORY,
            description="Draws where the reference and the input attend in each crop, in double and in single blocks.",
            inputs=[
                ENCODED_CROPS.Input("encoded", tooltip="From DetailEncode."),
                model_inputs.create_model_input(),
                model_inputs.create_vae_input(),
                model_inputs.create_seed_input(),
                io.Int.Input(
                    "step", default=1, min=1, max=1000, tooltip="The step to record. Sampling stops after it."
                ),
                model_inputs.create_steps_input("Steps in the whole schedule, as in CriticCorrect.", advanced=True),
                model_inputs.create_guidance_input(),
            ],
            outputs=[
                io.Image.Output(
                    display_name="sheets", tooltip="One for each crop. With no crops, downstream nodes do not run."
                ),
                io.Mask.Output(
                    display_name="maps",
                    is_output_list=True,
                    tooltip="For each crop, its four maps in the sheet's order, with one value for each token.",
                ),
            ],
        )

    @classmethod
    def check_lazy_status(cls, encoded: EncodedCrops, **inputs: object) -> list[str]:
        return model_inputs.get_unevaluated_inputs(inputs) if any(encoded) else []

    @classmethod
    def execute(
        cls, encoded: EncodedCrops, model: ModelPatcher, vae: VAE, seed: int, step: int, steps: int, guidance: float
    ) -> io.NodeOutput:
        if not (crops := [crop for image_crops in encoded for crop in image_crops]):
            return io.NodeOutput(ExecutionBlocker(None), [ExecutionBlocker(None)])
        sampler = ComfySampler(model, vae)
        config = SamplingConfig(seed=seed, steps=steps, guidance=guidance)
        double_blocks = get_kontext_shape(model).double_blocks
        maps = [record_attention(sampler, crop, config, step, double_blocks) for crop in crops]
        sheets = [draw_attention_sheet(sampler, crop, crop_maps) for crop, crop_maps in zip(crops, maps, strict=True)]
        return io.NodeOutput(conversion.to_batch(sheets), maps)
