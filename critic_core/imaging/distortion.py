"""Random elastic distortion, which simulates garbled glyphs."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from .filters import apply_gaussian_blur
from .geometry import Box
from .resampling import make_pixel_grid, remap_image
from .types import ImageArray


def apply_elastic_transform(
    image: ImageArray, box: Box, rng: np.random.Generator, sigma: float, amplitude: float | NDArray[np.floating]
) -> ImageArray:
    """Return the pixels of `box`, displaced by white noise that is smoothed with `sigma`.

    `amplitude` is the standard deviation of the displacement in pixels: a scalar, or of shape (height, width, 1).
    """
    field = apply_gaussian_blur(rng.standard_normal((box.height, box.width, 2)), sigma)
    return remap_image(image, make_pixel_grid(box) + field / field.std() * amplitude)
