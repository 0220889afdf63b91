"""Build an API-format graph, run it, and get exact values back.

graph = comfy.graph()
inverted = graph.node("ImageInvert", image=graph.image(array))
result = graph.run(image=inverted[0])
result.image  # a (batch, height, width, channels) tensor
"""

import uuid
from types import SimpleNamespace

import numpy as np
import torch


class NodeError(Exception):
    """An exception raised by a node, with the message that the user sees."""

    def __init__(self, details):
        super().__init__(details["exception_message"])
        self.node_type, self.exception_type = details["node_type"], details["exception_type"]
        self.__notes__ = details["traceback"]


class Interrupted(Exception):
    pass


class Node:
    def __init__(self, node_id, output_names):
        self.id, self.output_names = node_id, output_names

    def __getitem__(self, output):
        """Return the link to an output, given its index or name."""
        return [self.id, output if isinstance(output, int) else self.output_names.index(output)]


class Graph:
    def __init__(self, server):
        self.server, self.prompt = server, {}

    def node(self, class_type, **inputs):
        """Add a node. Omitted required widgets take their defaults. A Node as an input means its output 0."""
        schema = self.server.get(f"/object_info/{class_type}")[class_type]
        widgets = {name: spec[1] for name, spec in schema["input"].get("required", {}).items() if len(spec) > 1}
        defaults = {name: options["default"] for name, options in widgets.items() if "default" in options}
        resolved = {name: value[0] if isinstance(value, Node) else value for name, value in inputs.items()}
        node_id = str(len(self.prompt) + 1)
        self.prompt[node_id] = {"class_type": class_type, "inputs": defaults | resolved}
        return Node(node_id, schema["output_name"])

    def value(self, value):
        """Return a link of any type that carries `value` (tensors and built-in containers). It is never cached."""
        return self.values([value])

    def values(self, values):
        """Return a link that carries a ComfyUI list: the next node runs once for each item."""
        path = self._create_probe_path()
        torch.save(list(values), path)
        return self.node("ProbeIn", path=str(path))[0]

    def image(self, *images):
        """Return a link to an IMAGE batch from (height, width, channels) arrays."""
        return self.value(torch.from_numpy(np.stack(images).astype(np.float32)))

    def mask(self, *masks):
        """Return a link to a MASK batch from (height, width) arrays."""
        return self.image(*masks)

    def run(self, on_event=None, extra_data=None, **links):
        """Run the graph, and return what each named link carried.

        Dataclasses and named tuples come back as namespaces with the same fields. The result also has `lists` (by name,
        every item of a list output), `events`, `ran` (the class of each node that was executed) and `ui` (by node id).
        """
        paths = {name: self._create_probe_path() for name in links}
        for name, link in links.items():
            self.node("ProbeOut", value=link, path=str(paths[name]))
        events = self.server.execute(self.prompt, on_event, extra_data)
        if events[-1]["type"] == "execution_error":
            raise NodeError(events[-1]["data"])
        if events[-1]["type"] == "execution_interrupted":
            raise Interrupted
        lists = {name: torch.load(path, weights_only=False) for name, path in paths.items()}
        executed_ids = [e["data"]["node"] for e in events if e["type"] == "executing"]
        return SimpleNamespace(
            **{name: items[0] if items else None for name, items in lists.items()},
            lists=lists,
            events=events,
            ran=[self.prompt[node_id]["class_type"] for node_id in executed_ids if node_id in self.prompt],
            ui={e["data"]["node"]: e["data"]["output"] for e in events if e["type"] == "executed"},
        )

    def _create_probe_path(self):
        return self.server.base / "probes" / f"{uuid.uuid4().hex}.pt"
