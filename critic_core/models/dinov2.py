"""Patch tokens and the global embedding of transformers' DINOv2."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from ..utils.progress import check_cancelled

PATCH = 14


class Dinov2Features(nn.Module):
    """Inputs are RGB batches, normalized with ImageNet's statistics, whose sides are multiples of `PATCH`."""

    def __init__(self, model: Any) -> None:
        """`model` is a Dinov2Model."""
        super().__init__()
        self.model = model

    def norm(self, tokens: Tensor) -> Tensor:
        """Apply the final layer normalization."""
        return self.model.layernorm(tokens)

    def forward(self, images: Tensor, block_count: int | None = None) -> list[Tensor]:
        """Return the patch tokens after each of the first `block_count` blocks (default: all), before `norm`."""
        tokens = self.model.embeddings(images.to(self.model.device, self.model.dtype))
        patch_tokens = []
        for block in self.model.encoder.layer[:block_count]:
            check_cancelled()
            tokens = block(tokens)
            patch_tokens.append(tokens[:, 1:])
        return patch_tokens

    def embed_images(self, images: Tensor) -> Tensor:
        """Return the class token of each image."""
        return self.model(images.to(self.model.device, self.model.dtype)).pooler_output
