from comfy.model_patcher import ModelPatcher
from comfy.sd import VAE
from comfy_api.latest import io

from ..critic_core.kontext.corrector import EncodedCrops, Mode, SamplingConfig, sample_crops
from .backend.sampler import ComfySampler
from .common import model_inputs
from .common.socket_types import CATEGORY, ENCODED_CROPS, PATCHES, KontextPatches


class CriticCorrect(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="CriticCorrect",
            display_name="Critic Correct",
            category=CATEGORY,
            description="Regenerates each crop with the critic, so that its details match the reference.",
            inputs=[
                ENCODED_CROPS.Input("encoded", tooltip="From DetailEncode."),
                model_inputs.create_model_input(),
                model_inputs.create_vae_input(),
                model_inputs.create_seed_input(),
                model_inputs.create_steps_input(),
                model_inputs.create_guidance_input(),
                model_inputs.create_mode_input(),
                io.Boolean.Input(
                    "cache_on_cpu",
                    default=False,
                    advanced=True,
                    tooltip="Keep fast mode's whole cache in RAM. By default only the part that exceeds VRAM is.",
                ),
            ],
            outputs=[PATCHES.Output(display_name="patches", tooltip="One for each crop, for PatchComposite.")],
        )

    @classmethod
    def check_lazy_status(cls, encoded: EncodedCrops, **inputs: object) -> list[str]:
        return model_inputs.get_unevaluated_inputs(inputs) if any(encoded) else []

    @classmethod
    def execute(
        cls,
        encoded: EncodedCrops,
        model: ModelPatcher,
        vae: VAE,
        seed: int,
        steps: int,
        guidance: float,
        mode: Mode,
        cache_on_cpu: bool,
    ) -> io.NodeOutput:
        if not any(encoded):
            return io.NodeOutput(KontextPatches(((),) * len(encoded)))
        config = SamplingConfig(seed=seed, steps=steps, guidance=guidance, mode=mode, cache_on_cpu=cache_on_cpu)
        return io.NodeOutput(KontextPatches(sample_crops(ComfySampler(model, vae), encoded, config)))
