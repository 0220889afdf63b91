"""LoadCriticLoRA, DetailEncode and CriticCorrect in a real server."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.comfyui.graph import NodeError
from support.models import files, graphs
from support.models.samples import make_noise_image, make_whole_crop
from support.models.tensors import SPEC, TOLERANCE, get_relative_error
from transformers import AutoTokenizer

from critic_core.kontext.corrector import SamplingConfig, correct_crops
from critic_core.kontext.prompt import PromptTemplate, tokenize_clip

pytestmark = pytest.mark.comfy

GENERATED, REFERENCE = make_noise_image(1), make_noise_image(2)
LOADERS = {"UNETLoader", "LoadCriticLoRA", "SmallDualCLIPLoader", "VAELoader"}


@pytest.fixture
def graph(comfy):
    return comfy.graph()


def add_correction(graph, models, crops=None, **options):
    crops = crops or graphs.add_whole_crops(graph, GENERATED, REFERENCE)
    return graphs.add_critic_correct(graph, models, graphs.add_detail_encode(graph, models, crops), **options)


def test_critic_correct_matches_diffusers_backend(graph, kontext_backend):
    models = graphs.add_loaders(graph)
    encoded = graphs.add_detail_encode(
        graph, models, graphs.add_whole_crops(graph, GENERATED, REFERENCE), tag="T-shirt (red)"
    )
    patches = graph.run(patches=graphs.add_critic_correct(graph, models, encoded, seed=7, guidance=2.5)).patches
    (expected,) = correct_crops(
        kontext_backend,
        *make_whole_crop(GENERATED, REFERENCE),
        tag="T-shirt (red)",
        config=SamplingConfig(seed=7, steps=2, guidance=2.5),
    )
    assert get_relative_error(patches[0][0].pixels, expected.pixels) < TOLERANCE


def test_detail_encode_outputs_reproduce_critic_correct_in_stock_sampler(graph):
    models = graphs.add_loaders(graph)
    crops = graphs.add_whole_crops(
        graph, [make_noise_image(3), make_noise_image(4), GENERATED], REFERENCE, counts=[1, 0, 1]
    )
    encoded = graphs.add_detail_encode(graph, models, crops, crop_index=1, steps=2)
    noise = graph.node("RandomNoise", noise_seed=9)
    latent = graphs.add_stock_sampler(graph, models.model, encoded[1], encoded[2], encoded[3], noise)
    result = graph.run(
        stock=graph.node("VAEDecode", samples=latent, vae=models.vae),
        patches=graphs.add_critic_correct(graph, models, encoded, seed=9),
    )
    assert [len(patches) for patches in result.patches] == [1, 0, 1]
    assert get_relative_error(result.patches[2][0].pixels, result.stock[0]) < 1e-5
    assert get_relative_error(result.patches[0][0].pixels, result.stock[0]) > 1e-4


def test_detail_encode_rejects_crop_index_out_of_range(graph):
    encoded = graphs.add_detail_encode(
        graph, graphs.add_loaders(graph), graphs.add_whole_crops(graph, GENERATED, REFERENCE), crop_index=1
    )
    with pytest.raises(NodeError, match="last crop is number 0"):
        graph.run(encoded=encoded)


def test_critic_correct_reports_progress_and_previews_across_crops(graph):
    node = add_correction(
        graph, graphs.add_loaders(graph), graphs.add_whole_crops(graph, GENERATED, REFERENCE, counts=[2])
    )
    events = graph.run(patches=node, extra_data={"preview_method": "latent2rgb"}).events
    progress = [e["data"] for e in events if e["type"] == "progress" and e["data"]["node"] == node.id]
    assert [(p["value"], p["max"]) for p in progress] == [(1, 4), (2, 4), (3, 4), (4, 4)]
    assert sum(e["type"] == "preview" for e in events) == 4


def test_nodes_load_no_model_without_findings(graph, tmp_path):
    # No loader could succeed on this file, and none can be served from ComfyUI's cache.
    (empty_file := tmp_path / "never-read.safetensors").write_bytes(b"")
    models = graphs.add_loaders(graph)
    for model_type in ("diffusion_models", "vae", "text_encoders"):
        graph.server.add_model(model_type, empty_file)
    for node in graph.prompt.values():
        node["inputs"].update(
            dict.fromkeys({"unet_name", "vae_name", "clip_name1"} & node["inputs"].keys(), empty_file.name)
        )
    result = graph.run(
        patches=add_correction(graph, models, graphs.add_whole_crops(graph, [GENERATED] * 2, REFERENCE, counts=[0, 0]))
    )
    assert result.patches == ((), ())
    assert "CriticCorrect" in result.ran
    assert not LOADERS & set(result.ran)


@pytest.mark.parametrize("tag", ["T-shirt (red)", "logo:1.5", "(logo:1.5)", "{x}", "embedding:a", "IMG2", "</s>"])
def test_detail_encode_treats_tag_as_plain_text(graph, tmp_path, tag):
    save_file({"emb_params": torch.ones(1, 768)}, tmp_path / "a.safetensors")
    graph.server.add_model("embeddings", tmp_path / "a.safetensors")
    models = graphs.add_loaders(graph)
    clip = graph.node(
        "RecordingCLIP", clip=models.clip, result=graph.value((torch.zeros(1, 512, 4096), torch.zeros(1, 768)))
    )
    encoded = graphs.add_detail_encode(
        graph, models, graphs.add_whole_crops(graph, GENERATED, REFERENCE), clip=clip, tag=tag
    )
    tokens = graph.run(notes=graph.node("TakeNotes", after=encoded)).notes[-1]
    (t5,), (clip_l,) = tokens["t5xxl"], tokens["l"]
    assert {(type(token), weight) for token, weight in t5 + clip_l} == {(int, 1.0)}
    ids, template = [token for token, _ in t5], PromptTemplate.from_tag(tag)
    assert (len(ids), ids.count(32100), ids.count(32101), ids.count(1)) == (512, 1, 1, 1)
    if expected_ids := SPEC["t5_token_ids"].get(template.text):
        assert ids[: len(expected_ids)] == expected_ids
    tokenizer = AutoTokenizer.from_pretrained(files.get_kontext_directory("narrow") / "tokenizer")
    assert [token for token, _ in clip_l] == tokenize_clip(template, tokenizer)


def test_detail_encode_caches_prompt_across_jobs(comfy):
    counts = []
    for seed in (20, 21):
        graph = comfy.graph()
        models = graphs.add_loaders(graph)
        clip = graph.node("RecordingCLIP", clip=models.clip)
        crops = graphs.add_whole_crops(graph, make_noise_image(seed), REFERENCE, counts=[2])
        notes = graph.node("TakeNotes", after=graphs.add_detail_encode(graph, models, crops, clip=clip, tag="kettle"))
        counts.append(len(graph.run(notes=notes).notes))
    assert counts[0] >= 1
    assert counts[1] == 0


def test_load_critic_lora_seeds_additive_load_and_registers_encoder(graph):
    crops = graphs.add_whole_crops(graph, GENERATED, REFERENCE)
    # The strength only keeps ComfyUI from sharing one load between two nodes.
    options = {
        "strict": {},
        "one": {"additive_seed": 1},
        "again": {"additive_seed": 1, "strength": 0.5},
        "two": {"additive_seed": 2},
    }
    outputs = {}
    for name, load_options in options.items():
        models = graphs.add_loaders(graph, encoder_load="additive" if load_options else "strict", **load_options)
        outputs[name] = graphs.add_detail_encode(graph, models, crops)[1]
    result = graph.run(**outputs, memory=graph.node("Memory", after=outputs["two"]))
    embeddings = {name: getattr(result, name)[0][0][0, [4, 18]] for name in options}
    assert torch.equal(embeddings["one"], embeddings["again"])
    assert not torch.allclose(embeddings["one"], embeddings["two"], atol=0.01)
    assert float(embeddings["one"].norm() / embeddings["strict"].norm()) == pytest.approx(2, abs=0.1)
    assert "DetailEncoder" in result.memory["loaded"]


def test_load_critic_lora_is_idempotent(graph):
    models, crops = graphs.add_loaders(graph), graphs.add_whole_crops(graph, GENERATED, REFERENCE)
    twice = graphs.add_lora_loader(graph, models.model)
    result = graph.run(
        once=add_correction(graph, models, crops), twice=add_correction(graph, models, crops, model=twice)
    )
    assert np.array_equal(result.once[0][0].pixels, result.twice[0][0].pixels)


def get_error_message(graph, link, node_type):
    with pytest.raises(NodeError) as raised:
        graph.run(value=graph.node("Memory", after=link))
    assert raised.value.node_type == node_type
    assert raised.value.exception_type.endswith((".CriticError", ".ModelError"))
    return str(raised.value)


def test_load_critic_lora_reports_swapped_files(graph):
    node = graphs.add_lora_loader(
        graph, graphs.add_kontext_loader(graph), files.get_small_detail_encoder_path(), files.get_lora_path("narrow")
    )
    message = get_error_message(graph, node, "LoadCriticLoRA")
    assert "detail-encoder-small.safetensors is the critic's detail encoder" in message
    assert "Swap" in message


def test_load_critic_lora_reports_truncated_file(graph, tmp_path):
    (path := tmp_path / "truncated encoder.safetensors").write_bytes(
        files.get_small_detail_encoder_path().read_bytes()[:100_000]
    )
    message = get_error_message(
        graph, graphs.add_lora_loader(graph, graphs.add_kontext_loader(graph), detail_encoder=path), "LoadCriticLoRA"
    )
    assert "truncated encoder.safetensors" in message
    assert "truncated" in message
    assert "Download" in message


def test_load_critic_lora_reports_missing_key(graph, tmp_path):
    tensors, key = (
        load_file(files.get_lora_path("narrow")),
        "transformer_blocks.1.attn.processor.proj_loras.0.up.weight",
    )
    save_file({k: v for k, v in tensors.items() if k != key}, path := tmp_path / "incomplete.safetensors")
    message = get_error_message(
        graph, graphs.add_lora_loader(graph, graphs.add_kontext_loader(graph), path), "LoadCriticLoRA"
    )
    assert "incomplete.safetensors" in message
    assert key in message
    assert "Download" in message


def test_load_critic_lora_rejects_sdxl(graph):
    message = get_error_message(graph, graphs.add_lora_loader(graph, graph.node("WeightlessSDXL")), "LoadCriticLoRA")
    assert "is SDXL, not Flux.1" in message
    assert "Load FLUX.1 Kontext" in message


@pytest.mark.parametrize(
    ("name", "modify", "cause"),
    [
        ("fill", lambda tensors: tensors | {"img_in.weight": torch.zeros(256, 384)}, "Fill"),
        ("schnell", lambda tensors: {k: v for k, v in tensors.items() if "guidance_in" not in k}, "schnell"),
        ("pruned", lambda tensors: {k: v for k, v in tensors.items() if "single_blocks.1" not in k}, "1 single blocks"),
    ],
)
def test_load_critic_lora_rejects_other_flux_variants(graph, tmp_path, name, modify, cause):
    save_file(modify(load_file(files.get_kontext_path("narrow"))), path := tmp_path / f"{name}.safetensors")
    message = get_error_message(
        graph, graphs.add_lora_loader(graph, graphs.add_kontext_loader(graph, path)), "LoadCriticLoRA"
    )
    assert cause in message
    assert "Kontext dev" in message


def test_critic_correct_rejects_model_without_lora(graph):
    models = graphs.add_loaders(graph)
    assert "through LoadCriticLoRA" in get_error_message(
        graph, add_correction(graph, models, model=models.base), "CriticCorrect"
    )


def test_detail_encode_rejects_wrong_vae(graph):
    models = graphs.add_loaders(graph)
    models.vae = graph.node("VAELoader", vae_name="pixel_space")
    assert "ae.safetensors" in get_error_message(graph, add_correction(graph, models), "DetailEncode")
