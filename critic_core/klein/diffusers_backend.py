"""The klein backend on diffusers, for use outside ComfyUI.

Flux2KleinPipeline is not called: it takes only 8-bit images, and shrinks those above 1024 x 1024 pixels, as most
buckets are, so that their tokens would no longer align with the output's.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLFlux2, DiffusionPipeline, Flux2Transformer2DModel
from diffusers.pipelines.flux2.pipeline_flux2_klein import compute_empirical_mu
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedTokenizerBase, Qwen3Model

from ..diffusion.loading import (
    dispatch_models,
    load_component,
    load_config,
    load_model,
    select_vae_dtype,
)
from ..diffusion.sampling import create_step_reporter, get_shifted_sigmas, integrate_euler, make_grid_ids
from ..errors import ModelError
from ..imaging.geometry import Size
from ..utils.cache import LruCache
from ..utils.devices import select_device, select_dtype
from .corrector import SamplingRequest
from .prompt import PAD_ID, tokenize_instruction

KLEIN_REPOSITORY = "black-forest-labs/FLUX.2-klein-4B"

# The hidden states of Qwen3 that are concatenated into the token embeddings.
_HIDDEN_STATE_INDICES = (9, 18, 27)
# The distance between consecutive images on the first position axis.
_IMAGE_INDEX_STEP = 10
# The VAE's latent is folded 2x2 into channels before it is normalized.
_PATCH_SIZE = 2


class DiffusersKleinBackend:
    """Implements `klein.corrector.Backend` with frozen models."""

    def __init__(
        self, transformer: Any, vae: Any, text_encoder: Any, tokenizer: PreTrainedTokenizerBase, device: torch.device
    ) -> None:
        self.transformer = transformer
        self.vae = vae
        self.text_encoder = text_encoder
        self.tokenizer = tokenizer
        self.device = device
        self._latent_mean = vae.bn.running_mean.float().cpu().view(-1, 1, 1)
        self._latent_std = (vae.bn.running_var.float().cpu().view(-1, 1, 1) + vae.config.batch_norm_eps).sqrt()
        self._prompt_cache = LruCache(8)
        self._latent_cache = LruCache()

    def encode_prompt(self, instruction: str) -> Tensor:
        return self._prompt_cache.call(self._run_text_encoder, instruction)

    def encode_image(self, image: Tensor) -> Tensor:
        return self._latent_cache.call(self._run_vae_encoder, image)

    @torch.no_grad()
    def decode_image(self, latent: Tensor) -> Tensor:
        latent = F.pixel_shuffle(latent * self._latent_std + self._latent_mean, _PATCH_SIZE)
        return self.vae.decode(latent.to(self.device, self.vae.dtype)).sample.float().cpu()

    @torch.no_grad()
    def sample_latents(self, requests: Sequence[SamplingRequest]) -> list[Tensor]:
        report_step = create_step_reporter(sum(request.step_count for request in requests))
        return [self._sample_latent(request, report_step) for request in requests]

    @torch.no_grad()
    def _run_text_encoder(self, instruction: str) -> Tensor:
        ids = torch.tensor([tokenize_instruction(instruction, self.tokenizer)], device=self.device)
        output = self.text_encoder(ids, attention_mask=ids != PAD_ID, output_hidden_states=True, use_cache=False)
        return torch.cat([output.hidden_states[index] for index in _HIDDEN_STATE_INDICES], -1).float().cpu()

    @torch.no_grad()
    def _run_vae_encoder(self, image: Tensor) -> Tensor:
        latent = self.vae.encode(image.to(self.device, self.vae.dtype)).latent_dist.mode().float().cpu()
        return (F.pixel_unshuffle(latent, _PATCH_SIZE) - self._latent_mean) / self._latent_std

    def _sample_latent(self, request: SamplingRequest, report_step: Callable[[], None]) -> Tensor:
        dtype = self.transformer.dtype
        latents = [request.noise, *request.image_latents]
        noise, *image_tokens = (latent.flatten(2).transpose(1, 2).to(self.device) for latent in latents)
        token_embeddings = request.token_embeddings.to(self.device, dtype)
        # The four position axes are image index, row, column and text position.
        grids = [Size(latent.shape[3], latent.shape[2]) for latent in latents]
        image_ids = F.pad(make_grid_ids(grids, self.device, _IMAGE_INDEX_STEP), (0, 1))
        text_ids = F.pad(torch.arange(token_embeddings.shape[1], device=self.device)[:, None], (3, 0))

        def predict_velocity(tokens: Tensor, sigma: float) -> Tensor:
            return self.transformer(
                hidden_states=torch.cat([tokens, *image_tokens], 1).to(dtype),
                encoder_hidden_states=token_embeddings,
                timestep=tokens.new_full((1,), sigma),
                img_ids=image_ids,
                txt_ids=text_ids,
            ).sample[:, : tokens.shape[1]]

        sigmas = get_shifted_sigmas(compute_empirical_mu(noise.shape[1], request.step_count), request.step_count)
        tokens = integrate_euler(predict_velocity, noise, sigmas, report_step)
        return tokens.transpose(1, 2).reshape(request.noise.shape).cpu()


def load_klein(
    base: str | Path | None = None,
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    compiled: bool = False,
) -> DiffusersKleinBackend:
    """Load klein from `base`, a diffusers directory or a Hub repository. Models that exceed `device` are offloaded."""
    base = str(base or KLEIN_REPOSITORY)
    device = select_device(device)
    dtype = select_dtype(device, dtype)
    _require_distilled_klein(base)
    transformer = load_model(Flux2Transformer2DModel, base, "transformer", dtype)
    vae = load_model(AutoencoderKLFlux2, base, "vae", select_vae_dtype(dtype))
    text_encoder = load_model(Qwen3Model, base, "text_encoder", dtype)
    # Later layers are unused. One more than needed stays, because the last hidden state is normalized.
    del text_encoder.layers[max(_HIDDEN_STATE_INDICES) + 1 :]
    tokenizer = load_component(AutoTokenizer, base, "tokenizer")
    backend = DiffusersKleinBackend(transformer, vae, text_encoder, tokenizer, device)
    dispatch_models([vae, transformer, text_encoder], device)
    if compiled:
        transformer.compile_repeated_blocks()
    return backend


def _require_distilled_klein(base: str) -> None:
    remedy = f"Pass a copy of huggingface.co/{KLEIN_REPOSITORY} in diffusers' layout."
    config = load_config(DiffusionPipeline, base, None, remedy)
    if config.get("_class_name") != "Flux2KleinPipeline":
        raise ModelError(f"{base} is a {config.get('_class_name')}, not FLUX.2 klein. {remedy}")
    if not config.get("is_distilled"):
        raise ModelError(f"{base} is an undistilled klein, which needs classifier-free guidance. {remedy}")
