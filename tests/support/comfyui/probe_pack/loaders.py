"""Models and inputs that no stock node can create from stand-in weights."""

import json
from types import SimpleNamespace

import comfy.model_patcher
import comfy.ops
import comfy.sd
import comfy.supported_models
import comfy.utils
import folder_paths
import torch
from comfy.text_encoders.flux import KleinTokenizer, klein_te

from .define import pack_module, probe_node


def SmallDualCLIPLoader(clip_name1, clip_name2, configs):
    """Load as DualCLIPLoader does, with fewer and narrower layers."""
    paths = [folder_paths.get_full_path_or_raise("text_encoders", name) for name in (clip_name1, clip_name2)]
    embeddings = folder_paths.get_folder_paths("embeddings")
    return comfy.sd.load_clip(paths, embeddings, comfy.sd.CLIPType.FLUX, json.loads(configs))


def SmallKleinCLIPLoader(clip_name, config):
    """Load as CLIPLoader does with type flux2. That node recognizes Qwen3 4B by its width, which the stand-in lacks."""
    weights = comfy.utils.load_torch_file(folder_paths.get_full_path_or_raise("text_encoders", clip_name))
    target = SimpleNamespace(params={}, clip=klein_te(), tokenizer=KleinTokenizer)
    options = {"qwen3_4b_model_config": json.loads(config)}
    embeddings = folder_paths.get_folder_paths("embeddings")
    return comfy.sd.CLIP(target, embeddings, state_dict=[weights], model_options=options)


def GGUFLoader(path):
    """As in ComfyUI-GGUF, a linear layer stores quantized bytes, dequantizes on each call, and has no state dict."""
    import gguf

    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}

    class Ops(comfy.ops.manual_cast):
        class Linear(comfy.ops.manual_cast.Linear):
            def _load_from_state_dict(self, state, prefix, *args, **kwargs):
                packed = tensors[f"{prefix}weight"]
                self.weight = torch.nn.Parameter(torch.tensor(packed.data), requires_grad=False)
                self.bias = torch.nn.Parameter(state[f"{prefix}bias"], requires_grad=False)
                self.packing = packed.tensor_type

            def _save_to_state_dict(self, destination, prefix, keep_vars):
                destination.update({prefix + name: p.to("meta") for name, p in self.named_parameters()})

            def forward_comfy_cast_weights(self, x):
                weight = torch.from_numpy(gguf.dequantize(self.weight.numpy(), self.packing))
                return torch.nn.functional.linear(x, weight.to(x), self.bias.to(x))

    unpacked = {name: torch.tensor(gguf.dequantize(t.data, t.tensor_type)) for name, t in tensors.items()}
    return comfy.sd.load_diffusion_model_state_dict(unpacked, {"custom_operations": Ops})


def WeightlessSDXL():
    """ComfyUI's real SDXL model class, without its 2.6 billion weights."""
    config = comfy.supported_models.SDXL(
        comfy.supported_models.SDXL.unet_config | {"disable_unet_model_creation": True, "in_channels": 4}
    )
    return comfy.model_patcher.ModelPatcher(config.get_model({}), torch.device("cpu"), torch.device("cpu"))


def WholeCrops(image, reference, box=None, counts=None):
    """Output `counts` crops (default 1) for each image. Each covers the unscaled image and has one finding."""
    geometry, regions = pack_module("critic_core.imaging.geometry"), pack_module("critic_core.regions")
    batch = []
    for pixels, count in zip(image.numpy(), counts or [1] * len(image), strict=True):
        bounds = geometry.Box.from_image(pixels)
        findings = (regions.Finding(geometry.Box(*box) if box else bounds, "given", 1.0, ""),)
        inspection = regions.Inspection(pixels, (reference[0].numpy(),), "defects", findings)
        pairs = (regions.CropPair(findings, bounds, 0, bounds, bounds.size),) * count
        batch.append(pack_module("nodes.common.socket_types").ImageCrops(inspection, pairs))
    return tuple(batch)


def KleinCorrect(crops, model, clip, vae, options):
    """Output the klein corrector's patches for the first image, before compositing."""
    backend = pack_module("nodes.backend.klein").ComfyKleinBackend(model, clip, vae)
    return pack_module("critic_core.klein.corrector").correct_crops(
        backend, crops[0].inspection, crops[0].pairs, **options
    )


def GivenNoise(noise):
    return SimpleNamespace(seed=0, generate_noise=lambda _: noise)


NODES = [
    probe_node(f)
    for f in (
        SmallDualCLIPLoader,
        SmallKleinCLIPLoader,
        GGUFLoader,
        WeightlessSDXL,
        WholeCrops,
        KleinCorrect,
        GivenNoise,
    )
]
