"""Run diffusers' Flux transformer on any subset of tokens, with an AttentionHook in each attention layer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from diffusers import FluxTransformer2DModel
from diffusers.models.attention_dispatch import dispatch_attention_fn
from diffusers.models.embeddings import apply_rotary_emb
from diffusers.models.transformers.transformer_flux import FluxAttnProcessor
from torch import Tensor, nn

from ..backend import ALL_TOKENS, AttentionHook, Condition, TokenSelection
from ..lora import LoraTarget, ModelShape
from ..tokens import make_position_ids, pack_latent

# diffusers' name for a fused projection, and the names of its q, k and v parts.
_QKV_LAYERS = {"to_qkv": ("to_q", "to_k", "to_v"), "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj")}


def get_model_shape(config: Mapping[str, Any]) -> ModelShape:
    width = config["num_attention_heads"] * config["attention_head_dim"]
    return ModelShape(width, config["num_layers"], config["num_single_layers"])


def get_layer_name(target: LoraTarget, fused: bool = False) -> str:
    """Return the name of the layer that `target` adapts. `fused` selects the names after `fuse_qkv`."""
    blocks = "transformer_blocks" if target.stream == "double" else "single_transformer_blocks"
    layer = "to_out.0" if target.role == "proj" else "to_qkv" if fused else f"to_{target.role}"
    return f"{blocks}.{target.block_index}.attn.{layer}"


def _get_blocks(transformer: Any) -> list[Any]:
    return [*transformer.transformer_blocks, *transformer.single_transformer_blocks]


def fuse_qkv(transformer: FluxTransformer2DModel) -> None:
    """Replace the q, k and v projections of each attention by one layer, for inference.

    diffusers' `fuse_qkv_projections` also keeps the separate layers, which occupy 4.3 GB in Kontext.
    """
    for block in _get_blocks(transformer):
        for fused_name, names in _QKV_LAYERS.items():
            if getattr(block.attn, names[0], None) is None:
                continue
            layers = [getattr(block.attn, name) for name in names]
            fused = nn.Linear(layers[0].in_features, 3 * layers[0].out_features, device="meta")
            fused.weight = nn.Parameter(torch.cat([layer.weight for layer in layers]), requires_grad=False)
            fused.bias = nn.Parameter(torch.cat([layer.bias for layer in layers]), requires_grad=False)
            setattr(block.attn, fused_name, fused)
            for name in names:
                delattr(block.attn, name)
        block.attn.fused_projections = True


def has_fused_qkv(transformer: FluxTransformer2DModel) -> bool:
    return _get_blocks(transformer)[0].attn.fused_projections


def install_attention_hooks(transformer: FluxTransformer2DModel) -> FluxTransformer2DModel:
    """Enable the `attention_hook` argument of `predict_velocity`. The weights and attention backend are unchanged."""
    for layer_index, block in enumerate(_get_blocks(transformer)):
        block.attn.set_processor(_HookedAttentionProcessor(layer_index, block.attn.processor._attention_backend))
    return transformer


def predict_velocity(
    transformer: nn.Module,
    condition: Condition,
    latent: Tensor,
    sigma: Tensor,
    guidance: float,
    text: TokenSelection = ALL_TOKENS,
    image: TokenSelection = ALL_TOKENS,
    attention_hook: AttentionHook | None = None,
) -> Tensor:
    """Return the packed velocity of the selected noise, reference and generated tokens. Batched and differentiable.

    `sigma` has one value for each sample. All tensors must be on the transformer's device, in its compute dtype.
    """
    latents = latent, condition.reference, condition.generated
    token_embeddings = condition.token_embeddings[:, text]
    model: Any = getattr(transformer, "module", transformer)  # Unwraps DistributedDataParallel.
    return transformer(
        hidden_states=torch.cat([pack_latent(part) for part in latents], 1)[:, image],
        img_ids=make_position_ids(*latents)[image],
        encoder_hidden_states=token_embeddings,
        txt_ids=torch.zeros(token_embeddings.shape[1], 3, device=token_embeddings.device),
        pooled_projections=condition.pooled_embedding,
        timestep=sigma,
        guidance=torch.full_like(sigma, guidance) if model.config.guidance_embeds else None,
        joint_attention_kwargs={"attention_hook": attention_hook} if attention_hook else None,
        return_dict=False,
    )[0]


class _HookedAttentionProcessor(FluxAttnProcessor):
    def __init__(self, layer_index: int, attention_backend: Any) -> None:
        super().__init__()
        self.layer_index = layer_index
        self._attention_backend = attention_backend

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Any = None,
        attention_mask: Tensor | None = None,
        image_rotary_emb: Any = None,
        attention_hook: AttentionHook | None = None,
    ) -> Any:
        q, k, v = _project_qkv(attn, "to_qkv", hidden_states)
        q, k = attn.norm_q(q), attn.norm_k(k)
        if encoder_hidden_states is not None:
            text_q, text_k, text_v = _project_qkv(attn, "to_added_qkv", encoder_hidden_states)
            q = torch.cat([attn.norm_added_q(text_q), q], 1)
            k = torch.cat([attn.norm_added_k(text_k), k], 1)
            v = torch.cat([text_v, v], 1)
        q, k = _apply_rope(q, k, *image_rotary_emb)
        if attention_hook is not None:
            k, v = self._call_hook(attention_hook, q, k, v)
        output = dispatch_attention_fn(q, k, v, attention_mask, backend=self._attention_backend).flatten(2).to(q.dtype)
        if encoder_hidden_states is None:
            return output
        text_length = encoder_hidden_states.shape[1]
        return attn.to_out[0](output[:, text_length:]), attn.to_add_out(output[:, :text_length])

    # If traced, `layer_index` and the hook's state would become guards, and each layer would compile separately.
    @torch.compiler.disable
    def _call_hook(self, hook: AttentionHook, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        k, v = hook(self.layer_index, q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
        return k.transpose(1, 2), v.transpose(1, 2)


def _project_qkv(attn: Any, fused_name: str, tokens: Tensor) -> list[Tensor]:
    """Return q, k and v as (batch, tokens, heads, head_width)."""
    if attn.fused_projections:
        projections = getattr(attn, fused_name)(tokens).chunk(3, -1)
    else:
        projections = [getattr(attn, name)(tokens) for name in _QKV_LAYERS[fused_name]]
    return [projection.unflatten(-1, (-1, attn.head_dim)) for projection in projections]


def _apply_rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    """Rotate q and k. A complex product is faster than real arithmetic, but does not compile or run on every device."""
    if torch.compiler.is_compiling() or q.device.type not in ("cpu", "cuda", "meta"):
        rotate: Any = apply_rotary_emb
        return [rotate(tensor, (cos, sin), sequence_dim=1) for tensor in (q, k)]
    rotation = torch.complex(cos[:, None, ::2], sin[:, None, ::2])
    pairs = (torch.view_as_complex(tensor.float().unflatten(3, (-1, 2))) for tensor in (q, k))
    return [torch.view_as_real(pair * rotation).flatten(3).to(q.dtype) for pair in pairs]
