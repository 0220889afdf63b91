"""The device and dtype policy for every model."""

from __future__ import annotations

import math
from typing import Literal, get_args

import torch

from ..errors import CriticError

DtypeName = Literal["auto", "float32", "bfloat16", "float16"]
DTYPE_NAMES: tuple[DtypeName, ...] = get_args(DtypeName)


def select_device(requested: torch.device | str | None = None) -> torch.device:
    """Return `requested` if this machine has it. None or "auto" selects the accelerator, or else the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if requested is None or requested == "auto":
        return accelerator or torch.device("cpu")
    available = ["cpu"]
    if accelerator is not None:
        available += [f"{accelerator.type}:{index}" for index in range(torch.accelerator.device_count())]
    message = f"device={str(requested)!r} is not available. Choose one of: {', '.join(available)}."
    try:
        device = torch.device(requested)
    except RuntimeError:
        raise CriticError(message) from None
    if device.type != "cpu" and f"{device.type}:{device.index or 0}" not in available:
        raise CriticError(message)
    return device


def select_dtype(device: torch.device, requested: torch.dtype | str | None = None) -> torch.dtype:
    """Return the dtype for a large model: a diffusion transformer or a VLM.

    None or "auto" selects bfloat16 where `device` supports it natively. Other accelerators get float16, because these
    models do not fit them in float32. Other CPUs get float32, because they emulate both 16-bit types slowly.
    """
    if dtype := _parse_dtype(requested):
        return dtype
    if has_native_bfloat16(device):
        return torch.bfloat16
    return torch.float32 if device.type == "cpu" else torch.float16


def select_detector_dtype(device: torch.device, requested: torch.dtype | str | None = None) -> torch.dtype:
    """Return the dtype for the detector's small models.

    None or "auto" selects float32, except on a CPU with native bfloat16, where that halves the inference time.
    """
    if dtype := _parse_dtype(requested):
        return dtype
    return torch.bfloat16 if device.type == "cpu" and has_native_bfloat16(device) else torch.float32


def has_native_bfloat16(device: torch.device) -> bool:
    match device.type:
        case "cpu":
            # Older torch releases, which ComfyUI still supports, cannot list the instruction sets.
            return hasattr(torch.cpu, "get_capabilities") and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
        case "cuda":
            # torch.cuda.is_bf16_supported() also accepts emulation, and checks only the current device.
            return torch.cuda.get_device_capability(device)[0] >= 8
        case "mps":
            return torch.backends.mps.is_macos_or_newer(14, 0)
        case "xpu":
            return torch.xpu.is_bf16_supported()
        case _:
            return False


def get_free_bytes(device: torch.device) -> float:
    """Return the memory that can still be allocated on `device`. A CPU has no limit, because it can page."""
    match device.type:
        case "cpu":
            return math.inf
        case "mps":
            return torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()
        case _:
            return torch.get_device_module(device).mem_get_info(device)[0]


def _parse_dtype(requested: torch.dtype | str | None) -> torch.dtype | None:
    """Return the requested dtype, or None for the automatic choice."""
    name = "auto" if requested is None else str(requested).removeprefix("torch.")
    if name not in DTYPE_NAMES:
        raise CriticError(f"dtype={name!r} is not supported. Choose one of: {', '.join(DTYPE_NAMES)}.")
    return None if name == "auto" else getattr(torch, name)
