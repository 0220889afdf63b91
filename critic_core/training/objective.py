"""The module that maps triplets to losses. accelerate wraps it, so it owns every trained parameter."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from .. import defaults
from ..datasets.triplets import Triplet
from ..imaging.conversion import to_tensor
from ..kontext.attention.recorder import AttentionMaps
from ..kontext.backend import Condition
from ..kontext.diffusers_backend.backend import DiffusersBackend
from ..kontext.diffusers_backend.transformer import get_model_shape, predict_velocity
from ..kontext.tokens import get_token_grid_size, unpack_tokens
from .losses import compute_alignment_loss, compute_flow_loss


@dataclass(frozen=True)
class TrainableModel:
    """The parameters of the backend's transformer and detail encoder that require gradients are trained."""

    backend: DiffusersBackend
    # Writes the inference weights into a directory.
    save_weights: Callable[[Path], None]


class Objective(nn.Module):
    """The attribute names `transformer` and `detail_encoder` are key prefixes in the state file."""

    def __init__(self, backend: DiffusersBackend) -> None:
        super().__init__()
        self.transformer = backend.transformer
        self.detail_encoder = backend.detail_encoder
        self._codec = backend.codec
        self._device = backend.device
        self._encode_prompt = functools.lru_cache(64)(backend.encode_prompt)
        self._double_blocks = range(get_model_shape(backend.transformer.config).double_blocks)

    def get_trainable_parameters(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.named_parameters() if parameter.requires_grad}

    def compute_frozen_digest(self) -> str:
        """Hash the first 16 values of each frozen parameter, to identify the base model and the vision tower."""
        digest = hashlib.sha256()
        for parameter in self.parameters():
            if not parameter.requires_grad:
                digest.update(parameter.flatten()[:16].bfloat16().float().cpu().numpy().data)
        return digest.hexdigest()[:12]

    def forward(self, triplets: Sequence[Triplet], seeds: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Return the flow and alignment losses of equally sized `triplets`. Each seed sets a noise and a timestep."""
        reference, degraded, target, subject_mask = (
            torch.cat([to_tensor(getattr(triplet, name)) for triplet in triplets]).to(self._device)
            for name in ("reference", "degraded", "target", "subject")
        )
        reference, degraded, target = (image * 2 - 1 for image in (reference, degraded, target))
        with torch.no_grad():
            target_latent, *latents = (self._codec.encode(image).float() for image in (target, reference, degraded))
        condition = Condition(*self._embed_prompts(triplets, reference, degraded), *latents)

        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        sigma = torch.cat([torch.rand(1, generator=generator) for generator in generators]).to(target_latent)
        noises = [torch.randn(target_latent.shape[1:], generator=generator) for generator in generators]
        noise = torch.stack(noises).to(target_latent)
        noisy_latent = torch.lerp(target_latent, noise, sigma[:, None, None, None])

        maps = AttentionMaps(condition, self._double_blocks)
        grid = get_token_grid_size(target_latent)
        tokens = predict_velocity(
            self.transformer, condition, noisy_latent, sigma, defaults.GUIDANCE, attention_hook=maps
        )
        velocity = unpack_tokens(tokens[:, : grid.width * grid.height], grid)
        flow_loss = compute_flow_loss(velocity, noise - target_latent, subject_mask)
        return flow_loss, compute_alignment_loss(maps.stack_layers(), subject_mask)

    def _embed_prompts(self, triplets: Sequence[Triplet], *condition_images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the token embeddings, with each image's detail embedding at its trigger, and the pooled embeddings."""
        with torch.autocast(self._device.type, enabled=False):
            prompts = [self._encode_prompt(triplet.prompt) for triplet in triplets]
        embeddings = torch.cat([prompt.token_embeddings for prompt in prompts]).to(self._device)
        if self.detail_encoder is not None:
            for image_index, image in enumerate(condition_images):
                positions = torch.tensor([prompt.trigger_positions[image_index] for prompt in prompts])
                indices = torch.arange(len(embeddings)), positions
                fused = self.detail_encoder(embeddings[indices], image)
                embeddings = embeddings.index_put(indices, fused.to(embeddings))
        return embeddings, torch.cat([prompt.pooled_embedding for prompt in prompts]).to(self._device)
