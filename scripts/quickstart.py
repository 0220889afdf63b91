"""Create .venv, then fix the sample pair or run the tests. This needs only Python and a network.

python3 scripts/quickstart.py demo           writes fixed.png, on the CPU
python3 scripts/quickstart.py test [ARGS]    passes ARGS to pytest
python3 scripts/quickstart.py setup          installs what the tests need, and runs nothing
"""

from __future__ import annotations

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[1]
VENV = REPOSITORY / ".venv"
BIN_DIRECTORY = VENV / ("Scripts" if os.name == "nt" else "bin")
PYTHON = BIN_DIRECTORY / "python"
TEST_MODEL_DIRECTORY = Path(".cache", "models")

_DOWNLOAD_OCR_MODELS = """
from critic_core.errors import ModelError
from critic_core.model_store import ModelStore
from critic_core.models.loaders import download_ocr_models
try:
    download_ocr_models(ModelStore())
except ModelError as error:
    raise SystemExit(error)
"""


def run_command(*command: str | Path) -> None:
    if exit_code := subprocess.run(command, cwd=REPOSITORY).returncode:
        sys.exit(exit_code)


def install_package(extras: str = "") -> None:
    if not (VENV / "pyvenv.cfg").exists():
        # ComfyUI, which the tests run, needs kornia-rs, and that has no build for a newer Python.
        version = (REPOSITORY / ".python-version").read_text().strip()
        run_command(shutil.which(f"python{version}") or sys.executable, "-m", "venv", VENV)
    stamp_path = VENV / f"installed{extras}.toml"
    project = (REPOSITORY / "pyproject.toml").read_bytes()
    if not stamp_path.exists() or stamp_path.read_bytes() != project:
        print(f"Installing into {VENV}. With PyTorch, the first time takes some minutes.", flush=True)
        # Most modules of PyTorch and transformers are never imported, so they are not compiled in advance.
        run_command(PYTHON, "-m", "pip", "install", "--quiet", "--no-compile", "--editable", f".{extras}")
        stamp_path.write_bytes(project)


def install_chromium() -> None:
    if shutil.which("chromium"):
        return
    if sys.platform == "linux" and os.geteuid() == 0 and platform.freedesktop_os_release()["ID"] == "debian":
        run_command("apt-get", "update", "-qq")
        run_command("apt-get", "install", "-qq", "--no-install-recommends", "chromium")
    else:
        run_command(BIN_DIRECTORY / "playwright", "install", "chromium")


def install_test_dependencies() -> None:
    install_package("[dev]")
    run_command(PYTHON, "tests/support/comfyui/install.py")
    install_chromium()


def run_demo() -> None:
    install_package()
    flags = ["-o", "fixed.png", "--device", "cpu"]
    if subprocess.run([PYTHON, "-c", _DOWNLOAD_OCR_MODELS], cwd=REPOSITORY).returncode:
        print(
            "The demo uses the tests' copy of the OCR models instead, converted from the rapidocr package.\n"
            f"To use that copy for other images, pass --models {TEST_MODEL_DIRECTORY} to critic.",
            flush=True,
        )
        install_package("[dev]")
        run_command(PYTHON, "tests/support/models/ocr.py", TEST_MODEL_DIRECTORY)
        flags += ["--models", str(TEST_MODEL_DIRECTORY)]
    run_command(BIN_DIRECTORY / "critic", "fix", "samples/reference.jpg", "samples/generated.png", *flags)


def main(arguments: list[str]) -> None:
    # Packages are installed without bytecode. If it were not cached either, every process would compile PyTorch again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    match arguments:
        case ["demo"]:
            run_demo()
        case ["test", *pytest_arguments]:
            install_test_dependencies()
            # `python -m pytest` would put this repository's nodes/ on sys.path, where it shadows ComfyUI's module.
            run_command(BIN_DIRECTORY / "pytest", "tests", *pytest_arguments)
        case ["setup"]:
            install_test_dependencies()
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main(sys.argv[1:])
