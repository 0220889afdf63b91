"""Tensor names and shapes of the real files, defined independently of the code under test."""

import re

import torch

CLIP_CONFIG = {
    "model_type": "clip_text_model",
    "hidden_size": 768,
    "hidden_act": "quick_gelu",
    "intermediate_size": 64,
    "num_attention_heads": 12,
    "num_hidden_layers": 2,
    "eos_token_id": 49407,
}
T5_CONFIG = {
    "model_type": "t5",
    "d_model": 4096,
    "d_ff": 64,
    "d_kv": 64,
    "num_heads": 1,
    "num_layers": 1,
    "feed_forward_proj": "gated-gelu",
}


def get_lora_shapes(config, rank):
    width = config["num_attention_heads"] * config["attention_head_dim"]
    blocks = [(f"transformer_blocks.{i}", ["q", "k", "v", "proj"]) for i in range(config["num_layers"])]
    blocks += [(f"single_transformer_blocks.{i}", ["q", "k", "v"]) for i in range(config["num_single_layers"])]
    return {
        f"{block}.attn.processor.{role}_loras.0.{side}.weight": shape
        for block, roles in blocks
        for role in roles
        for side, shape in [("down", [rank, width]), ("up", [width, rank])]
    }


def get_clip_shapes():
    width, hidden = CLIP_CONFIG["hidden_size"], CLIP_CONFIG["intermediate_size"]
    layer = {f"self_attn.{name}_proj": (width, width) for name in ("q", "k", "v", "out")}
    layer |= {"layer_norm1": (width,), "layer_norm2": (width,), "mlp.fc1": (hidden, width), "mlp.fc2": (width, hidden)}
    modules = {
        f"encoder.layers.{i}.{name}": s for i in range(CLIP_CONFIG["num_hidden_layers"]) for name, s in layer.items()
    }
    modules["final_layer_norm"] = (width,)
    shapes = {f"{name}.weight": s for name, s in modules.items()} | {
        f"{name}.bias": s[:1] for name, s in modules.items()
    }
    shapes |= {"embeddings.token_embedding.weight": (49408, width), "embeddings.position_embedding.weight": (77, width)}
    return {f"text_model.{key}": shape for key, shape in shapes.items()}


def get_t5_shapes():
    width, hidden, inner = T5_CONFIG["d_model"], T5_CONFIG["d_ff"], T5_CONFIG["d_kv"]
    layer = {f"0.SelfAttention.{name}": (inner, width) for name in "qkv"}
    layer |= {"0.SelfAttention.o": (width, inner), "0.SelfAttention.relative_attention_bias": (32, 1)}
    layer |= {f"1.DenseReluDense.wi_{i}": (hidden, width) for i in (0, 1)} | {"1.DenseReluDense.wo": (width, hidden)}
    layer |= {f"{i}.layer_norm": (width,) for i in (0, 1)}
    shapes = {f"encoder.block.0.layer.{name}.weight": shape for name, shape in layer.items()}
    return shapes | {"shared.weight": (32128, width), "encoder.final_layer_norm.weight": (width,)}


# Each single-file layer, and the diffusers layers that it concatenates.
_TOP_LEVEL_LAYERS = {
    "img_in": "x_embedder",
    "txt_in": "context_embedder",
    "time_in.in_layer": "time_text_embed.timestep_embedder.linear_1",
    "time_in.out_layer": "time_text_embed.timestep_embedder.linear_2",
    "vector_in.in_layer": "time_text_embed.text_embedder.linear_1",
    "vector_in.out_layer": "time_text_embed.text_embedder.linear_2",
    "guidance_in.in_layer": "time_text_embed.guidance_embedder.linear_1",
    "guidance_in.out_layer": "time_text_embed.guidance_embedder.linear_2",
    "final_layer.linear": "proj_out",
    "final_layer.adaLN_modulation.1": "norm_out.linear",
}
_DOUBLE_BLOCK_LAYERS = {
    "img_mod.lin": "norm1.linear",
    "txt_mod.lin": "norm1_context.linear",
    "img_attn.qkv": "attn.to_q attn.to_k attn.to_v",
    "txt_attn.qkv": "attn.add_q_proj attn.add_k_proj attn.add_v_proj",
    "img_attn.norm.query_norm": "attn.norm_q",
    "img_attn.norm.key_norm": "attn.norm_k",
    "txt_attn.norm.query_norm": "attn.norm_added_q",
    "txt_attn.norm.key_norm": "attn.norm_added_k",
    "img_attn.proj": "attn.to_out.0",
    "txt_attn.proj": "attn.to_add_out",
    "img_mlp.0": "ff.net.0.proj",
    "img_mlp.2": "ff.net.2",
    "txt_mlp.0": "ff_context.net.0.proj",
    "txt_mlp.2": "ff_context.net.2",
}
_SINGLE_BLOCK_LAYERS = {
    "modulation.lin": "norm.linear",
    "linear1": "attn.to_q attn.to_k attn.to_v proj_mlp",
    "linear2": "proj_out",
    "norm.query_norm": "attn.norm_q",
    "norm.key_norm": "attn.norm_k",
}


def convert_to_single_file(weights):
    """Convert a diffusers Flux state dict to Black Forest Labs' layout."""
    groups = [("", "", _TOP_LEVEL_LAYERS)]
    for name, prefix, layers in [
        ("double_blocks", "", _DOUBLE_BLOCK_LAYERS),
        ("single_blocks", "single_", _SINGLE_BLOCK_LAYERS),
    ]:
        blocks = {m[1] for key in weights if (m := re.match(rf"{prefix}transformer_blocks\.(\d+)", key))}
        groups += [(f"{name}.{i}.", f"{prefix}transformer_blocks.{i}.", layers) for i in blocks]
    converted = {}
    for prefix, source, layers in groups:
        for layer, parts in layers.items():
            kinds = {"scale": "weight"} if layer.endswith("_norm") else {"weight": "weight", "bias": "bias"}
            for kind, source_kind in kinds.items():
                stacked = torch.cat([weights[f"{source}{part}.{source_kind}"] for part in parts.split()])
                # The two layouts keep the last modulation's shift and scale in opposite orders.
                converted[f"{prefix}{layer}.{kind}"] = (
                    stacked.roll(len(stacked) // 2, 0) if "adaLN" in layer else stacked
                )
    return converted


def merge_lora(weights, lora, strength):
    """Return diffusers weights in float32 with the LoRA merged. This is the reference for the unmerged LoRA."""
    weights = {key: tensor.float() for key, tensor in weights.items()}
    for key, down in lora.items():
        if match := re.fullmatch(r"(.+)\.processor\.(\w+)_loras\.0\.down\.weight", key):
            update = strength * lora[key.replace(".down.", ".up.")].float() @ down.float()
            if match[2] == "proj":
                for name in (f"{match[1]}.to_out.0.weight", f"{match[1]}.to_out.0.bias"):
                    weights[name] = weights[name] + update @ weights[name]
            else:
                weights[f"{match[1]}.to_{match[2]}.weight"] = weights[f"{match[1]}.to_{match[2]}.weight"] + update
    return weights
