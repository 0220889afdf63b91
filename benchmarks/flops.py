"""Count the FLOPs of the diffusion models at their released sizes, on the meta device."""

import functools
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from diffusers import Flux2Transformer2DModel, FluxTransformer2DModel
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from critic_core import defaults
from critic_core.imaging.buckets import TOKEN_PIXELS
from critic_core.kontext.backend import ALL_TOKENS, AttentionHook, Condition, StepStrategy, TokenSelection
from critic_core.kontext.corrector import EncodedCrop, Mode, SamplingConfig
from critic_core.kontext.diffusers_backend.transformer import (
    fuse_qkv,
    get_layer_name,
    get_model_shape,
    install_attention_hooks,
    predict_velocity,
)
from critic_core.kontext.lora import CriticLoRA, Factors
from critic_core.kontext.prompt import T5_LENGTH
from critic_core.regions import CropPair

# The LoRA's in-place product, for which the counter has no formula.
_EXTRA_FORMULAS = {torch.ops.aten.baddbmm_: lambda _, left, right, **__: 2 * math.prod(left) * right[2]}
# Kontext has 19 double and 38 single blocks. Tracing 1 and 2 of them is much faster.
_KONTEXT_BLOCK_MULTIPLIER = 19
KLEIN_CONFIG = {
    "num_layers": 5,
    "num_single_layers": 20,
    "num_attention_heads": 24,
    "joint_attention_dim": 7680,
    "guidance_embeds": False,
}


class KontextSize(NamedTuple):
    head_count: int = 24
    double_blocks: int = 19
    single_blocks: int = 38
    text_length: int = T5_LENGTH
    lora_rank: int = 128


class PassCost(NamedTuple):
    """The cost of one call of the transformer."""

    is_sparse: bool
    teraflops: float


def create_transformer(size: KontextSize) -> Any:
    model_class: Any = FluxTransformer2DModel
    depth = {"num_layers": size.double_blocks, "num_single_layers": size.single_blocks}
    return model_class(num_attention_heads=size.head_count, guidance_embeds=True, **depth).eval().requires_grad_(False)


def create_lora(transformer: Any, rank: int) -> CriticLoRA:
    """Return a random LoRA with the device and dtype of `transformer`."""
    shape = get_model_shape(transformer.config)

    def sample_factor(*sides: int) -> Tensor:
        return torch.randn(sides, device=transformer.device, dtype=transformer.dtype) / 100

    return CriticLoRA(
        {
            target: Factors(sample_factor(rank, shape.width), sample_factor(shape.width, rank))
            for target in shape.lora_targets
        }
    )


def create_encoded_crop(pair: CropPair, text_length: int = T5_LENGTH) -> EncodedCrop:
    """Return random conditioning with the shapes that `pair` would have."""
    reference, generated = torch.randn(2, 1, 16, pair.size.height // 8, pair.size.width // 8)
    return EncodedCrop(pair, Condition(torch.randn(1, text_length, 4096), torch.randn(1, 768), reference, generated))


def _measure_pass(
    run_transformer: Callable[[], Tensor], is_sparse: bool, block_multiplier: int = 1
) -> tuple[Tensor, PassCost]:
    """Run one pass, and count the FLOPs of each transformer block `block_multiplier` times."""
    with FlopCounterMode(display=False, custom_mapping=_EXTRA_FORMULAS) as counter:
        output = run_transformer()
    counts = {name: sum(by_operator.values()) for name, by_operator in counter.get_flop_counts().items()}
    block_flops = sum(count for name, count in counts.items() if re.search(r"transformer_blocks\.\d+$", name))
    return output, PassCost(is_sparse, (counter.get_total_flops() + (block_multiplier - 1) * block_flops) / 1e12)


@functools.cache
def _create_meta_kontext() -> tuple[Any, Any]:
    with torch.device("meta"):
        transformer = install_attention_hooks(create_transformer(KontextSize(double_blocks=1, single_blocks=2)))
    fuse_qkv(transformer)
    lora = create_lora(transformer, KontextSize().lora_rank)
    return transformer, lora.fuse(functools.partial(get_layer_name, fused=True))


@torch.no_grad()
def count_kontext_passes(pair: CropPair, mode: Mode) -> list[PassCost]:
    """Return the cost of each pass that the corrector's own step strategy makes for `pair`."""
    transformer, lora = _create_meta_kontext()
    request = SamplingConfig(mode=mode).make_request(create_encoded_crop(pair))
    condition = request.condition.to("meta", transformer.dtype)
    inputs = transformer, condition, condition.generated, torch.ones(1, device="meta"), request.guidance
    measurements: dict[bool, tuple[Tensor, PassCost]] = {}
    costs = []

    def predict(text: TokenSelection, image: TokenSelection, hook: AttentionHook | None) -> Tensor:
        is_sparse = image is not ALL_TOKENS
        if is_sparse not in measurements:
            measurements[is_sparse] = _measure_pass(
                lambda: predict_velocity(*inputs, text, image, hook), is_sparse, _KONTEXT_BLOCK_MULTIPLIER
            )
        velocity, cost = measurements[is_sparse]
        costs.append(cost)
        return velocity

    strategy = request.strategy or StepStrategy()
    with lora.patch_model(transformer):
        for sigma in request.sigmas[:-1].tolist():
            strategy.compute_velocity(predict, sigma)
    return costs


@functools.cache
def count_kontext_teraflops(pair: CropPair, mode: Mode) -> float:
    return sum(cost.teraflops for cost in count_kontext_passes(pair, mode))


@functools.cache
@torch.no_grad()
def count_klein_teraflops(pixel_count: int) -> float:
    """Return the cost of one crop of `pixel_count` pixels, with its two condition images."""
    model_class: Any = Flux2Transformer2DModel
    token_count = 3 * pixel_count // TOKEN_PIXELS**2
    with torch.device("meta"):
        inputs = {
            "hidden_states": torch.empty(1, token_count, 128),
            "encoder_hidden_states": torch.empty(1, 512, KLEIN_CONFIG["joint_attention_dim"]),
            "timestep": torch.ones(1),
            "img_ids": torch.empty(token_count, 4),
            "txt_ids": torch.empty(512, 4),
        }
        transformer = model_class(**KLEIN_CONFIG)
    return defaults.KLEIN_STEPS * _measure_pass(lambda: transformer(**inputs).sample, is_sparse=False)[1].teraflops
