"""Nodes for tests only. They run inside the server. Each module lists its nodes in NODES."""

from . import instruments, loaders, patches, state, values

MODULES = instruments, loaders, patches, state, values
NODE_CLASS_MAPPINGS = {node.__name__: node for module in MODULES for node in module.NODES}
