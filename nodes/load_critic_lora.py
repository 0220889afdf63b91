from pathlib import Path

import folder_paths
from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io

from ..critic_core import defaults
from ..critic_core.kontext import checkpoint
from ..critic_core.kontext.detail_encoder import add_random_init
from .backend.encoders import ManagedDetailEncoder
from .backend.lora import attach_lora
from .common.socket_types import CATEGORY, DETAIL_ENCODER


class LoadCriticLoRA(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        files = folder_paths.get_filename_list("loras")

        def create_file_input(name: str, released_name: str, label: str) -> io.Combo.Input:
            return io.Combo.Input(
                name,
                options=files,
                default=next((file for file in files if Path(file).name == released_name), released_name),
                tooltip=f"{label}: {released_name} from {checkpoint.REPOSITORY}, or one you trained. "
                "Put it in models/loras.",
            )

        return io.Schema(
            node_id="LoadCriticLoRA",
            display_name="Load Critic LoRA",
            category=CATEGORY,
            description="Applies the ImageCritic LoRA to FLUX.1 Kontext and loads its detail encoder. "
            "The stock LoRA loaders cannot read these files.",
            inputs=[
                io.Model.Input("model", tooltip="FLUX.1 Kontext dev, as bf16, fp8, scaled fp8 or GGUF."),
                create_file_input("lora_name", checkpoint.LORA_FILE, "The critic's LoRA"),
                create_file_input("detail_encoder_name", checkpoint.ENCODER_FILE, "Its detail encoder"),
                io.Float.Input(
                    "strength",
                    default=defaults.STRENGTH,
                    min=0.0,
                    max=2.0,
                    step=0.05,
                    tooltip="Scale of the LoRA. It was trained at 1.",
                ),
                io.Combo.Input(
                    "encoder_load",
                    options=["strict", "additive"],
                    default="strict",
                    advanced=True,
                    tooltip="strict loads the detail encoder as it was trained. "
                    "additive adds the file to random weights, as the paper's demo does.",
                ),
                io.Int.Input(
                    "additive_seed",
                    default=defaults.SEED,
                    min=0,
                    max=2**32 - 1,
                    advanced=True,
                    tooltip="Seed of the random weights of the additive load.",
                ),
            ],
            outputs=[
                io.Model.Output(tooltip="Kontext with the critic's LoRA, for CriticCorrect or any sampler."),
                DETAIL_ENCODER.Output(display_name="detail_encoder", tooltip="For DetailEncode."),
            ],
        )

    @classmethod
    def execute(
        cls,
        model: ModelPatcher,
        lora_name: str,
        detail_encoder_name: str,
        strength: float,
        encoder_load: str,
        additive_seed: int,
    ) -> io.NodeOutput:
        lora = checkpoint.read_lora(folder_paths.get_full_path_or_raise("loras", lora_name))
        patched_model = attach_lora(model, lora.scale(strength))
        weights = checkpoint.read_detail_encoder(folder_paths.get_full_path_or_raise("loras", detail_encoder_name))
        if encoder_load == "additive":
            weights = add_random_init(weights, additive_seed)
        return io.NodeOutput(patched_model, ManagedDetailEncoder(weights))
