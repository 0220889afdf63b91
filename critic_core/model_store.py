"""The directory, device and dtype of the detector's models, and their in-memory cache."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import torch

from .utils.devices import select_detector_dtype, select_device

DIRECTORY_VARIABLE = "IMAGECRITIC_MODELS"


def get_default_directory() -> Path:
    return Path(os.environ.get(DIRECTORY_VARIABLE) or Path.home() / ".cache" / "imagecritic")


class ModelStore:
    """Loads each model on first use and caches it until `release`. An argument that is None is chosen automatically."""

    def __init__(
        self,
        directory: str | os.PathLike[str] | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | str | None = None,
    ) -> None:
        self.directory = Path(directory or get_default_directory()).expanduser()
        self.device = select_device(device)
        # For the small models. Large ones pass `requested_dtype` to `select_dtype`.
        self.dtype = select_detector_dtype(self.device, dtype)
        self.requested_dtype = dtype
        self._cache: dict[Hashable, Any] = {}

    def get[Model](self, load: Callable[..., Model], *arguments: Hashable) -> Model:
        """Return the cached result of `load(self, *arguments)`."""
        key = (load, *arguments)
        if key not in self._cache:
            self._cache[key] = load(self, *arguments)
        return self._cache[key]

    def get_loaded_bytes(self) -> int:
        """Return the size of the parameters and buffers of the cached `torch.nn.Module` objects."""
        modules = [value for value in self._cache.values() if isinstance(value, torch.nn.Module)]
        return _count_weight_bytes(torch.nn.ModuleList(modules))

    def reserve_memory(self, byte_count: int) -> None:
        """Called before `byte_count` bytes of weights move to `device`. A subclass can free other memory here."""

    def move_to_device[Module: torch.nn.Module](self, module: Module) -> Module:
        self.reserve_memory(_count_weight_bytes(module))
        return module.to(self.device)

    def release(self) -> None:
        self._cache.clear()


def _count_weight_bytes(module: torch.nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))


@functools.cache
def get_default_store() -> ModelStore:
    """Return the store that is used where the caller passes none."""
    return ModelStore()


def release() -> None:
    """Free the models of the default store."""
    get_default_store().release()
