"""Sample with ComfyUI's own sampler, so that other model patches, previews and cancellation keep working."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import comfy.sample
import comfy.samplers
import comfy.utils
import latent_preview
import torch
from comfy.model_patcher import ModelPatcher
from torch import Tensor

from ...critic_core.kontext.backend import Condition, SamplingRequest
from .lora import require_lora
from .step_hooks import patch_step_strategy
from .vae import KONTEXT_LATENT_FORMAT, create_kontext_codec

# ComfyUI's CONDITIONING: pairs of token embeddings and extra inputs.
Conditioning = list[list[Any]]
StepCallback = Callable[[int, Tensor, Tensor, int], None]


def make_conditioning(condition: Condition, guidance: float) -> Conditioning:
    latents = condition.reference, condition.generated
    extras = {
        "pooled_output": condition.pooled_embedding,
        "guidance": guidance,
        "reference_latents": [KONTEXT_LATENT_FORMAT.process_out(latent) for latent in latents],
        # The default method would offset the positions of the second latent, as if both were tiles of one image.
        "reference_latents_method": "index",
    }
    return [[condition.token_embeddings, extras]]


def create_step_callback(model: ModelPatcher, total_steps: int) -> StepCallback:
    """Return a callback that shows previews and one progress bar across sampling runs with `total_steps` in all."""
    show_preview = latent_preview.prepare_callback(model, total_steps)
    step_indices = itertools.count()

    def report_step(_step: int, denoised: Tensor, noisy: Tensor, _step_count: int) -> None:
        show_preview(next(step_indices), denoised, noisy, total_steps)

    return report_step


def sample_euler(
    model: ModelPatcher, conditioning: Conditioning, noise: Tensor, sigmas: Tensor, callback: StepCallback
) -> Tensor:
    """Sample from pure noise without classifier-free guidance. Returns an unscaled latent, as in a LATENT."""
    latent = comfy.sample.sample_custom(
        model,
        noise,
        cfg=1.0,
        sampler=comfy.samplers.sampler_object("euler"),
        sigmas=sigmas,
        positive=conditioning,
        negative=[],
        latent_image=torch.zeros_like(noise),
        callback=callback,
        disable_pbar=not comfy.utils.PROGRESS_BAR_ENABLED,
    )
    return latent.float().cpu()


class ComfySampler:
    def __init__(self, model: ModelPatcher, vae: Any) -> None:
        require_lora(model)
        self.model = model
        self.codec = create_kontext_codec(vae)

    def sample_latents(self, requests: Sequence[SamplingRequest]) -> list[Tensor]:
        callback = create_step_callback(self.model, sum(request.step_count for request in requests))
        return [self._sample_latent(request, callback) for request in requests]

    def decode_image(self, latent: Tensor) -> Tensor:
        return self.codec.decode(latent)

    def _sample_latent(self, request: SamplingRequest, callback: StepCallback) -> Tensor:
        conditioning = make_conditioning(request.condition, request.guidance)
        strategy = request.strategy
        with patch_step_strategy(self.model, strategy) if strategy else nullcontext(self.model) as model:
            latent = sample_euler(model, conditioning, request.noise, request.sigmas, callback)
        return KONTEXT_LATENT_FORMAT.process_in(latent)
