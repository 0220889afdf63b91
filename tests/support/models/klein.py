"""Stand-in weights for FLUX.2 klein, in diffusers' layout and in the single files that ComfyUI loads."""

import json
import shutil
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file

from support.comfyui.install import find_comfyui
from support.models.files import cache_file, get_state_shapes, write_component
from support.models.tensors import make_weights

# The depth is the least that has the hidden states that klein reads, plus two layers that the loader may drop.
TEXT_ENCODER_CONFIG = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 30,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
}
TRANSFORMER_CONFIG = {
    "num_layers": 1,
    "num_single_layers": 2,
    "num_attention_heads": 2,
    "joint_attention_dim": 3 * TEXT_ENCODER_CONFIG["hidden_size"],
    "guidance_embeds": False,
}
_WIDTH = 256
_DIFFUSERS_FILE = "diffusion_pytorch_model.safetensors"
# Qwen3's template, reduced to one user message with thinking disabled.
_CHAT_TEMPLATE = (
    "{{ '<|im_start|>user\\n' + messages[0].content + '<|im_end|>\\n<|im_start|>assistant\\n' }}"
    "{{ '<think>\\n\\n</think>\\n\\n' }}"
)


def get_transformer_shapes():
    """Return the tensor shapes in Black Forest Labs' layout."""
    width = _WIDTH
    layers = {
        "img_in": (width, 128),
        "txt_in": (width, TRANSFORMER_CONFIG["joint_attention_dim"]),
        "time_in.in_layer": (width, 256),
        "time_in.out_layer": (width, width),
        "double_stream_modulation_img.lin": (6 * width, width),
        "double_stream_modulation_txt.lin": (6 * width, width),
        "single_stream_modulation.lin": (3 * width, width),
        "final_layer.linear": (128, width),
        "final_layer.adaLN_modulation.1": (2 * width, width),
    }
    norms = []
    for index in range(TRANSFORMER_CONFIG["num_layers"]):
        for prefix in (f"double_blocks.{index}.img", f"double_blocks.{index}.txt"):
            layers |= {f"{prefix}_attn.qkv": (3 * width, width), f"{prefix}_attn.proj": (width, width)}
            layers |= {f"{prefix}_mlp.0": (6 * width, width), f"{prefix}_mlp.2": (width, 3 * width)}
            norms.append(f"{prefix}_attn.norm")
    for index in range(TRANSFORMER_CONFIG["num_single_layers"]):
        prefix = f"single_blocks.{index}"
        layers |= {f"{prefix}.linear1": (9 * width, width), f"{prefix}.linear2": (width, 4 * width)}
        norms.append(f"{prefix}.norm")
    layers |= {f"{prefix}.{name}_norm": (128,) for prefix in norms for name in ("query", "key")}
    return {f"{name}.weight": shape for name, shape in layers.items()}


@cache_file("klein.safetensors")
def get_transformer_path(path):
    weights = make_weights("klein", get_transformer_shapes())
    save_file({key.replace("_norm.weight", "_norm.scale"): tensor for key, tensor in weights.items()}, path)


@cache_file("klein")
def get_klein_directory(path):
    """A complete diffusers pipeline, with the real tokenizer."""
    from diffusers import AutoencoderKLFlux2, FlowMatchEulerDiscreteScheduler
    from diffusers.loaders.single_file_utils import convert_flux2_transformer_checkpoint_to_diffusers
    from transformers import Qwen3Config, Qwen3Model

    weights = convert_flux2_transformer_checkpoint_to_diffusers(load_file(get_transformer_path()))
    weights = {key: tensor.clone() for key, tensor in weights.items()}
    write_component(path / "transformer", TRANSFORMER_CONFIG, weights, _DIFFUSERS_FILE)

    weights = make_weights("klein_vae", get_state_shapes(AutoencoderKLFlux2))
    weights |= {"bn.running_var": 1 + 4 * weights["bn.running_var"], "bn.num_batches_tracked": torch.tensor(0)}
    write_component(path / "vae", {}, weights, _DIFFUSERS_FILE)

    config = Qwen3Config(**TEXT_ENCODER_CONFIG, head_dim=128, rope_theta=1e6, tie_word_embeddings=True)
    shapes = {f"model.{key}": shape for key, shape in get_state_shapes(lambda: Qwen3Model(config)).items()}
    write_component(path / "text_encoder", config.to_dict(), make_weights("qwen", shapes), "model.safetensors")

    shutil.copytree(find_comfyui() / "comfy/text_encoders/qwen25_tokenizer", path / "tokenizer")
    (path / "tokenizer/chat_template.jinja").write_text(_CHAT_TEMPLATE)
    FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True).save_pretrained(path / "scheduler")
    index = {
        "_class_name": "Flux2KleinPipeline",
        "is_distilled": True,
        "scheduler": ["diffusers", "FlowMatchEulerDiscreteScheduler"],
        "text_encoder": ["transformers", "Qwen3ForCausalLM"],
        "tokenizer": ["transformers", "Qwen2Tokenizer"],
        "transformer": ["diffusers", "Flux2Transformer2DModel"],
        "vae": ["diffusers", "AutoencoderKLFlux2"],
    }
    (path / "model_index.json").write_text(json.dumps(index))


@cache_file("qwen_3_small.safetensors")
def get_text_encoder_path(path):
    path.hardlink_to(get_klein_directory() / "text_encoder/model.safetensors")


@cache_file("flux2-vae.safetensors")
def get_vae_path(path):
    path.hardlink_to(get_klein_directory() / "vae" / _DIFFUSERS_FILE)


def add_loaders(graph):
    """Add the three loaders, and return links named after the node inputs."""
    add_model = graph.server.add_model
    unet_name = add_model("diffusion_models", get_transformer_path())
    clip_name = add_model("text_encoders", get_text_encoder_path())
    return SimpleNamespace(
        model=graph.node("UNETLoader", unet_name=unet_name, weight_dtype="default")[0],
        clip=graph.node("SmallKleinCLIPLoader", clip_name=clip_name, config=json.dumps(TEXT_ENCODER_CONFIG))[0],
        vae=graph.node("VAELoader", vae_name=add_model("vae", get_vae_path()))[0],
    )
