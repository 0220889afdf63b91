"""A small Flux model that is trained from scratch, for experiments and tests. It needs no downloads."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import FluxTransformer2DModel
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from ..errors import CriticError
from ..imaging.conversion import LUMA
from ..kontext.checkpoint import FORMAT_KEY, FORMAT_VERSION
from ..kontext.detail_encoder import DetailEncoder, EncoderConfig
from ..kontext.diffusers_backend.backend import DiffusersBackend
from ..kontext.prompt import Prompt, PromptTemplate
from .config import SmallModelConfig
from .objective import TrainableModel

MODEL_FILE = "model.safetensors"
_CONFIG_KEY = "sizes"


class PixelShuffleCodec:
    """A fixed substitute for the VAE with the same latent shape: half-size grayscale, 4x4 pixels per 16 channels."""

    def encode(self, image: Tensor) -> Tensor:
        gray = (F.avg_pool2d(image, 2) * image.new_tensor(LUMA)[:, None, None]).sum(1, keepdim=True)
        return F.pixel_unshuffle(gray, 4)

    def decode(self, latent: Tensor) -> Tensor:
        return F.interpolate(F.pixel_shuffle(latent, 4), scale_factor=2).expand(-1, 3, -1, -1)


class _SmallModel(nn.Module):
    """The attribute names are keys in stored checkpoints."""

    # Fixed random token embeddings, which replace T5 and CLIP for every prompt.
    rows: Tensor

    def __init__(self, config: SmallModelConfig) -> None:
        super().__init__()
        transformer_class: Any = FluxTransformer2DModel
        self.transformer = transformer_class(
            num_layers=config.double_blocks,
            num_single_layers=config.single_blocks,
            attention_head_dim=config.head_width,
            num_attention_heads=config.heads,
            joint_attention_dim=config.text_width,
            pooled_projection_dim=config.text_width,
            axes_dims_rope=tuple(eighths * config.head_width // 8 for eighths in (2, 3, 3)),
        )
        _initialize_weights(self.transformer)
        self.register_buffer("rows", torch.randn(1, config.text_length, config.text_width))
        encoder_config = EncoderConfig(
            image_size=config.encoder_image_size,
            patch_size=config.encoder_patch_size,
            width=config.encoder_width,
            depth=config.encoder_depth,
            mlp_width=4 * config.encoder_width,
            projections=(config.encoder_width, config.encoder_width),
            text_width=config.text_width,
        )
        self.detail_encoder = DetailEncoder(encoder_config) if config.encoder_depth else None

    def encode_prompt(self, _: PromptTemplate) -> Prompt:
        return Prompt(self.rows, self.rows.mean(1), (0, 1))

    def create_backend(self, *, frozen: bool) -> DiffusersBackend:
        codec = PixelShuffleCodec()
        return DiffusersBackend(self.transformer, codec, self.encode_prompt, self.detail_encoder, frozen=frozen)


def create_small_model(config: SmallModelConfig, seed: int, device: torch.device) -> TrainableModel:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = _SmallModel(config)

    def save_weights(directory: Path) -> None:
        weights = {name: tensor.half().cpu() for name, tensor in model.state_dict().items()}
        metadata = {FORMAT_KEY: FORMAT_VERSION, _CONFIG_KEY: json.dumps(config.model_dump())}
        save_file(weights, directory / MODEL_FILE, metadata)

    return TrainableModel(model.to(device).create_backend(frozen=False), save_weights)


def load_small_model(path: str | Path) -> DiffusersBackend:
    """Load the `model.safetensors` of `critic train --from-scratch` for inference."""
    with safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
    if metadata.get(FORMAT_KEY) != FORMAT_VERSION or _CONFIG_KEY not in metadata:
        raise CriticError(f"{path} is not a --from-scratch checkpoint of format version {FORMAT_VERSION}.")
    model = _SmallModel(SmallModelConfig.parse_json(metadata[_CONFIG_KEY]))
    model.load_state_dict(load_file(path))
    return model.eval().requires_grad_(False).create_backend(frozen=True)


@torch.no_grad()
def _initialize_weights(transformer: Any) -> None:
    """Bias attention toward tokens at the same position in each image, which is slow to learn, and zero the output."""
    for block in (*transformer.transformer_blocks, *transformer.single_transformer_blocks):
        attention = block.attn
        attention.to_k.bias.copy_(attention.to_q.bias.normal_())
        for norm in (attention.norm_q, attention.norm_k):
            norm.weight.fill_(2)
    transformer.proj_out.weight.zero_()
