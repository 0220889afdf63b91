"""Parsing of user-supplied boxes and masks, and their conversion to findings."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from ..errors import CriticError
from ..imaging.geometry import Box, Size
from ..imaging.morphology import dilate_mask, find_components, get_bounding_box
from ..imaging.resampling import resize_image
from ..imaging.types import Mask
from ..regions import Correspondence, Finding, Inspection
from ..utils.validation import check_region_count

# `[x0, y0, x1, y1]`, or ComfyUI's `{x, y, width, height}`.
BoxLike = Sequence[float] | Mapping[str, float] | NDArray[np.number]
# A list of boxes, or its text form. None is a placeholder in `reference_boxes`.
BoxesLike = Sequence[BoxLike | None] | NDArray[np.number] | str

MANUAL_REASON = "marked by the user"
# A mask whose maximum is below this is blank. JPEG noise is below it, and a faint brush stroke is above it.
MIN_MASK_VALUE = 0.1
MIN_COMPONENT_AREA = 9


def parse_box(value: BoxLike | None, bounds: Box, name: str = "box") -> Box:
    """Return `value` with its corners ordered, clipped to `bounds`. `name` is the parameter that errors cite."""
    x0, y0, x1, y1 = _parse_corners(value, name)
    box = Box.from_points(np.array([[x0, y0], [x1, y1]], float)).intersect(bounds)
    if x0 == x1 or y0 == y1:
        raise CriticError(f"{name}: {value} is empty. Expected [x0, y0, x1, y1] with a positive width and height.")
    if not box.area:
        raise CriticError(
            f"{name}: {value} is empty after clipping to the {bounds.width}x{bounds.height} image. "
            "Use pixel coordinates of that image."
        )
    return box


def parse_boxes(text: str) -> list[Any]:
    """Split text into boxes: JSON, or `x0, y0, x1, y1` separated by newlines, semicolons or brackets."""
    try:
        return flatten_boxes(json.loads(text))
    except json.JSONDecodeError:
        lines = text.translate(str.maketrans("[()],;", "   \n \n")).splitlines()
    boxes = []
    for line in filter(str.strip, lines):
        try:
            boxes.append(None if line.strip() == "null" else [json.loads(number) for number in line.split()])
        except json.JSONDecodeError:
            raise CriticError(f"Cannot parse {line.strip()!r} as a box. Expected x0, y0, x1, y1 in pixels.") from None
    return boxes


def flatten_boxes(value: Any) -> list[Any]:
    """Return the boxes of nested lists. None placeholders are kept."""
    if isinstance(value, list | tuple) and not (value and isinstance(value[0], Real)):
        return [box for item in value for box in flatten_boxes(item)]
    return [value]


def list_boxes(boxes: BoxesLike | None) -> list[Any]:
    """Return the unvalidated boxes of a list, an array or a text."""
    if isinstance(boxes, str):
        return parse_boxes(boxes)
    return [] if boxes is None else flatten_boxes(boxes.tolist() if isinstance(boxes, np.ndarray) else boxes)


def create_manual_findings(boxes: Sequence[BoxLike], mask: Mask | None, size: Size) -> tuple[Finding, ...]:
    return create_box_findings(boxes, size) + (() if mask is None else create_mask_findings(mask, size))


def is_blank(mask: Mask) -> bool:
    return not mask.max(initial=0) >= MIN_MASK_VALUE


def create_box_findings(boxes: Sequence[BoxLike], size: Size) -> tuple[Finding, ...]:
    check_region_count(len(boxes))
    return tuple(Finding(parse_box(box, Box(0, 0, *size)), "given", 1.0, MANUAL_REASON) for box in boxes)


def create_mask_findings(mask: Mask, size: Size) -> tuple[Finding, ...]:
    """Return one finding for each connected component, in reading order. A blank mask of any size has none."""
    if is_blank(mask):
        return ()
    selected = resize_mask(mask, size) > min(mask.max() / 2, 0.25)
    if not selected.any():
        raise CriticError(f"mask: no pixel is selected at {size.width}x{size.height}. Paint larger strokes.")
    bounds = get_bounding_box(selected)
    selected = selected[bounds.slices]
    # Dilation merges nearby strokes, such as the letters of a word.
    kernel_size = max(3, round(0.008 * max(size))) | 1
    components = [
        (box, outline & selected[box.slices]) for box, outline in find_components(dilate_mask(selected, kernel_size))
    ]
    min_area = min(MIN_COMPONENT_AREA, max(outline.sum() for _, outline in components))
    components = [(box, outline) for box, outline in components if outline.sum() >= min_area]
    check_region_count(len(components))
    findings = []
    for dilated_box, outline in components:
        box = get_bounding_box(outline)
        image_box = box.translate(bounds.x0 + dilated_box.x0, bounds.y0 + dilated_box.y0)
        findings.append(Finding(image_box, "given", 1.0, MANUAL_REASON, outline[box.slices].astype(np.float32)))
    return tuple(sorted(findings, key=lambda finding: (finding.box.y0, finding.box.x0)))


def has_same_aspect_ratio(mask_size: Size, size: Size) -> bool:
    return mask_size.aspect_distance(size) <= 0.01 + 1 / min(mask_size)


def resize_mask(mask: Mask, size: Size, name: str = "image") -> Mask:
    """Resize `mask` to `size`. A different aspect ratio is an error, because the mask belongs to another image."""
    mask_size = Size.from_image(mask)
    if not has_same_aspect_ratio(mask_size, size):
        raise CriticError(
            f"The mask is {mask_size.width}x{mask_size.height} and the {name} is {size.width}x{size.height}. "
            f"Use a mask with the {name}'s aspect ratio."
        )
    return resize_image(mask, size)


def apply_reference_boxes(inspection: Inspection, boxes: Sequence[BoxLike | None], view: int = 0) -> Inspection:
    """Set the correspondence of the first findings to `boxes` of reference `view`. None skips a finding."""
    if not inspection.findings:
        return inspection
    if len(boxes) > len(inspection.findings):
        raise CriticError(
            f"There are {len(boxes)} reference boxes for {len(inspection.findings)} regions. "
            "Give at most one for each region, in the same order."
        )
    if boxes and not 0 <= view < len(inspection.references):
        raise CriticError(f"reference_view={view} does not exist. Expected 0 to {len(inspection.references) - 1}.")
    findings = list(inspection.findings)
    for index, value in enumerate(boxes):
        if value is not None:
            box = parse_box(value, Box.from_image(inspection.references[view]), "reference_boxes")
            source = Correspondence.from_boxes(findings[index].box, view, box)
            findings[index] = replace(findings[index], source=source, doubtful=False)
    return replace(inspection, findings=tuple(findings))


def _parse_corners(value: object, name: str) -> tuple[float, float, float, float]:
    is_mapping = isinstance(value, Mapping)
    numbers: Any = [value.get(key) for key in ("x", "y", "width", "height")] if is_mapping else value
    if not (isinstance(numbers, Sequence | np.ndarray) and len(numbers) == 4 and all(map(_is_coordinate, numbers))):
        raise CriticError(f"{name}: {value!r} is not four numbers. Expected [x0, y0, x1, y1] in pixels.")
    coordinates = np.array(numbers, float)
    if np.abs(coordinates).max() <= 1 and (coordinates % 1).any():
        raise CriticError(f"{name}: {value} looks like fractions of the image size. Expected pixels.")
    if is_mapping:
        coordinates[2:] += coordinates[:2]
    return tuple(coordinates.tolist())


def _is_coordinate(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and abs(cast(float, value)) < 2**53
