"""Both backends reproduce the reference implementation, on files loaded by the real loaders.

ORACLE_MODEL=wide runs the real width and rank, which takes minutes.
"""

import os

import pytest
import torch
from support.device import DEVICE
from support.models import files, graphs
from support.models.tensors import (
    SPEC,
    TOLERANCE,
    get_oracle_noise,
    get_oracle_text,
    get_relative_error,
    load_oracle_image,
    load_oracle_outputs,
)

from critic_core.kontext.backend import SamplingRequest
from critic_core.kontext.corrector import encode_conditions
from critic_core.kontext.diffusers_backend.loading import load_kontext
from critic_core.kontext.prompt import Prompt, PromptTemplate
from critic_core.kontext.schedule import get_schedule

pytestmark = pytest.mark.oracle

MODEL = os.environ.get("ORACLE_MODEL", "narrow")
TRIGGER_POSITIONS = [4, 18]
ONE_STEP = torch.tensor([1.0, 0.0])


def run_on_diffusers():
    paths = files.get_kontext_directory(MODEL), files.get_lora_path(MODEL), files.get_detail_encoder_path()
    backend = load_kontext(*paths, device=DEVICE, dtype=torch.float32)
    # The oracle starts from given text encodings; the triggers' positions are still the real tokenizer's.
    text_encoder = backend.text_encoder
    backend.text_encoder = lambda template: Prompt(*get_oracle_text(), text_encoder(template).trigger_positions)
    (condition,) = encode_conditions(
        backend, [(load_oracle_image("reference"), load_oracle_image("target"))], PromptTemplate.from_tag("product")
    )
    noise, sigmas = get_oracle_noise(), get_schedule(condition.generated, 4)
    first, final = backend.sample_latents(
        [SamplingRequest(condition, noise, ONE_STEP), SamplingRequest(condition, noise, sigmas)]
    )
    decoded = backend.decode_image(final)[0].permute(1, 2, 0) / 2 + 0.5
    del backend
    half_strength = load_kontext(
        *paths[:2], files.get_small_detail_encoder_path(), strength=0.5, device=DEVICE, dtype=torch.float32
    )
    return {
        "trigger_rows": condition.token_embeddings[0, TRIGGER_POSITIONS],
        "reference_latent": condition.reference,
        "target_latent": condition.generated,
        "sigmas": sigmas,
        "velocity_step0": noise - first,
        "velocity_step0_strength_0.5": noise
        - half_strength.sample_latents([SamplingRequest(condition, noise, ONE_STEP)])[0],
        "final_latent": final,
        "decoded": decoded.clamp(0, 1),
    }


def run_on_comfyui(comfy):
    graph = comfy.graph()
    base = graphs.add_kontext_loader(graph, files.get_kontext_path(MODEL))
    critic = graphs.add_lora_loader(graph, base, files.get_lora_path(MODEL), files.get_detail_encoder_path())
    half_strength = graphs.add_lora_loader(graph, base, files.get_lora_path(MODEL), strength=0.5)
    clip = graph.node("RecordingCLIP", clip=graphs.add_clip_loader(graph), result=graph.value(get_oracle_text()))
    crops, vae = (
        graphs.add_whole_crops(graph, load_oracle_image("target"), load_oracle_image("reference")),
        graphs.add_vae_loader(graph),
    )
    encoded = graph.node("DetailEncode", crops=crops, clip=clip, vae=vae, detail_encoder=critic[1], steps=4)
    noise = graph.node("GivenNoise", noise=graph.value(get_oracle_noise()))

    def add_sampler(model, sigmas):
        return graphs.add_stock_sampler(graph, model, encoded[1], encoded[2], sigmas, noise)

    final = add_sampler(critic, encoded[3])
    result = graph.run(
        conditioning=encoded[1],
        sigmas=encoded[3],
        first=add_sampler(critic, graph.value(ONE_STEP)),
        half_strength=add_sampler(half_strength, graph.value(ONE_STEP)),
        final=final,
        decoded=graph.node("VAEDecode", samples=final, vae=vae),
    )
    ((text, extras),) = result.conditioning

    def scale_latent(latent):
        return (latent - SPEC["vae"]["shift_factor"]) * SPEC["vae"]["scaling_factor"]

    return {
        "trigger_rows": text[0, TRIGGER_POSITIONS],
        "reference_latent": scale_latent(extras["reference_latents"][0]),
        "target_latent": scale_latent(extras["reference_latents"][1]),
        "sigmas": result.sigmas,
        "velocity_step0": get_oracle_noise() - scale_latent(result.first["samples"]),
        "velocity_step0_strength_0.5": get_oracle_noise() - scale_latent(result.half_strength["samples"]),
        "final_latent": scale_latent(result.final["samples"]),
        "decoded": result.decoded[0],
    }


@pytest.fixture(scope="module", params=["diffusers", pytest.param("comfyui", marks=pytest.mark.comfy)])
def outputs(request):
    return run_on_diffusers() if request.param == "diffusers" else run_on_comfyui(request.getfixturevalue("comfy"))


@pytest.mark.parametrize(
    "name",
    [
        "trigger_rows",
        "reference_latent",
        "target_latent",
        "sigmas",
        "velocity_step0",
        "velocity_step0_strength_0.5",
        "final_latent",
    ],
)
def test_backend_matches_oracle_tensor(outputs, name):
    error = get_relative_error(outputs[name], load_oracle_outputs(MODEL)[name])
    print(f"{name}: {error:.1e}")
    assert error < TOLERANCE


def test_backend_matches_oracle_image(outputs):
    # The oracle's image is rounded to 8 bits.
    assert (outputs["decoded"] - torch.from_numpy(load_oracle_image(f"{MODEL}_decoded"))).abs().max() < 0.6 / 255


@pytest.mark.parametrize("size", SPEC["sigmas_28_steps"])
def test_get_schedule_matches_oracle_sigmas(size):
    width, height = map(int, size.split("x"))
    sigmas = get_schedule(torch.empty(1, 16, height // 8, width // 8), 28)
    assert sigmas.tolist() == pytest.approx(SPEC["sigmas_28_steps"][size], abs=1e-6)
