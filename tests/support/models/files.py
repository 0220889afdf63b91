"""Stand-in weight files in the layouts of the real ones. Each `get_*` function writes its file on first use."""

import functools
import hashlib
import json
import shutil
from pathlib import Path

import torch
from filelock import FileLock
from safetensors.torch import load_file, save_file

from critic_core.kontext.detail_encoder import DetailEncoder, EncoderConfig
from support.comfyui.install import CACHE, find_comfyui
from support.models import layouts
from support.models.tensors import KEYS, SPEC, make_weights

SMALL_ENCODER = EncoderConfig(image_size=28, width=64, depth=1, mlp_width=64, projections=(8, 8))


def cache_file(name_format):
    """Convert `write(path, *arguments)` to `get_path(*arguments)`. The cache key is the defining source code."""

    def decorate(write):
        sources = [write.__code__.co_filename, layouts.__file__, make_weights.__code__.co_filename]
        digest = hashlib.sha256(b"".join(Path(source).read_bytes() for source in sources)).hexdigest()
        directory = CACHE / "standins" / digest[:12]

        @functools.wraps(write)
        def get_path(*arguments):
            path = directory / name_format.format(*arguments)
            directory.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{path}.lock"):
                if not path.exists():
                    partial_path = path.with_name(f"partial-{path.name}")
                    shutil.rmtree(partial_path, ignore_errors=True)
                    write(partial_path, *arguments)
                    partial_path.rename(path)
            return path

        return get_path

    return decorate


def get_state_shapes(create_module):
    with torch.device("meta"):
        return {key: tensor.shape for key, tensor in create_module().state_dict().items()}


def write_component(directory, config, tensors, file_name):
    directory.mkdir(parents=True)
    (directory / "config.json").write_text(json.dumps(config))
    save_file(tensors, directory / file_name, {"format": "pt"})


def write_diffusers_component(directory, model_class, config):
    tensors = make_weights(directory.name, get_state_shapes(functools.partial(model_class, **config)))
    config = config | {"_class_name": model_class.__name__}
    write_component(directory, config, tensors, "diffusion_pytorch_model.safetensors")


@cache_file("lora-{}.safetensors")
def get_lora_path(path, model):
    """`model` is "narrow" or "wide"."""
    shapes = layouts.get_lora_shapes(SPEC["transformer"][model], SPEC["lora_rank"][model])
    save_file(make_weights("lora", shapes), path)


@cache_file("detail-encoder.safetensors")
def get_detail_encoder_path(path):
    """The detail encoder at the released size, which the oracle requires."""
    save_file(make_weights("detail_encoder", KEYS["detail_encoder"]), path)


@cache_file("detail-encoder-small.safetensors")
def get_small_detail_encoder_path(path):
    save_file(make_weights("detail_encoder", get_state_shapes(lambda: DetailEncoder(SMALL_ENCODER))), path)


@cache_file("kontext-{}")
def get_kontext_directory(path, model):
    """The base model in diffusers' layout, with small text encoders and the real tokenizers."""
    from diffusers import AutoencoderKL, FluxTransformer2DModel

    write_diffusers_component(path / "transformer", FluxTransformer2DModel, SPEC["transformer"][model])
    write_diffusers_component(path / "vae", AutoencoderKL, SPEC["vae"])
    clip_weights = make_weights("clip", layouts.get_clip_shapes())
    write_component(path / "text_encoder", layouts.CLIP_CONFIG, clip_weights, "model.safetensors")
    t5_weights = make_weights("t5", layouts.get_t5_shapes())
    write_component(path / "text_encoder_2", layouts.T5_CONFIG, t5_weights, "model.safetensors")
    shutil.copytree(find_comfyui() / "comfy/sd1_tokenizer", path / "tokenizer")
    shutil.copytree(find_comfyui() / "comfy/text_encoders/t5_tokenizer", path / "tokenizer_2")


def load_transformer_weights(model):
    """Return the state dict in diffusers' layout."""
    return load_file(get_kontext_directory(model) / "transformer/diffusion_pytorch_model.safetensors")


@cache_file("kontext-{}.safetensors")
def get_kontext_path(path, model):
    """The transformer in the single-file layout that ComfyUI loads."""
    save_file(layouts.convert_to_single_file(load_transformer_weights(model)), path)


@cache_file("{}.safetensors")
def get_comfy_component_path(path, name):
    """`name` is "ae", "clip_l" or "t5xxl"."""
    subfolder = {"ae": "vae", "clip_l": "text_encoder", "t5xxl": "text_encoder_2"}[name]
    path.hardlink_to(next((get_kontext_directory("narrow") / subfolder).glob("*.safetensors")))
