"""The klein backend on ComfyUI."""

from collections.abc import Sequence
from typing import Any

import comfy.model_base
from comfy.latent_formats import Flux2
from comfy.text_encoders.flux import KleinTokenizer
from comfy_extras.nodes_flux import Flux2Scheduler
from torch import Tensor

from ...critic_core.errors import CriticError
from ...critic_core.imaging.buckets import TOKEN_PIXELS
from ...critic_core.klein.corrector import SamplingRequest
from ...critic_core.klein.prompt import tokenize_instruction
from .encoders import PROMPT_CACHE_CAPACITY, get_output_cache
from .lora import get_architecture_name
from .sampler import StepCallback, create_step_callback, sample_euler
from .vae import VaeCodec


class ComfyKleinBackend:
    """Implements `klein.corrector.Backend` on the outputs of UNETLoader, CLIPLoader and VAELoader."""

    def __init__(self, model: Any, clip: Any, vae: Any) -> None:
        is_flux2 = type(model.model) is comfy.model_base.Flux2
        # FLUX.2 dev differs from klein by its guidance embedding.
        if not is_flux2 or model.model.diffusion_model.params.guidance_embed:
            name = "FLUX.2 dev" if is_flux2 else get_architecture_name(model)
            raise CriticError(f"model is {name}, not FLUX.2 klein. Load flux-2-klein-4b.safetensors.")
        if not isinstance(clip.tokenizer, KleinTokenizer):
            raise CriticError("clip is not klein's text encoder. Load qwen_3_4b in CLIPLoader, type 'flux2'.")
        self.model = model
        self.clip = clip
        self.codec = VaeCodec(vae, Flux2(), "flux2-vae.safetensors, the VAE of FLUX.2")

    def encode_prompt(self, instruction: str) -> Tensor:
        embeddings = get_output_cache(self.clip, PROMPT_CACHE_CAPACITY).call(self._run_text_encoder, instruction)
        expected_width = self.model.model.diffusion_model.params.context_in_dim
        if embeddings.shape[-1] != expected_width:
            raise CriticError(
                f"clip has an output width of {embeddings.shape[-1]}, but model expects {expected_width}. "
                "Load qwen_3_4b with klein 4B."
            )
        return embeddings

    def encode_image(self, image: Tensor) -> Tensor:
        return get_output_cache(self.codec.vae).call(self.codec.encode, image)

    def decode_image(self, latent: Tensor) -> Tensor:
        return self.codec.decode(latent)

    def sample_latents(self, requests: Sequence[SamplingRequest]) -> list[Tensor]:
        callback = create_step_callback(self.model, sum(request.step_count for request in requests))
        return [self._sample_latent(request, callback) for request in requests]

    def _run_text_encoder(self, instruction: str) -> Tensor:
        # `clip.tokenize` would parse embedding names and special tokens in the tag.
        name = self.clip.tokenizer.clip_name
        ids = tokenize_instruction(instruction, getattr(self.clip.tokenizer, name).tokenizer)
        return self.clip.encode_from_tokens({name: [[(token, 1.0) for token in ids]]}).float().cpu()

    def _sample_latent(self, request: SamplingRequest, callback: StepCallback) -> Tensor:
        height, width = (side * TOKEN_PIXELS for side in request.noise.shape[2:])
        sigmas = Flux2Scheduler.execute(request.step_count, width, height)[0]
        conditioning = [[request.token_embeddings, {"reference_latents": list(request.image_latents)}]]
        return sample_euler(self.model, conditioning, request.noise, sigmas, callback)
