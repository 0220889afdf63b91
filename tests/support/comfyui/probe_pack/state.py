"""A look inside the server. Each node takes an `after` link that says when to look, and keeps it from being cached."""

import gc

import comfy.model_management
import folder_paths
import torch

from .define import pack_module, probe_node

NOTES = []


def TakeNotes(after):
    notes = NOTES.copy()
    NOTES.clear()
    return notes


def Memory(after):
    rule = pack_module("critic_core.kontext.sparse.sampler").SparseStepStrategy
    cached_layers = sum(len(each.cache.layers) for each in gc.get_objects() if type(each) is rule)
    gc.collect()
    tensors = [each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter)]
    storages = [tensor.untyped_storage() for tensor in tensors if tensor.is_cpu and tensor.layout == torch.strided]
    return {
        "tensor_bytes": sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values()),
        "cached_layers": cached_layers,
        "loaded": [type(patcher.model).__name__ for patcher in comfy.model_management.loaded_models() if patcher],
        "small_models": len(pack_module("nodes.backend.model_management").get_model_store()._cache),
    }


def SmallModelsFolders(after):
    return str(
        pack_module("nodes.backend.model_management").get_model_store().directory
    ), folder_paths.get_folder_paths("imagecritic")


def CompiledGraphs(after):
    from torch._dynamo.utils import counters

    return counters["stats"]["unique_graphs"]


NODES = [probe_node(f) for f in (TakeNotes, Memory, SmallModelsFolders, CompiledGraphs)]
