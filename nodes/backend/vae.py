"""Adapt ComfyUI's VAE to the core's tensor conventions."""

from typing import Any

from comfy.latent_formats import Flux, LatentFormat
from torch import Tensor

from ...critic_core.errors import CriticError

KONTEXT_LATENT_FORMAT = Flux()


class VaeCodec:
    """Converts between (1, 3, height, width) images in [-1, 1] and latents scaled for the transformer."""

    def __init__(self, vae: Any, latent_format: LatentFormat, expected_file: str) -> None:
        if (vae.latent_channels, vae.latent_dim) != (latent_format.latent_channels, 2):
            raise CriticError(
                f"vae has {vae.latent_channels} latent channels in {vae.latent_dim} dimensions, expected "
                f"{latent_format.latent_channels} in 2. Load {expected_file}."
            )
        self.vae = vae
        self.latent_format = latent_format

    def encode(self, image: Tensor) -> Tensor:
        return self.latent_format.process_in(self.vae.encode((image / 2 + 0.5).movedim(1, -1)).float().cpu())

    def decode(self, latent: Tensor) -> Tensor:
        return self.vae.decode(self.latent_format.process_out(latent)).float().cpu().movedim(-1, 1) * 2 - 1


def create_kontext_codec(vae: Any) -> VaeCodec:
    return VaeCodec(vae, KONTEXT_LATENT_FORMAT, "ae.safetensors, the VAE of FLUX.1 Kontext")
