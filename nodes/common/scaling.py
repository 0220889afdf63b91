"""The `scale` and `upscaled` inputs of ReferenceFind and CriticAgent."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from comfy_api.latest import io

from ...critic_core import defaults
from ...critic_core.agent.scaling import scale_inspection
from ...critic_core.errors import CriticError
from ...critic_core.regions import Inspection
from ...critic_core.utils.progress import track_progress
from .conversion import to_images


def create_scale_inputs() -> list[io.Input]:
    return [
        io.Float.Input(
            "scale",
            default=1,
            min=1,
            max=defaults.MAX_SCALE,
            step=0.5,
            optional=True,
            tooltip="Enlarges the image, and renders the print from the reference at the new size.",
        ),
        io.Image.Input(
            "upscaled", optional=True, tooltip="In place of scale: the generated image after your own upscaler."
        ),
    ]


def scale_batch(inspections: Sequence[Inspection], scale: float, upscaled: torch.Tensor | None) -> list[Inspection]:
    frames = [None] * len(inspections) if upscaled is None else to_images(upscaled)
    if len(frames) != len(inspections):
        raise CriticError(f"Batch size mismatch: upscaled={len(frames)}, image={len(inspections)}. They must be equal.")
    # The core does not enlarge an image with the status no_match, but all frames of a batch need one size.
    return [
        replace(scale_inspection(replace(inspection, status="defects"), scale, frame), status=inspection.status)
        for inspection, frame in zip(track_progress(inspections), frames, strict=True)
    ]
