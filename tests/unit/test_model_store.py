import torch

from critic_core import model_store
from critic_core.model_store import ModelStore


def load_layer(models, width):
    return models.move_to_device(torch.nn.Linear(width, width, bias=False))


def test_get_caches_by_loader_and_arguments():
    models = ModelStore()
    assert models.get(load_layer, 2) is models.get(load_layer, 2)
    assert models.get(load_layer, 2) is not models.get(load_layer, 3)
    assert models.get(load_layer, 2) is not ModelStore().get(load_layer, 2)


def test_loaded_bytes_count_modules_until_release():
    models = ModelStore()
    models.get(load_layer, 10)
    models.get(lambda _: "not a module")
    assert models.get_loaded_bytes() == 400
    models.release()
    assert models.get_loaded_bytes() == 0


def test_directory_argument_overrides_environment(monkeypatch, tmp_path):
    monkeypatch.setenv(model_store.DIRECTORY_VARIABLE, str(tmp_path / "environment"))
    assert ModelStore().directory == tmp_path / "environment"
    assert ModelStore(tmp_path / "argument").directory == tmp_path / "argument"
