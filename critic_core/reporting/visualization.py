"""The annotated preview, the comparison sheet and the retouching layer."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from ..crops import crop_opaque, get_context_box, map_box_to_reference
from ..imaging.alpha import flatten_alpha
from ..imaging.conversion import from_pil, to_pil
from ..imaging.geometry import Box, Size
from ..imaging.resampling import resize_image
from ..imaging.types import ImageArray, Mask
from ..regions import Finding, Inspection
from .captions import escape_missing_glyphs, load_font, wrap_text
from .report import Outcome, Region

PREVIEW_SIZE = Size(1536, 1536)
CELL_SIZE = Size(480, 480)
CROP_SIZE = Size(480, 280)
MAX_CROP_ZOOM = 8
MAX_SHEET_ROWS = 24
_PADDING = 12
_FONT_SIZE = 18
_LINE_HEIGHT = 28
_RED, _AMBER, _GREEN = "#d91a28", "#b45309", "#15803d"
_BACKGROUND_COLOR, _TEXT_COLOR = "#202124", "#f1f3f4"


def get_findings_mask(inspection: Inspection) -> Mask:
    """Return the union of the outlines of the findings that are not doubtful."""
    mask = np.zeros(inspection.generated.shape[:2], np.float32)
    for finding in inspection.findings:
        if not finding.doubtful:
            np.maximum(mask[finding.box.slices], finding.mask, out=mask[finding.box.slices])
    return mask


def draw_preview(inspection: Inspection) -> ImageArray:
    """Return the generated image with its findings numbered."""
    outcome = Outcome.from_inspection(inspection)
    return from_pil(_draw_regions(inspection.generated, outcome.regions, PREVIEW_SIZE, outcome.summary))


def draw_source_preview(inspection: Inspection, finding: Finding) -> ImageArray:
    """Return a finding beside its box in the reference view."""
    source = finding.source
    reference_regions = [Region(Finding(source.box, "given", 1.0, ""), "fixed")] if source else []
    cells = [
        _draw_regions(inspection.generated, [Region.from_finding(finding)], CELL_SIZE),
        _draw_regions(inspection.references[source.view if source else 0], reference_regions, CELL_SIZE),
    ]
    return _draw_table([("generated | reference", cells)])


def draw_sheet(outcome: Outcome) -> ImageArray:
    """Return before, after and reference side by side: the whole images, then a crop of each region."""
    view = next((region.finding.source.view for region in outcome.regions if region.finding.source), 0)
    overview = [
        _draw_regions(outcome.inspection.generated, outcome.regions, CELL_SIZE),
        _draw_regions(outcome.image, [], CELL_SIZE),
        _draw_regions(outcome.inspection.references[view], [], CELL_SIZE),
    ]
    # The rows below give the reasons that belong to a region.
    is_explained = any(not region.repaired for region in outcome.regions) or not outcome.reason
    rows = [
        (f"before | after | reference: {outcome.summary}{'' if is_explained else f' ({outcome.reason})'}", overview)
    ]
    for number, region in enumerate(outcome.regions[:MAX_SHEET_ROWS], 1):
        caption = f"{_format_label(number, region)} {region.verdict.replace('_', ' ')}: {region.reason}"
        caption += f". To resolve: {region.advice}" if region.advice else ""
        rows.append((caption, _crop_region(outcome, region.finding)))
    if (omitted_count := len(outcome.regions) - MAX_SHEET_ROWS) > 0:
        rows.append((f"and {omitted_count} more, which are in the report", []))
    return _draw_table(rows)


def make_layer(outcome: Outcome) -> ImageArray:
    """Return the repairs as RGBA. Alpha compositing them over the original gives the result."""
    layer = np.zeros((*outcome.mask.shape, 4), np.float32)
    changed = np.nonzero(outcome.mask > 0)
    before = outcome.inspection.generated[changed][:, :3]
    after = outcome.image[changed][:, :3]
    alpha = outcome.mask[changed][:, None]
    layer[changed] = np.c_[np.clip(before + (after - before) / alpha, 0, 1), alpha]
    return layer


def place_label(size: Size, box: Box, bounds: Box, occupied: Sequence[Box]) -> Box:
    """Return the position of a label near the top left of `box`, inside `bounds`, that avoids `occupied`."""
    offsets = np.stack(np.meshgrid(range(-8, 9), range(-8, 9)), -1).reshape(-1, 2) * size
    offsets = offsets[np.argsort(np.hypot(*offsets.T), kind="stable")]
    origins = np.clip(
        offsets + np.array([box.x0 - size.width, box.y0]), 0, np.maximum(np.subtract(bounds.size, size), 0)
    )
    candidates = [Box(0, 0, *size).translate(x, y) for x, y in origins.tolist()]
    free_candidates = (label for label in candidates if not any(label.intersect(other).area for other in occupied))
    return next(free_candidates, candidates[0])


def _format_label(number: int, region: Region) -> str:
    """Return the number with a symbol, so that the verdict does not depend on color alone."""
    return f"{number} {'✓' if region.repaired else '?' if region.verdict == 'doubtful' else '!'}"


def _crop_region(outcome: Outcome, finding: Finding) -> list[Image.Image]:
    """Return the enlarged before, after and reference crops of `finding`."""
    box = get_context_box([finding]).intersect(Box.from_image(outcome.image))
    crops = [crop_opaque(image, box) for image in (outcome.inspection.generated, outcome.image)]
    if source := finding.source:
        view = outcome.inspection.references[source.view]
        reference_box = Box.union([map_box_to_reference(box, finding.box, source), source.box])
        crops.append(crop_opaque(view, reference_box.intersect(Box.from_image(view))))
    sizes = [Size.from_image(crop) for crop in crops]
    return [
        to_pil(resize_image(crop, min(size.fit_within(CROP_SIZE), size.scale(MAX_CROP_ZOOM))))
        for crop, size in zip(crops, sizes, strict=True)
    ]


def _draw_regions(image: ImageArray, regions: Sequence[Region], max_size: Size, caption: str = "") -> Image.Image:
    """Return `image` reduced to `max_size`, with a labelled outline for each region."""
    image_size = Size.from_image(image)
    size = min(image_size.fit_within(max_size), image_size)
    step = max(image_size.width // (3 * size.width), 1)
    canvas = to_pil(resize_image(flatten_alpha(np.ascontiguousarray(image[::step, ::step])), size))
    draw = ImageDraw.Draw(canvas)
    line_width = max(round(max(size) / 400), 2)
    font = load_font(7 * line_width)
    labels = [(caption, Box(0, 0, 0, 0), _BACKGROUND_COLOR)] if caption else []
    for number, region in enumerate(regions, 1):
        color = _GREEN if region.repaired else _AMBER if region.verdict == "doubtful" else _RED
        box = Box.from_points(region.finding.box.corners * size.width / image_size.width).pad(line_width)
        draw.rectangle(box, outline=color, width=line_width)
        labels.append((_format_label(number, region), box, color))
    occupied: list[Box] = []
    for text, box, color in labels:
        label_size = Size(round(font.getlength(text)) + 2 * line_width, 10 * line_width)
        occupied.append(label := place_label(label_size, box, Box(0, 0, *size), occupied))
        if label.y0 != box.y0 or label.x1 != box.x0:
            draw.line((*label.center, box.x0, box.y0), color, max(line_width // 2, 1))
    for (text, _, color), label in zip(labels, occupied, strict=True):
        draw.rectangle((label.x0, label.y0, label.x1 - 1, label.y1 - 1), color)
        draw.text(label.center, text, "white", font, anchor="mm")
    return canvas


def _draw_table(rows: Sequence[tuple[str, Sequence[Image.Image]]]) -> ImageArray:
    """Return the rows stacked vertically, each as a caption above its cells."""
    font = load_font(_FONT_SIZE)
    width = _PADDING + (CELL_SIZE.width + _PADDING) * max(len(cells) for _, cells in rows)
    captions = [wrap_text(escape_missing_glyphs(caption), font, width - 2 * _PADDING) for caption, _ in rows]
    heights = [
        _LINE_HEIGHT * len(lines) + max((cell.height for cell in cells), default=0) + _PADDING
        for lines, (_, cells) in zip(captions, rows, strict=True)
    ]
    table = Image.new("RGB", (width, _PADDING + sum(heights)), _BACKGROUND_COLOR)
    draw = ImageDraw.Draw(table)
    top = _PADDING
    for lines, (_, cells), height in zip(captions, rows, heights, strict=True):
        for index, line in enumerate(lines):
            draw.text((_PADDING, top + index * _LINE_HEIGHT - 2), line, _TEXT_COLOR, font)
        for column, cell in enumerate(cells):
            table.paste(cell, (_PADDING + column * (CELL_SIZE.width + _PADDING), top + _LINE_HEIGHT * len(lines)))
        top += height
    return from_pil(table)
