import json
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.device import DEVICE
from support.models import files
from support.models.fixtures import load_kontext_backend
from support.models.samples import link_with_truncated_file, make_noise_image, make_whole_crop

from critic_core.diffusion import loading
from critic_core.diffusion.sampling import get_noise
from critic_core.errors import CriticError, ModelError
from critic_core.kontext.backend import SamplingRequest, StepStrategy
from critic_core.kontext.corrector import SamplingConfig, correct_crops, encode_crops, sample_crops
from critic_core.kontext.schedule import get_schedule
from critic_core.utils import devices
from critic_core.utils.progress import observe_progress

INSPECTION, PAIRS = make_whole_crop(make_noise_image(1), make_noise_image(2), box=(2, 2, 9, 9))


def sample_pixels(backend, **options):
    (patch,) = correct_crops(backend, INSPECTION, PAIRS, config=SamplingConfig(**options))
    return patch.pixels


def test_correct_crops_depends_on_seed_but_not_on_batch(kontext_backend):
    config = SamplingConfig(seed=5, steps=2)
    (patch,) = correct_crops(kontext_backend, INSPECTION, PAIRS, config=config)
    assert patch.box == PAIRS[0].box
    assert patch.findings == INSPECTION.findings
    assert patch.pixels.shape == (32, 48, 3)
    batch = [make_whole_crop(make_noise_image(3), make_noise_image(2)), (INSPECTION, []), (INSPECTION, PAIRS)]
    results = sample_crops(kontext_backend, encode_crops(kontext_backend, batch), config)
    assert [len(patches) for patches in results] == [1, 0, 1]
    assert np.array_equal(results[2][0].pixels, patch.pixels)
    (reseeded,) = correct_crops(kontext_backend, INSPECTION, PAIRS, config=config, seed=6)
    assert not np.allclose(reseeded.pixels, patch.pixels, atol=0.01)


def test_correct_crops_does_not_call_backend_without_pairs():
    assert correct_crops(None, INSPECTION, []) == []


@pytest.mark.parametrize(
    ("options", "message"), [({"steps": 0}, "steps must be at least 1"), ({"mode": "quick"}, "exact or fast")]
)
def test_sampling_config_rejects_invalid_value(options, message):
    with pytest.raises(CriticError, match=message):
        SamplingConfig(**options)


def test_backend_groups_calls_by_model_and_caches_encodings(kontext_backend):
    models = {
        "t5": kontext_backend.text_encoder.t5,
        "detail": kontext_backend.detail_encoder,
        "encode": kontext_backend.codec.vae.encoder,
        "flux": kontext_backend.transformer,
        "decode": kontext_backend.codec.vae.decoder,
    }
    calls = []
    hooks = [model.register_forward_hook(lambda *_, name=name: calls.append(name)) for name, model in models.items()]
    batch = [make_whole_crop(make_noise_image(seed), make_noise_image(10)) for seed in (11, 12)]
    for seed in (0, 1):
        sample_crops(kontext_backend, encode_crops(kontext_backend, batch, "jar"), SamplingConfig(seed=seed, steps=1))
    for hook in hooks:
        hook.remove()
    assert calls == ["t5"] + ["detail"] * 3 + ["encode"] * 3 + ["flux", "flux", "decode", "decode"] * 2


def test_attention_hook_receives_every_layer_and_preserves_output(kontext_backend):
    ((crop,),) = encode_crops(kontext_backend, [(INSPECTION, PAIRS)])
    calls = []

    def record_shapes(layer_index, q, k, v):
        calls.append((layer_index, q.shape, k.shape, v.shape))
        return k, v

    latent = crop.condition.generated
    make_request = partial(SamplingRequest, crop.condition, get_noise(latent.shape, 0), get_schedule(latent, 1))
    hooked, plain = kontext_backend.sample_latents([make_request(strategy=StepStrategy(record_shapes)), make_request()])
    torch.testing.assert_close(hooked, plain)
    assert calls == [(layer_index, *[(1, 2, 512 + 3 * 6, 128)] * 3) for layer_index in range(4)]


def test_correct_crops_reports_each_step_across_crops(kontext_backend):
    reports = []
    with observe_progress(lambda *report: reports.append(report)):
        correct_crops(kontext_backend, INSPECTION, PAIRS * 2, config=SamplingConfig(steps=2))
    fractions = sorted({fraction for stage, fraction in reports if stage == "sampling"})
    assert fractions == pytest.approx(np.linspace(0.05, 1, 5))


def test_cancellation_interrupts_step_and_restores_layers(kontext_backend):
    transformer = kontext_backend.transformer
    layers = dict(transformer.named_modules())
    completed_blocks = []

    def cancel_after_first_block(*_):
        if completed_blocks:
            raise KeyboardInterrupt

    hooks = [
        block.register_forward_hook(lambda block, *_: completed_blocks.append(block))
        for block in transformer.transformer_blocks
    ]
    with pytest.raises(KeyboardInterrupt), observe_progress(cancel_after_first_block):
        sample_pixels(kontext_backend)
    for hook in hooks:
        hook.remove()
    assert completed_blocks == [transformer.transformer_blocks[0]]
    assert dict(transformer.named_modules()) == layers


def test_load_kontext_offloads_models_that_exceed_free_memory(kontext_backend, monkeypatch):
    monkeypatch.setattr(loading, "get_free_bytes", lambda _: 0)
    offloaded = load_kontext_backend()
    assert all(parameter.is_meta for parameter in offloaded.transformer.parameters())
    assert np.allclose(sample_pixels(offloaded, steps=2), sample_pixels(kontext_backend, steps=2), atol=1e-5)


@pytest.mark.parametrize("has_bfloat16", [True, False])
def test_load_kontext_defaults_to_bfloat16_only_where_native(monkeypatch, has_bfloat16):
    monkeypatch.setattr(devices, "has_native_bfloat16", lambda _: has_bfloat16)
    fallback = torch.float32 if DEVICE == "cpu" else torch.float16
    assert load_kontext_backend(dtype=None).dtype == (torch.bfloat16 if has_bfloat16 else fallback)


@pytest.mark.parametrize(("dtype", "vae_dtype"), [("bfloat16", torch.bfloat16), ("float16", torch.float32)])
def test_half_precision_stays_near_float32(kontext_backend, dtype, vae_dtype):
    backend = load_kontext_backend(dtype=dtype)
    assert backend.dtype == getattr(torch, dtype)
    assert backend.codec.vae.dtype == vae_dtype
    # diffusers rounds 1000 times sigma and guidance to the dtype, which random weights amplify. These values are exact.
    options = {"steps": 1, "guidance": 4.0}
    assert np.abs(sample_pixels(backend, **options) - sample_pixels(kontext_backend, **options)).mean() < 0.01


def test_correct_crops_rejects_non_finite_output(kontext_backend):
    with pytest.raises(CriticError, match="not finite"):
        sample_pixels(kontext_backend, steps=1, guidance=float("inf"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"_class_name": "SD3Transformer2DModel"}, "is not FLUX.1 Kontext"),
        ({"in_channels": 384, "out_channels": 64}, "is not FLUX.1 Kontext"),
        ({"guidance_embeds": False}, "is not FLUX.1 Kontext"),
        ({"num_layers": 19}, "lora-narrow.safetensors is for a Flux of width 256 with 2 double"),
    ],
)
def test_load_kontext_rejects_other_architecture(tmp_path, overrides, message):
    config = json.loads((files.get_kontext_directory("narrow") / "transformer/config.json").read_text())
    (tmp_path / "transformer").mkdir()
    (tmp_path / "transformer/config.json").write_text(json.dumps(config | overrides))
    with pytest.raises(CriticError, match=message):
        load_kontext_backend(tmp_path)


@pytest.mark.parametrize(
    ("relative_path", "byte_count"),
    [
        ("transformer/diffusion_pytorch_model.safetensors", 0),
        ("transformer/diffusion_pytorch_model.safetensors", 20),
        ("vae/diffusion_pytorch_model.safetensors", 100_000),
        ("text_encoder/model.safetensors", 100_000),
        ("tokenizer/vocab.json", 20),
    ],
)
def test_load_kontext_reports_truncated_file(tmp_path, relative_path, byte_count):
    link_with_truncated_file(files.get_kontext_directory("narrow"), tmp_path, relative_path, byte_count)
    component = relative_path.partition("/")[0]
    with pytest.raises(ModelError, match=rf"^The {component} of .* is missing or damaged[^\n]*$"):
        load_kontext_backend(tmp_path)


def test_load_kontext_reports_missing_tensor(tmp_path):
    base = files.get_kontext_directory("narrow")
    relative_path = "vae/diffusion_pytorch_model.safetensors"
    link_with_truncated_file(base, tmp_path, relative_path, 0)
    tensors = load_file(base / relative_path)
    del tensors["decoder.conv_out.weight"]
    save_file(tensors, tmp_path / relative_path)
    with pytest.raises(CriticError, match=r"The vae of .*lacks decoder.conv_out.weight"):
        load_kontext_backend(tmp_path)


def test_load_kontext_rejects_directory_without_transformer(tmp_path):
    with pytest.raises(CriticError, match="Found no diffusers model"):
        load_kontext_backend(tmp_path)


def test_load_kontext_rejects_single_file():
    with pytest.raises(CriticError, match="single file"):
        load_kontext_backend(files.get_kontext_path("narrow"))


def test_compiled_backend_matches_eager_and_shares_graphs_across_layers(kontext_backend, monkeypatch):
    graphs = []
    # Inductor needs a C++ build. This backend runs the traced graph unchanged.
    monkeypatch.setattr(
        torch, "compile", partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph)
    )
    backend = load_kontext_backend(compiled=True)
    for mode in ("exact", "fast"):
        expected = sample_pixels(kontext_backend, steps=5, mode=mode)
        assert np.allclose(sample_pixels(backend, steps=5, mode=mode), expected, atol=1e-4)
        if mode == "exact":
            # One for the double blocks, and one for the single blocks, whose first may differ in its input's strides.
            assert len(graphs) in (2, 3)
    graph_count = len(graphs)
    other_crop = make_whole_crop(make_noise_image(1), make_noise_image(2), box=(2, 2, 20, 9))
    correct_crops(backend, *other_crop, config=SamplingConfig(steps=5, mode="fast"))
    assert len(graphs) == graph_count
