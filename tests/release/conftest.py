import shutil
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def release_data():
    """The directory of the files that release 0.1.0 wrote."""
    return Path(__file__).with_name("data")


@pytest.fixture
def working_copy(release_data, tmp_path, monkeypatch):
    """A writable copy of `release_data`, which is also the working directory."""
    directory = shutil.copytree(release_data, tmp_path / "data")
    monkeypatch.chdir(directory)
    return directory
