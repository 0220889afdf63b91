"""Conversion between a file's samples and the core's floating-point sRGB."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..imaging.conversion import to_gray
from .libvips import import_pyvips

# uint8 or uint16, channels last.
Samples = NDArray[np.unsignedinteger]
FloatArray = NDArray[np.float32]

# The color space signature in an ICC profile's header, by channel count.
_ICC_SIGNATURES = {1: b"GRAY", 3: b"RGB ", 4: b"CMYK"}
# The sRGB difference at which an edit keeps 1/e of what sRGB cannot represent.
_RESIDUAL_SIGMA = 0.15


@dataclass(frozen=True)
class ColorSpace:
    """Gray, RGB or CMYK, with an optional ICC profile."""

    channel_count: int
    profile: bytes | None = None

    @classmethod
    def from_embedded_profile(cls, channel_count: int, profile: bytes | None) -> ColorSpace:
        """Ignore a profile of another color space, as viewers do. Editors leave one after a conversion to gray."""
        is_applicable = profile and profile[16:20] == _ICC_SIGNATURES[channel_count]
        return cls(channel_count, profile if is_applicable else None)

    def get_interpretation(self, dtype: np.dtype) -> str:
        """Return libvips' name for samples of `dtype` in this color space."""
        names = {1: "grey16", 3: "rgb16"} if dtype == np.uint16 else {1: "b-w", 3: "srgb"}
        return names.get(self.channel_count, "cmyk")

    def to_srgb(self, samples: Samples) -> FloatArray:
        """Convert (height, width, channel_count) samples."""
        if self.profile:
            pyvips = import_pyvips()
            image = pyvips.Image.new_from_array(samples, interpretation=self.get_interpretation(samples.dtype)).copy()
            image.set_type(pyvips.GValue.blob_type, "icc-profile-data", self.profile)
            return normalize_samples(image.icc_transform("srgb", embedded=True, depth=16).numpy())
        values = normalize_samples(samples)
        if self.channel_count == 4:
            return (1 - values[..., :3]) * (1 - values[..., 3:])
        return values if self.channel_count == 3 else np.repeat(values, 3, 2)

    def apply_srgb_edit(self, samples: Samples, before: FloatArray, after: FloatArray) -> Samples:
        """Return (height, width, channel_count) `samples` with their sRGB colors changed from `before` to `after`.

        sRGB cannot represent an out-of-gamut color or the split between black and colored ink. That residual is kept
        where the color barely changes, so that the edit has no seam.
        """
        residual_weight = np.exp(-((np.abs(after - before).max(-1, keepdims=True) / _RESIDUAL_SIGMA) ** 2))
        values = normalize_samples(samples)
        if self.profile:
            values = self._convert_from_srgb(after) + (values - self._convert_from_srgb(before)) * residual_weight
        elif self.channel_count == 4:
            max_black = 1 - after.max(-1, keepdims=True)
            black = max_black + np.minimum(values[..., 3:] - max_black, 0) * residual_weight
            values = np.dstack([1 - after / np.maximum(1 - black, 1e-6), black])
        else:
            values = after if self.channel_count == 3 else to_gray(after)[..., None]
        return quantize_values(values, samples.dtype)

    def _convert_from_srgb(self, colors: FloatArray) -> FloatArray:
        pyvips = import_pyvips()
        image = pyvips.Image.new_from_array(quantize_values(colors, np.dtype(np.uint16)), interpretation="rgb16")
        image = image.icc_import(input_profile="srgb", pcs="xyz").copy()
        image.set_type(pyvips.GValue.blob_type, "icc-profile-data", self.profile)
        return normalize_samples(image.icc_export(depth=16).numpy()).reshape(*colors.shape[:2], -1)


def normalize_samples(samples: Samples) -> FloatArray:
    return np.divide(samples, np.float32(np.iinfo(samples.dtype).max), dtype=np.float32)


def quantize_values(values: NDArray[np.floating], dtype: np.dtype) -> Samples:
    scaled = np.clip(values, np.float32(0), np.float32(1))
    scaled *= np.iinfo(dtype).max
    scaled += 0.5
    return scaled.astype(dtype)
