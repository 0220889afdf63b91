"""The interface that ComfyUI and diffusers implement for the Kontext corrector.

Images are (1, 3, height, width) in [-1, 1]. Latents are (1, channels, height, width), scaled for the transformer.
Tensors are float32 on the CPU, except those passed to an AttentionHook or a StepStrategy.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from .. import defaults
from .prompt import Prompt, PromptTemplate

# (layer_index, q, k, v) -> (k, v). Receives each attention's inputs after norm and RoPE, as (batch, heads, tokens,
# head_width) with the text tokens first, and returns the keys and values to attend to. layer_index counts the double
# blocks and then the single blocks. Gradient checkpointing calls the hook again, in reverse order.
AttentionHook = Callable[[int, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]

# Indices into the text tokens, or into the concatenated noise, reference and generated tokens.
TokenSelection = Tensor | slice
ALL_TOKENS = slice(None)


class VelocityPredictor(Protocol):
    def __call__(self, text: TokenSelection, image: TokenSelection, attention_hook: AttentionHook | None, /) -> Tensor:
        """Return the packed velocity of the selected image tokens at the current step."""
        ...


class StepStrategy:
    """Decides how each sampling step calls the transformer. The base class runs all tokens with `attention_hook`."""

    def __init__(self, attention_hook: AttentionHook | None = None) -> None:
        self.attention_hook = attention_hook

    @property
    def is_capturable(self) -> bool:
        """Whether every pass over a token subset uses the same device buffers, so that a CUDA graph can replay it."""
        return False

    def compute_velocity(self, predict: VelocityPredictor, sigma: float) -> Tensor:
        """Return the packed velocity, with the noise tokens first."""
        return predict(ALL_TOKENS, ALL_TOKENS, self.attention_hook)

    def close(self) -> None:
        """Release resources. Called when sampling completes, fails or is cancelled."""


def force_eager(enabled: bool) -> AbstractContextManager:
    """Return a context in which compiled modules run eagerly. It does nothing unless `enabled`."""
    return torch.compiler.set_stance("force_eager") if enabled else nullcontext()


@dataclass(frozen=True, eq=False)
class Condition:
    """The transformer's conditioning for one crop pair."""

    # (batch, length, width), with the image features fused into the trigger tokens.
    token_embeddings: Tensor
    pooled_embedding: Tensor
    # Latents of the two crops.
    reference: Tensor
    generated: Tensor

    def to(self, device: torch.device | str, dtype: torch.dtype) -> Condition:
        return Condition(**{name: tensor.to(device, dtype) for name, tensor in vars(self).items()})


@dataclass(frozen=True, eq=False)
class SamplingRequest:
    """One Euler sampling run from pure noise."""

    condition: Condition
    noise: Tensor
    sigmas: Tensor
    guidance: float = defaults.GUIDANCE
    strategy: StepStrategy | None = None

    @property
    def step_count(self) -> int:
        return len(self.sigmas) - 1


class Encoders(Protocol):
    def encode_prompt(self, template: PromptTemplate) -> Prompt: ...

    def encode_detail(self, embedding: Tensor, image: Tensor) -> Tensor:
        """Fuse the features of `image` into a trigger token's (1, width) embedding."""
        ...

    def encode_image(self, image: Tensor) -> Tensor: ...


class Sampler(Protocol):
    def sample_latents(self, requests: Sequence[SamplingRequest]) -> list[Tensor]:
        """Return the final latent of each request."""
        ...

    def decode_image(self, latent: Tensor) -> Tensor: ...


class Backend(Encoders, Sampler, Protocol):
    pass
