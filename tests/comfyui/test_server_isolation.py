"""The critic shares a long-running server with other jobs and other packs. These tests use a separate server."""

import json
import os
import time

import numpy as np
import pytest
import torch
from support.comfyui import server
from support.comfyui.graph import Interrupted, NodeError
from support.device import FLOAT32_FLAGS
from support.models import graphs
from support.models.samples import make_noise_image
from support.models.tensors import make_activation

from critic_core import model_store
from critic_core.datasets.synthetic.pairs import make_pair

pytestmark = pytest.mark.comfy

MODES = ["exact", "fast"]
STEPS = 6


def add_correction(graph, mode, patch=None, seed=0, size=(64, 48), steps=STEPS):
    """The input files differ for each graph, so ComfyUI cannot serve the result from its cache."""
    models = graphs.add_loaders(graph)
    crops = graphs.add_whole_crops(
        graph, make_noise_image(seed, *size), make_noise_image(100, *size), box=(2, 2, 10, 10)
    )
    model = patch(graph, models.model) if patch else models.model
    return graphs.add_critic_correct(
        graph, models, graphs.add_detail_encode(graph, models, crops), model=model, mode=mode, steps=steps
    )


def run_correction(comfy, *args, **options):
    graph = comfy.graph()
    return graph.run(patches=add_correction(graph, *args, **options)).patches[0][0].pixels


def get_memory_state(comfy):
    graph = comfy.graph()
    return graph.run(memory=graph.node("Memory", after=graph.value(0))).memory


@pytest.fixture(scope="module")
def isolated_server(tmp_path_factory):
    base = tmp_path_factory.mktemp("isolated_server")
    (base / "paths.yaml").write_text(
        json.dumps({"mine": {"imagecritic": str(model_store.get_default_store().directory)}})
    )
    env = {name: value for name, value in os.environ.items() if name != model_store.DIRECTORY_VARIABLE}
    with server.run_server(
        base, "--extra-model-paths-config", str(base / "paths.yaml"), *FLOAT32_FLAGS, env=env
    ) as running:
        yield running


@pytest.fixture(scope="module", autouse=True)
def baseline(isolated_server):
    """The results of the first jobs on a new server."""
    results = {mode: run_correction(isolated_server, mode) for mode in MODES}
    assert not np.array_equal(*results.values())
    return results


def test_extra_model_paths_take_precedence_over_models_directory(isolated_server):
    graph = isolated_server.graph()
    selected, registered = graph.run(folders=graph.node("SmallModelsFolders", after=graph.value(0))).folders
    assert registered == [selected, str(isolated_server.base / "models" / "imagecritic")]
    assert selected == str(model_store.get_default_store().directory)


def test_corrections_and_plain_kontext_do_not_affect_each_other(isolated_server, baseline):
    def run_plain_kontext():
        graph = isolated_server.graph()
        text = [[make_activation("text", (1, 8, 4096)), {"pooled_output": make_activation("pooled", (1, 768))}]]
        inputs = map(graph.value, (text, {"samples": torch.zeros(1, 16, 6, 8)}, torch.tensor([1, 0.5, 0])))
        latent = graphs.add_stock_sampler(
            graph, graphs.add_kontext_loader(graph), *inputs, graph.node("RandomNoise", noise_seed=0)
        )
        return graph.run(latent=latent).latent["samples"]

    # A clean start, so that the first plain run is on weights that the critic has never used.
    isolated_server.post("/free", {"free_memory": True})
    get_memory_state(isolated_server)
    before = run_plain_kontext()
    for mode in ["exact", "fast", "exact", "fast", "exact"]:
        assert np.array_equal(run_correction(isolated_server, mode), baseline[mode])
    assert torch.equal(run_plain_kontext(), before)


@pytest.mark.parametrize("mode", MODES)
def test_cancelled_sampling_releases_cache(isolated_server, baseline, mode):
    def cancel_at_step_5(event):
        if event["type"] == "progress" and event["data"]["value"] == 5:
            isolated_server.post("/interrupt")

    graph = isolated_server.graph()
    node = add_correction(graph, mode, lambda g, m: g.node("WaitForCancel", model=m, step=5), size=(48, 80), steps=28)
    with pytest.raises(Interrupted):
        # Without previews, ComfyUI leaves out progress messages that come quickly.
        graph.run(patches=node, on_event=cancel_at_step_5, extra_data={"preview_method": "latent2rgb"})
    assert get_memory_state(isolated_server)["cached_layers"] == 0
    assert np.array_equal(run_correction(isolated_server, mode), baseline[mode])


def test_memory_is_constant_across_jobs_and_released(isolated_server, baseline):
    def run_job(seed):
        graph = isolated_server.graph()
        patches = add_correction(graph, MODES[seed % 2], seed=seed, size=(32, 32), steps=5)
        return graph.run(result=graph.node("Memory", after=patches) if seed in (3, 19) else patches).result

    def free_memory():
        isolated_server.post("/free", {"unload_models": True, "free_memory": True})
        # ComfyUI acts on the request after the job that it is running, or when it next wakes.
        get_memory_state(isolated_server)
        time.sleep(0.2)
        return get_memory_state(isolated_server)

    empty = free_memory()
    results = [run_job(seed) for seed in range(20)]
    early, late = results[3]["tensor_bytes"], results[19]["tensor_bytes"]
    pair, graph = make_pair(0), isolated_server.graph()
    graph.run(
        mask=graph.node(
            "InconsistencyDetect", image=graph.image(pair.generated), reference=graph.image(pair.reference)
        )[1]
    )
    assert get_memory_state(isolated_server)["small_models"] > 0
    freed = free_memory()
    assert late - early < 2**20
    assert (freed["loaded"], freed["small_models"]) == ([], 0)
    assert freed["tensor_bytes"] - empty["tensor_bytes"] < 2**20
    assert early > 100 * 2**20
    assert np.array_equal(run_correction(isolated_server, "exact"), baseline["exact"])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("patch_node", ["FutureRelease", "LowVRAM"])
def test_result_is_unchanged_by_model_patch(isolated_server, baseline, mode, patch_node):
    assert np.allclose(
        run_correction(isolated_server, mode, lambda graph, model: graph.node(patch_node, model=model)),
        baseline[mode],
        atol=1e-4,
    )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("cache", ["EasyCache", "LazyCache"])
def test_sampling_supports_cache_nodes(isolated_server, baseline, mode, cache):
    def run_with_cache(threshold):
        return run_correction(
            isolated_server,
            mode,
            lambda g, m: g.node(cache, model=m, reuse_threshold=threshold, start_percent=0, end_percent=1),
        )

    assert np.allclose(run_with_cache(0), baseline[mode], atol=1e-4)
    assert not np.allclose(run_with_cache(3), baseline[mode], atol=1e-4)


@pytest.mark.parametrize("mode", MODES)
def test_sampling_uses_attention_override(isolated_server, baseline, mode):
    graph = isolated_server.graph()
    patches = add_correction(graph, mode, lambda graph, model: graph.node("RecordingAttention", model=model))
    result = graph.run(patches=patches, calls=graph.node("TakeNotes", after=patches))
    tokens = 512 + 3 * 12
    assert np.array_equal(result.patches[0][0].pixels, baseline[mode])
    # A sparse step has one text token and the one around the finding.
    assert set(result.calls) == {(tokens, tokens)} | ({(2, tokens)} if mode == "fast" else set())


def test_block_patch_runs_in_exact_mode_and_is_rejected_in_fast_mode(isolated_server, baseline):
    def patch(graph, model):
        return graph.node("BlockPatch", model=model)

    assert np.array_equal(run_correction(isolated_server, "exact", patch), baseline["exact"])
    with pytest.raises(NodeError, match="Remove that node, or use exact mode"):
        run_correction(isolated_server, "fast", patch)
