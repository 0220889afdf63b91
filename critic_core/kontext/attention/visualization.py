"""Draw the attention maps of a crop, as in figure 4 of the paper."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from ...diffusion.sampling import from_model_output
from ...errors import CriticError
from ...imaging.conversion import from_pil, to_gray, to_pil
from ...imaging.geometry import Size
from ...imaging.resampling import resize_image
from ...imaging.types import ImageArray
from ..backend import Sampler, StepStrategy
from ..corrector import EncodedCrop, SamplingConfig
from ..tokens import get_token_grid_size
from .recorder import AttentionMaps, normalize_maps

PANEL_SIZE = 384
_CAPTION_HEIGHT = 28
_TITLES = (
    "Input",
    "Double blocks: reference",
    "Double blocks: input",
    "Single blocks: reference",
    "Single blocks: input",
)
# RGB control points from 0 to 1: dark blue, purple, red, orange, pale yellow.
_COLORMAP = np.array([[0, 0, 0.2], [0.35, 0.05, 0.5], [0.8, 0.2, 0.3], [1, 0.6, 0.1], [1, 1, 0.7]], np.float32)


def record_attention(
    sampler: Sampler, crop: EncodedCrop, config: SamplingConfig, step: int, double_blocks: int
) -> Tensor:
    """Return (4, rows, columns) maps in [0, 1], in the order of `_TITLES`. Each is a mean over its blocks."""
    if not 1 <= step <= config.steps:
        raise CriticError(f"step must be from 1 to the number of steps, {config.steps}, got {step}.")
    maps = AttentionMaps(crop.condition)
    request = config.make_request(crop)
    # Each step overwrites the maps of the previous step.
    sampler.sample_latents([replace(request, sigmas=request.sigmas[: step + 1], strategy=StepStrategy(maps))])
    if not maps.by_layer:
        raise CriticError("Another node bypasses the model's attention. Remove any cache node from the MODEL.")
    layers = normalize_maps(maps.stack_layers()[:, 0].cpu())
    return normalize_maps(torch.cat([layers[:double_blocks].mean(0), layers[double_blocks:].mean(0)]))


def draw_attention_sheet(sampler: Sampler, crop: EncodedCrop, maps: Tensor) -> ImageArray:
    """Draw the decoded crop and a heatmap overlay for each map. The sheet's size is independent of the crop's."""
    size = get_token_grid_size(crop.condition.generated).fit_within(Size(PANEL_SIZE, PANEL_SIZE))
    image = resize_image(from_model_output(sampler.decode_image(crop.condition.generated)), size)
    panels = [image, *(_overlay_heatmap(image, resize_image(heatmap.numpy(), size)) for heatmap in maps)]
    sheet = Image.new("RGB", (PANEL_SIZE * len(panels), PANEL_SIZE + _CAPTION_HEIGHT), "#202124")
    font = ImageFont.load_default(18)
    for index, (title, panel) in enumerate(zip(_TITLES, panels, strict=True)):
        center_x = index * PANEL_SIZE + PANEL_SIZE // 2
        sheet.paste(to_pil(panel), (center_x - size.width // 2, _CAPTION_HEIGHT + (PANEL_SIZE - size.height) // 2))
        ImageDraw.Draw(sheet).text((center_x, 4), title, "white", font, anchor="ma")
    return from_pil(sheet)


def _overlay_heatmap(image: ImageArray, heatmap: ImageArray) -> ImageArray:
    positions = np.linspace(0, 1, len(_COLORMAP))
    colors = np.stack([np.interp(heatmap, positions, channel) for channel in _COLORMAP.T], -1)
    return (0.75 * colors + 0.25 * to_gray(image)[..., None]).astype(np.float32)
