"""Conversion of a mask that was saved as an image."""

from __future__ import annotations

import numpy as np

from .alpha import flatten_alpha
from .filters import reduce_channel_max
from .geometry import Size
from .resampling import resize_image
from .types import ImageArray, Mask

# Color differences, in [0, 1] for the channel that differs most.
MAX_COLOR_DISTANCE = 0.1
MAX_OUTLIER_FRACTION = 0.01
_ANALYSIS_SIZE = Size(512, 512)


def extract_mask(mask_image: ImageArray, generated: ImageArray) -> Mask:
    """Return the selection of `mask_image`: white on black, strokes on a transparent layer, or holes in an image.

    ComfyUI's mask editor saves holes. The transparency that `generated` has itself is not a hole.
    """
    if mask_image.shape[2] == 3 or mask_image[..., 3].min() >= 0.5:
        return reduce_channel_max(flatten_alpha(mask_image, 0))
    alpha = mask_image[..., 3]
    size = Size.from_image(alpha)
    small_size = min(size.fit_within(_ANALYSIS_SIZE), size)
    small_mask, small_generated = (resize_image(image, small_size) for image in (mask_image, generated))
    is_opaque = small_mask[..., 3] > 0.99
    visible, hidden = small_mask[is_opaque, :3], small_mask[small_mask[..., 3] < 0.01, :3]
    is_copy = not _is_flat(visible) and _is_close(visible, small_generated[is_opaque, :3])
    if is_copy and generated.shape[2] == 4 and generated[..., 3].min() < 0.5:
        return np.maximum(resize_image(generated[..., 3], size) - alpha, 0)
    border = np.concatenate([alpha[0], alpha[-1], alpha[:, 0], alpha[:, -1]])
    if border.max() < 0.5:
        return alpha
    is_image = is_copy or not _is_flat(hidden)
    is_white = _is_close(visible, np.float32(1))
    return 1 - alpha if is_image or border.min() > 0.5 or (alpha.mean() > 0.5 and not is_white) else alpha


def _is_flat(colors: ImageArray) -> bool:
    return not len(colors) or _is_close(colors, np.median(colors, 0))


def _is_close(colors: ImageArray, expected: ImageArray | np.float32) -> bool:
    outlier_count = (reduce_channel_max(np.abs(colors - expected)) > MAX_COLOR_DISTANCE).sum()
    return bool(outlier_count <= MAX_OUTLIER_FRACTION * len(colors))
