"""Load the components of a diffusers pipeline and distribute them between a device and host memory."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from accelerate import cpu_offload
from torch import nn

from ..errors import ModelError
from ..utils.devices import get_free_bytes
from ..utils.progress import check_cancelled

# Device memory reserved for the LoRA and the activations of a 1 MP crop, of which the VAE's are the largest.
_RESERVED_BYTES = 5 * 2**30


def load_config(config_class: Any, base: str, subfolder: str | None, remedy: str) -> dict[str, Any]:
    """Return a diffusers config from a directory or a Hub repository. `remedy` is appended to error messages."""
    if Path(base).is_file():
        raise ModelError(f"{base} is a single file, which only the ComfyUI nodes can use. {remedy}")
    try:
        return config_class.load_config(base, subfolder=subfolder)
    except (OSError, ValueError) as error:
        raise ModelError(f"Found no diffusers model in {base}. {remedy} ({_format_cause(error)})") from error


def load_component(component_class: Any, base: str, subfolder: str, **options: Any) -> Any:
    """Call `component_class.from_pretrained`, and convert a missing or truncated file to a ModelError."""
    check_cancelled()
    try:
        return component_class.from_pretrained(base, subfolder=subfolder, **options)
    except MemoryError:
        raise
    except Exception as error:  # The tokenizers library raises a bare Exception for a truncated vocabulary.
        raise _make_load_error(base, subfolder, _format_cause(error)) from error


def load_model(model_class: Any, base: str, subfolder: str, dtype: torch.dtype) -> Any:
    """Load a frozen model. A missing tensor is an error: the libraries would only warn, and leave it uninitialized."""
    model, info = load_component(model_class, base, subfolder, dtype=dtype, output_loading_info=True)
    if missing_keys := info["missing_keys"]:
        raise _make_load_error(base, subfolder, f"it lacks {min(missing_keys)}")
    _install_cancellation_checks(model)
    return model.requires_grad_(False)


def _format_cause(error: Exception) -> str:
    return " ".join(str(error).split())


def _make_load_error(base: str, subfolder: str, cause: str) -> ModelError:
    return ModelError(f"The {subfolder} of {base} is missing or damaged. Download it again. ({cause})")


def select_vae_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the VAE's dtype for a transformer in `dtype`. The activations of the FLUX VAEs overflow float16."""
    return torch.float32 if dtype == torch.float16 else dtype


def get_weight_budget(device: torch.device) -> float:
    """Return the number of bytes of `device` that model weights may occupy."""
    return get_free_bytes(device) - _RESERVED_BYTES


def count_weight_bytes(model: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in model.parameters())


def dispatch_models(models: Iterable[nn.Module], device: torch.device) -> None:
    """Move `models` to `device` in order, while they fit. The others stay in host memory and load layer by layer."""
    budget = get_weight_budget(device)
    for model in models:
        if (size := count_weight_bytes(model)) <= budget:
            budget -= size
            model.to(device)
        else:
            cpu_offload(model, device)


def _install_cancellation_checks(model: Any) -> None:
    """Call `check_cancelled` before each block, because one full-size forward pass takes minutes on a CPU."""
    for module in model.modules():
        if type(module).__name__ in model._no_split_modules:
            module.register_forward_pre_hook(_check_cancelled_hook)


def _check_cancelled_hook(_module: nn.Module, _inputs: object) -> None:
    if not torch.compiler.is_compiling():
        check_cancelled()
