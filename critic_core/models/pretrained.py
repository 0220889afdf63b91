"""Downloads checkpoints into the model directory, and loads them with transformers."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from ..errors import ModelError
from ..model_store import ModelStore
from ..utils.progress import check_cancelled
from ..utils.threads import run_cancellable

WEIGHTS_FILE = "model.safetensors"
CONFIG_FILE = "config.json"


def download_files(models: ModelStore, repository: str, filenames: Sequence[str]) -> Path:
    """Return the directory of a hub `repository` within `models.directory`, after downloading the missing files."""
    directory = models.directory / repository.partition("/")[2]
    if all((directory / filename).is_file() for filename in filenames):
        return directory

    def download_missing_files() -> None:
        from huggingface_hub import hf_hub_download

        try:
            for filename in filenames:
                if not (directory / filename).is_file():
                    hf_hub_download(repository, filename, local_dir=directory)
        except Exception as error:  # A broken transfer raises the errors of the HTTP or Xet client, not OSError.
            raise ModelError(
                f"Cannot download huggingface.co/{repository}: {_summarize_error(error)} "
                f"To install it by hand, put its {', '.join(filenames)} in {directory}."
            ) from error

    run_cancellable(download_missing_files)
    return directory


def load_pretrained(class_name: str, directory: Path, models: ModelStore, **options: Any) -> Any:
    """Load the checkpoint in `directory` into the transformers class `class_name`, on `models.device`.

    The dtype is `models.dtype` unless `options` names another. A checkpoint that lacks a weight is an error.
    """
    weights_path = directory / WEIGHTS_FILE
    # This reads only the header, so a truncated file is reported before the slow import of transformers.
    with translate_read_errors(weights_path), safe_open(weights_path, "pt"):
        pass
    model_class = import_transformers_class(class_name)
    check_cancelled()
    if "config" not in options:
        with translate_read_errors(directory / CONFIG_FILE):
            options["config"] = model_class.config_class.from_pretrained(directory)
    with translate_read_errors(weights_path), _hide_progress_bars():
        options = {"dtype": models.dtype, "local_files_only": True, "output_loading_info": True} | options
        model, loading_info = model_class.from_pretrained(directory, **options)
    if missing_keys := sorted(loading_info["missing_keys"]):
        raise ModelError(f"{weights_path} lacks the weight {missing_keys[0]}. Delete it to download it again.")
    return models.move_to_device(model.requires_grad_(False))


def import_transformers_class(name: str) -> Any:
    import transformers

    if not hasattr(transformers, name):
        raise ModelError(
            f"transformers {transformers.__version__} has no {name}. Run `pip install --upgrade transformers`."
        )
    return getattr(transformers, name)


@contextmanager
def translate_read_errors(path: Path) -> Generator[None]:
    """Raise a ModelError that names `path` if the enclosed code cannot parse it."""
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        raise ModelError(
            f"Cannot read {path}, which may be truncated or damaged: {_summarize_error(error)} "
            "Delete it to download it again."
        ) from error


@contextmanager
def _hide_progress_bars() -> Generator[None]:
    """transformers draws a bar for each checkpoint, although these load in a fraction of a second."""
    from transformers.utils.logging import set_tqdm_hook

    previous_hook = set_tqdm_hook(lambda create, args, kwargs: create(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        set_tqdm_hook(previous_hook)


def _summarize_error(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") + "."
