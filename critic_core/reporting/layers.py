"""The division of a result's changed pixels into one layer for each repair."""

from __future__ import annotations

import numpy as np

from ..formats.psd import MaskedLayer
from ..imaging.geometry import Box
from ..imaging.morphology import compute_distance_transform, get_bounding_box
from ..regions import rasterize_findings
from .report import Outcome

_MAX_LABEL_LENGTH = 60


def split_repairs(outcome: Outcome) -> list[MaskedLayer]:
    """Return a layer for each changed region. Where patches overlap, a pixel belongs to the nearest region."""
    boxes = {}
    for number, region in enumerate(outcome.regions, 1):
        if patch_boxes := [patch.box for patch in outcome.patches if region.finding in patch.findings]:
            boxes[number] = Box.union(patch_boxes).intersect(Box.from_image(outcome.mask))
    if not boxes:
        return []
    bounds = Box.union(boxes.values())
    owners = np.zeros((bounds.height, bounds.width), np.uint16)
    min_distances = np.full(owners.shape, np.inf, np.float32)
    for number, box in boxes.items():
        slices = box.relative_to(bounds).slices
        distances = compute_distance_transform(rasterize_findings([outcome.regions[number - 1].finding], box))
        is_nearest = (distances < min_distances[slices]) & (outcome.mask[box.slices] > 0)
        owners[slices][is_nearest] = number
        min_distances[slices][is_nearest] = distances[is_nearest]
    layers = []
    for number, box in boxes.items():
        mask = owners[box.relative_to(bounds).slices] == number
        if (extent := get_bounding_box(mask)).area:
            finding = outcome.regions[number - 1].finding
            label = (finding.expected or finding.reason)[:_MAX_LABEL_LENGTH]
            layers.append(
                MaskedLayer(f"Repair {number}: {label}", extent.translate(box.x0, box.y0), mask[extent.slices])
            )
    return layers
