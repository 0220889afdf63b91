import pytest
from support.command import DEFECTIVE_IMAGE, REFERENCE_IMAGE

from critic_core import images


@pytest.fixture
def label_files(tmp_path, monkeypatch):
    """A working directory with reference.png and generated.png."""
    monkeypatch.chdir(tmp_path)
    images.write("reference.png", REFERENCE_IMAGE)
    images.write("generated.png", DEFECTIVE_IMAGE)
