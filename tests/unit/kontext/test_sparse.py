"""Fast mode: its mechanics on random weights, and its quality on the trained miniature."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support.device import DEVICE
from support.models import graphs, miniature
from support.models.samples import make_noise_image, make_whole_crop
from support.models.tensors import TOLERANCE, get_relative_error

from critic_core.datasets.synthetic import glyph_grid
from critic_core.imaging.geometry import Box, Size
from critic_core.kontext.backend import StepStrategy
from critic_core.kontext.corrector import SamplingConfig, correct_crops, encode_crops
from critic_core.kontext.diffusers_backend.backend import DiffusersBackend
from critic_core.kontext.sparse import kv_cache
from critic_core.kontext.sparse.sampler import SparsePlan, SparseStepStrategy
from critic_core.kontext.sparse.schedule import get_active_tokens
from critic_core.regions import CropPair, Finding
from critic_core.utils.progress import observe_progress

IMAGES = make_noise_image(1, 64, 48), make_noise_image(2, 64, 48)
FINDING_BOX = (20, 18, 40, 30)

requires_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="Requires TEST_DEVICE=cuda.")


def make_request(backend, box=FINDING_BOX, **options):
    ((crop,),) = encode_crops(backend, [make_whole_crop(*IMAGES, box)])
    return SamplingConfig(**options).make_request(crop)


def test_sparse_sampling_equals_exact_when_all_tokens_are_active(kontext_backend):
    exact = make_request(kontext_backend, steps=5)
    step_kinds = ["full", "sparse", "sparse", "full", "sparse"]
    plan = SparsePlan(step_kinds, torch.ones(512, dtype=bool), torch.ones(36, dtype=bool))
    sparse = replace(exact, strategy=SparseStepStrategy(plan, exact.sigmas))
    assert get_relative_error(*kontext_backend.sample_latents([sparse, exact])) < 1e-5


def test_sparse_step_reproduces_full_velocity_from_current_cache(kontext_backend):
    request = make_request(kontext_backend, steps=6, mode="fast", cache_on_cpu=True)
    strategy = request.strategy
    velocities = []

    class RepeatedStep(StepStrategy):
        def compute_velocity(self, predict, sigma):
            velocities.extend(strategy.compute_velocity(predict, value).clone() for value in strategy.sigmas[:2])
            assert [buffer.device.type for buffer in strategy.cache.layers.values()] == ["cpu"] * 4
            strategy.close()
            return velocities[0]

    kontext_backend.sample_latents([replace(request, sigmas=torch.tensor([1.0, 0]), strategy=RepeatedStep())])
    assert strategy.plan.step_kinds[:2] == ["full", "sparse"]
    assert strategy.plan.image_mask.sum() == 2
    full, sparse = (velocity[:, strategy.plan.image_mask] for velocity in velocities)
    assert get_relative_error(sparse, full) < 1e-5


@pytest.mark.parametrize(
    ("box", "steps"), [((0, 0, 64, 48), 28), ((0, 0, 64, 30), 28), (FINDING_BOX, 1), (FINDING_BOX, 3)]
)
def test_fast_mode_falls_back_to_exact_for_large_finding_or_few_steps(kontext_backend, box, steps):
    assert make_request(kontext_backend, box, steps=steps, mode="fast").strategy is None


def test_cancellation_clears_cache(kontext_backend):
    request = make_request(kontext_backend, mode="fast")
    cache = request.strategy.cache

    def cancel_when_cache_is_full(*_):
        if len(cache.layers) == 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), observe_progress(cancel_when_cache_is_full):
        kontext_backend.sample_latents([request])
    assert not cache.layers


@pytest.mark.parametrize(("status", "expected_unregistered"), [(0, True), (2, False)])
def test_cache_unpins_only_buffers_that_it_pinned(monkeypatch, status, expected_unregistered):
    unregistered = []

    class FakeRuntime:
        cudaHostUnregister = staticmethod(unregistered.append)

        def cudaHostRegister(self, pointer, size, flags):
            assert (pointer, size) == (buffer.data_ptr(), 64)
            return status

    monkeypatch.setattr(torch.cuda, "cudart", FakeRuntime)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda _: None)
    buffer = torch.zeros(16)
    cache = kv_cache.KeyValueCache(on_cpu=True)
    cache._pin_buffer(buffer, torch.device("cpu"))
    cache.clear()
    cache.clear()
    assert unregistered == ([buffer.data_ptr()] if expected_unregistered else [])


@requires_cuda
@pytest.mark.parametrize("pinning_fails", [False, True])
def test_cache_on_cpu_round_trips_with_and_without_pinning(monkeypatch, pinning_fails):
    runtime = torch.cuda.cudart()
    register = runtime.cudaHostRegister
    if pinning_fails:
        monkeypatch.setattr(runtime, "cudaHostRegister", lambda _, size, flags: register(0, size, flags))
    cache = kv_cache.KeyValueCache(on_cpu=True)
    keys_and_values = torch.randn(2, 1, 4, 999, 64, device=DEVICE)
    cache.store_kv(0, *keys_and_values)
    buffer = cache.layers[0]
    assert buffer.is_pinned() != pinning_fails
    assert torch.equal(cache.load_kv(0, keys_and_values.device), keys_and_values)
    cache.clear()
    assert not buffer.is_pinned()


@requires_cuda
@pytest.mark.parametrize(("cache_on_cpu", "expected_passes"), [(False, 4 + 2), (True, 4 + 16)])
def test_cuda_graph_replays_sparse_passes(kontext_backend, cache_on_cpu, expected_passes):
    backend = DiffusersBackend(kontext_backend.transformer, None, None, cuda_graphs=True)
    eager_backend = DiffusersBackend(kontext_backend.transformer, None, None)
    backend.lora = eager_backend.lora = kontext_backend.lora
    requests = [make_request(kontext_backend, mode="fast", seed=seed, cache_on_cpu=cache_on_cpu) for seed in (0, 1)]
    expected = eager_backend.sample_latents(requests)
    passes = []
    with backend.transformer.register_forward_hook(lambda *_: passes.append(None)):
        actual = backend.sample_latents(requests)
    assert get_relative_error(torch.cat(actual), torch.cat(expected)) < 1e-5
    assert len(passes) == 2 * expected_passes


def test_get_active_tokens_covers_findings_and_margin():
    findings = [Finding(box, "text", 1, "") for box in (Box(1161, 2080, 1240, 2100), Box(990, 2000, 1008, 2008))]
    crop = Box(1000, 2000, 1512, 2512)
    expected = torch.zeros(64, 64, dtype=bool)
    expected[8:15, 18:32] = expected[:3, :3] = True
    assert torch.equal(get_active_tokens(CropPair(findings, crop, 0, crop, Size(1024, 1024)), Size(64, 64)), expected)


@pytest.mark.comfy
def test_fast_mode_matches_between_backends(comfy, kontext_backend):
    graph = comfy.graph()
    models = graphs.add_loaders(graph)
    encoded = graphs.add_detail_encode(graph, models, graphs.add_whole_crops(graph, *IMAGES, box=FINDING_BOX))
    ((patch,),) = graph.run(patches=graphs.add_critic_correct(graph, models, encoded, mode="fast", steps=6)).patches
    crop = make_whole_crop(*IMAGES, FINDING_BOX)
    (exact,) = correct_crops(kontext_backend, *crop, config=SamplingConfig(steps=6))
    (fast,) = correct_crops(kontext_backend, *crop, config=SamplingConfig(steps=6, mode="fast"))
    assert get_relative_error(patch.pixels, fast.pixels) < TOLERANCE
    assert get_relative_error(patch.pixels, exact.pixels) > 10 * TOLERANCE


@pytest.mark.quality
def test_fast_mode_on_miniature_is_within_33_db_and_restores_glyphs():
    """Run with -s to print the table in docs/speed.md. Five exact steps cost about as much as fast mode."""
    backend = miniature.load_backend()
    labels = [glyph_grid.draw_test_label(index) for index in range(20)]
    token_counts = []
    backend.transformer.register_forward_hook(lambda _, __, output: token_counts.append(output[0].shape[1]))

    def sample_labels(config):
        token_counts.clear()
        images = []
        for seed, label in enumerate(labels):
            inspection, pair = label.make_crop()
            images.append(correct_crops(backend, inspection, [pair], config=config, seed=seed)[0].pixels)
        return images, sum(token_counts)

    configs = {"exact": SamplingConfig(), "fast": SamplingConfig(mode="fast"), "5 steps": SamplingConfig(steps=5)}
    results = {name: sample_labels(config) for name, config in configs.items()}
    exact_images, exact_token_count = results["exact"]
    psnr, restored_percent, token_ratio = {}, {}, {}
    for name, (images, token_count) in results.items():
        cases = list(zip(labels, images, exact_images, strict=True))
        errors = [(image - exact)[box.slices].ravel() for label, image, exact in cases for box in label.corrupted_boxes]
        psnr[name] = -10 * np.log10(np.mean(np.concatenate(errors) ** 2) + 1e-12)
        restored_percent[name] = (
            100 * np.concatenate([label.get_restored_glyphs(image) for label, image, _ in cases]).mean()
        )
        token_ratio[name] = exact_token_count / token_count
        print(f"{name}: {psnr[name]:.1f} dB, {restored_percent[name]:.1f}% restored, {token_ratio[name]:.1f}x tokens")
    assert psnr["fast"] >= 33
    assert restored_percent["exact"] >= 90
    assert restored_percent["fast"] >= restored_percent["exact"] - 2
    assert token_ratio["fast"] >= 5
