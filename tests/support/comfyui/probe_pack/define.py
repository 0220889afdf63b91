import importlib
import inspect

from comfy_api.latest import io

import nodes


def probe_node(function):
    """A node of the function's name, with an untyped input for each parameter and one untyped output."""
    parameters = inspect.signature(function).parameters.values()
    inputs = [io.AnyType.Input(p.name, optional=p.default is not p.empty) for p in parameters]
    members = {
        "define_schema": classmethod(
            lambda _: io.Schema(function.__name__, inputs=inputs, outputs=[io.AnyType.Output()])
        ),
        "execute": classmethod(lambda _, **values: io.NodeOutput(function(**values))),
    }
    return type(function.__name__, (io.ComfyNode,), members)


def pack_module(name):
    """A module of the pack as the server loaded it, such as "critic_core.regions"."""
    pack = nodes.NODE_CLASS_MAPPINGS["DetailEncode"].__module__.rpartition(".nodes.")[0]
    return importlib.import_module(f"{pack}.{name}")
