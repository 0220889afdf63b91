"""Route each step of ComfyUI's Flux through a StepStrategy, which selects the tokens and hooks the attention."""

from collections.abc import Callable, Generator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP
from comfy_api.torch_helpers.torch_compile import TORCH_COMPILE_KWARGS
from torch import Tensor

from ...critic_core.errors import CriticError
from ...critic_core.kontext.backend import ALL_TOKENS, AttentionHook, StepStrategy, TokenSelection, force_eager

WRAPPER_KEY = "imagecritic_step_strategy"
_ATTENTION_OVERRIDE = "optimized_attention_override"


@contextmanager
def patch_step_strategy(model: ModelPatcher, strategy: StepStrategy) -> Generator[ModelPatcher]:
    """Yield a clone of `model` that follows `strategy`, for one sampling run."""
    clone = model.clone()
    clone.add_wrapper_with_key(WrappersMP.DIFFUSION_MODEL, WRAPPER_KEY, partial(_wrap_forward, strategy))
    # TorchCompileModel has no guards on `transformer_options`, and would reuse a graph without the attention hook.
    with closing(strategy), force_eager(TORCH_COMPILE_KWARGS in model.model_options):
        yield clone


def _wrap_forward(strategy: StepStrategy, executor: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Replace only `forward_orig`, so that ComfyUI still packs the tokens and passes its version's arguments."""
    flux = executor.class_obj
    instance_override = vars(flux).get("forward_orig")
    flux.forward_orig = partial(_compute_velocity, strategy, flux.forward_orig, len(flux.double_blocks))
    try:
        return executor(*args, **kwargs)
    finally:
        del flux.forward_orig
        if instance_override:
            flux.forward_orig = instance_override


def _compute_velocity(
    strategy: StepStrategy,
    forward: Callable[..., Tensor],
    double_blocks: int,
    img: Tensor,
    img_ids: Tensor,
    txt: Tensor,
    txt_ids: Tensor,
    *args: Any,
    transformer_options: dict[str, Any],
    **kwargs: Any,
) -> Tensor:
    def predict(text: TokenSelection, image: TokenSelection, hook: AttentionHook | None) -> Tensor:
        options = dict(transformer_options)
        if image is not ALL_TOKENS and (options.get("patches") or options.get("patches_replace")):
            raise CriticError(
                "Another node patches the model's blocks and expects every token, but fast mode passes a subset. "
                "Remove that node, or use exact mode."
            )
        if hook:
            options[_ATTENTION_OVERRIDE] = partial(
                _run_attention, hook, double_blocks, options.get(_ATTENTION_OVERRIDE)
            )
        selected = img[:, image], img_ids[:, image], txt[:, text], txt_ids[:, text]
        return forward(*selected, *args, transformer_options=options, **kwargs)

    return strategy.compute_velocity(predict, float(transformer_options["sigmas"][0]))


def _run_attention(
    hook: AttentionHook,
    double_blocks: int,
    previous_override: Callable[..., Tensor] | None,
    attention: Callable[..., Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    options = kwargs["transformer_options"]
    k, v = hook(options["block_index"] + (double_blocks if options["block_type"] == "single" else 0), q, k, v)
    return (partial(previous_override, attention) if previous_override else attention)(q, k, v, *args, **kwargs)
