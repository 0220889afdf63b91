"""A Kontext backend built from diffusers modules: the released ones, or a model of any size with any latent codec."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from functools import partial
from typing import Protocol

import torch
from diffusers import FluxTransformer2DModel
from torch import Tensor

from ...diffusion.sampling import create_step_reporter, integrate_euler
from ...utils.cache import LruCache
from ..backend import ALL_TOKENS, AttentionHook, SamplingRequest, StepStrategy, TokenSelection, force_eager
from ..detail_encoder import DetailEncoder
from ..lora import CriticLoRA
from ..prompt import Prompt, PromptTemplate
from ..tokens import count_tokens, get_token_grid_size, unpack_tokens
from .cuda_graph import CudaGraphRunner
from .transformer import get_layer_name, get_model_shape, has_fused_qkv, install_attention_hooks, predict_velocity


class Codec(Protocol):
    """Converts between images in [-1, 1] and the transformer's latents, both (batch, channels, height, width)."""

    def encode(self, image: Tensor, /) -> Tensor: ...

    def decode(self, latent: Tensor, /) -> Tensor: ...


class DiffusersBackend:
    """Implements `Backend`. `text_encoder` and `codec` receive CPU tensors, and may return tensors on any device.

    Without a `detail_encoder` the trigger embeddings are unchanged. `frozen` declares that no weight will change, and
    enables the encoder caches. `compiled` applies torch.compile to the full steps. `cuda_graphs` replays sparse passes
    as a CUDA graph, if the transformer and the key-value cache are entirely on a CUDA device.
    """

    def __init__(
        self,
        transformer: FluxTransformer2DModel,
        codec: Codec,
        text_encoder: Callable[[PromptTemplate], Prompt],
        detail_encoder: DetailEncoder | None = None,
        lora: CriticLoRA | None = None,
        *,
        device: torch.device | None = None,
        frozen: bool = False,
        compiled: bool = False,
        cuda_graphs: bool = False,
    ) -> None:
        self.transformer = install_attention_hooks(transformer)
        self.codec = codec
        self.text_encoder = text_encoder
        self.detail_encoder = detail_encoder
        self.device = device or transformer.device
        self.dtype = transformer.dtype
        self.lora = None
        if lora:
            lora.require_shape(get_model_shape(transformer.config))
            self.lora = lora.fuse(partial(get_layer_name, fused=has_fused_qkv(transformer))).to(self.device, self.dtype)
        self.compiled = compiled
        if compiled:
            transformer.compile_repeated_blocks()
        can_capture = cuda_graphs and all(parameter.is_cuda for parameter in transformer.parameters())
        self._capture_stream = torch.cuda.Stream(self.device) if can_capture else None
        self._prompt_cache, self._detail_cache, self._latent_cache = (
            LruCache() if frozen else LruCache(0) for _ in range(3)
        )

    @torch.no_grad()
    def encode_prompt(self, template: PromptTemplate) -> Prompt:
        prompt = self._prompt_cache.call(self.text_encoder, template)
        embeddings = prompt.token_embeddings.float().cpu(), prompt.pooled_embedding.float().cpu()
        return Prompt(*embeddings, prompt.trigger_positions)

    @torch.no_grad()
    def encode_detail(self, embedding: Tensor, image: Tensor) -> Tensor:
        if (encoder := self.detail_encoder) is None:
            return embedding

        def run_encoder(embedding: Tensor, image: Tensor) -> Tensor:
            return encoder(embedding.to(self.device, encoder.visual_projection.weight.dtype), image).float().cpu()

        return self._detail_cache.call(run_encoder, embedding, image)

    @torch.no_grad()
    def encode_image(self, image: Tensor) -> Tensor:
        return self._latent_cache.call(lambda image: self.codec.encode(image).float().cpu(), image)

    @torch.no_grad()
    def decode_image(self, latent: Tensor) -> Tensor:
        return self.codec.decode(latent).float().cpu()

    @torch.no_grad()
    def sample_latents(self, requests: Sequence[SamplingRequest]) -> list[Tensor]:
        report_step = create_step_reporter(sum(request.step_count for request in requests))
        with self.lora.patch_model(self.transformer) if self.lora else nullcontext():
            return [self._sample_euler(request, report_step) for request in requests]

    def _sample_euler(self, request: SamplingRequest, report_step: Callable[[], None]) -> Tensor:
        condition = request.condition.to(self.device, self.dtype)
        strategy = request.strategy or StepStrategy()
        graph_runner = CudaGraphRunner(self._capture_stream) if self._capture_stream is not None else None

        def predict(
            latent: Tensor, sigma: Tensor, text: TokenSelection, image: TokenSelection, hook: AttentionHook | None
        ) -> Tensor:
            def run_transformer(latent: Tensor, sigma: Tensor) -> Tensor:
                return predict_velocity(self.transformer, condition, latent, sigma, request.guidance, text, image, hook)

            if image is ALL_TOKENS:
                return run_transformer(latent, sigma)
            # The active token count differs for each crop, and would trigger a recompilation.
            with force_eager(self.compiled):
                if graph_runner and strategy.is_capturable:
                    return graph_runner(run_transformer, latent, sigma)
                return run_transformer(latent, sigma)

        def compute_velocity(latent: Tensor, sigma: float) -> Tensor:
            sigmas = torch.full((len(latent),), sigma, device=self.device)
            tokens = strategy.compute_velocity(partial(predict, latent.to(self.dtype), sigmas), sigma)
            return unpack_tokens(tokens[:, : count_tokens(latent)], get_token_grid_size(latent))

        with closing(strategy):
            return integrate_euler(compute_velocity, request.noise.to(self.device), request.sigmas, report_step).cpu()
