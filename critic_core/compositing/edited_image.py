"""Extracts patches for the findings from a whole image that any editor has changed."""

from __future__ import annotations

import numpy as np

from .. import defaults
from ..crops import crop_padded, get_correctable_findings, plan_crops
from ..errors import CriticError
from ..imaging.affine import get_box_transform, transform_points
from ..imaging.filters import reduce_channel_max
from ..imaging.geometry import Box, Size
from ..imaging.morphology import compute_distance_transform, label_components
from ..imaging.resampling import make_pixel_grid, remap_antialiased
from ..imaging.types import ImageArray
from ..regions import AlignedPatch, CropPair, Inspection, Patch, RejectedPatch, rasterize_findings
from ..utils.progress import check_cancelled
from .patch_alignment import MAX_ASPECT_DISTANCE, align_patch

# An upper bound of the error of rounding to 8 bits.
QUANTIZATION_ERROR = 0.6 / 255


def extract_edit_patches(
    inspection: Inspection, edited: ImageArray, feather: int = defaults.FEATHER
) -> list[AlignedPatch | RejectedPatch]:
    """Return one patch for each crop. A local edit is copied exactly; a redrawn image goes through `align_patch`."""
    original_size = Size.from_image(inspection.generated)
    edited_size = Size.from_image(edited)
    if edited_size.aspect_distance(original_size) > MAX_ASPECT_DISTANCE:
        raise CriticError(
            f"Aspect ratio mismatch: edited is {edited_size.width}x{edited_size.height} and the original is "
            f"{original_size.width}x{original_size.height}. Connect the whole edited image; crops go through "
            "PatchComposite first."
        )
    patches = []
    for pair in plan_crops(inspection):
        check_cancelled()
        patch = _extract_local_edit(inspection, edited, pair) if edited_size == original_size else None
        patch = patch or Patch(pair.findings, pair.box, _crop_edited(edited, original_size, pair.box))
        patches.append(align_patch(inspection.generated, patch, feather))
    return patches


def _extract_local_edit(inspection: Inspection, edited: ImageArray, pair: CropPair) -> AlignedPatch | None:
    """Return the changed pixels that connect to `pair.findings`, or None if the editor redrew the context too."""
    generated = inspection.generated
    box = Box.union(finding.box for finding in pair.findings).pad(defaults.MAX_REACH + 1)
    box = box.intersect(Box.from_image(generated))
    pixels = edited[box.slices][..., :3]
    difference = reduce_channel_max(np.abs(pixels - generated[box.slices][..., :3]))
    finding_mask = rasterize_findings(pair.findings, box)
    # The threshold is low because the edits of other findings can lie in `box` too.
    if not np.isfinite(difference).all() or (difference[~finding_mask] <= QUANTIZATION_ERROR).mean() < 0.25:
        return None
    labels, _ = label_components(finding_mask | (difference > QUANTIZATION_ERROR))
    other_findings = [finding for finding in get_correctable_findings(inspection) if finding not in pair.findings]
    max_distance = np.minimum(compute_distance_transform(rasterize_findings(other_findings, box)), defaults.MAX_REACH)
    is_nearest = compute_distance_transform(finding_mask) <= max_distance
    opacity = np.isin(labels, np.unique(labels[finding_mask])) & (difference > 0) & is_nearest
    return AlignedPatch(pair.findings, box, pixels, opacity.astype(np.float32))


def _crop_edited(edited: ImageArray, original_size: Size, box: Box) -> ImageArray:
    """Return `box`, given in the pixels of the original, from `edited`."""
    if Size.from_image(edited) == original_size:
        return crop_padded(edited, box)
    to_edited = get_box_transform(Box(0, 0, *original_size), Box.from_image(edited))
    return remap_antialiased(edited, transform_points(to_edited, make_pixel_grid(box)))
