"""Add the nodes of a Kontext graph, with stand-in weights."""

import json
from types import SimpleNamespace

from support.models import files, layouts


def add_kontext_loader(graph, path=None, **options):
    name = graph.server.add_model("diffusion_models", path or files.get_kontext_path("narrow"))
    return graph.node("UNETLoader", unet_name=name, **{"weight_dtype": "default"} | options)


def add_lora_loader(graph, model, lora=None, detail_encoder=None, **options):
    names = {
        "lora_name": graph.server.add_model("loras", lora or files.get_lora_path("narrow")),
        "detail_encoder_name": graph.server.add_model("loras", detail_encoder or files.get_small_detail_encoder_path()),
    }
    return graph.node("LoadCriticLoRA", model=model, **names, **options)


def add_clip_loader(graph):
    clip_l, t5 = (
        graph.server.add_model("text_encoders", files.get_comfy_component_path(name)) for name in ("clip_l", "t5xxl")
    )
    configs = json.dumps({"model_config": layouts.CLIP_CONFIG, "t5xxl_model_config": layouts.T5_CONFIG})
    return graph.node("SmallDualCLIPLoader", clip_name1=clip_l, clip_name2=t5, configs=configs)


def add_vae_loader(graph):
    return graph.node("VAELoader", vae_name=graph.server.add_model("vae", files.get_comfy_component_path("ae")))


def add_loaders(graph, **critic_options):
    """Return links named after the critic's model inputs, and `base`, which is Kontext without the LoRA."""
    base = add_kontext_loader(graph)
    loaded = add_lora_loader(graph, base, **critic_options)
    return SimpleNamespace(
        base=base[0],
        model=loaded[0],
        detail_encoder=loaded[1],
        clip=add_clip_loader(graph)[0],
        vae=add_vae_loader(graph)[0],
    )


def add_whole_crops(graph, generated, reference, **options):
    """Output CROPS that cover all of `generated`, unscaled. `options` are the probe node's `box` and `counts`."""
    links = {name: graph.value(value) for name, value in options.items()}
    images = generated if isinstance(generated, list) else [generated]
    return graph.node("WholeCrops", image=graph.image(*images), reference=graph.image(reference), **links)


def add_detail_encode(graph, models, crops, **options):
    inputs = {"clip": models.clip, "vae": models.vae, "detail_encoder": models.detail_encoder}
    return graph.node("DetailEncode", crops=crops, **inputs | options)


def add_critic_correct(graph, models, encoded, **options):
    return graph.node(
        "CriticCorrect", encoded=encoded, **{"model": models.model, "vae": models.vae, "steps": 2} | options
    )


def add_stock_sampler(graph, model, conditioning, latent, sigmas, noise):
    """Add ComfyUI's sampler nodes, with the Euler sampler."""
    guider = graph.node("BasicGuider", model=model, conditioning=conditioning)
    sampler = graph.node("KSamplerSelect", sampler_name="euler")
    return graph.node(
        "SamplerCustomAdvanced", noise=noise, guider=guider, sampler=sampler, sigmas=sigmas, latent_image=latent
    )
