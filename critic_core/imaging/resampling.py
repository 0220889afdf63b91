"""Resizing and remapping. Points are (x, y), with pixel centers at half-integers."""

from __future__ import annotations

from typing import Literal

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray

from .affine import transform_points
from .conversion import from_tensor, to_tensor
from .filters import reduce_channel_max
from .geometry import Box, Size
from .opencv import cv2
from .types import BinaryMask, ImageArray

# cv2.remap rejects a source or a destination with a longer side.
_MAX_REMAP_SIDE = 32766


def resize_image(image: NDArray, size: Size) -> ImageArray:
    """Resize an image or mask with antialiased bicubic interpolation, and clip it to [0, 1]."""
    if Size.from_image(image) == size:
        return image
    if size.width >= image.shape[1] and size.height >= image.shape[0]:
        resized = cv2.resize(image, size, interpolation=cv2.INTER_CUBIC)
    else:
        # OpenCV's only antialiasing kernel is the box filter, which leaves moire in small text.
        resized = from_tensor(F.interpolate(to_tensor(image), size[::-1], mode="bicubic", antialias=True))
    return np.clip(resized, 0, 1, out=resized).astype(np.float32, copy=False).reshape(*size[::-1], *image.shape[2:])


def letterbox_image(image: ImageArray, size: Size, fill: float, *, centered: bool = True) -> ImageArray:
    """Scale `image` to fit within `size`, and pad it with `fill`: on all sides, or else on the right and bottom."""
    fitted_size = Size.from_image(image).fit_within(size)
    left, top = ((size.width - fitted_size.width) // 2, (size.height - fitted_size.height) // 2) if centered else (0, 0)
    canvas = np.full((size.height, size.width, *image.shape[2:]), fill, np.float32)
    canvas[Box(0, 0, *fitted_size).translate(left, top).slices] = resize_image(image, fitted_size)
    return canvas


def make_pixel_grid(box: Box) -> NDArray[np.float32]:
    """Return the center of each pixel of `box`, as (height, width, 2)."""
    grid = np.empty((box.height, box.width, 2), np.float32)
    grid[..., 0] = np.arange(box.x0, box.x1, dtype=np.float32) + 0.5
    grid[..., 1] = np.arange(box.y0, box.y1, dtype=np.float32)[:, None] + 0.5
    return grid


def remap_image(
    values: NDArray, points: NDArray, mode: Literal["bilinear", "bicubic"] = "bilinear"
) -> NDArray[np.float32]:
    """Interpolate `values` at (height, width, 2) `points`, with a replicated border and no antialiasing."""
    shape = (*points.shape[:2], *values.shape[2:])
    if not points.size:
        return np.empty(shape, np.float32)
    interpolation = {"bilinear": cv2.INTER_LINEAR, "bicubic": cv2.INTER_CUBIC}[mode]
    indices = np.subtract(points, 0.5, dtype=np.float32)
    return _remap(np.atleast_3d(np.asarray(values, np.float32)), indices, interpolation).reshape(shape)


def _remap(source: NDArray, indices: NDArray, interpolation: int) -> NDArray[np.float32]:
    """Call cv2.remap within its limits on size and channel count. The result has a channel axis."""
    if max(source.shape[:2]) > _MAX_REMAP_SIDE:
        indices = indices.clip(-2, Size.from_image(source).xy + 1)
        box = Box.from_points(indices).pad(3).intersect(Box.from_image(source))
        source, indices = source[box.slices], indices - np.array(box[:2], np.float32)
    if max(*source.shape[:2], *indices.shape[:2]) > _MAX_REMAP_SIDE:
        axis = int(np.argmax(indices.shape[:2]))
        return np.concatenate([_remap(source, half, interpolation) for half in np.array_split(indices, 2, axis)], axis)
    channel_count = source.shape[2]
    if channel_count not in (1, 3, 4):
        # For other channel counts OpenCV rounds coordinates to 1/32 pixel, and has no bicubic mode above 4.
        groups = np.split(source, channel_count if channel_count % 4 else channel_count // 4, 2)
        return np.concatenate([_remap(group, indices, interpolation) for group in groups], 2)
    remapped = cv2.remap(source, indices, None, interpolation, borderMode=cv2.BORDER_REPLICATE)
    return np.asarray(remapped, np.float32).reshape(*indices.shape[:2], channel_count)


def estimate_grid_step(points: NDArray) -> float:
    """Return the median distance between neighbors in a (height, width, 2) grid of points."""
    stride = max(1, min(points.shape[:2]) // 8)
    sparse = points[::stride, ::stride]
    column_steps, row_steps = np.diff(sparse, axis=1)[:-1], np.diff(sparse, axis=0)[:, :-1]
    cell_areas = np.abs(column_steps[..., 0] * row_steps[..., 1] - column_steps[..., 1] * row_steps[..., 0])
    return float(np.sqrt(np.median(cell_areas)) / stride)


def remap_antialiased(image: ImageArray, points: NDArray) -> ImageArray:
    """Remap with bicubic interpolation after reducing `image` to the grid's resolution. The result is in [0, 1].

    Only the bounding box of `points` is read, so the cost does not depend on the size of `image`.
    """
    step = estimate_grid_step(points)
    bounds = Box.from_image(image)
    box = Box.from_points(points).intersect(bounds).pad(int(2 * step) + 3).intersect(bounds)
    crop = image[box.slices]
    scale = np.ones(2)
    if (factor := min(int(step / 2), *box.size)) > 1:
        size = Size(box.width // factor, box.height // factor)
        crop = cv2.resize(crop[: size.height * factor, : size.width * factor], size, interpolation=cv2.INTER_AREA)
        crop = crop.reshape(*size[::-1], *image.shape[2:])
        scale /= factor
        step /= factor
    if step > 1.1:
        size = Size.from_image(crop).scale(1.1 / step)
        scale *= size.xy / Size.from_image(crop).xy
        crop = resize_image(crop, size)
    to_crop = np.column_stack([np.diag(scale), -scale * box[:2]])
    remapped = remap_image(crop, transform_points(to_crop, points), "bicubic")
    return np.clip(remapped, 0, 1, out=remapped)


def get_in_bounds_mask(points: NDArray, image: NDArray) -> BinaryMask:
    """Return which of the (..., 2) `points` lie inside `image`."""
    return np.asarray(~reduce_channel_max((points < 0) | (points > Size.from_image(image).xy)))
