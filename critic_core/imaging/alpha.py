"""Alpha compositing."""

from __future__ import annotations

import numpy as np

from .conversion import to_gray
from .types import ImageArray


def flatten_alpha(image: ImageArray, background: float | None = None) -> ImageArray:
    """Return RGB, composited over the gray level `background` (default: `select_background_value`)."""
    if image.shape[2] == 3:
        return image
    if background is None:
        background = select_background_value(image)
    alpha = image[..., 3:]
    return np.asarray(image[..., :3] * alpha + (1 - alpha) * background, np.float32)


def select_background_value(image: ImageArray) -> float:
    """Return 1 (white), or 0 (black) if the opaque pixels are almost all white and would vanish on white."""
    if image.shape[2] == 3:
        return 1.0
    stride = max(1, min(image.shape[:2]) // 256)
    subsampled = image[::stride, ::stride]
    opaque_luma = to_gray(subsampled)[subsampled[..., 3] > 0.5]
    return 0.0 if opaque_luma.size and np.percentile(opaque_luma, 2) > 0.75 else 1.0
