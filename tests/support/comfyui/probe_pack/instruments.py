"""Nodes that observe or configure the server process for the rest of the session."""

import functools
import os
from unittest import mock

import comfy.model_management

from .define import pack_module, probe_node


@functools.cache
def _spy_on_detection():
    module = pack_module("nodes.common.detection")
    original, counter = module.detect_defects, mock.Mock()

    def detect_defects(*args, **kwargs):
        # The mock must not record the arguments, which would keep the images alive.
        counter()
        return original(*args, **kwargs)

    module.detect_defects = detect_defects
    return counter


def DetectionCount(after):
    return _spy_on_detection().call_count


def SetEnvironment(name, value):
    os.environ[name] = value


def LoadedModelBytes(after):
    """Return the size that ComfyUI's memory manager sees for each loaded model."""
    return {type(each.model).__name__: each.loaded_size() for each in comfy.model_management.loaded_models() if each}


NODES = [probe_node(function) for function in (DetectionCount, SetEnvironment, LoadedModelBytes)]
