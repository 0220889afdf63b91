"""The klein backend on ComfyUI, against the stock graph and the diffusers backend."""

import pytest
from support.comfyui.graph import NodeError
from support.models import graphs, klein
from support.models.samples import make_noise_image, make_whole_crop
from support.models.tensors import TOLERANCE, get_relative_error

from critic_core.klein.corrector import correct_crops
from critic_core.klein.prompt import make_instruction

pytestmark = pytest.mark.comfy

GENERATED = make_noise_image(1)
REFERENCE = make_noise_image(2)


def add_klein_correct(graph, inputs, **options):
    crops = graphs.add_whole_crops(graph, GENERATED, REFERENCE)
    return graph.node("KleinCorrect", crops=crops, options=graph.value(options), **inputs)


def add_stock_graph(graph, models, tag, seed):
    conditioning = graph.node("CLIPTextEncode", clip=models.clip, text=make_instruction(tag))
    for image in (GENERATED, REFERENCE):
        latent = graph.node("VAEEncode", pixels=graph.image(image), vae=models.vae)
        conditioning = graph.node("ReferenceLatent", conditioning=conditioning, latent=latent)
    size = {"width": GENERATED.shape[1], "height": GENERATED.shape[0]}
    latent = graphs.add_stock_sampler(
        graph,
        models.model,
        conditioning,
        graph.node("EmptyFlux2LatentImage", **size),
        graph.node("Flux2Scheduler", steps=4, **size),
        graph.node("RandomNoise", noise_seed=seed),
    )
    return graph.node("VAEDecode", samples=latent, vae=models.vae)


def test_klein_matches_stock_graph_and_diffusers(comfy, klein_backend):
    options = {"tag": "jar", "seed": 7}
    graph = comfy.graph()
    models = klein.add_loaders(graph)
    result = graph.run(
        patches=add_klein_correct(graph, vars(models), **options), stock=add_stock_graph(graph, models, **options)
    )
    (diffusers_patch,) = correct_crops(klein_backend, *make_whole_crop(GENERATED, REFERENCE), **options)
    assert get_relative_error(result.patches[0].pixels, result.stock) < TOLERANCE
    assert get_relative_error(result.patches[0].pixels, diffusers_patch.pixels) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "add_loader", "message"),
    [
        ("model", graphs.add_kontext_loader, "model is Flux, not FLUX.2 klein"),
        ("clip", graphs.add_clip_loader, "clip is not klein's text encoder"),
        ("vae", graphs.add_vae_loader, "vae has 16 latent channels"),
    ],
)
def test_klein_rejects_kontext_component(comfy, name, add_loader, message):
    graph = comfy.graph()
    inputs = vars(klein.add_loaders(graph)) | {name: add_loader(graph)}
    with pytest.raises(NodeError, match=message):
        graph.run(patches=add_klein_correct(graph, inputs))
