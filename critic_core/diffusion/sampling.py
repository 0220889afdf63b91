"""Tokenization, noise, flow-matching integration and image conversion for a diffusion corrector."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .. import defaults
from ..errors import CriticError
from ..imaging.conversion import from_tensor, to_tensor
from ..imaging.geometry import Size
from ..imaging.types import ImageArray
from ..regions import CropPair, Patch
from ..utils.progress import check_cancelled, report_progress

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

MAX_TAG_LENGTH = 200


def normalize_tag(tag: str) -> str:
    """Collapse whitespace and validate the length. A blank tag gives `defaults.TAG`."""
    tag = " ".join(tag.split()) or defaults.TAG
    if len(tag) > MAX_TAG_LENGTH:
        raise CriticError(
            f"tag has {len(tag)} characters, and the limit is {MAX_TAG_LENGTH}. "
            "Name the object in a few words, such as 'bottle'."
        )
    return tag


def tokenize_plain_text(text: str, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    # Every special token of T5, CLIP and Qwen starts with "<". The space prevents a match for a tag such as "</s>".
    return tokenizer.encode(text.replace("<", "< "), add_special_tokens=False)


def pad_token_ids(ids: list[int], length: int, pad_id: int) -> list[int]:
    if len(ids) > length:
        raise CriticError(f"The prompt has {len(ids)} tokens, and the limit is {length}. Shorten the tag.")
    return ids + [pad_id] * (length - len(ids))


def require_step_count(steps: int) -> None:
    if steps < 1:
        raise CriticError(f"steps must be at least 1, got {steps}.")


def get_noise(shape: Sequence[int], seed: int) -> Tensor:
    """Sample Gaussian noise on the CPU, so that it equals that of ComfyUI's RandomNoise on every device."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed % 2**64))


def get_shifted_sigmas(log_shift: float, steps: int) -> Tensor:
    """Return `steps + 1` sigmas from 1 to 0. A larger `log_shift` moves them towards 1."""
    shift = math.exp(log_shift)
    times = torch.linspace(1, 0, steps + 1, dtype=torch.float64)
    return (shift * times / (1 + (shift - 1) * times)).float()


def make_grid_ids(grids: Sequence[Size], device: torch.device, index_step: int = 1) -> Tensor:
    """Return (`index_step` * grid index, row, column) for each token of `grids`, as (tokens, 3).

    The ids are computed on `device`: a host-to-device copy would synchronize, and prevent graph capture.
    """

    def make_axis(length: int, start: int = 0) -> Tensor:
        return torch.arange(start, start + length, dtype=torch.float32, device=device)

    return torch.cat(
        [
            torch.cartesian_prod(make_axis(1, index * index_step), make_axis(grid.height), make_axis(grid.width))
            for index, grid in enumerate(grids)
        ]
    )


def create_step_reporter(total_steps: int) -> Callable[[], None]:
    """Return a function that reports the completion of one more of `total_steps` steps."""
    completed_steps = itertools.count(1)
    return lambda: report_progress(next(completed_steps) / total_steps)


def integrate_euler(
    predict_velocity: Callable[[Tensor, float], Tensor], noise: Tensor, sigmas: Tensor, report_step: Callable[[], None]
) -> Tensor:
    """Integrate `predict_velocity(latent, sigma)` from `noise` along `sigmas`, accumulating in float32."""
    latent = noise
    for sigma, next_sigma in itertools.pairwise(sigmas.tolist()):
        latent = latent + predict_velocity(latent, sigma).float() * (next_sigma - sigma)
        report_step()
    return latent


def decode_patch(decode_image: Callable[[Tensor], Tensor], latent: Tensor, pair: CropPair) -> Patch:
    check_cancelled()
    return Patch(pair.findings, pair.box, from_model_output(decode_image(latent)))


def to_model_input(image: ImageArray) -> Tensor:
    """Convert an RGB image in [0, 1] to a (1, 3, height, width) tensor in [-1, 1]."""
    return to_tensor(image) * 2 - 1


def from_model_output(image: Tensor) -> ImageArray:
    """Invert `to_model_input`, with clamping. Raises CriticError if a value is NaN or infinite."""
    if not image.isfinite().all():
        raise CriticError(
            "The model's output is not finite, which usually means a float16 overflow. Use dtype bfloat16 or float32."
        )
    return from_tensor((image / 2 + 0.5).clamp(0, 1))
