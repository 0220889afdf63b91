import os

import pytest
import torch
from support.comfyui import server
from support.comfyui.install import CACHE
from support.device import FLOAT32_FLAGS
from support.models.ocr import install_ocr_models

from critic_core import model_store

pytest_plugins = ["support.comfyui.fixtures", "support.models.fixtures"]


def pytest_configure():
    """Keep the tests' copy of the OCR models out of the user's model directory. Subprocesses inherit the variable."""
    install_ocr_models(os.environ.setdefault(model_store.DIRECTORY_VARIABLE, str(CACHE / "models")))
    # By default, cuDNN rounds the inputs of float32 convolutions to TF32, which exceeds the tolerances.
    os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")


@pytest.fixture(scope="session")
def comfy(tmp_path_factory):
    """The session's one ComfyUI server. Tests that use it carry the `comfy` marker."""
    with server.run_server(tmp_path_factory.mktemp("comfy"), *FLOAT32_FLAGS) as running:
        yield running


@pytest.fixture
def training_state(monkeypatch):
    """Makes CUDA's backward pass deterministic, and resets accelerate, which keeps its first precision."""
    from accelerate.state import AcceleratorState

    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)
    AcceleratorState._reset_state(reset_partial_state=True)
