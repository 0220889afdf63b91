"""CriticAgent's engines, caching and cancellation. The diffusion models have random weights, so they paint noise."""

import json
import threading

import numpy as np
import pytest
from support import fake_vlms
from support.comfyui.graph import Interrupted, NodeError
from support.comfyui.pipeline import DEFECTIVE_IMAGE, add_agent, add_sample_loaders, format_boxes
from support.comfyui.workflows import EMBLEM_BOX, NAME_BOX, get_verdicts, load_sample_images
from support.images import TOP, draw_label
from support.models import graphs, klein

from critic_core.imaging.geometry import Box

pytestmark = pytest.mark.comfy

SMALL_SETTINGS = {"steps": 1, "resolution": 64, "rounds": 1}
# The transfer fails here, because the reference has nothing to transfer.
BLANK_BOX = Box(30, 200, 120, 260)


def add_models(graph, name):
    links = vars((klein if name == "klein" else graphs).add_loaders(graph))
    return {input_name: link for input_name, link in links.items() if input_name != "base"}


def get_attempts(graph, agent):
    """Return (engine, kept) of each attempt, for each region."""
    regions = json.loads(graph.run(report=agent["report"]).report)["regions"]
    return [[(attempt["engine"], attempt["kept"]) for attempt in region["attempts"]] for region in regions]


def get_detection_count(graph):
    """The probe joins `graph`, so that ComfyUI keeps the cached outputs of its other nodes."""
    return graph.run(count=graph.node("DetectionCount", after=graph.value(0))).count


def test_agent_falls_back_to_transfer_after_kontext(comfy):
    graph = comfy.graph()
    inputs = {"reference": draw_label("", ""), "more_views.view0": graph.image(draw_label()), "reference_view": 1}
    settings = SMALL_SETTINGS | {"engine": "kontext, then transfer", "rounds": 2}
    agent = add_agent(graph, TOP, **inputs, **add_models(graph, "kontext"), **settings)
    assert get_attempts(graph, agent) == [[("kontext", False), ("kontext", False), ("transfer", True)]]


def test_agent_samples_with_klein(comfy):
    graph = comfy.graph()
    agent = add_agent(graph, TOP, engine="klein", **add_models(graph, "klein"), **SMALL_SETTINGS)
    assert get_attempts(graph, agent) == [[("klein", False)]]


@pytest.mark.parametrize("model_name", ["kontext", "klein"])
def test_cascade_samples_only_regions_that_transfer_cannot_repair(comfy, model_name):
    graph = comfy.graph()
    agent = add_agent(graph, TOP, BLANK_BOX, engine="cascade", **add_models(graph, model_name), **SMALL_SETTINGS)
    repaired_attempts, failed_attempts = get_attempts(graph, agent)
    assert repaired_attempts == [("transfer", True)]
    assert [failed_attempts[0], failed_attempts[-1]] == [("transfer", False), (model_name, False)]


def test_cascade_evaluates_no_loader_if_transfer_suffices(comfy):
    graph = comfy.graph()
    # Unlike a loader, this link is never cached, so its evaluation would be visible.
    link = graph.value("not a model")
    result = graph.run(report=add_agent(graph, TOP, engine="cascade", model=link, clip=link, vae=link)["report"])
    assert json.loads(result.report)["status"] == "fixed"
    assert link[0] not in [event["data"]["node"] for event in result.events if event["type"] == "executing"]


@pytest.mark.parametrize(
    ("engine", "message"),
    [("kontext", "model, clip, vae, detail_encoder"), ("klein", "model, clip, vae\\."), ("cascade", "model, clip")],
)
def test_agent_names_missing_models(comfy, engine, message):
    graph = comfy.graph()
    with pytest.raises(NodeError, match=f"also needs {message}"):
        graph.run(image=add_agent(graph, TOP, engine=engine))


def test_agent_detects_and_queries_vlm_once_for_any_decisions(comfy, vlm_server):
    graph = comfy.graph()
    initial_count = get_detection_count(graph)
    vlm = graph.node("CriticVLM", source="server", model=graph.value("qwen3-vl"), find=False, tag=False)
    settings = SMALL_SETTINGS | {"engine": "kontext, then transfer", "vlm": vlm}
    agent = graph.node("CriticAgent", **add_sample_loaders(graph), **add_models(graph, "kontext"), **settings)
    report = json.loads(graph.run(report=agent["report"]).report)
    assert get_verdicts(report, EMBLEM_BOX, NAME_BOX) == ["fixed", "fixed"]

    graph.prompt[agent.id]["inputs"]["reject_boxes"] = format_boxes(EMBLEM_BOX)
    result = graph.run(image=agent["image"], report=agent["report"])
    assert get_verdicts(json.loads(result.report), EMBLEM_BOX, NAME_BOX) == [None, "fixed"]
    assert np.array_equal(result.image[0][EMBLEM_BOX.slices], load_sample_images()[0][EMBLEM_BOX.slices])
    assert get_detection_count(graph) == initial_count + 1
    assert len(vlm_server.requests) == 1


def test_agent_cancels_during_detection(comfy):
    fractions = []

    def cancel_on_progress(event):
        if event["type"] == "progress":
            fractions.append(event["data"]["value"] / event["data"]["max"])
            comfy.post("/interrupt")

    graph = comfy.graph()
    image, reference = map(graph.image, load_sample_images())
    with pytest.raises(Interrupted):
        graph.run(image=graph.node("CriticAgent", image=image, reference=reference), on_event=cancel_on_progress)
    # Detection is the first 45% of the progress bar.
    assert 0 < max(fractions) < 0.4


def test_agent_cancels_during_sampling(comfy):
    def cancel_on_preview(event):
        if event["type"] == "preview":
            comfy.post("/interrupt")

    graph = comfy.graph()
    models = add_models(graph, "kontext")
    models["model"] = graph.node("WaitForCancel", model=models["model"], step=2)
    agent = add_agent(graph, TOP, **models, **SMALL_SETTINGS | {"steps": 4})
    with pytest.raises(Interrupted):
        graph.run(image=agent, on_event=cancel_on_preview, extra_data={"preview_method": "latent2rgb"})


def test_agent_cancels_during_vlm_request(comfy, vlm_server):
    job_ended, request_ended = threading.Event(), threading.Event()

    def cancel_and_stall():
        comfy.post("/interrupt")
        job_ended.wait(timeout=60)
        request_ended.set()

    vlm_server.get_reply = cancel_and_stall
    graph = comfy.graph()
    vlm = graph.node("CriticVLM", source="server", model=graph.value("qwen3-vl"))
    with pytest.raises(Interrupted):
        graph.run(image=add_agent(graph, vlm=vlm, part="the name"))
    assert not request_ended.is_set()
    job_ended.set()


def test_local_vlm_is_counted_by_memory_manager_and_noise_reply_needs_review(comfy, tmp_path):
    graph = comfy.graph()
    vlm = graph.node("CriticVLM", source="transformers", model=fake_vlms.save_tiny_qwen3_vl(tmp_path))
    initial_sizes = graph.run(sizes=graph.node("LoadedModelBytes", after=vlm)).sizes
    agent = add_agent(graph, vlm=vlm, part="the name")
    result = graph.run(image=agent["image"], report=agent["report"], sizes=graph.node("LoadedModelBytes", after=agent))
    assert np.array_equal(result.image[0], DEFECTIVE_IMAGE)
    assert "gave no box" in json.loads(result.report)["reason"]
    added_bytes = result.sizes["ImageCriticModels"] - initial_sizes.get("ImageCriticModels", 0)
    assert added_bytes >= 0.45 * (tmp_path / "model.safetensors").stat().st_size


def test_workflow_cannot_name_vlm_server(comfy):
    graph = comfy.graph()
    with pytest.raises(NodeError, match="IMAGECRITIC_VLM_URL"):
        graph.run(vlm=graph.node("CriticVLM", source="server", model="any"))
