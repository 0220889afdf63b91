"""Corner pins: a homography from four point pairs, for a label that registration misses."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import CriticError
from ..imaging.geometry import Box, Size
from ..imaging.opencv import cv2
from ..regions import CornerPin, Correspondence, Finding, Inspection
from ..utils.validation import check_region_count

# Mappings with the keys of `CornerPin`, or the same as JSON text.
CornerPinsLike = Sequence[Mapping[str, Any]] | Mapping[str, Any] | str

_EXAMPLE = '{"generated": [[x, y], ...], "reference": [[x, y], ...], "view": 0}, with four points in each list'
# The number of control points along each side of a finding.
_GRID_SIZE = 6


def parse_corner_pins(pins: CornerPinsLike, view_sizes: Sequence[Size], generated_size: Size) -> tuple[CornerPin, ...]:
    try:
        values = (json.loads(pins) if pins.strip() else []) if isinstance(pins, str) else pins
    except json.JSONDecodeError as error:
        raise CriticError(f"corner_pins: invalid JSON ({error.msg}). Expected {_EXAMPLE}.") from None
    values = values if isinstance(values, list | tuple) else [values]
    check_region_count(len(values))
    return tuple(_parse_pin(value, view_sizes, generated_size) for value in values)


def apply_corner_pins(
    inspection: Inspection, findings: Sequence[Finding], pins: Sequence[CornerPin]
) -> tuple[Finding, ...]:
    """Give each finding whose center is inside a pin that pin's correspondence. An empty pin becomes a finding."""
    pinned = list(findings)
    for pin in pins:
        corners = np.array(pin.generated, np.float32)
        indices = [
            index
            for index, finding in enumerate(pinned)
            if cv2.pointPolygonTest(corners, finding.box.center, False) > 0
        ]
        if not indices:
            indices = [len(pinned)]
            pinned.append(_create_polygon_finding(corners, Box.from_image(inspection.generated)))
        for index in indices:
            source = _create_correspondence(pin, pinned[index].box, Box.from_image(inspection.references[pin.view]))
            pinned[index] = replace(pinned[index], source=source, decision=pinned[index].decision or "pinned")
    return tuple(pinned)


def _parse_pin(value: object, view_sizes: Sequence[Size], generated_size: Size) -> CornerPin:
    if not isinstance(value, Mapping) or value.keys() - {"view"} != {"generated", "reference"}:
        raise CriticError(f"corner_pins: expected {_EXAMPLE}, got {value!r}.")
    view = value.get("view", 0)
    if view not in range(len(view_sizes)):
        raise CriticError(f"corner_pins: view={view!r} does not exist. Expected 0 to {len(view_sizes) - 1}.")
    return CornerPin(
        _parse_corners(value["generated"], generated_size, "generated"),
        _parse_corners(value["reference"], view_sizes[int(view)], "reference"),
        int(view),
    )


def _parse_corners(value: Any, size: Size, name: str) -> tuple[tuple[float, float], ...]:
    try:
        corners = np.array(value, np.float32).reshape(4, 2)
    except (TypeError, ValueError):
        raise CriticError(f"corner_pins: expected four [x, y] points for {name}, got {value!r}.") from None
    # A corner may lie outside the image, where the frame cuts the label.
    is_near = np.all(np.abs(corners / size.xy - 0.5) < 2.5)
    if not is_near or not Box.from_points(corners).intersect(Box(0, 0, *size)).area:
        raise CriticError(f"corner_pins: {name}={value!r} is outside the {size.width}x{size.height} image.")
    if not cv2.isContourConvex(corners) or cv2.contourArea(corners) < 4:
        raise CriticError(
            f"corner_pins: {name}={value!r} is not a convex quadrilateral. "
            "List the corners in pixels, in order around the label."
        )
    return tuple((x, y) for x, y in corners.tolist())


def _create_polygon_finding(corners: NDArray[np.float32], bounds: Box) -> Finding:
    box = Box.from_points(corners).intersect(bounds)
    outline = np.zeros((box.height, box.width), np.float32)
    cv2.fillConvexPoly(outline, np.round(corners - box[:2] - 0.5).astype(np.int32), (1,))
    return Finding(box, "given", 1.0, "pinned by the user", outline, decision="added")


def _create_correspondence(pin: CornerPin, box: Box, view_bounds: Box) -> Correspondence | None:
    """Sample the pin's homography over `box`. Returns None if `box` maps outside the reference view."""
    homography = cv2.getPerspectiveTransform(np.array(pin.generated, np.float32), np.array(pin.reference, np.float32))
    axes = np.linspace(box[:2], box[2:], _GRID_SIZE).T
    generated_points = np.stack(np.meshgrid(*axes), -1).reshape(-1, 2)
    reference_points = cv2.perspectiveTransform(generated_points[None], homography)[0]
    reference_box = Box.from_points(reference_points.round(3)).intersect(view_bounds)
    if not reference_box.area:
        return None
    affine = np.linalg.lstsq(np.c_[generated_points, np.ones(len(generated_points))], reference_points)[0].T
    control_points = np.c_[generated_points, reference_points].astype(np.float32)
    return Correspondence(pin.view, reference_box, affine, control_points)
