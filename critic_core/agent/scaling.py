"""Enlarges a localized inspection, so that repairs are rendered from the reference at the new size."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from .. import defaults
from ..errors import CriticError
from ..imaging.affine import Affine, compose_transforms, get_box_transform, invert_transform, transform_points
from ..imaging.geometry import Box, Size
from ..imaging.resampling import resize_image
from ..imaging.types import ImageArray
from ..regions import Correspondence, Finding, Inspection
from ..utils.validation import check_range, check_size
from .decisions import scale_decisions
from .optional_findings import create_enlargement_findings

MAX_ASPECT_DISTANCE = 0.02


def scale_inspection(inspection: Inspection, scale: float = 1.0, upscaled: ImageArray | None = None) -> Inspection:
    """Return `inspection` for its image enlarged by `scale`, or for `upscaled`, which an upscaler made from it.

    Call it after localization. Each visible element without a defect gains an optional finding, because enlarging
    adds no detail to it.
    """
    check_range("scale", scale, 1, defaults.MAX_SCALE)
    if inspection.status == "no_match" or (scale == 1 and upscaled is None):
        return inspection
    image = _enlarge_image(inspection.generated, scale, upscaled)
    transform = get_box_transform(Box.from_image(inspection.generated), Box.from_image(image))

    def scale_box(box: Box) -> Box:
        return Box.from_points(transform_points(transform, box.corners).round(2)).intersect(Box.from_image(image))

    def scale_finding(finding: Finding) -> Finding:
        box = scale_box(finding.box)
        outline = (
            None if finding.outline is None else (resize_image(finding.outline, box.size) > 0.5).astype(np.float32)
        )
        return replace(finding, box=box, outline=outline, source=_scale_source(finding.source, transform))

    factor = float(transform[0, 0])
    findings = [*inspection.findings, *(create_enlargement_findings(inspection) if factor > 1 else ())]
    return replace(
        inspection,
        generated=image,
        findings=tuple(map(scale_finding, findings[: defaults.MAX_REGIONS])),
        subject=inspection.subject and scale_box(inspection.subject),
        elements=tuple(
            replace(element, box=scale_box(element.box), source=_scale_source(element.source, transform))
            for element in inspection.elements
        ),
        surfaces=tuple(replace(surface, box=scale_box(surface.box)) for surface in inspection.surfaces),
        scale=inspection.scale * factor,
        decisions=scale_decisions(inspection.decisions, factor),
    )


def _enlarge_image(generated: ImageArray, scale: float, upscaled: ImageArray | None) -> ImageArray:
    size = Size.from_image(generated)
    if upscaled is None:
        check_size(size.scale(scale), f"The image at scale {scale}")
        return resize_image(generated, size.scale(scale))
    new_size = Size.from_image(upscaled)
    check_size(new_size, "The upscaled image")
    if new_size.aspect_distance(size) > MAX_ASPECT_DISTANCE or new_size.width < size.width:
        raise CriticError(
            f"upscaled is {new_size.width}x{new_size.height}, which is not an enlargement of the generated image "
            f"({size.width}x{size.height}). Upscale the whole image without cropping it."
        )
    if scale != 1 and abs(new_size.width - size.width * scale) > 1:
        raise CriticError(f"scale={scale} contradicts the size of upscaled. Give only one of the two.")
    if upscaled.shape[2] == generated.shape[2]:
        return upscaled
    # Most upscalers drop the alpha channel.
    return np.dstack([upscaled[..., :3], *(resize_image(generated[..., 3:], new_size),) * (generated.shape[2] == 4)])


def _scale_source(source: Correspondence | None, transform: Affine) -> Correspondence | None:
    if source is None:
        return None
    points = source.control_points
    if points is not None:
        points = np.hstack([transform_points(transform, points[:, :2]), points[:, 2:]])
    to_reference = compose_transforms(invert_transform(transform), source.to_reference)
    return replace(source, to_reference=to_reference, control_points=points)
