"""The Kontext corrector: converts crop pairs to patches on any backend.

All crops pass through one model before the next model runs, so a backend that offloads loads each model once.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

from .. import defaults
from ..crops import cut
from ..diffusion.sampling import decode_patch, get_noise, require_step_count, to_model_input
from ..errors import CriticError
from ..imaging.types import ImageArray
from ..regions import CropPair, Inspection, Patch
from ..utils.progress import check_cancelled, enter_stage
from .backend import Backend, Condition, Encoders, Sampler, SamplingRequest
from .prompt import PromptTemplate
from .schedule import get_schedule
from .sparse.sampler import SparseStepStrategy
from .sparse.schedule import make_sparse_plan

ImageCrops = tuple[Inspection, Sequence[CropPair]]
Mode = Literal["exact", "fast"]
MODES: tuple[Mode, ...] = get_args(Mode)


@dataclass(frozen=True, eq=False)
class EncodedCrop:
    pair: CropPair
    condition: Condition


# One tuple of crops for each image of a batch.
EncodedCrops = tuple[tuple[EncodedCrop, ...], ...]


@dataclass(frozen=True)
class SamplingConfig:
    """Sampling parameters. Every crop starts from `seed`, so its result is independent of the other crops."""

    seed: int = defaults.SEED
    steps: int = defaults.STEPS
    guidance: float = defaults.GUIDANCE
    mode: Mode = defaults.MODE
    # Keep the whole key-value cache of fast mode in host memory. By default only the part that exceeds device memory.
    cache_on_cpu: bool = False

    def __post_init__(self) -> None:
        require_step_count(self.steps)
        if self.mode not in MODES:
            raise CriticError(f"mode must be {' or '.join(MODES)}, got {self.mode!r}.")

    def make_request(self, crop: EncodedCrop) -> SamplingRequest:
        latent = crop.condition.generated
        sigmas = get_schedule(latent, self.steps)
        plan = make_sparse_plan(crop.pair, crop.condition, self.steps) if self.mode == "fast" else None
        strategy = SparseStepStrategy(plan, sigmas, self.cache_on_cpu) if plan else None
        return SamplingRequest(crop.condition, get_noise(latent.shape, self.seed), sigmas, self.guidance, strategy)


def correct_crops(
    backend: Backend,
    inspection: Inspection,
    pairs: Sequence[CropPair],
    *,
    config: SamplingConfig = SamplingConfig(),
    tag: str = defaults.TAG,
    seed: int | None = None,
) -> list[Patch]:
    """Return one patch for each pair. `seed` overrides `config.seed`. If `pairs` is empty, `backend` is not called."""
    with enter_stage("encoding", 0, 0.05):
        encoded = encode_crops(backend, [(inspection, pairs)], tag)
    with enter_stage("sampling", 0.05, 1):
        return list(sample_crops(backend, encoded, config if seed is None else replace(config, seed=seed))[0])


def encode_crops(encoders: Encoders, batch: Sequence[ImageCrops], tag: str = defaults.TAG) -> EncodedCrops:
    template = PromptTemplate.from_tag(tag)
    image_pairs = [cut(inspection, pair) for inspection, pairs in batch for pair in pairs]
    conditions = iter(encode_conditions(encoders, image_pairs, template))
    return tuple(tuple(EncodedCrop(pair, next(conditions)) for pair in pairs) for _, pairs in batch)


def encode_conditions(
    encoders: Encoders, image_pairs: Sequence[tuple[ImageArray, ImageArray]], template: PromptTemplate
) -> list[Condition]:
    """Encode RGB (reference, generated) crops that are already at a bucket size."""
    if not image_pairs:
        return []
    prompt = encoders.encode_prompt(template)
    fused_embeddings = [prompt.token_embeddings.clone() for _ in image_pairs]
    for embeddings, images in zip(fused_embeddings, image_pairs, strict=True):
        check_cancelled()
        for position, image in zip(prompt.trigger_positions, images, strict=True):
            trigger = prompt.token_embeddings[:, position]
            embeddings[:, position] = encoders.encode_detail(trigger, to_model_input(image))
    conditions = []
    for embeddings, images in zip(fused_embeddings, image_pairs, strict=True):
        check_cancelled()
        latents = (encoders.encode_image(to_model_input(image)) for image in images)
        conditions.append(Condition(embeddings, prompt.pooled_embedding, *latents))
    return conditions


def sample_crops(sampler: Sampler, encoded: EncodedCrops, config: SamplingConfig) -> tuple[tuple[Patch, ...], ...]:
    requests = [config.make_request(crop) for crops in encoded for crop in crops]
    latents = iter(sampler.sample_latents(requests) if requests else ())
    return tuple(
        tuple(decode_patch(sampler.decode_image, next(latents), crop.pair) for crop in crops) for crops in encoded
    )
