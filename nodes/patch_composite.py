import itertools
import logging
from collections.abc import Sequence

import torch
from comfy_api.latest import io

from ..critic_core.agent.decisions import protect_rejected
from ..critic_core.compositing.blending import blend_patches, describe_skipped_findings
from ..critic_core.compositing.patch_alignment import align_patch
from ..critic_core.errors import CriticError
from ..critic_core.regions import AlignedPatch, AnyPatch, Inspection, Patch
from ..critic_core.utils.progress import track_progress
from .common import input_definitions
from .common.conversion import get_broadcast_item, to_batch, to_images
from .common.provenance import CompositeRecord, FramePatches, store_record
from .common.socket_types import CATEGORY, CROPS, PATCHES, Crops, Patches


class PatchComposite(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="PatchComposite",
            display_name="Patch Composite",
            category=CATEGORY,
            description="Aligns each patch, removes its color shift and feathers it in. Nothing else changes.",
            is_input_list=True,
            inputs=[
                CROPS.Input("crops", tooltip="From ReferenceFind. It carries the original image."),
                PATCHES.Input("patches", optional=True, tooltip="From CriticCorrect or DetailTransfer."),
                io.Image.Input(
                    "edited_crops",
                    optional=True,
                    lazy=True,
                    tooltip="In place of patches: ReferenceFind's image_crops after any editor, in order, at any size.",
                ),
                input_definitions.create_feather_input(),
            ],
            outputs=[
                io.Image.Output(display_name="image", is_output_list=True, tooltip="With the patches blended in."),
                io.Mask.Output(display_name="mask", is_output_list=True, tooltip="No pixel outside it has changed."),
                io.String.Output(display_name="notes", tooltip="One line for each unchanged region, with the reason."),
            ],
        )

    @classmethod
    def check_lazy_status(
        cls, crops: Sequence[Crops], edited_crops: Sequence[torch.Tensor | None] = (), **_inputs: object
    ) -> list[str]:
        is_unevaluated = any(item is None for item in edited_crops)
        return ["edited_crops"] if is_unevaluated and any(map(_count_pairs, crops)) else []

    @classmethod
    def execute(
        cls,
        crops: Sequence[Crops],
        feather: Sequence[int],
        patches: Sequence[Patches] = (),
        edited_crops: Sequence[torch.Tensor] = (),
    ) -> io.NodeOutput:
        if bool(patches) == bool(edited_crops):
            raise CriticError("Connect exactly one of patches and edited_crops to PatchComposite.")
        patches = patches or _convert_edited_crops(crops, edited_crops)
        if list(map(len, patches)) != list(map(len, crops)):
            raise CriticError("patches was made for other images. Connect the crops that the corrector received.")
        images, masks, notes = [], [], []
        for index, batch in enumerate(track_progress(crops)):
            inspections = [each.inspection for each in batch]
            aligned_patches = [
                _align_patches(inspection, frame_patches, get_broadcast_item(feather, index))
                for inspection, frame_patches in zip(inspections, patches[index], strict=True)
            ]
            results = []
            for inspection, frame_patches in zip(inspections, aligned_patches, strict=True):
                results.append(blend_patches(inspection.generated, frame_patches))
                notes += describe_skipped_findings(inspection, frame_patches)
            images.append(to_batch([image for image, _ in results]))
            masks.append(to_batch([mask for _, mask in results]))
            store_record(images[-1], CompositeRecord(batch, aligned_patches, patches[index].engine))
        for note in notes:
            logging.warning("PatchComposite: %s", note)
        return io.NodeOutput(images, masks, "\n".join(notes), ui={"text": notes})


def _align_patches(inspection: Inspection, patches: Sequence[AnyPatch], feather: int) -> FramePatches:
    if any(finding not in inspection.findings for patch in patches for finding in patch.findings):
        raise CriticError("patches was made for other crops. Connect the crops that the corrector received.")
    aligned = [align_patch(inspection.generated, patch, feather) for patch in patches]
    return [
        protect_rejected(each, inspection.decisions) if isinstance(each, AlignedPatch) else each for each in aligned
    ]


def _count_pairs(batch: Crops) -> int:
    return sum(len(each.pairs) for each in batch)


def _convert_edited_crops(crops: Sequence[Crops], edited_crops: Sequence[torch.Tensor]) -> list[Patches]:
    """Return one patch for each crop pair, from the frames of `edited_crops` in order."""
    if not any(map(_count_pairs, crops)):
        return [Patches(((),) * len(batch)) for batch in crops]
    frames = [frame for item in edited_crops for frame in to_images(item)]
    # ReferenceFind returns a placeholder for a batch without crops.
    crop_counts = [max(_count_pairs(batch), 1) for batch in crops]
    if len(frames) != sum(crop_counts):
        raise CriticError(
            f"Batch size mismatch: edited_crops={len(frames)}, crops={sum(crop_counts)}. Give one for each, in order."
        )
    patches = []
    for batch, start in zip(crops, itertools.accumulate([0, *crop_counts[:-1]]), strict=True):
        remaining_frames = iter(frames[start:])
        patches.append(
            Patches(
                tuple(Patch(pair.findings, pair.box, next(remaining_frames)) for pair in each.pairs) for each in batch
            )
        )
    return patches
