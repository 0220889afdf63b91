from comfy_api.latest import io

from ..critic_core.agent.correctors import transfer_all
from .backend.progress import map_with_progress
from .common.socket_types import CATEGORY, CROPS, PATCHES, Crops, TransferPatches


class DetailTransfer(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="DetailTransfer",
            display_name="Detail Transfer",
            category=CATEGORY,
            description="Warps the reference's detail onto the image and relights it. Needs no diffusion weights.",
            inputs=[CROPS.Input("crops", tooltip="From ReferenceFind.")],
            outputs=[PATCHES.Output(display_name="patches", tooltip="One for each finding, for PatchComposite.")],
        )

    @classmethod
    def execute(cls, crops: Crops) -> io.NodeOutput:
        patches = map_with_progress(lambda each: tuple(transfer_all(each.inspection)), crops)
        return io.NodeOutput(TransferPatches(patches))
