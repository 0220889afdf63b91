import pytest
import torch

from support.device import DEVICE
from support.models import files, klein


def load_kontext_backend(base=None, dtype=torch.float32, **options):
    """Load the diffusers backend with the narrow stand-in model."""
    from critic_core.kontext.diffusers_backend.loading import load_kontext

    base = base or files.get_kontext_directory("narrow")
    lora = files.get_lora_path("narrow")
    return load_kontext(base, lora, files.get_small_detail_encoder_path(), device=DEVICE, dtype=dtype, **options)


@pytest.fixture(scope="session")
def kontext_backend():
    return load_kontext_backend()


@pytest.fixture(scope="session")
def klein_backend():
    from critic_core.klein.diffusers_backend import load_klein

    return load_klein(klein.get_klein_directory(), device=DEVICE, dtype=torch.float32)
