"""Load FLUX.1 Kontext, the LoRA and the detail encoder into a DiffusersBackend."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKL, FluxTransformer2DModel
from huggingface_hub import hf_hub_download
from torch import Tensor, nn
from transformers import AutoTokenizer, CLIPTextModel, PreTrainedTokenizerBase, T5EncoderModel

from ... import defaults
from ...diffusion.loading import (
    dispatch_models,
    load_component,
    load_config,
    load_model,
    select_vae_dtype,
)
from ...errors import ModelError
from ...utils.devices import select_device, select_dtype
from .. import checkpoint
from ..detail_encoder import DetailEncoder, add_random_init
from ..prompt import Prompt, PromptTemplate, find_trigger_positions, tokenize_clip, tokenize_t5
from .backend import DiffusersBackend
from .transformer import fuse_qkv, get_model_shape

KONTEXT_REPOSITORY = "black-forest-labs/FLUX.1-Kontext-dev"


@dataclass(frozen=True)
class VaeCodec:
    vae: Any
    device: torch.device

    def encode(self, image: Tensor) -> Tensor:
        latent = self.vae.encode(image.to(self.device, self.vae.dtype)).latent_dist.mode().float()
        return (latent - self.vae.config.shift_factor) * self.vae.config.scaling_factor

    def decode(self, latent: Tensor) -> Tensor:
        latent = latent / self.vae.config.scaling_factor + self.vae.config.shift_factor
        return self.vae.decode(latent.to(self.device, self.vae.dtype)).sample


@dataclass(frozen=True)
class TextEncoders:
    clip: nn.Module
    clip_tokenizer: PreTrainedTokenizerBase
    t5: nn.Module
    t5_tokenizer: PreTrainedTokenizerBase
    device: torch.device

    def __call__(self, template: PromptTemplate) -> Prompt:
        t5_ids = tokenize_t5(template, self.t5_tokenizer)
        clip_ids = tokenize_clip(template, self.clip_tokenizer)
        token_embeddings = self.t5(torch.tensor([t5_ids], device=self.device)).last_hidden_state
        pooled_embedding = self.clip(torch.tensor([clip_ids], device=self.device)).pooler_output
        return Prompt(token_embeddings.cpu(), pooled_embedding.cpu(), find_trigger_positions(t5_ids))


@dataclass(frozen=True)
class KontextComponents:
    transformer: FluxTransformer2DModel
    codec: VaeCodec
    text_encoders: TextEncoders

    @property
    def modules(self) -> list[nn.Module]:
        """The four networks, in descending priority for device memory."""
        return [self.codec.vae, self.transformer, self.text_encoders.clip, self.text_encoders.t5]


def load_components(base: str, device: torch.device, dtype: torch.dtype) -> KontextComponents:
    """Load the frozen base model into host memory. The caller moves or offloads `modules` to `device`."""
    transformer = load_model(FluxTransformer2DModel, base, "transformer", dtype)
    codec = VaeCodec(load_model(AutoencoderKL, base, "vae", select_vae_dtype(dtype)), device)
    text_encoders = TextEncoders(
        clip=load_model(CLIPTextModel, base, "text_encoder", dtype),
        clip_tokenizer=load_component(AutoTokenizer, base, "tokenizer"),
        t5=load_model(T5EncoderModel, base, "text_encoder_2", dtype),
        t5_tokenizer=load_component(AutoTokenizer, base, "tokenizer_2"),
        device=device,
    )
    return KontextComponents(transformer, codec, text_encoders)


def load_kontext(
    base: str | Path | None = None,
    lora: str | Path | None = None,
    detail_encoder: str | Path | None = None,
    *,
    strength: float = defaults.STRENGTH,
    additive_seed: int | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    compiled: bool = False,
) -> DiffusersBackend:
    """Load the corrector. `base` is a diffusers directory or a Hub repository; omitted paths are the released files.

    `additive_seed` adds the detail encoder's weights to a seeded random initialization, as the authors' demo does.
    Models that do not fit on `device` are offloaded. `compiled` enables torch.compile and CUDA graphs.
    """
    base = str(base or KONTEXT_REPOSITORY)
    device = select_device(device)
    dtype = select_dtype(device, dtype)
    # Validate the small files before the base model is downloaded.
    critic_lora = checkpoint.read_lora(lora or _download_released_file(checkpoint.LORA_FILE))
    weights = checkpoint.read_detail_encoder(detail_encoder or _download_released_file(checkpoint.ENCODER_FILE))
    critic_lora.require_shape(get_model_shape(load_kontext_config(base)))
    if additive_seed is not None:
        weights = add_random_init(weights, additive_seed)
    encoder = DetailEncoder.from_weights(weights).to(dtype)

    components = load_components(base, device, dtype)
    fuse_qkv(components.transformer)
    dispatch_models([*components.modules, encoder], device)
    return DiffusersBackend(
        components.transformer,
        components.codec,
        components.text_encoders,
        encoder,
        critic_lora.scale(strength),
        device=device,
        frozen=True,
        compiled=compiled,
        cuda_graphs=compiled,
    )


def _download_released_file(name: str) -> str:
    try:
        return hf_hub_download(checkpoint.REPOSITORY, name)
    except OSError as error:
        raise ModelError(
            f"Could not download {name} from huggingface.co/{checkpoint.REPOSITORY}. Pass a local copy. ({error})"
        ) from error


def load_kontext_config(base: str) -> dict[str, Any]:
    """Return the transformer's config. Raises ModelError unless `base` has the architecture of FLUX.1 Kontext."""
    remedy = (
        f"Pass a directory in diffusers' layout, or accept the license at huggingface.co/{KONTEXT_REPOSITORY} "
        "and log in with `hf auth login`."
    )
    config = load_config(FluxTransformer2DModel, base, "transformer", remedy)
    # Fill, Canny and Depth have more input than output channels, and schnell has no guidance embedding.
    has_equal_channels = config.get("out_channels") in (None, config.get("in_channels"))
    is_flux = config.get("_class_name") == "FluxTransformer2DModel"
    if not (is_flux and has_equal_channels and config.get("guidance_embeds")):
        raise ModelError(f"{base} is not FLUX.1 Kontext, the only base model of the critic. {remedy}")
    return config
