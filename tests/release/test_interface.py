"""The node schemas, flags and Python names of release 0.1.0. Additions are allowed after the released entries."""

import inspect
import json
import pkgutil
import re
from pathlib import Path

import numpy as np
import pytest

from critic_core import agent, crops, vlm
from critic_core.api import TRANSFER, Critic, CriticError
from critic_core.cli import main
from critic_core.regions import Patch

NODES, FLAGS = (
    json.loads(Path(__file__).with_name("data").joinpath(f"{n}.json").read_bytes()) for n in ("nodes", "flags")
)

# The parameters of each callable. Those after `*` are keyword-only, so their order is free.
SIGNATURES = {
    "api:Critic": "* corrector fallback sensitivity rounds seed feather assistant coordinator",
    "api:Critic.check": "self reference generated",
    "api:Critic.fix": "self reference generated",
    "api:Assistant": "model roles",
    "api:kontext": "base lora detail_encoder * steps guidance mode resolution dtype compiled additive_seed",
    "api:Result.save": "self path",
    "api:Result.report": "self",
    "api:Result.preview": "self",
    "api:Result.sheet": "self",
    "api:Result.layer": "self",
    "agent:critic": "paint resolution name",
    "agent:Ruling": "accepted finding tag",
    "agent:Coordinator.on_findings": "self inspection",
    "agent:Coordinator.on_sources": "self inspection",
    "agent:Coordinator.on_repair": "self inspection patch",
    "crops:cut": "inspection pair",
    "regions:Patch": "findings box pixels",
    "images:write": "path pixels",
    "model_store:release": "",
    "vlm:LocalVlm": "model convention",
    "vlm:ComfyVlm": "clip convention",
    "vlm:ServerVlm": "model address convention",
}


@pytest.mark.comfy
@pytest.mark.parametrize("node_id", NODES)
def test_node_keeps_input_and_output_order(comfy, node_id):
    schema, expected = comfy.get(f"/object_info/{node_id}")[node_id], NODES[node_id]
    inputs = schema["input"]["required"] | schema["input"].get("optional", {})
    required, optional = (
        [[name, inputs[name][0]] for name in schema["input_order"].get(group, [])] for group in ("required", "optional")
    )
    outputs = [list(output) for output in zip(schema["output_name"], schema["output"], strict=True)]
    assert schema["category"] == "ImageCritic"
    # A new required input would shift the optional widgets of a stored canvas, and invalidate a stored API graph.
    assert required == expected["required"]
    assert optional[: len(expected["optional"])] == expected["optional"]
    assert outputs[: len(expected["outputs"])] == expected["outputs"]
    for name, options in expected["options"].items():
        assert inputs[name][1]["options"][: len(options)] == options
    if "more_views" in inputs:
        assert inputs["more_views"][1]["template"]["prefix"] == "view"


@pytest.mark.parametrize("subcommand", FLAGS)
def test_subcommand_keeps_flags_and_choices(subcommand, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([subcommand, "--help"])
    help_text = capsys.readouterr().out
    assert FLAGS[subcommand].keys() - set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", help_text)) == set()
    for flag, choices in FLAGS[subcommand].items():
        if choices:
            assert set(choices) <= set(re.search(rf"{flag}\s+{{(.*?)}}", help_text)[1].split(","))


@pytest.mark.parametrize("name", SIGNATURES)
def test_callable_accepts_released_parameters(name):
    signature = inspect.signature(pkgutil.resolve_name(f"critic_core.{name}"))
    positional, _, keywords = (part.split() for part in SIGNATURES[name].partition("*"))
    assert list(signature.parameters)[: len(positional)] == positional
    # This raises TypeError if a keyword was removed or a required parameter was added.
    signature.bind(*positional, **dict.fromkeys(keywords))


def test_critic_error_is_value_error():
    with pytest.raises(CriticError) as caught:
        Critic(sensitivity=2)
    assert isinstance(caught.value, ValueError)


def test_fix_calls_custom_editor_and_coordinator(release_data):
    box, reference_box, calls = [69, 336, 318, 384], [148, 353, 333, 384], []

    def paint(inspection, pairs, *, tag, seed):
        calls.append((tag, seed))
        return [Patch(pair.findings, pair.box, crops.cut(inspection, pair)[1]) for pair in pairs]

    class RecordingCoordinator(agent.Coordinator):
        automatic = False

        def on_findings(self, inspection):
            calls.append("on_findings")
            return inspection

        def on_sources(self, inspection):
            calls.append("on_sources")
            return inspection

        def on_repair(self, inspection, patch):
            calls.append("on_repair")
            return agent.Ruling(accepted=True)

    corrector = agent.critic(paint, 128, name="my editor")
    critic = Critic(corrector=corrector, fallback=TRANSFER, rounds=1, seed=5, coordinator=RecordingCoordinator())
    hints = {"boxes": [box], "mask": None, "part": "", "reference_boxes": [reference_box], "reference_view": 0}
    result = critic.fix(release_data / "batch/reference.jpg", release_data / "batch/generated.png", tag="tin", **hints)

    assert calls == ["on_findings", "on_sources", ("tin", 5), "on_repair"]
    (region,) = result.regions
    assert (result.status, region.verdict) == ("fixed", "fixed")
    assert [(each.engine, each.kept) for each in region.attempts] == [("my editor", False), ("transfer", True)]
    assert (list(region.finding.box), region.finding.kind) == (box, "given")
    assert [
        name for name in ("outline", "score", "reason", "read", "expected") if not hasattr(region.finding, name)
    ] == []
    assert (result.image.shape, result.mask.shape) == ((560, 390, 3), (560, 390))
    assert [image.shape[2] for image in (result.preview(), result.sheet(), result.layer())] == [3, 3, 4]


def test_vlm_tasks_accept_custom_backend():
    class FixedReplyVlm:
        convention = "thousandths"

        def __init__(self, reply):
            self.reply = reply

        def ask(self, pictures, prompt, max_tokens):
            return self.reply

    image = np.zeros((200, 400, 3), np.float32)
    backend = FixedReplyVlm('[{"bbox_2d": [100, 200, 500, 600], "label": "logo"}]')
    answer = vlm.find_inconsistencies(backend, image, image)
    assert ([list(box) for box in answer.boxes], list(answer.labels), answer.clean) == (
        [[40, 40, 200, 120]],
        ["logo"],
        False,
    )
    assert vlm.find_in_reference(backend, image, answer.boxes[0], image) == answer.boxes[0]
    assert vlm.ground(backend, image, "tin") == answer.boxes[0]
    assert vlm.write_tag(FixedReplyVlm("Tin."), image) == "tin"
