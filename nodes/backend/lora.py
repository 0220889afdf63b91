"""Attach the critic's LoRA to a ComfyUI MODEL. It applies only while that MODEL samples; weights are not modified."""

from typing import Any

import comfy.model_base
import comfy.model_management
from comfy.ldm.flux.model import Flux
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP
from torch import Tensor

from ...critic_core.errors import CriticError
from ...critic_core.kontext.lora import CriticLoRA, FusedLoRA, LoraTarget, ModelShape

WRAPPER_KEY = "imagecritic_lora"


def attach_lora(model: ModelPatcher, lora: CriticLoRA) -> ModelPatcher:
    """Return a clone of `model` that samples with `lora`. It replaces any critic LoRA that was attached before."""
    lora.require_shape(get_kontext_shape(model))
    clone = model.clone()
    wrappers = _LoraWrappers(lora.fuse(_get_layer_name))
    for kind, wrapper in {
        WrappersMP.OUTER_SAMPLE: wrappers.wrap_run,
        WrappersMP.APPLY_MODEL: wrappers.wrap_step,
    }.items():
        clone.remove_wrappers_with_key(kind, WRAPPER_KEY)
        clone.add_wrapper_with_key(kind, WRAPPER_KEY, wrapper)
    return clone


def require_lora(model: ModelPatcher) -> None:
    if not model.get_wrappers(WrappersMP.APPLY_MODEL, WRAPPER_KEY):
        raise CriticError("model has no critic LoRA. Pass it through LoadCriticLoRA first.")


def get_architecture_name(model: Any) -> str:
    return type(getattr(model.model, "model_config", model.model)).__name__


def get_kontext_shape(model: Any) -> ModelShape:
    """Return the transformer's dimensions. Raises CriticError unless `model` has the architecture of Kontext."""
    flux = getattr(model.model, "diffusion_model", None)
    if type(model.model) is not comfy.model_base.Flux:
        cause = f"is {get_architecture_name(model)}, not Flux.1"
    elif not isinstance(flux, Flux):
        cause = f"runs on {type(flux).__name__}, whose layers do not support the LoRA"
    elif flux.in_channels != flux.out_channels:
        cause = "is a Fill, Canny or Depth variant of Flux.1"
    elif not flux.params.guidance_embed:
        cause = "is Flux.1 schnell, or has no guidance embedding"
    else:
        return ModelShape(flux.hidden_size, len(flux.double_blocks), len(flux.single_blocks))
    raise CriticError(f"The model {cause}. Load FLUX.1 Kontext dev, as bf16, fp8, scaled fp8 or GGUF.")


def _get_layer_name(target: LoraTarget) -> str:
    # The outputs of both `linear1` and `qkv` start with q, k and v, in that order.
    if target.stream == "single":
        return f"single_blocks.{target.block_index}.linear1"
    return f"double_blocks.{target.block_index}.img_attn.{'proj' if target.role == 'proj' else 'qkv'}"


class _LoraWrappers:
    """Both wrappers run outside the module that TorchCompileModel compiles, whose guards ignore wrappers."""

    def __init__(self, lora: FusedLoRA) -> None:
        self.cpu_lora = self.device_lora = lora

    def wrap_run(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        """Move the LoRA to the device before the model, so that the memory manager accounts for it when offloading."""
        patcher = executor.class_obj.model_patcher
        dtype = patcher.model.get_dtype_inference()
        comfy.model_management.free_memory(self.cpu_lora.parameter_count * dtype.itemsize, patcher.load_device)
        self.device_lora = self.cpu_lora.to(patcher.load_device, dtype)
        try:
            return executor(*args, **kwargs)
        finally:
            self.device_lora = self.cpu_lora

    def wrap_step(self, executor: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        model = executor.class_obj
        with self.device_lora.to(x.device, model.get_dtype_inference()).patch_model(model.diffusion_model):
            return executor(x, *args, **kwargs)
