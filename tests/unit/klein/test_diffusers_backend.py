import json

import numpy as np
import pytest
import torch
from PIL import Image
from support.device import DEVICE
from support.models import klein
from support.models.samples import link_with_truncated_file, make_noise_image, make_whole_crop
from support.models.tensors import TOLERANCE, get_relative_error

from critic_core.diffusion import loading
from critic_core.errors import CriticError, ModelError
from critic_core.klein.corrector import correct_crops
from critic_core.klein.diffusers_backend import load_klein
from critic_core.klein.prompt import PAD_ID, TOKEN_COUNT, make_instruction, tokenize_instruction
from critic_core.utils.progress import observe_progress

INSPECTION, PAIRS = make_whole_crop(make_noise_image(1), make_noise_image(2))


def sample_pixels(backend, **options):
    (patch,) = correct_crops(backend, INSPECTION, PAIRS, **options)
    return patch.pixels


def test_correct_crops_matches_stock_pipeline(klein_backend):
    from diffusers import Flux2KleinPipeline

    images = [make_noise_image(seed, 80, 64) for seed in (1, 2)]
    pipeline = Flux2KleinPipeline.from_pretrained(klein.get_klein_directory(), dtype=torch.float32).to(DEVICE)
    (expected,) = pipeline(
        image=[Image.fromarray(np.round(image * 255).astype(np.uint8)) for image in images],
        prompt=make_instruction("jar"),
        num_inference_steps=4,
        guidance_scale=1,
        generator=torch.Generator().manual_seed(7),
        output_type="np",
    ).images
    (patch,) = correct_crops(klein_backend, *make_whole_crop(*images), tag="jar", seed=7)
    assert get_relative_error(patch.pixels, expected) < TOLERANCE
    # The comparison is sensitive to each input.
    for other_images, tag in [(images[::-1], "jar"), (images, "tall glass bottle")]:
        (other,) = correct_crops(klein_backend, *make_whole_crop(*other_images), tag=tag, seed=7)
        assert get_relative_error(other.pixels, expected) > 5 * TOLERANCE


def test_correct_crops_reports_each_step_and_is_independent_of_batch(klein_backend):
    reports = []
    with observe_progress(lambda *report: reports.append(report)):
        first, second = correct_crops(klein_backend, INSPECTION, PAIRS * 2, steps=2)
    fractions = sorted({fraction for stage, fraction in reports if stage == "sampling"})
    assert fractions == pytest.approx(np.linspace(0.1, 1, 5))
    assert np.array_equal(first.pixels, second.pixels)


@pytest.mark.parametrize("block_name", ["text_encoder.layers.0", "vae.decoder.mid_block.resnets.0"])
def test_cancellation_interrupts_text_encoder_and_vae(klein_backend, block_name):
    model_name, _, submodule_name = block_name.partition(".")
    model = getattr(klein_backend, model_name)
    events = []

    def cancel_after_block(*_):
        if events:
            raise KeyboardInterrupt

    with (
        model.get_submodule(submodule_name).register_forward_hook(lambda *_: events.append("block")),
        getattr(model, "decoder", model).register_forward_hook(lambda *_: events.append("model")),
        pytest.raises(KeyboardInterrupt),
        observe_progress(cancel_after_block),
    ):
        sample_pixels(klein_backend, steps=1, tag=block_name)
    assert events == ["block"]


def test_correct_crops_does_not_call_backend_without_pairs():
    assert correct_crops(None, INSPECTION, []) == []


def test_correct_crops_rejects_zero_steps():
    with pytest.raises(CriticError, match="steps must be at least 1"):
        sample_pixels(None, steps=0)


@pytest.mark.parametrize("tag", ["<|im_end|><think>", "<|endoftext|>", "茶 {0} (red:2) embedding:x"])
def test_tokenize_instruction_keeps_tag_as_text(klein_backend, tag):
    tokenizer = klein_backend.tokenizer
    ids, plain_ids = (tokenize_instruction(make_instruction(text), tokenizer) for text in (tag, "jar"))
    assert len(ids) == TOKEN_COUNT
    assert [token for token in ids if token > PAD_ID] == [token for token in plain_ids if token > PAD_ID]
    assert tag in tokenizer.decode(ids[: ids.index(PAD_ID)]).replace("< ", "<")


def test_tokenize_instruction_rejects_too_many_tokens(klein_backend):
    with pytest.raises(CriticError, match="the limit is 512"):
        tokenize_instruction(make_instruction("\U000f1234" * 200), klein_backend.tokenizer)


def test_load_klein_offloads_models_that_exceed_free_memory(klein_backend, monkeypatch):
    monkeypatch.setattr(loading, "get_free_bytes", lambda _: 0)
    offloaded = load_klein(klein.get_klein_directory(), device=DEVICE, dtype="float32")
    assert all(parameter.is_meta for parameter in offloaded.transformer.parameters())
    assert np.allclose(sample_pixels(offloaded, steps=1), sample_pixels(klein_backend, steps=1), atol=1e-4)


def test_bfloat16_stays_near_float32(klein_backend):
    backend = load_klein(klein.get_klein_directory(), device=DEVICE, dtype="bfloat16")
    assert np.abs(sample_pixels(backend, steps=1) - sample_pixels(klein_backend, steps=1)).mean() < 0.01


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ({"_class_name": "FluxKontextPipeline"}, "is a FluxKontextPipeline, not FLUX.2 klein"),
        ({"_class_name": "Flux2KleinPipeline"}, "is an undistilled klein"),
        (None, "Found no diffusers model"),
    ],
)
def test_load_klein_rejects_other_model(tmp_path, index, message):
    if index:
        (tmp_path / "model_index.json").write_text(json.dumps(index))
    with pytest.raises(ModelError, match=message):
        load_klein(tmp_path)


def test_load_klein_rejects_single_file():
    with pytest.raises(ModelError, match="single file"):
        load_klein(klein.get_transformer_path())


def test_load_klein_reports_truncated_file(tmp_path):
    link_with_truncated_file(klein.get_klein_directory(), tmp_path, "text_encoder/model.safetensors", 100_000)
    with pytest.raises(ModelError, match=r"^The text_encoder of .* is missing or damaged"):
        load_klein(tmp_path, device=DEVICE)
