"""Kontext with a trainable peft LoRA and detail encoder, loaded from and saved as the critic's two weight files."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn

from ..errors import CriticError
from ..kontext import checkpoint
from ..kontext.detail_encoder import DetailEncoder, EncoderConfig
from ..kontext.diffusers_backend.backend import DiffusersBackend
from ..kontext.diffusers_backend.loading import (
    KONTEXT_REPOSITORY,
    load_components,
    load_kontext_config,
)
from ..kontext.diffusers_backend.transformer import get_layer_name, get_model_shape
from ..kontext.lora import CriticLoRA, Factors, LoraTarget
from .config import DEFAULT_RANK
from .objective import TrainableModel


def create_lora_model(
    base: str | Path | None,
    lora_path: str | Path | None,
    encoder_path: str | Path | None,
    *,
    rank: int | None = None,
    seed: int,
    device: torch.device,
    dtype: torch.dtype,
) -> TrainableModel:
    """Load the base model frozen in `dtype`, and add float32 trainable weights: random where a path is None."""
    base = str(base or KONTEXT_REPOSITORY)
    initial_lora = checkpoint.read_lora(lora_path) if lora_path else None
    encoder_weights = checkpoint.read_detail_encoder(encoder_path) if encoder_path else None
    config = load_kontext_config(base)
    rank = _resolve_rank(initial_lora, rank)
    if initial_lora:
        initial_lora.require_shape(get_model_shape(config))

    components = load_components(base, device, dtype)
    for module in components.modules:
        module.to(device)
    transformer = components.transformer
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        factors = _inject_lora(transformer, rank)
        if encoder_weights:
            encoder = DetailEncoder.from_weights(encoder_weights)
        else:
            encoder = DetailEncoder(EncoderConfig(text_width=config["joint_attention_dim"]))
    encoder.to(device, torch.float32).requires_grad_(True).vision_model.requires_grad_(False)
    if initial_lora:
        for target, initial_factors in initial_lora.factors.items():
            for parameter, value in zip(factors[target], initial_factors, strict=True):
                parameter.data.copy_(value)

    def save_weights(directory: Path) -> None:
        checkpoint.write_lora(CriticLoRA(factors), directory / checkpoint.LORA_FILE)
        checkpoint.write_detail_encoder(encoder, directory / checkpoint.ENCODER_FILE)

    backend = DiffusersBackend(transformer, components.codec, components.text_encoders, encoder, device=device)
    return TrainableModel(backend, save_weights)


def _resolve_rank(initial_lora: CriticLoRA | None, requested_rank: int | None) -> int:
    if requested_rank is not None and requested_rank < 1:
        raise CriticError(f"rank must be at least 1, got {requested_rank}.")
    if initial_lora is None:
        return requested_rank or DEFAULT_RANK
    stored_rank = len(next(iter(initial_lora.factors.values())).down)
    if requested_rank not in (None, stored_rank):
        raise CriticError(f"rank={requested_rank} differs from the initial LoRA's rank {stored_rank}.")
    return stored_rank


class _IdentityLinear(nn.Linear):
    """An identity that peft accepts as a target. Placed after `layer`, its adapter reads that layer's output."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__(1, 1, bias=False, device=layer.weight.device, dtype=layer.weight.dtype)
        self.in_features = self.out_features = layer.out_features

    def forward(self, input: Tensor) -> Tensor:
        return input


def _inject_lora(transformer: Any, rank: int) -> dict[LoraTarget, Factors]:
    """Add a peft adapter at every LoRA target, and return its float32 parameters."""
    layer_names = {target: get_layer_name(target) for target in get_model_shape(transformer.config).lora_targets}
    for target, name in layer_names.items():
        if target.role == "proj":
            layer = transformer.get_submodule(name)
            transformer.set_submodule(name, nn.Sequential(layer, _IdentityLinear(layer)))
            layer_names[target] = f"{name}.1"
    config = LoraConfig(r=rank, lora_alpha=rank, target_modules=[*layer_names.values()], init_lora_weights="gaussian")
    inject_adapter_in_model(config, transformer)
    layers = {target: transformer.get_submodule(name) for target, name in layer_names.items()}
    return {
        target: Factors(layer.lora_A["default"].float().weight, layer.lora_B["default"].float().weight)
        for target, layer in layers.items()
    }
