"""Kontext's noise schedule."""

from torch import Tensor

from ..diffusion.sampling import get_shifted_sigmas
from .tokens import count_tokens

# The logarithm of the time shift is linear in the number of noise tokens, through these two points.
_BASE_TOKEN_COUNT, _BASE_LOG_SHIFT = 256, 0.5
_MAX_TOKEN_COUNT, _MAX_LOG_SHIFT = 4096, 1.15


def get_schedule(latent: Tensor, steps: int) -> Tensor:
    """Return `steps + 1` sigmas from 1 to 0. A larger latent shifts them towards 1."""
    fraction = (count_tokens(latent) - _BASE_TOKEN_COUNT) / (_MAX_TOKEN_COUNT - _BASE_TOKEN_COUNT)
    return get_shifted_sigmas(_BASE_LOG_SHIFT + fraction * (_MAX_LOG_SHIFT - _BASE_LOG_SHIFT), steps)
