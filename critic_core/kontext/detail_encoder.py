"""The detail encoder: a CLIP vision tower and two MLPs that fuse image features into a trigger token's embedding.

Attribute names are the state-dict keys of the released file. `layers` is a namespace with Linear, Conv2d, LayerNorm and
Embedding. ComfyUI passes its own classes, which its memory manager needs and transformers' CLIP cannot use.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

HEAD_WIDTH = 64


@dataclass(frozen=True)
class EncoderConfig:
    """The defaults are the released sizes: ViT-L/14 and T5-XXL."""

    image_size: int = 224
    patch_size: int = 14
    width: int = 1024
    depth: int = 24
    mlp_width: int = 4096
    projections: tuple[int, int] = (768, 1280)
    text_width: int = 4096

    @property
    def head_count(self) -> int:
        # Tensor shapes do not determine the head count. Every CLIP vision tower has heads of HEAD_WIDTH.
        return self.width // HEAD_WIDTH if self.width % HEAD_WIDTH == 0 else 1

    @classmethod
    def from_weights(cls, weights: Mapping[str, Tensor]) -> EncoderConfig:
        width, _, patch_size, _ = weights["vision_model.embeddings.patch_embedding.weight"].shape
        patch_count = len(weights["vision_model.embeddings.position_embedding.weight"]) - 1
        return cls(
            image_size=math.isqrt(patch_count) * patch_size,
            patch_size=patch_size,
            width=width,
            depth=len({key.split(".")[3] for key in weights if key.startswith("vision_model.encoder.layers.")}),
            mlp_width=len(weights["vision_model.encoder.layers.0.mlp.fc1.weight"]),
            projections=(len(weights["visual_projection.weight"]), len(weights["visual_projection_2.weight"])),
            text_width=len(weights["fuse_module.layer_norm.weight"]),
        )


class DetailEncoder(nn.Module):
    def __init__(self, config: EncoderConfig, layers: Any = nn) -> None:
        super().__init__()
        self.config = config
        self.vision_model = _VisionTower(config, layers)
        self.visual_projection = layers.Linear(config.width, config.projections[0], bias=False)
        self.visual_projection_2 = layers.Linear(config.width, config.projections[1], bias=False)
        self.fuse_module = _FuseModule(config, layers)

    @classmethod
    def from_weights(cls, weights: Mapping[str, Tensor], layers: Any = nn) -> DetailEncoder:
        with torch.device("meta"):
            encoder = cls(EncoderConfig.from_weights(weights), layers)
        encoder.load_state_dict(weights, assign=True)
        return encoder.eval().requires_grad_(False)

    def forward(self, embeddings: Tensor, images: Tensor) -> Tensor:
        """Fuse (batch, 3, height, width) `images` in [-1, 1] into (batch, text_width) trigger `embeddings`."""
        # As in training: the aspect ratio is not kept, and there is no antialiasing or CLIP normalization.
        images = F.interpolate(images, (self.config.image_size,) * 2, mode="bilinear")
        pooled = self.vision_model(images.to(embeddings))
        features = torch.cat([self.visual_projection(pooled), self.visual_projection_2(pooled)], -1)
        return self.fuse_module(embeddings, features)


def add_random_init(weights: Mapping[str, Tensor], seed: int) -> dict[str, Tensor]:
    """Add a seeded random initialization to `weights`. The authors' demo does so, unseeded, instead of loading them."""
    config = EncoderConfig.from_weights(weights)
    generator = torch.Generator().manual_seed(seed)
    projection_std = 1 / math.sqrt(config.width * 2 * config.depth)
    # transformers initializes the tower and the first projection, and torch the other layers.
    stds = dict.fromkeys(["q_proj", "k_proj", "v_proj", "fc2"], projection_std)
    stds |= dict.fromkeys(["out_proj", "embeddings", "visual_projection"], 1 / math.sqrt(config.width))
    stds |= {"fc1": (2 * config.width) ** -0.5, "patch_embedding": 0.02, "position_embedding": 0.02}

    def sample_initial_value(key: str) -> Tensor | float:
        module, _, parameter = key.rpartition(".")
        name = module.rpartition(".")[2]
        if "norm" in name:
            return float(parameter == "weight")
        empty = torch.empty(weights[key].shape)
        if module.startswith(("fuse_module", "visual_projection_2")):
            bound = weights[f"{module}.weight"].shape[1] ** -0.5
            return empty.uniform_(-bound, bound, generator=generator)
        return 0.0 if parameter == "bias" else empty.normal_(std=stds[name], generator=generator)

    return {key: weights[key].float() + sample_initial_value(key) for key in sorted(weights)}


class _Embeddings(nn.Module):
    def __init__(self, config: EncoderConfig, layers: Any) -> None:
        super().__init__()
        self.class_embedding = nn.Parameter(torch.randn(config.width) * config.width**-0.5)
        self.patch_embedding = layers.Conv2d(3, config.width, config.patch_size, config.patch_size, bias=False)
        self.position_embedding = layers.Embedding((config.image_size // config.patch_size) ** 2 + 1, config.width)

    def forward(self, images: Tensor) -> Tensor:
        patches = self.patch_embedding(images).flatten(2).transpose(1, 2)
        tokens = torch.cat([self.class_embedding.to(patches).expand(len(patches), 1, -1), patches], 1)
        return tokens + self.position_embedding(torch.arange(tokens.shape[1], device=tokens.device)).to(tokens)


class _Attention(nn.Module):
    def __init__(self, config: EncoderConfig, layers: Any) -> None:
        super().__init__()
        self.head_count = config.head_count
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (
            layers.Linear(config.width, config.width) for _ in range(4)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        q, k, v = (
            projection(tokens).unflatten(2, (self.head_count, -1)).transpose(1, 2)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        return self.out_proj(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class _EncoderLayer(nn.Module):
    def __init__(self, config: EncoderConfig, layers: Any) -> None:
        super().__init__()
        self.layer_norm1, self.layer_norm2 = layers.LayerNorm(config.width), layers.LayerNorm(config.width)
        self.self_attn = _Attention(config, layers)
        widths = config.width, config.mlp_width
        self.mlp = nn.ModuleDict({"fc1": layers.Linear(*widths), "fc2": layers.Linear(*reversed(widths))})

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self.self_attn(self.layer_norm1(tokens))
        hidden = self.mlp["fc1"](self.layer_norm2(tokens))
        quick_gelu = hidden * torch.sigmoid(1.702 * hidden)
        return tokens + self.mlp["fc2"](quick_gelu)


class _VisionTower(nn.Module):
    def __init__(self, config: EncoderConfig, layers: Any) -> None:
        super().__init__()
        self.embeddings = _Embeddings(config, layers)
        self.pre_layrnorm, self.post_layernorm = layers.LayerNorm(config.width), layers.LayerNorm(config.width)
        self.encoder = nn.ModuleDict(
            {"layers": nn.Sequential(*(_EncoderLayer(config, layers) for _ in range(config.depth)))}
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.post_layernorm(self.encoder["layers"](self.pre_layrnorm(self.embeddings(images)))[:, 0])


class _Mlp(nn.Module):
    def __init__(self, in_width: int, width: int, layers: Any) -> None:
        super().__init__()
        self.layernorm = layers.LayerNorm(in_width)
        self.fc1, self.fc2 = layers.Linear(in_width, width), layers.Linear(width, width)

    def forward(self, embeddings: Tensor) -> Tensor:
        return self.fc2(F.gelu(self.fc1(self.layernorm(embeddings))))


class _FuseModule(nn.Module):
    def __init__(self, config: EncoderConfig, layers: Any) -> None:
        super().__init__()
        self.mlp1 = _Mlp(config.text_width + sum(config.projections), config.text_width, layers)
        self.mlp2 = _Mlp(config.text_width, config.text_width, layers)
        self.layer_norm = layers.LayerNorm(config.text_width)

    def forward(self, embeddings: Tensor, image_features: Tensor) -> Tensor:
        hidden = self.mlp1(torch.cat([embeddings, image_features], -1)) + embeddings
        return self.layer_norm(self.mlp2(hidden) + hidden)
