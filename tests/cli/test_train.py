import os
import socket
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from support.device import DEVICE
from support.models import files, graphs
from support.models.tensors import get_relative_error
from support.triplets import make_triplet
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from critic_core.cli import main
from critic_core.kontext.checkpoint import ENCODER_FILE, LORA_FILE, read_lora
from critic_core.kontext.corrector import SamplingConfig
from critic_core.kontext.diffusers_backend.loading import load_kontext
from critic_core.kontext.prompt import PromptTemplate
from critic_core.training.config import TrainingConfig
from critic_core.training.loop import create_accelerator, train_model
from critic_core.training.lora_model import create_lora_model
from critic_core.training.objective import Objective
from critic_core.utils import devices

pytestmark = [pytest.mark.training, pytest.mark.usefixtures("training_state")]

SMALL_MODEL_FLAGS = ["--from-scratch", '{"heads": 2, "head_width": 16}', "--learning-rate", "1e-3"]
COMMON_FLAGS = ["--resolution", "32", "--batch", "4", "--validation-steps", "1"]


def get_fake_model_paths():
    return files.get_kontext_directory("narrow"), files.get_lora_path("narrow"), files.get_small_detail_encoder_path()


def create_fake_lora_model():
    return create_lora_model(*get_fake_model_paths(), seed=0, device=torch.device(DEVICE), dtype=torch.float32)


def run_train(dataset, output_directory, *flags):
    return main(["train", str(dataset), "-o", str(output_directory), *COMMON_FLAGS, *map(str, flags)])


def load_state(directory):
    return torch.load(directory / "state.pt", map_location="cpu")


def load_flat_weights(directory):
    return torch.cat([tensor.flatten() for tensor in load_state(directory)["weights"].values()])


def load_logs(directory):
    return EventAccumulator(str(directory / "logs")).Reload()


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """Five samples of two shapes, so that a batch crosses epochs and splits unevenly by shape."""
    root = tmp_path_factory.mktemp("dataset")
    for seed in range(5):
        make_triplet(seed, *[(32, 32), (48, 32)][seed % 2]).write_files(root / f"sample {seed}")
    return root


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    """The output directory after two large steps, a test sample, and the trained model's correction of it."""
    directory, model = tmp_path_factory.mktemp("trained"), create_fake_lora_model()
    config = TrainingConfig(steps=2, batch=1, learning_rate=1e-2, mixed_precision="no", gradient_checkpointing=False)
    train_model(create_accelerator(config, directory), model, [make_triplet(0)], directory, config)
    (directory / "state.pt").unlink()
    sample = replace(make_triplet(4), prompt=PromptTemplate.from_tag("product"))
    return directory, sample, sample.correct_degraded(model.backend, SamplingConfig(steps=2))


def test_objective_gradients_are_unchanged_by_checkpointing():
    objective = Objective(create_fake_lora_model().backend)
    names, parameters = zip(*objective.get_trainable_parameters().items(), strict=True)
    encoder_modules = {name.split(".")[1] for name in names if "lora_" not in name}
    assert encoder_modules == {"visual_projection", "visual_projection_2", "fuse_module"}

    def compute_gradients():
        flow_loss, alignment_loss = objective([make_triplet(1)], [7])
        options = {"materialize_grads": True, "retain_graph": True}
        return [torch.autograd.grad(loss.sum(), parameters, **options) for loss in (flow_loss, alignment_loss)]

    flow_gradients, alignment_gradients = expected = compute_gradients()
    assert all(gradient.any() for gradient in flow_gradients)
    assert any(gradient.any() for gradient in alignment_gradients)
    objective.transformer.enable_gradient_checkpointing()
    torch.testing.assert_close(compute_gradients(), expected, rtol=1e-5, atol=1e-9)


def test_train_resumed_run_equals_uninterrupted_run(dataset, tmp_path, monkeypatch):
    flags = [*SMALL_MODEL_FLAGS, "--steps", 6, "--save-every", 2, "--warmup-steps", 3, "--decay-steps", 3]
    uninterrupted, resumed = tmp_path / "uninterrupted", tmp_path / "resumed"
    assert run_train(dataset, uninterrupted, *flags) == 0

    def interrupt_fourth_step(self, step, get_learning_rate=TrainingConfig.get_learning_rate):
        if step == 3:
            raise KeyboardInterrupt
        return get_learning_rate(self, step)

    with monkeypatch.context() as patch:
        patch.setattr(TrainingConfig, "get_learning_rate", interrupt_fourth_step)
        assert run_train(dataset, resumed, *flags) == 130
    assert load_state(resumed)["step"] == 2
    assert run_train(dataset, resumed, *flags) == 0
    assert torch.equal(load_flat_weights(resumed), load_flat_weights(uninterrupted))

    logs = load_logs(uninterrupted)
    assert [event.step for event in logs.Scalars("loss/alignment")] == [1, 2, 3, 4, 5, 6]
    assert [event.step for event in logs.Images("validation/0")] == [2, 4, 6]
    assert Image.open(uninterrupted / "validation/000006-0.png").size == (128, 32)


def test_train_on_two_processes_equals_one_process(dataset, tmp_path):
    flags = [*SMALL_MODEL_FLAGS, "--steps", "3", "--mixed-precision", "no", "--micro-batch", "4"]
    single, distributed = tmp_path / "single", tmp_path / "distributed"
    assert run_train(dataset, single, *flags) == 0
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = str(listener.getsockname()[1])
    env = os.environ | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "OMP_NUM_THREADS": "1"}
    env |= {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "critic_core.cli", "train", dataset, "-o", distributed, *COMMON_FLAGS, *flags]
    processes = [subprocess.Popen(command, env=env | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01"]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()

    # Adam's update is almost invariant to the gradient's scale, so its first moment is compared too.
    def load_first_moments(directory):
        return torch.cat([state["exp_avg"].flatten() for state in load_state(directory)["optimizer"]["state"].values()])

    def load_gradient_norms(directory):
        return [event.value for event in load_logs(directory).Scalars("gradient_norm")]

    assert get_relative_error(load_first_moments(distributed), load_first_moments(single)) < 1e-4
    assert get_relative_error(load_flat_weights(distributed), load_flat_weights(single)) < 1e-5
    assert load_gradient_norms(distributed) == pytest.approx(load_gradient_norms(single), rel=1e-4)


def test_saved_weights_reproduce_trained_model_on_diffusers(trained_run):
    directory, sample, expected = trained_run
    base, *initial_paths = get_fake_model_paths()
    saved_paths = [directory / LORA_FILE, directory / ENCODER_FILE]
    backend = load_kontext(base, *saved_paths, device=DEVICE, dtype=torch.float32)
    assert get_relative_error(sample.correct_degraded(backend, SamplingConfig(steps=2)), expected) < 1e-4
    for initial, saved in zip(map(load_file, initial_paths), map(load_file, saved_paths), strict=True):
        unchanged_keys = {key for key in initial if torch.equal(initial[key].float(), saved[key])}
        assert unchanged_keys == {key for key in initial if key.startswith("vision_model.")}


@pytest.mark.comfy
def test_saved_weights_reproduce_trained_model_in_comfyui(trained_run, comfy, tmp_path):
    directory, sample, expected = trained_run
    graph = comfy.graph()
    # The shared server lists models by file name, so the names must be unique.
    links = {name: tmp_path / f"trained-{name}.safetensors" for name in ("lora", "detail_encoder")}
    for name, link in links.items():
        link.symlink_to(directory / f"{name}.safetensors")
    models = graphs.add_loaders(graph, **links)
    encoded = graphs.add_detail_encode(graph, models, graphs.add_whole_crops(graph, sample.degraded, sample.reference))
    ((patch,),) = graph.run(patches=graphs.add_critic_correct(graph, models, encoded)[0]).patches
    assert get_relative_error(patch.pixels, expected) < 1e-3


def test_train_new_lora_in_bf16_and_reject_other_vision_tower(dataset, tmp_path, capsys):
    base, _, encoder_path = get_fake_model_paths()
    flags = ["--base", base, "--rank", 4, "--steps", 1, "--batch", 1, "--mixed-precision", "bf16"]
    assert run_train(dataset / "sample 0", tmp_path, *flags, "--detail-encoder", encoder_path) == 0
    for down, up in read_lora(tmp_path / LORA_FILE).factors.values():
        assert (down.shape, up.dtype) == ((4, 256), torch.float32)
        # One step of Adam from zero.
        assert 0 < up.abs().max() <= 1.001e-4

    # The state has no frozen weights, so resuming with another vision tower would silently change the model.
    other_weights = {key: tensor + ("vision_model" in key) for key, tensor in load_file(encoder_path).items()}
    save_file(other_weights, tmp_path / "other-encoder")
    assert run_train(dataset / "sample 0", tmp_path, *flags, "--detail-encoder", tmp_path / "other-encoder") == 2
    assert "vision tower was" in capsys.readouterr().err
    (tmp_path / "state.pt").unlink()


@pytest.mark.parametrize(("has_bfloat16", "expected"), [(True, "bf16"), (False, "no")])
def test_accelerator_uses_bf16_only_with_native_support(tmp_path, monkeypatch, has_bfloat16, expected):
    monkeypatch.setattr(devices, "has_native_bfloat16", lambda _: has_bfloat16)
    assert create_accelerator(TrainingConfig(), tmp_path).mixed_precision == expected


def test_train_keeps_run_with_other_settings(dataset, tmp_path, capsys):
    assert run_train(dataset, tmp_path, *SMALL_MODEL_FLAGS, "--steps", 1) == 0
    expected = (tmp_path / "model.safetensors").read_bytes()
    assert run_train(dataset, tmp_path, *SMALL_MODEL_FLAGS, "--seed", 1) == 2
    assert "seed was 0, now 1" in capsys.readouterr().err
    assert (tmp_path / "model.safetensors").read_bytes() == expected


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("run", "is a file"),
        ("run/model.safetensors", "would overwrite"),
        ("run/validation/000001-0.png", "would overwrite"),
        ("run/state.pt", "not a training state"),
    ],
)
def test_train_keeps_unrelated_file(dataset, tmp_path, capsys, name, message):
    path = tmp_path / name
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save([1], path)
    expected = path.read_bytes()
    assert run_train(dataset, tmp_path / "run", *SMALL_MODEL_FLAGS, "--steps", 1) == 2
    assert message in capsys.readouterr().err
    assert path.read_bytes() == expected


def test_train_keeps_initial_weights_in_output_directory(dataset, tmp_path, capsys):
    for name in ("state.pt", LORA_FILE):
        (tmp_path / name).touch()
    (tmp_path / "link").symlink_to(tmp_path / LORA_FILE)
    assert run_train(dataset, tmp_path, "--lora", tmp_path / "link") == 2
    assert "would overwrite its input" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--steps", 0], "steps=0"),
        (["--learning-rate", "nan"], "learning_rate=nan"),
        (["--from-scratch", '{"head_width": 24}'], "head_width=24"),
        (["--from-scratch", '{"depth": 1}'], "depth=1"),
        (["--from-scratch", "heads"], "a JSON object"),
        (["--from-scratch", "{}", "--rank", 4], "cannot be combined"),
    ],
)
def test_train_rejects_invalid_settings(dataset, tmp_path, capsys, flags, message):
    assert run_train(dataset, tmp_path, *flags) == 2
    assert message in capsys.readouterr().err
