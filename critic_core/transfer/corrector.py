"""Proposes patches that redraw each finding from the reference, by stroke transfer and by region transfer."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from .. import defaults
from ..crops import get_correctable_findings
from ..imaging.morphology import compute_distance_transform
from ..regions import AlignedPatch, Finding, Inspection, RejectedPatch, rasterize_findings
from ..utils.parallel import map_in_threads
from .layers import PrintLayers, extract_layers, fit_to_old_print
from .panel_warp import estimate_warp, fit_panel_maps
from .reference_warp import PointMap
from .region_replacement import replace_region
from .segmentation import TransferError
from .stroke_replacement import replace_strokes

ENGINE = "transfer"
# The dilation of a finding's outline in the second attempt, in thicknesses of the finding.
WIDER_PADDING = 0.25


def propose_transfers(inspection: Inspection, *, is_wider: bool = False) -> list[AlignedPatch | RejectedPatch]:
    """Return the alternative patches of each correctable finding, the preferred one first.

    `is_wider` dilates the outlines, ignores the old glyphs and the panel in the warp, and adds
    patches whose print is fitted to the extent of the old print.
    """
    findings = get_correctable_findings(inspection)
    panel_maps = {} if is_wider else fit_panel_maps(inspection, findings)
    proposals = map_in_threads(
        lambda each: _propose_patches(inspection, each, panel_maps.get(each), is_wider), findings
    )
    return [patch for patches in proposals for patch in patches]


def _propose_patches(
    inspection: Inspection, finding: Finding, panel_map: PointMap | None, is_wider: bool
) -> list[AlignedPatch | RejectedPatch]:
    patches: list[AlignedPatch | RejectedPatch] = []
    try:
        if not finding.mask.any():
            raise TransferError("the mask is empty; paint over the defect")
        point_map = estimate_warp(inspection, finding, panel_map, is_rigid=is_wider)
        layers = extract_layers(inspection, finding, point_map, WIDER_PADDING * is_wider)
        patches += _render_patches(inspection, finding, layers)
        if is_wider and finding.decision != "pinned" and (fitted_map := fit_to_old_print(layers, point_map)):
            patches += _render_patches(inspection, finding, extract_layers(inspection, finding, fitted_map))
    except TransferError as error:
        patches.append(RejectedPatch((finding,), finding.box, str(error), ENGINE))
    return patches


def _render_patches(inspection: Inspection, finding: Finding, layers: PrintLayers) -> Iterator[AlignedPatch]:
    is_reachable = compute_distance_transform(rasterize_findings([finding], layers.box)) <= defaults.MAX_REACH
    for replace_content in (replace_strokes, replace_region):
        pixels, opacity = replace_content(layers, inspection.scale)
        opacity = np.where(is_reachable & layers.visible_mask, opacity, np.float32(0))
        yield AlignedPatch((finding,), layers.box, pixels, opacity, ENGINE)
