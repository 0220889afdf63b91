"""The klein corrector: converts crop pairs to patches on any backend."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from .. import defaults
from ..crops import cut
from ..diffusion.sampling import decode_patch, get_noise, require_step_count, to_model_input
from ..regions import CropPair, Inspection, Patch
from ..utils.progress import enter_stage, track_progress
from .prompt import make_instruction


@dataclass(frozen=True, eq=False)
class SamplingRequest:
    """One Euler sampling run from pure noise, without classifier-free guidance."""

    # (1, length, width)
    token_embeddings: Tensor
    # In the order in which the instruction numbers the images.
    image_latents: Sequence[Tensor]
    noise: Tensor
    step_count: int


class Backend(Protocol):
    """Images are (1, 3, height, width) in [-1, 1]. Latents are (1, 128, height / 16, width / 16) and normalized.

    All tensors are float32 on the CPU.
    """

    def encode_prompt(self, instruction: str) -> Tensor: ...

    def encode_image(self, image: Tensor) -> Tensor: ...

    def sample_latents(self, requests: Sequence[SamplingRequest]) -> list[Tensor]: ...

    def decode_image(self, latent: Tensor) -> Tensor: ...


def correct_crops(
    backend: Backend,
    inspection: Inspection,
    pairs: Sequence[CropPair],
    *,
    steps: int = defaults.KLEIN_STEPS,
    tag: str = defaults.TAG,
    seed: int = defaults.SEED,
) -> list[Patch]:
    """Return one patch for each pair. Each starts from `seed`. If `pairs` is empty, `backend` is not called.

    All crops pass through one model before the next model runs, so a backend that offloads loads each model once.
    """
    require_step_count(steps)
    if not pairs:
        return []
    requests = []
    with enter_stage("encoding", 0, 0.1):
        token_embeddings = backend.encode_prompt(make_instruction(tag))
        for pair in track_progress(pairs):
            reference, generated = (backend.encode_image(to_model_input(crop)) for crop in cut(inspection, pair))
            noise = get_noise(generated.shape, seed)
            requests.append(SamplingRequest(token_embeddings, (generated, reference), noise, steps))
    with enter_stage("sampling", 0.1, 1):
        latents = backend.sample_latents(requests)
        return [decode_patch(backend.decode_image, latent, pair) for latent, pair in zip(latents, pairs, strict=True)]
