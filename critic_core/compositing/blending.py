"""Blends aligned patches into the generated image."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from ..imaging.geometry import Box
from ..imaging.types import ImageArray, Mask
from ..regions import AlignedPatch, Inspection, RejectedPatch


def blend_patches(image: ImageArray, patches: Iterable[AlignedPatch | RejectedPatch]) -> tuple[ImageArray, Mask]:
    """Return `image` with the aligned `patches` blended in, and their combined opacity.

    Pixels whose combined opacity is 0 are bit-identical, and so is the alpha channel.
    """
    result = image
    mask = np.zeros(image.shape[:2], np.float32)
    for patch in patches:
        if isinstance(patch, RejectedPatch):
            continue
        if result is image:
            result = image.copy()
        box = patch.box.intersect(Box.from_image(image))
        patch_slices = box.relative_to(patch.box).slices
        painted = patch.opacity[patch_slices] > 0
        original = image[box.slices][painted, :3]
        opacity = patch.opacity[patch_slices][painted, None]
        previous_opacity = mask[box.slices][painted, None]
        previous_color = original + (result[box.slices][painted, :3] - original) / np.maximum(previous_opacity, 1e-6)
        # Where patches overlap, the more opaque one dominates, so a feather cannot restore a neighbor's old glyphs.
        weight = opacity * (1 - previous_opacity + 1e-6)
        weight /= weight + previous_opacity * (1 - opacity)
        color = previous_color * (1 - weight) + patch.pixels[patch_slices][painted, :3] * weight
        total_opacity = np.minimum(previous_opacity + opacity * (1 - previous_opacity), 1)
        result[box.slices][painted, :3] = np.clip(original * (1 - total_opacity) + color * total_opacity, 0, 1)
        mask[box.slices][painted] = total_opacity[:, 0]
    return result, mask


def describe_skipped_findings(inspection: Inspection, patches: Sequence[AlignedPatch | RejectedPatch]) -> list[str]:
    """Return one message for each finding that has no aligned patch, with the reason and what to do."""
    patches_by_finding = {finding: patch for patch in patches for finding in patch.findings}
    messages = []
    for finding in inspection.findings:
        patch = patches_by_finding.get(finding)
        if isinstance(patch, AlignedPatch):
            continue
        if patch:
            reason = patch.reason
        elif finding.doubtful:
            reason = "it is doubtful; look at it, and put its box in accept_boxes to have it repaired"
        else:
            reason = "no reference view shows it; check that it is on the product, or give its reference box"
        messages.append(f"{list(finding.box)} is left as it was: {reason}")
    return messages
