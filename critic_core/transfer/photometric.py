"""Matches the reference's print to the generated image's blur, light and noise.

A print layer is an image minus its background.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from ..imaging.conversion import to_gray
from ..imaging.filters import apply_gaussian_blur, compute_gradient_magnitude, reduce_channel_max
from ..imaging.types import BinaryMask, ImageArray, Mask

# The largest ratio between a channel's gain and the mean gain that a light source causes.
MAX_COLOR_CAST = 1.15
# Added to both terms of a ratio of intensities, because dark pixels say little about the light.
DARK_OFFSET = 0.1
# The chroma distance above which old print has a wrong color, rather than the scene's light.
MAX_CHROMA_ERROR = 0.1
# The hue distance up to which two areas of one image belong to one surface.
MAX_SURFACE_HUE_DISTANCE = 0.2
MIN_SATURATION_RATIO = 0.7
# The full measured blur makes small print illegible, and slightly sharper print does not look pasted.
BLUR_FRACTION = 0.75
# The fraction rises from 0 over this range of thicknesses. The pixel grid alone blurs the thinnest print.
BLUR_THICKNESS_RANGE = (6, 16)


def estimate_blur_sigma(
    old_layer: ImageArray, new_layer: ImageArray, own_mask: BinaryMask, neighbor_mask: BinaryMask, thickness: float
) -> tuple[float, bool]:
    """Return the blur that matches the new print to the edges of the image, and whether the old print is smeared."""
    old_magnitude, new_magnitude = (np.linalg.norm(layer, axis=-1) for layer in (old_layer, new_layer))
    sigmas = np.linspace(0, 0.5 + 0.05 * thickness, 8)
    magnitudes = [old_magnitude, *(apply_gaussian_blur(new_magnitude, sigma) for sigma in sigmas)]
    gradients = [compute_gradient_magnitude(magnitude) for magnitude in magnitudes]

    def match_sigma(mask: BinaryMask) -> float:
        old_steepness, *steepnesses = (
            np.percentile(gradient[mask], 95) / (np.percentile(magnitude[mask], 97) + 1e-6)
            for gradient, magnitude in zip(gradients, magnitudes, strict=True)
        )
        return float(sigmas[np.abs(np.subtract(steepnesses, old_steepness)).argmin()])

    own_sigma = match_sigma(own_mask)
    # Garbled glyphs are softer than the lens would make them, so neighboring print is the better measure.
    has_neighbors = neighbor_mask.sum() > 0.05 * own_mask.sum()
    lens_sigma = match_sigma(neighbor_mask) if has_neighbors else 0.3 + 0.015 * thickness
    is_blurred = bool(own_sigma > lens_sigma + 0.5 or own_sigma == sigmas[-1] > lens_sigma)
    fraction = float(np.interp(thickness, BLUR_THICKNESS_RANGE, (0, BLUR_FRACTION)))
    return fraction * min(own_sigma, lens_sigma + 0.15), is_blurred


def estimate_shading(background: ImageArray, reference_background: ImageArray, mask: BinaryMask) -> ImageArray:
    """Return the ratio of the two backgrounds' brightness, relative to its median within `mask`, with one channel."""
    value, reference_value = (reduce_channel_max(each) for each in (background, reference_background))
    # On a dark surface, variations are reflections rather than shading.
    offset = max(0.01, 0.4 - 0.8 * float(np.median(value[mask])))
    ratio = apply_gaussian_blur((value + offset) / (reference_value + offset), 2)
    return np.clip(ratio / np.median(ratio[mask]), 0.6, 1.4)[..., None]


def estimate_gain(color: NDArray, reference_color: NDArray) -> tuple[float, NDArray[np.float32]]:
    """Return the exposure ratio between two colors of one surface, and the plausible part of their color cast."""
    exposure = float((color.mean() + DARK_OFFSET) / (reference_color.mean() + DARK_OFFSET))
    cast = (color + DARK_OFFSET) / (reference_color + DARK_OFFSET) / exposure
    return exposure, np.clip(cast, 1 / MAX_COLOR_CAST, MAX_COLOR_CAST).astype(np.float32)


def compute_hue_distance(colors: NDArray, color: NDArray) -> NDArray:
    """Return the range of the channels' log ratios of (..., 3) `colors` to `color`, which shading leaves near 0."""
    return np.ptp(np.log((colors + DARK_OFFSET) / (color + DARK_OFFSET)), axis=-1)


def find_stroke_direction(colors: NDArray) -> NDArray[np.float32]:
    """Return the dominant unit direction of a print layer's (n, 3) `colors`."""
    mean = np.square(colors).sum(1) @ colors
    return (mean / (np.linalg.norm(mean) + 1e-9)).astype(np.float32)


def measure_color_spread(colors: NDArray, direction: NDArray) -> float:
    """Return how far the (n, 3) `colors` of a print layer lie from `direction`, relative to their contrast."""
    strength = (colors @ direction).clip(0)
    residuals = np.linalg.norm(colors - strength[:, None] * direction, axis=1)
    return float(np.percentile(residuals, 92) / (np.percentile(strength, 90) + 1e-6))


def match_saturation(image: ImageArray, colors: NDArray, target_colors: NDArray) -> ImageArray:
    """Desaturate `image` as far as the (n, 3) `target_colors` are paler than `colors`, within a limit."""
    saturation, target = (np.ptp(each, axis=1).mean() + 0.02 for each in (colors, target_colors))
    luma = to_gray(image)[..., None]
    return luma + (image - luma) * np.float32(np.clip(target / saturation, MIN_SATURATION_RATIO, 1))


def has_wrong_color(color: NDArray, expected_color: NDArray, background_color: NDArray) -> bool:
    """Return whether the chroma of `color` is not a paler or stronger version of that of `expected_color`."""
    # Blur and the scene's light mix the background's hue into thin print.
    mixtures = expected_color + np.linspace(0, 0.5, 3)[:, None] * (background_color - expected_color)
    errors = compute_chroma_errors(color[None], mixtures, (0.4, 1.6))
    return bool(errors.min() > MAX_CHROMA_ERROR * (0.7 + color.max()))


def compute_chroma_errors(colors: NDArray, expected_colors: NDArray, saturation_range: tuple[float, float]) -> NDArray:
    """Return the chroma distances of (n, 3) `colors` to `expected_colors`, at the best saturation within the range."""
    chroma, expected = (each - each.mean(1, keepdims=True) for each in (colors, expected_colors))
    saturation = (chroma * expected).sum(1) / (np.square(expected).sum(1) + 1e-9)
    return np.linalg.norm(chroma - saturation.clip(*saturation_range)[:, None] * expected, axis=1)


def synthesize_noise(background: ImageArray, known_mask: BinaryMask) -> ImageArray:
    """Synthesize noise by sampling the high-pass residual (sigma 1 px) of the pixels in `known_mask`."""
    residuals = (background - apply_gaussian_blur(background, 1.0))[known_mask]
    magnitudes: Mask = np.abs(residuals).max(1)
    samples = residuals[magnitudes <= 3 * np.median(magnitudes)]
    return samples[np.random.default_rng(0).integers(len(samples), size=known_mask.shape)]
