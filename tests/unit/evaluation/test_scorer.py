"""CLIP, DINO and the OCR run on their real weights. DreamSim runs the library's code on random weights."""

import json
import os
import shutil
import sys
import types

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.overrides import TorchFunctionMode
from torchvision.transforms.functional import to_tensor

from critic_core.datasets.synthetic.pairs import make_pair
from critic_core.errors import CriticError
from critic_core.evaluation import Scorer
from critic_core.evaluation.embedders import Embedder, load_embedder
from critic_core.evaluation.text_metrics import compute_ocr_agreement, read_legible_lines
from critic_core.imaging.geometry import Size
from critic_core.model_store import ModelStore, get_default_store


@pytest.fixture(scope="module")
def pair():
    return make_pair(3, 1, Size(224, 224), height=0.8)


@pytest.fixture(scope="module")
def dreamsim_model_directory(tmp_path_factory):
    from support.dreamsim_weights import write_dreamsim_weights

    directory = tmp_path_factory.mktemp("models")
    write_dreamsim_weights(directory / "dreamsim")
    return directory


def test_dreamsim_equals_library_distance_and_restores_process_state(dreamsim_model_directory, monkeypatch, capsys):
    # ComfyUI has a top-level package of this name.
    monkeypatch.setitem(sys.modules, "utils", host_module := types.ModuleType("utils"))
    hub_directory = torch.hub.get_dir()
    models = ModelStore(dreamsim_model_directory, "cpu")
    scorer = Scorer(models, ["dreamsim"])
    assert scorer.unavailable == {}
    assert sys.modules["utils"] is host_module
    assert torch.hub.get_dir() == hub_directory
    assert capsys.readouterr().out == ""

    model = models.get(load_embedder, "dreamsim", "ensemble").model
    assert all(tensor.any() for name, tensor in model.named_parameters() if "lora_B" in name)
    reference = np.random.default_rng(0).integers(0, 256, (224, 224, 3)).astype(np.float32) / 255
    generated = np.zeros_like(reference)
    expected = 100 * model(to_tensor(reference)[None], to_tensor(generated)[None]).item()
    assert expected > 1
    scores = scorer.score_images(reference, {"before": generated})
    assert scores == {"dreamsim": {"before": pytest.approx(expected, rel=1e-3)}}


def test_dreamsim_is_unavailable_with_truncated_weights(dreamsim_model_directory, tmp_path):
    shutil.copytree(dreamsim_model_directory, tmp_path, copy_function=os.symlink, dirs_exist_ok=True)
    path = tmp_path / "dreamsim/facebookresearch_dino_main/weights.pth"
    path.unlink()
    path.write_bytes(b"PK\x03\x04")
    reason = Scorer(ModelStore(tmp_path, "cpu"), ["dreamsim"]).unavailable["dreamsim"]
    assert "could not be loaded" in reason
    assert "zip archive" in reason


def test_embedder_casts_to_float64_only_on_cpu(pair):
    class FakeMpsMode(TorchFunctionMode):
        """Treats the meta device like MPS: it rejects float64, and can be copied to the CPU."""

        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.Tensor.cpu:
                return torch.ones(args[0].shape, dtype=args[0].dtype)
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.is_meta and result.dtype == torch.float64:
                raise TypeError("MPS does not support float64.")
            return result

    embedder = Embedder("fake", torch.nn.Identity(), lambda _: torch.empty(1, 4, device="meta"))
    with FakeMpsMode():
        assert embedder.embed_image(pair.reference).tolist() == [0.5] * 4


def test_scorer_reports_incomplete_weights_as_unavailable(tmp_path, pair):
    import transformers

    sizes = {"width": 64, "layers": 1}
    config = {"embed_dim": 8, "vision_cfg": sizes | {"image_size": 32}, "text_cfg": sizes | {"heads": 1}}
    (tmp_path / "clip").mkdir()
    (tmp_path / "clip/open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    dino_config = transformers.Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=1)
    transformers.Dinov2Model(dino_config).save_pretrained(tmp_path / "dino")
    transformers.BitImageProcessor().save_pretrained(tmp_path / "dino")
    weights = load_file(weights_path := tmp_path / "dino/model.safetensors")
    save_file({key: value.clone() for key, value in weights.items() if "cls_token" not in key}, weights_path)

    checkpoints = {"clip": f"local-dir:{tmp_path}/clip", "dino": f"{tmp_path}/dino"}
    scorer = Scorer(ModelStore(tmp_path), ["clip", "dino"], checkpoints)
    assert "could not be loaded" in scorer.unavailable["clip"]
    assert "cls_token" in scorer.unavailable["dino"]
    assert scorer.score_images(pair.reference, {"before": pair.truth}) == {}


def test_scorer_rejects_unknown_metric():
    with pytest.raises(CriticError, match="Unknown metrics: psnr"):
        Scorer(get_default_store(), ["psnr"])


def test_ocr_agreement_excludes_whole_line_with_one_wrong_character(pair):
    models = get_default_store()
    lines = read_legible_lines(models, pair.reference)
    assert compute_ocr_agreement(models, lines, pair.reference) == 100
    expected = 100 - 100 * len(lines[0]) / len("".join(lines))
    misspelled_lines = [f"q{lines[0][1:]}", *lines[1:]]
    assert compute_ocr_agreement(models, misspelled_lines, pair.reference) == pytest.approx(expected)
    assert compute_ocr_agreement(models, [], pair.reference) is None
