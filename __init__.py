"""ImageCritic for ComfyUI: finds and fixes garbled text, logos and small details, given a reference photo."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from comfy_api.latest import ComfyExtension

WEB_DIRECTORY = "web"


async def comfy_entrypoint() -> ComfyExtension:
    # Imported here so that tools can load this file without ComfyUI.
    from .nodes.extension import CriticExtension

    return CriticExtension()
