"""Puts the detector's models and a local VLM under ComfyUI's model directories and memory manager."""

import functools
import os
from typing import Any

import comfy.model_management
import folder_paths
from comfy.model_patcher import ModelPatcher
from torch import nn

from ...critic_core.model_store import DIRECTORY_VARIABLE, ModelStore

MODEL_TYPE = "imagecritic"


class ImageCriticModels(nn.Module):
    """An empty module whose name represents the store in ComfyUI's log."""


class _StorePatcher(ModelPatcher):
    """The store's entry in ComfyUI's list of loaded models. Unloading it releases all of the store's models."""

    def __init__(self, store: ModelStore) -> None:
        self.store = store
        super().__init__(ImageCriticModels(), store.device, comfy.model_management.unet_offload_device())

    def model_size(self) -> int:
        return self.store.get_loaded_bytes()

    def loaded_size(self) -> int:
        return self.store.get_loaded_bytes()

    def partially_unload(self, *_args: Any, **_kwargs: Any) -> int:
        return 0

    def detach(self, unpatch_all: bool = True) -> nn.Module:
        # ComfyUI also detaches a model, with unpatch_all=False, when it loads that model again.
        if unpatch_all:
            self.store.release()
        return super().detach(unpatch_all)


class ComfyModelStore(ModelStore):
    """Registers with ComfyUI whenever it loads a model, so that no node has to."""

    @functools.cached_property
    def _patcher(self) -> _StorePatcher:
        return _StorePatcher(self)

    def reserve_memory(self, byte_count: int) -> None:
        comfy.model_management.load_models_gpu([self._patcher], memory_required=byte_count)


def register_model_directory() -> None:
    # It is appended, so a directory from extra_model_paths.yaml takes precedence.
    folder_paths.add_model_folder_path(MODEL_TYPE, os.path.join(folder_paths.models_dir, MODEL_TYPE))


@functools.cache
def get_model_store() -> ModelStore:
    directory = os.environ.get(DIRECTORY_VARIABLE) or folder_paths.get_folder_paths(MODEL_TYPE)[0]
    return ComfyModelStore(directory, comfy.model_management.get_torch_device())
