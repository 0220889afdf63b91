"""Encode prompts and images with ComfyUI's CLIP and VAE, and a detail encoder under its memory manager."""

from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

import comfy.model_management
import comfy.model_patcher
import comfy.ops
from comfy.text_encoders.flux import FluxClipModel
from torch import Tensor

from ...critic_core.errors import CriticError
from ...critic_core.kontext.detail_encoder import DetailEncoder
from ...critic_core.kontext.prompt import Prompt, PromptTemplate, find_trigger_positions, tokenize_clip, tokenize_t5
from ...critic_core.utils.cache import LruCache
from .vae import create_kontext_codec

PROMPT_CACHE_CAPACITY = 8

# Patching a CLIP or VAE creates a new object, so cached outputs are valid for the lifetime of the key.
_output_caches: WeakKeyDictionary[object, LruCache] = WeakKeyDictionary()


def get_output_cache(model: object, capacity: int = 64) -> LruCache:
    """Return the cache of `model`. It outlives a job, so another image with the same tag loads no text encoder."""
    return _output_caches.setdefault(model, LruCache(capacity))


class ManagedDetailEncoder:
    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        encoder = DetailEncoder.from_weights(weights, comfy.ops.manual_cast)
        comfy.model_management.archive_model_dtypes(encoder)
        self.patcher = comfy.model_patcher.CoreModelPatcher(
            encoder,
            load_device=comfy.model_management.text_encoder_device(),
            offload_device=comfy.model_management.text_encoder_offload_device(),
        )

    def __call__(self, embedding: Tensor, image: Tensor) -> Tensor:
        comfy.model_management.load_models_gpu([self.patcher])
        return self.patcher.model(embedding.to(self.patcher.load_device), image).cpu()


class ComfyEncoders:
    def __init__(self, clip: Any, vae: Any, detail_encoder: ManagedDetailEncoder) -> None:
        if not isinstance(clip.cond_stage_model, FluxClipModel):
            raise CriticError(
                "clip is not the pair of FLUX.1 text encoders. Load clip_l and t5xxl in DualCLIPLoader, type 'flux'."
            )
        self.clip = clip
        self.codec = create_kontext_codec(vae)
        self.detail_encoder = detail_encoder

    def encode_prompt(self, template: PromptTemplate) -> Prompt:
        return get_output_cache(self.clip, PROMPT_CACHE_CAPACITY).call(self._run_text_encoders, template)

    def encode_detail(self, embedding: Tensor, image: Tensor) -> Tensor:
        return get_output_cache(self.detail_encoder).call(self.detail_encoder, embedding, image)

    def encode_image(self, image: Tensor) -> Tensor:
        return get_output_cache(self.codec.vae).call(self.codec.encode, image)

    def _run_text_encoders(self, template: PromptTemplate) -> Prompt:
        # `clip.tokenize` would split the triggers, pad to 256 tokens, and parse weights and embedding names in the tag.
        ids = {
            "t5xxl": tokenize_t5(template, self.clip.tokenizer.t5xxl.tokenizer),
            "l": tokenize_clip(template, self.clip.tokenizer.clip_l.tokenizer),
        }
        tokens = {name: [[(token, 1.0) for token in sequence]] for name, sequence in ids.items()}
        embeddings, pooled = self.clip.encode_from_tokens(tokens, return_pooled=True)
        return Prompt(embeddings.float().cpu(), pooled.float().cpu(), find_trigger_positions(ids["t5xxl"]))
