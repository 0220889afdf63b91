"""Conversion between latents and Flux tokens. The sequence is text, noise, reference, generated."""

import math

import torch.nn.functional as F
from torch import Tensor

from ..diffusion.sampling import make_grid_ids
from ..imaging.geometry import Size

PATCH_SIZE = 2


def get_token_grid_size(latent: Tensor) -> Size:
    """Return the width and height, in tokens, of a (batch, channels, height, width) latent."""
    return Size(latent.shape[-1] // PATCH_SIZE, latent.shape[-2] // PATCH_SIZE)


def count_tokens(latent: Tensor) -> int:
    return math.prod(get_token_grid_size(latent))


def pack_latent(latent: Tensor) -> Tensor:
    """Convert (batch, channels, height, width) to (batch, tokens, 4 * channels)."""
    return F.pixel_unshuffle(latent, PATCH_SIZE).flatten(2).transpose(1, 2)


def unpack_tokens(tokens: Tensor, grid: Size) -> Tensor:
    return F.pixel_shuffle(tokens.transpose(1, 2).unflatten(2, (grid.height, grid.width)), PATCH_SIZE)


def make_position_ids(*latents: Tensor) -> Tensor:
    """Return (image index, row, column) for each token of `latents`, as (tokens, 3)."""
    return make_grid_ids([get_token_grid_size(latent) for latent in latents], latents[0].device)
