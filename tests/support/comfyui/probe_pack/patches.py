"""Model patches that simulate other packs, other hardware and future ComfyUI releases."""

import functools
import time

import comfy.model_management
from comfy.patcher_extension import WrappersMP

from .define import probe_node
from .state import NOTES


def RecordingCLIP(clip, result=None):
    """Record the tokens of each call, and return `result` (embeddings, pooled) instead of encoding, if given."""
    clone = clip.clone()

    def encode(tokens, **options):
        NOTES.append(tokens)
        return result or clip.encode_from_tokens(tokens, **options)

    clone.encode_from_tokens = encode
    return clone


def LowVRAM(model, dynamic=False):
    """Offload most of the model before sampling, as ComfyUI does on a small GPU."""

    def prepare(executor, patcher, *args, **kwargs):
        prepared = executor(patcher, *args, **kwargs)
        patcher.partially_unload(patcher.offload_device, patcher.loaded_size() * 0.8)
        assert patcher.is_dynamic() or patcher.model.model_lowvram
        assert patcher.loaded_size() < patcher.model_size() / 2
        return prepared

    model = model.clone(disable_dynamic=not dynamic)
    model.add_wrapper(WrappersMP.PREPARE_SAMPLING, prepare)
    return model


def RecordingAttention(model):
    """An attention override that records the query and key counts of each call."""

    def attend(attention, q, k, v, *args, **kwargs):
        NOTES.append((q.shape[2], k.shape[2]))
        return attention(q, k, v, *args, **kwargs)

    model = model.clone()
    model.model_options["transformer_options"]["optimized_attention_override"] = attend
    return model


def BlockPatch(model):
    model = model.clone()
    model.set_model_patch_replace(lambda args, extra: extra["original_block"](args), "dit", "double_block", 0)
    return model


def FutureRelease(model):
    """Simulate a release that passes a new keyword from `apply_model` all the way down to `forward_orig`."""
    flux = model.get_model_object("diffusion_model")

    def forward_orig(*args, new_option, **kwargs):
        return type(flux).forward_orig(flux, *args, **kwargs)

    def forward(*args, new_option, **kwargs):
        current = flux.forward_orig
        flux.forward_orig = functools.partial(current, new_option=new_option)
        try:
            return type(flux)._forward(flux, *args, **kwargs)
        finally:
            flux.forward_orig = current

    model = model.clone()
    model.add_object_patch("diffusion_model.forward_orig", forward_orig)
    model.add_object_patch("diffusion_model._forward", forward)
    model.set_model_unet_function_wrapper(lambda apply, a: apply(a["input"], a["timestep"], **a["c"], new_option=1))
    return model


def WaitForCancel(model, step):
    """Block before `step` until the job is cancelled, so that the test has no race condition."""

    def wait(executor, x, sigma, *args, **kwargs):
        if sigma == kwargs.get("transformer_options", args[-1])["sample_sigmas"][step]:
            deadline = time.monotonic() + 60
            while not comfy.model_management.processing_interrupted() and time.monotonic() < deadline:
                time.sleep(0.01)
        return executor(x, sigma, *args, **kwargs)

    model = model.clone()
    model.add_wrapper(WrappersMP.APPLY_MODEL, wait)
    return model


NODES = [probe_node(f) for f in (RecordingCLIP, LowVRAM, RecordingAttention, BlockPatch, FutureRelease, WaitForCancel)]
