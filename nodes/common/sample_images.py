"""Copies the sample images to ComfyUI's input directory, so that the example workflows run without an upload."""

import logging
import shutil
from pathlib import Path

import folder_paths

# Not "examples": ComfyUI would serve a directory of that name in place of workflows/.
_SAMPLE_DIRECTORY = Path(__file__).parents[2] / "samples"
_FILE_NAMES = ("generated.png", "reference.jpg", "reference_side.jpg")


def copy_sample_images() -> None:
    for name in _FILE_NAMES:
        destination = Path(folder_paths.get_input_directory(), f"imagecritic_{name}")
        try:
            if not destination.exists():
                shutil.copyfile(_SAMPLE_DIRECTORY / name, destination)
        except OSError as error:
            # A read-only input directory must not prevent the nodes from loading.
            logging.warning("ImageCritic could not copy the sample image %s: %s", name, error)
