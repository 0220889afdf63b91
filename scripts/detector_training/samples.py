"""Training samples for the change detector: drawn print, rendered as a reference photo and a generated image."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL
from numpy.random import Generator
from torch import Tensor

from critic_core.utils.devices import select_dtype

from .assets import Assets
from .graphics import draw_graphics
from .layers import AMBIGUOUS, HEIGHT, PrintPair, sample_color
from .photometry import SceneRenderer, capture_image
from .text import draw_line, draw_text_block

VAE = "stabilityai/sd-vae-ft-mse"
# The height of the generated image for each sample of a chunk. A round trip through the VAE, which garbles small print
# as an image model does, applies to the last VAE_COUNT samples of one chunk in VAE_PERIOD.
GENERATED_HEIGHTS = (24, 24, 32, 32, 32, 40, 48, 48, 64, 64, 96, 96, 40, 40, 40, 40)
REFERENCE_HEIGHTS = (96, 96, 96, 64, 48, 32)
VAE_COUNT, VAE_PERIOD = 4, 4


class SampleGenerator:
    def __init__(self, assets: Assets, rng: Generator, device: torch.device) -> None:
        self.assets, self.rng = assets, rng
        self.renderer = SceneRenderer(assets, len(GENERATED_HEIGHTS), device)
        vae: Any = AutoencoderKL.from_pretrained(VAE, dtype=select_dtype(device))
        self.vae = vae.to(device).eval()

    @torch.no_grad()
    def generate_chunk(self) -> list[Tensor]:
        """Return uint8 samples of 8 channels: reference RGB, generated RGB, and the defect and occlusion labels."""
        renderer, pairs = self.renderer, [self._draw_pair(HEIGHT / height) for height in GENERATED_HEIGHTS]
        stacked = np.stack([np.dstack([pair.reference, pair.generated, pair.label]) for pair in pairs])
        layers = torch.from_numpy(stacked).to(renderer.device).permute(0, 3, 1, 2).contiguous().clamp(0, 1)
        colors = torch.from_numpy(np.stack([pair.background for pair in pairs])).to(renderer.device)
        pair = renderer.render(layers[:, :4], layers[:, 4:8], colors[..., None, None], layers[:, 8:])
        pixel_sizes = HEIGHT / torch.tensor(GENERATED_HEIGHTS, device=renderer.device).view(-1, 1, 1, 1)
        generated = renderer.apply_optics(pair.generated, pixel_sizes)
        reference = renderer.apply_optics(pair.reference, renderer.sample_uniform(0.5, 2))
        if not self.rng.integers(VAE_PERIOD):
            clean = generated[-VAE_COUNT:].clone()
            small = F.interpolate(clean, scale_factor=GENERATED_HEIGHTS[-1] / HEIGHT, mode="bilinear", antialias=True)
            clean, decoded = (
                F.interpolate(x, clean.shape[2:], mode="bicubic") for x in (small, self._apply_vae(small))
            )
            generated[-VAE_COUNT:] = decoded
            damage = label_vae_damage(clean, decoded, layers[-VAE_COUNT:, 3:4]) * (pair.occlusion[-VAE_COUNT:] < 0.1)
            pair.defect[-VAE_COUNT:] = torch.maximum(pair.defect[-VAE_COUNT:], damage)
        reference = torch.cat(
            [capture_image(image[None], int(self.rng.choice(REFERENCE_HEIGHTS))) for image in reference]
        )
        generated = torch.cat(
            [capture_image(x[None], height) for x, height in zip(generated, GENERATED_HEIGHTS, strict=True)]
        )
        return list((torch.cat([reference, generated, pair.defect, pair.occlusion], 1) * 255).round().byte())

    def _draw_pair(self, pixel_size: float) -> PrintPair:
        assets, rng = self.assets, self.rng
        pair, kind = PrintPair(pixel_size, sample_color(rng)), rng.random()
        if kind < 0.42:
            draw_text_block(pair, assets, rng)
        elif kind < 0.62:
            draw_line(pair, assets, rng, HEIGHT / 2, rng.uniform(24, 50), length=int(rng.integers(1, 4)))
        elif kind < 0.98:
            draw_graphics(pair, assets, rng)
        return pair

    def _apply_vae(self, images: Tensor) -> Tensor:
        """Return the round trip of `images`, tiled into one mosaic because the VAE tints very small inputs."""
        mosaic = images.permute(1, 0, 2, 3)
        signed = (mosaic.flatten(1, 2)[None] * 2 - 1).to(self.vae.dtype)
        decoded = self.vae.decode(self.vae.encode(signed).latent_dist.mode()).sample.float() / 2 + 0.5
        return decoded.reshape(mosaic.shape).permute(1, 0, 2, 3).clamp(0, 1)


def label_vae_damage(clean: Tensor, decoded: Tensor, print_mask: Tensor) -> Tensor:
    """Label where the round trip changed the strokes, by the local correlation of the band-passed luminance."""

    def apply_box_filter(values: Tensor, size: int) -> Tensor:
        return F.avg_pool2d(values, size, 1, size // 2, count_include_pad=False)

    first, second = (image.mean(1, keepdim=True) for image in (clean, decoded))
    first, second = (image - apply_box_filter(image, 11) for image in (first, second))
    energy = apply_box_filter(first.square() + second.square(), 17)
    correlation = 2 * apply_box_filter(first * second, 17) / (energy + 1e-6)
    is_print = apply_box_filter(print_mask, 11) > 0.1
    is_clear = (correlation < 0.7) & (energy > 2 * 0.02**2)
    return torch.maximum(is_clear.float(), (correlation < 0.86) * AMBIGUOUS) * is_print
