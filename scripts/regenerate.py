"""Write the example workflows and the help pages, after a change to a node's schema or to scripts/generate.

PYTHONPATH=tests python scripts/regenerate.py [--images]
"""

import argparse
import os
import tempfile
from pathlib import Path

from generate import designs, help_pages, illustrations, workflows
from support.comfyui import browser
from support.comfyui.install import CACHE
from support.comfyui.server import run_server
from support.models.ocr import install_ocr_models

from critic_core.model_store import DIRECTORY_VARIABLE

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", action="store_true", help="also write the thumbnails and the images of the docs")
    arguments = parser.parse_args()
    install_ocr_models(os.environ.setdefault(DIRECTORY_VARIABLE, str(CACHE / "models")))
    with (
        tempfile.TemporaryDirectory() as base,
        run_server(Path(base)) as server,
        browser.launch_chromium() as chromium,
        browser.open_frontend(chromium, server) as page,
    ):
        files = help_pages.build_help_files(server.get("/object_info"))
        for design in designs.DESIGNS:
            files |= workflows.build_workflow_files(page, design)
        for path, text in files.items():
            path.write_text(text, encoding="utf-8")
        if arguments.images:
            illustrations.capture_review(page)
    if arguments.images:
        illustrations.write_illustrations()
