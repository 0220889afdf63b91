"""The keys and values of the last full step, in device memory while they fit and otherwise in host memory."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ...utils.devices import get_free_bytes

# A layer is stored on the device only if this much memory remains for activations.
_RESERVED_BYTES = 3 * 2**30


class KeyValueCache:
    def __init__(self, on_cpu: bool = False) -> None:
        self.on_cpu = on_cpu
        # (2, batch, heads, tokens, head_width) by layer index.
        self.layers: dict[int, Tensor] = {}
        self._pinned_buffers: list[tuple[Tensor, torch.device]] = []

    def store_kv(self, layer_index: int, k: Tensor, v: Tensor) -> None:
        if layer_index not in self.layers:
            self.layers[layer_index] = self._allocate_buffer(k)
        for buffer, tensor in zip(self.layers[layer_index], (k, v), strict=True):
            buffer.copy_(tensor, non_blocking=k.is_cuda)

    def load_kv(self, layer_index: int, device: torch.device) -> Tensor:
        return self.layers[layer_index].to(device, non_blocking=device.type == "cuda")

    def clear(self) -> None:
        while self._pinned_buffers:
            buffer, device = self._pinned_buffers.pop()
            torch.cuda.synchronize(device)
            _get_cuda_runtime().cudaHostUnregister(buffer.data_ptr())
        self.layers.clear()

    def _allocate_buffer(self, k: Tensor) -> Tensor:
        if not self.on_cpu and _get_available_bytes(k.device) - 2 * k.nbytes > _RESERVED_BYTES:
            return k.new_empty(2, *k.shape)
        # Writing zeros commits the pages before they are pinned.
        buffer = torch.zeros(2, *k.shape, dtype=k.dtype, device="cpu")
        if k.is_cuda:
            self._pin_buffer(buffer, k.device)
        return buffer

    def _pin_buffer(self, buffer: Tensor, device: torch.device) -> None:
        """Page-lock `buffer` for faster copies. `pin_memory` would round up to a power of two and keep the memory."""
        if int(_get_cuda_runtime().cudaHostRegister(buffer.data_ptr(), buffer.nbytes, 0)) == 0:
            self._pinned_buffers.append((buffer, device))
            return
        # The limit on pinned memory was reached, which only slows copies. A kernel launch clears the pending error.
        with suppress(RuntimeError):
            torch.ones(1, device=device)


def _get_available_bytes(device: torch.device) -> float:
    """Return the free memory of `device`, including the unused blocks in torch's CUDA allocator."""
    if device.type == "cuda":
        return get_free_bytes(device) + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return math.inf if device.type == "meta" else get_free_bytes(device)


def _get_cuda_runtime() -> Any:
    return torch.cuda.cudart()
