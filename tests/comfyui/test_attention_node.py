import pytest
import torch
from support.comfyui.graph import NodeError
from support.models import graphs
from support.models.samples import make_noise_image, make_whole_crop

from critic_core.diffusion.sampling import get_noise
from critic_core.kontext.attention.recorder import normalize_maps
from critic_core.kontext.backend import SamplingRequest, StepStrategy
from critic_core.kontext.corrector import encode_crops
from critic_core.kontext.schedule import get_schedule

pytestmark = pytest.mark.comfy

GENERATED, REFERENCE = make_noise_image(0, 64, 48), make_noise_image(1, 64, 48)


def run_attention_node(comfy, **options):
    graph = comfy.graph()
    models = graphs.add_loaders(graph)
    encoded = graphs.add_detail_encode(graph, models, graphs.add_whole_crops(graph, GENERATED, REFERENCE))
    node = graph.node("CriticAttention", encoded=encoded, model=models.model, vae=models.vae, **options)
    return graph.run(sheets=node[0], maps=node[1])


def test_attention_node_matches_full_attention_matrix_on_diffusers(comfy, kontext_backend):
    by_layer = {}

    def record_full_matrix(layer_index, q, k, v):
        logits = (q @ k.transpose(2, 3))[0, :, 512 + 12 :, 512 : 512 + 12]
        by_layer[layer_index] = normalize_maps(logits.mean(0).reshape(2, 12, 3, 4).mean(1))
        return k, v

    ((crop,),) = encode_crops(kontext_backend, [make_whole_crop(GENERATED, REFERENCE)])
    latent = crop.condition.generated
    kontext_backend.sample_latents(
        [
            SamplingRequest(
                crop.condition,
                get_noise(latent.shape, 5),
                get_schedule(latent, 4)[:3],
                strategy=StepStrategy(record_full_matrix),
            )
        ]
    )
    expected = normalize_maps(torch.cat([by_layer[0] + by_layer[1], by_layer[2] + by_layer[3]]))

    result = run_attention_node(comfy, seed=5, step=2, steps=4)
    torch.testing.assert_close(result.maps, expected.cpu(), atol=2e-3, rtol=0)
    assert result.sheets.shape == (1, 412, 5 * 384, 3)


def test_attention_node_rejects_step_beyond_schedule(comfy):
    with pytest.raises(NodeError, match="from 1 to the number of steps, 4"):
        run_attention_node(comfy, step=5, steps=4)


def test_attention_node_loads_no_model_without_crops(comfy):
    graph = comfy.graph()
    models = graphs.add_loaders(graph)
    encoded = graphs.add_detail_encode(graph, models, graphs.add_whole_crops(graph, GENERATED, REFERENCE, counts=[0]))
    node = graph.node("CriticAttention", encoded=encoded, model=models.model, vae=models.vae)
    graph.node("PreviewImage", images=node)
    result = graph.run()
    assert not result.ui
    assert "UNETLoader" not in result.ran
