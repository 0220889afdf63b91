"""Stroke transfer: inpaints the old print, and draws the reference's print on the image's own background."""

from __future__ import annotations

import numpy as np

from ..imaging.conversion import to_gray
from ..imaging.filters import apply_gaussian_blur
from ..imaging.morphology import compute_distance_transform
from ..imaging.types import BinaryMask, ImageArray, Mask
from .layers import PrintLayers
from .photometric import (
    estimate_blur_sigma,
    estimate_gain,
    estimate_shading,
    find_stroke_direction,
    has_wrong_color,
    match_saturation,
    synthesize_noise,
)
from .segmentation import NO_PRINT_REASON, TransferError


def replace_strokes(layers: PrintLayers, scale: float) -> tuple[ImageArray, Mask]:
    """Return the pixels and the opacity of the patch. `scale` is the factor by which the image was enlarged."""
    strokes = layers.old.strokes | layers.new.strokes
    if not strokes.any():
        raise TransferError(NO_PRINT_REASON)
    margin = layers.stroke_margin
    to_strokes = compute_distance_transform(strokes)
    to_others = compute_distance_transform(layers.old.others)
    own_mask = to_strokes <= np.minimum(margin, to_others)
    pixels = layers.background + synthesize_noise(layers.background, layers.background_mask) * (
        ~layers.background_mask[..., None]
    )
    sigma = 0.0
    if layers.new.strokes.any():
        neighbor_mask = (to_others <= margin) & (compute_distance_transform(layers.new.others) <= margin) & ~own_mask
        sigma, is_smeared = estimate_blur_sigma(
            layers.image - layers.background,
            layers.reference - layers.reference_background,
            own_mask,
            neighbor_mask,
            layers.line_thickness,
        )
        sigma = min(sigma, 0.5) if scale > 1 else sigma
        pixels += _render_print(layers, own_mask, sigma, is_smeared or scale > 1)
    opacity = np.clip((margin + 1.5 + sigma - to_strokes) / 1.5, 0, 1)
    # A neighbor takes over halfway to it.
    opacity *= np.clip((to_others - to_strokes) / 1.5 + 0.5, 0, 1)
    opacity = np.where(strokes, 1, opacity) * np.clip(compute_distance_transform(layers.old.other_surfaces), 0, 1)
    return np.clip(pixels, 0, 1, dtype=np.float32), opacity.astype(np.float32)


def _render_print(layers: PrintLayers, own_mask: BinaryMask, sigma: float, is_smeared: bool) -> ImageArray:
    """Return the new print layer in the image's light."""
    shading = estimate_shading(layers.background, layers.reference_background, own_mask)
    background_color, reference_color = (
        np.median(each[own_mask], 0) for each in (layers.background, layers.reference_background)
    )
    exposure, cast = estimate_gain(background_color, reference_color)
    new_layer = apply_gaussian_blur(layers.new_layer, sigma)
    old_layer = layers.image - layers.background
    old_magnitude, new_magnitude = (np.linalg.norm(each[own_mask], axis=1) for each in (old_layer, new_layer * shading))
    peak_ratio = np.percentile(old_magnitude, 97) / (np.percentile(new_magnitude, 97) + 1e-6)
    mass_ratio = old_magnitude.sum() / (new_magnitude.sum() + 1e-6)
    has_old_print = layers.old.strokes.any() and 0.25 * min(exposure, 1) < max(peak_ratio, mass_ratio) < 4

    if not layers.has_single_color:
        gain, offset = _estimate_tone_curve(layers, exposure, cast) if has_old_print else (min(exposure, 1.2) * cast, 0)
        coverage = layers.new_coverage[..., None]
        premultiplied = layers.new_layer * gain + coverage * (layers.reference_background * gain + offset)
        if has_old_print:
            premultiplied = match_saturation(
                premultiplied, layers.reference[layers.new.strokes] * gain, layers.image[layers.old.strokes]
            )
        return apply_gaussian_blur(premultiplied * shading - coverage * layers.background, sigma)

    direction = find_stroke_direction(layers.new_layer[layers.new.strokes])
    solid_strength = np.percentile((layers.new_layer @ direction)[layers.new.strokes], 90)
    coverage = (new_layer @ direction)[..., None] / solid_strength
    color = ((reference_color + solid_strength * direction) * min(exposure, 1.2) * np.sqrt(cast)).clip(0, 1)
    if has_old_print:
        old_direction = find_stroke_direction(old_layer[layers.old.strokes])
        # A smear keeps its mass and loses its peaks.
        smeared_gain = max(peak_ratio, min(mass_ratio, 1))
        # Thick strokes reach their full color, so their peak alone is reliable.
        max_gain = peak_ratio * np.interp(layers.thickness, (20, 36), (1.2, 1))
        gain = smeared_gain if is_smeared else np.clip((peak_ratio * mass_ratio) ** 0.5, peak_ratio, max_gain)
        old_color = background_color + gain * solid_strength * old_direction
        if old_direction @ direction > 0.5 and not has_wrong_color(old_color, color, background_color):
            color = old_color
    # A highlight brightens the print as it does the background, but a change of the background's hue does not tint it.
    deviation = layers.background - background_color * shading
    return coverage * ((color - background_color) * shading - deviation + deviation.mean(2, keepdims=True))


def _estimate_tone_curve(layers: PrintLayers, exposure: float, cast: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the gain and the offset that give multicolor print the brightness of the old print."""
    old_colors, new_colors = layers.image[layers.old.strokes], layers.reference[layers.new.strokes]
    (old_low, old_high), (new_low, new_high) = (
        np.percentile(to_gray(each), [10, 92]) for each in (old_colors, new_colors)
    )
    offset = float(np.clip(old_low - new_low * old_high / max(new_high, 0.05), 0, 0.1))
    brightness = np.clip((old_high - offset) / max(new_high, 0.05), 0.4 * min(exposure, 1), 1.15 * max(exposure, 1))
    # Wrong artwork can be darker or brighter than the right one, so the background's exposure counts too.
    brightness = brightness**0.6 * exposure**0.4
    _, print_cast = estimate_gain(old_colors.mean(0), new_colors.mean(0))
    # A cast is applied only as far as the background and the print both show it.
    return brightness * np.median([np.ones(3), cast, print_cast], 0).astype(np.float32), offset
