"""Plans and cuts crop pairs: findings with their context, and the same area of the reference, in one bucket size."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image

from . import defaults
from .imaging.alpha import flatten_alpha, select_background_value
from .imaging.buckets import get_buckets
from .imaging.geometry import Box, Size
from .imaging.types import ImageArray
from .regions import Correspondence, CropPair, Finding, Inspection

MIN_MARGIN = 24
# Findings share a crop only if its area is at most this multiple of their separate crops, to keep their resolution.
MAX_AREA_GROWTH = 1.5


def plan_crops(
    inspection: Inspection, resolution: int = defaults.RESOLUTION, context: float = 1.0, *, pack: bool = False
) -> tuple[CropPair, ...]:
    """Return crop pairs for the correctable findings. `context` scales the margin around them.

    With `pack`, distant findings also share a crop, as long as it is not downscaled to fit `resolution`.
    """
    buckets = get_buckets(resolution)
    image_box = Box.from_image(inspection.generated)
    pairs = []
    for group in _group_findings(get_correctable_findings(inspection), context, resolution if pack else 0):
        sources = [finding.source for finding in group if finding.source]
        view = sources[0].view
        view_box = Box.from_image(inspection.references[view])
        context_box = get_context_box(group, context).intersect(image_box)
        size = _select_bucket(context_box, image_box, buckets)
        box = _expand_to_aspect(context_box, size, image_box)
        mapped_box = map_box_to_reference(box, group[0].box, sources[0])
        reference_box = Box.union([mapped_box, *(source.box for source in sources)]).intersect(view_box)
        pairs.append(CropPair(group, box, view, _expand_to_aspect(reference_box, size, view_box), size))
    return tuple(pairs)


def get_correctable_findings(inspection: Inspection) -> list[Finding]:
    return [finding for finding in inspection.findings if finding.source and not finding.doubtful]


def cut(inspection: Inspection, pair: CropPair) -> tuple[ImageArray, ImageArray]:
    """Return the RGB crops of the reference and of the generated image, both at `pair.size`."""
    reference = crop_opaque(inspection.references[pair.view], pair.reference_box)
    generated = crop_opaque(inspection.generated, pair.box)
    return _resize_lanczos(reference, pair.size), _resize_lanczos(generated, pair.size)


def crop_padded(image: ImageArray, box: Box) -> ImageArray:
    """Return `box` of `image`, repeating the border pixels where `box` extends past it."""
    if box.intersect(Box.from_image(image)) == box:
        return image[box.slices]
    rows = np.clip(np.arange(box.y0, box.y1), 0, image.shape[0] - 1)
    columns = np.clip(np.arange(box.x0, box.x1), 0, image.shape[1] - 1)
    return image[np.ix_(rows, columns)]


def crop_opaque(image: ImageArray, box: Box) -> ImageArray:
    return flatten_alpha(crop_padded(image, box), select_background_value(image))


def get_context_box(findings: Sequence[Finding], context: float = 1.0) -> Box:
    def get_margin(box: Box) -> int:
        return round(context * max(MIN_MARGIN, 0.6 * min(box.size), 0.15 * max(box.size)))

    return Box.union(finding.box.pad(get_margin(finding.box)) for finding in findings)


def map_box_to_reference(box: Box, finding_box: Box, source: Correspondence) -> Box:
    """Return an upright box with the center and the scaled size of `box`, near the finding at `finding_box`.

    The bounding box of the mapped corners would be much larger where the two images are rotated against each other.
    """
    linear = source.to_reference[:, :2]
    half_size = np.linalg.norm(linear, axis=0) * np.array(box.size) / 2
    if abs(linear[1, 0]) > abs(linear[0, 0]):
        half_size = half_size[::-1]
    center = np.array(source.box.center) + linear @ np.subtract(box.center, finding_box.center)
    return Box.from_points(np.round(np.array([center - half_size, center + half_size])))


def _group_findings(findings: Sequence[Finding], context: float, max_packed_side: int) -> list[tuple[Finding, ...]]:
    groups: list[tuple[Finding, ...]] = []
    for finding in findings:
        group = (finding,)
        index = len(groups)
        # A finding can connect two groups, so merging repeats until no group qualifies.
        while other := next((each for each in groups if _can_share_crop(each, group, context, max_packed_side)), None):
            index = min(index, groups.index(other))
            groups.remove(other)
            group = other + group
        groups.insert(index, group)
    return groups


def _can_share_crop(first: Sequence[Finding], second: Sequence[Finding], context: float, max_packed_side: int) -> bool:
    first_box = get_context_box(first, context)
    second_box = get_context_box(second, context)
    union = Box.union([first_box, second_box])
    is_close = first_box.intersect(second_box).area and union.area <= MAX_AREA_GROWTH * (
        first_box.area + second_box.area
    )
    fits_bucket = union.area <= max_packed_side**2 and max(union.size) <= 1.5 * max_packed_side
    first_source = first[0].source
    second_source = second[0].source
    if not ((is_close or fits_bucket) and first_source and second_source and first_source.view == second_source.view):
        return False
    # Findings on two copies of the product are near each other in the image, but not in the reference.
    expected_box = map_box_to_reference(second_box, first[0].box, first_source)
    if fits_bucket:
        expected_box = expected_box.pad(round(0.3 * math.dist(first_source.box.center, expected_box.center)))
    return second_source.box.intersection_over_area(expected_box) > 0.5


def _select_bucket(box: Box, bounds: Box, buckets: Sequence[Size]) -> Size:
    """Return the bucket that extends `box` least past `bounds`, and among those the one with the smallest area."""

    def compute_cost(bucket: Size) -> tuple[int, int]:
        expanded = _expand_to_aspect(box, bucket, bounds)
        return expanded.area - expanded.intersect(bounds).area, expanded.area

    return min(buckets, key=compute_cost)


def _expand_to_aspect(box: Box, size: Size, bounds: Box) -> Box:
    """Return the smallest box around `box` with the aspect ratio of `size`, shifted into `bounds` where it fits."""
    scale = max(box.width / size.width, box.height / size.height)
    width = max(round(size.width * scale), 1)
    height = max(round(size.height * scale), 1)

    def get_start(center: float, length: int, max_length: int) -> int:
        low, high = sorted((0, max_length - length))
        return min(max(math.floor(center - length / 2), low), high)

    x0 = get_start(box.center[0], width, bounds.width)
    y0 = get_start(box.center[1], height, bounds.height)
    return Box(x0, y0, x0 + width, y0 + height)


def _resize_lanczos(image: ImageArray, size: Size) -> ImageArray:
    # Pillow's antialiased Lanczos is the model's own preprocessing. It resamples floats in single-channel mode only.
    channels = [Image.fromarray(image[..., index]).resize(size, Image.Resampling.LANCZOS) for index in range(3)]
    return np.clip(np.dstack([np.asarray(channel) for channel in channels]), 0, 1, dtype=np.float32)
