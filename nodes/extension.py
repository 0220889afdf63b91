"""Registers the nodes with ComfyUI."""

from pathlib import Path

from aiohttp import web
from comfy_api.latest import ComfyExtension, io
from server import PromptServer

from .backend.model_management import register_model_directory
from .backend.progress import add_progress_reporting
from .common.sample_images import copy_sample_images
from .critic_agent import CriticAgent
from .critic_attention import CriticAttention
from .critic_correct import CriticCorrect
from .critic_review import CriticReview
from .critic_score import CriticScore
from .critic_select_best import CriticSelectBest
from .critic_verify import CriticVerify
from .critic_vlm import CriticVLM
from .detail_encode import DetailEncode
from .detail_transfer import DetailTransfer
from .inconsistency_detect import InconsistencyDetect
from .load_critic_lora import LoadCriticLoRA
from .patch_composite import PatchComposite
from .reference_find import ReferenceFind

NODES: list[type[io.ComfyNode]] = [
    LoadCriticLoRA,
    DetailEncode,
    CriticCorrect,
    InconsistencyDetect,
    ReferenceFind,
    DetailTransfer,
    PatchComposite,
    CriticVerify,
    CriticAgent,
    CriticVLM,
    CriticAttention,
    CriticScore,
    CriticReview,
    CriticSelectBest,
]
# The viewer is outside WEB_DIRECTORY, because the command's review page uses it too.
VIEWER_PATH = Path(__file__).parents[1] / "critic_core/reporting/web/viewer.js"


class CriticExtension(ComfyExtension):
    async def on_load(self) -> None:
        register_model_directory()
        copy_sample_images()
        PromptServer.instance.routes.get("/imagecritic/viewer.js")(_serve_viewer)  # ty: ignore[missing-attribute]

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [add_progress_reporting(node) for node in NODES]


async def _serve_viewer(_request: web.Request) -> web.FileResponse:
    return web.FileResponse(VIEWER_PATH, headers={"Content-Type": "text/javascript"})
