"""Exact values into and out of a graph, through files."""

import dataclasses
from types import SimpleNamespace

import torch
from comfy_api.latest import io


class ProbeIn(io.ComfyNode):
    @classmethod
    def define_schema(cls):
        return io.Schema("ProbeIn", inputs=[io.String.Input("path")], outputs=[io.AnyType.Output(is_output_list=True)])

    @classmethod
    def execute(cls, path):
        return io.NodeOutput(torch.load(path, weights_only=False))


class ProbeOut(io.ComfyNode):
    @classmethod
    def define_schema(cls):
        inputs = [io.AnyType.Input("value"), io.String.Input("path")]
        return io.Schema("ProbeOut", inputs=inputs, is_input_list=True, is_output_node=True)

    @classmethod
    def execute(cls, value, path):
        torch.save(_to_builtin(value), path[0])
        return io.NodeOutput()


def _to_builtin(value):
    """Replace the pack's classes, which only the server can import. An inspection's models and state are omitted."""
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if field.name not in ("models", "detector_state")]
        return SimpleNamespace(**{name: _to_builtin(getattr(value, name)) for name in names})
    if hasattr(value, "_asdict"):
        return SimpleNamespace(**_to_builtin(value._asdict()))
    if isinstance(value, dict):
        return {key: _to_builtin(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_to_builtin, value))
    return value


NODES = [ProbeIn, ProbeOut]
