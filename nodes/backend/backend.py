"""The Kontext backend on ComfyUI."""

from comfy.model_patcher import ModelPatcher
from comfy.sd import CLIP, VAE

from .encoders import ComfyEncoders, ManagedDetailEncoder
from .sampler import ComfySampler


class ComfyBackend(ComfyEncoders, ComfySampler):
    """Implements `kontext.backend.Backend`. `model` and `detail_encoder` are the outputs of LoadCriticLoRA."""

    def __init__(self, model: ModelPatcher, clip: CLIP, vae: VAE, detail_encoder: ManagedDetailEncoder) -> None:
        ComfyEncoders.__init__(self, clip, vae, detail_encoder)
        ComfySampler.__init__(self, model, vae)
