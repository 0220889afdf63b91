"""Restricts the opacity of an aligned patch."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from ..imaging.geometry import Box
from ..imaging.morphology import compute_distance_transform, get_bounding_box
from ..imaging.types import BinaryMask
from ..regions import AlignedPatch, Finding, Inspection, rasterize_findings

# The width in pixels of the opacity ramp beside an excluded area.
RAMP_WIDTH = 4


def get_painted_box(patch: AlignedPatch) -> Box:
    """Return the bounding box of the pixels that `patch` changes, or that of its first finding if there are none."""
    box = get_bounding_box(patch.opacity > 0)
    return box.translate(patch.box.x0, patch.box.y0) if box.area else patch.findings[0].box


def exclude_mask(patch: AlignedPatch, excluded_mask: BinaryMask, ramp_width: float = RAMP_WIDTH) -> AlignedPatch:
    """Return `patch` with opacity 0 in `excluded_mask`, which has the size of `patch.box`."""
    if not excluded_mask.any():
        return patch
    return replace(patch, opacity=patch.opacity * np.minimum(compute_distance_transform(excluded_mask) / ramp_width, 1))


def exclude_findings(patch: AlignedPatch, findings: Iterable[Finding]) -> AlignedPatch:
    """Return `patch` with opacity 0 on `findings`, except where they overlap its own."""
    own_mask = rasterize_findings(patch.findings, patch.box)
    excluded = exclude_mask(patch, rasterize_findings(findings, patch.box) & ~own_mask)
    return replace(patch, opacity=np.where(own_mask, patch.opacity, excluded.opacity))


def restrict_to_surface(patch: AlignedPatch, inspection: Inspection) -> AlignedPatch:
    """Return `patch` with opacity 0 outside the visible surface of the product."""
    return exclude_mask(patch, ~inspection.get_surface_mask(patch.box), 1)


def select_findings(patch: AlignedPatch, findings: Sequence[Finding]) -> AlignedPatch:
    """Return the part of `patch` that is closer to `findings` than to its other findings."""
    other_findings = [finding for finding in patch.findings if finding not in findings]
    if not other_findings:
        return patch
    selected_mask = rasterize_findings(findings, patch.box)
    distance_to_others = compute_distance_transform(rasterize_findings(other_findings, patch.box))
    ramp = np.clip((distance_to_others - compute_distance_transform(selected_mask)) / RAMP_WIDTH, 0, 1)
    opacity = np.where(selected_mask, patch.opacity, patch.opacity * ramp)
    return replace(patch, findings=tuple(findings), opacity=opacity)
