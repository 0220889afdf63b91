import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image, ImageDraw
from safetensors.torch import load_file, save_file
from support.models.ocr import DETECTOR_NAME, RECOGNIZER_NAME, get_onnx_path
from transformers import Dinov2Model

from critic_core import defaults
from critic_core.errors import ModelError
from critic_core.imaging.conversion import from_pil, to_tensor
from critic_core.model_store import ModelStore, get_default_store
from critic_core.models.loaders import load_dinov2, load_text_detector, load_text_recognizer


@pytest.fixture(scope="module")
def models():
    return ModelStore(get_default_store().directory, "cpu", torch.float32)


def draw_batch(height):
    image = Image.new("RGB", (256, height), "ivory")
    ImageDraw.Draw(image).text((128, height / 2), "Parity 250 g", "navy", anchor="mm", font_size=36)
    return to_tensor(from_pil(image)).contiguous() * 2 - 1


def run_onnxruntime(task, batch):
    return onnxruntime.InferenceSession(get_onnx_path(task)).run(None, {"x": batch.numpy()})[0]


def test_text_detector_matches_onnxruntime(models):
    batch = draw_batch(96)
    expected = run_onnxruntime("det", batch)[:, 0]
    assert expected.max() > 0.9
    np.testing.assert_allclose(models.get(load_text_detector)(batch), expected, atol=1e-3)


def test_text_recognizer_matches_onnxruntime(models):
    batch = draw_batch(48)
    recognizer = models.get(load_text_recognizer)
    with torch.inference_mode():
        probabilities = recognizer.classifier(recognizer(batch)).softmax(-1)
    np.testing.assert_allclose(probabilities, run_onnxruntime("rec", batch), atol=1e-3)


def test_dinov2_matches_published_configuration(models):
    batch = torch.randn(1, 3, 70, 126, generator=torch.Generator().manual_seed(0))
    model = models.get(load_dinov2)
    with torch.inference_mode():
        expected = Dinov2Model.from_pretrained(defaults.DINO)(batch, output_hidden_states=True)
        torch.testing.assert_close(model.norm(model(batch)[-1]), expected.last_hidden_state[:, 1:])
        torch.testing.assert_close(model(batch, block_count=9)[-1], expected.hidden_states[9][:, 1:])
        torch.testing.assert_close(model.embed_images(batch), expected.pooler_output)


def test_loading_prints_nothing(models, capfd):
    load_text_detector(models)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("error", [OSError("no network"), RuntimeError("transfer failed")])
def test_failed_download_names_repository_and_directory(tmp_path, monkeypatch, error):
    def fail_download(*_, **__):
        raise error

    monkeypatch.setattr("huggingface_hub.hf_hub_download", fail_download)
    with pytest.raises(ModelError, match=f"PaddlePaddle/{RECOGNIZER_NAME}: {error}") as raised:
        load_text_recognizer(ModelStore(tmp_path))
    assert f"config.json, preprocessor_config.json, model.safetensors in {tmp_path}" in str(raised.value)


def test_download_fetches_only_missing_files(models, tmp_path, monkeypatch):
    def copy_file(repository, filename, local_dir):
        requested.append(f"{repository}/{filename}")
        shutil.copy(models.directory / DETECTOR_NAME / filename, local_dir)

    requested = []
    shutil.copytree(models.directory / DETECTOR_NAME, tmp_path / DETECTOR_NAME, ignore=lambda *_: ["config.json"])
    monkeypatch.setattr("huggingface_hub.hf_hub_download", copy_file)
    load_text_detector(ModelStore(tmp_path))
    assert requested == [f"PaddlePaddle/{DETECTOR_NAME}/config.json"]


@pytest.mark.parametrize("kept_fraction", [0, 0.5])
@pytest.mark.parametrize(
    ("load", "filename"),
    [
        (load_dinov2, "dinov2-small/model.safetensors"),
        (load_text_detector, f"{DETECTOR_NAME}/model.safetensors"),
        (load_text_detector, f"{DETECTOR_NAME}/config.json"),
        (load_text_recognizer, f"{RECOGNIZER_NAME}/preprocessor_config.json"),
    ],
)
def test_truncated_file_is_named_in_one_line(models, tmp_path, load, filename, kept_fraction):
    models.get(load)
    path = tmp_path / filename
    shutil.copytree(models.directory / path.parent.name, path.parent)
    with path.open("r+b") as file:
        file.truncate(int(path.stat().st_size * kept_fraction))
    with pytest.raises(ModelError, match=r"\A[^\n]*truncated or damaged[^\n]*\Z") as raised:
        load(ModelStore(tmp_path))
    assert str(path) in str(raised.value)


def test_missing_weight_is_an_error(models, tmp_path):
    path = shutil.copytree(models.directory / DETECTOR_NAME, tmp_path / DETECTOR_NAME) / "model.safetensors"
    save_file({key: value for key, value in load_file(path).items() if key != "head.conv_final.bias"}, path)
    with pytest.raises(ModelError, match=r"lacks the weight head\.conv_final\.bias"):
        load_text_detector(ModelStore(tmp_path))
