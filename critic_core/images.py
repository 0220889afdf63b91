"""Reading and writing images. An output keeps the input's depth, alpha, profile, metadata and unchanged samples."""

from __future__ import annotations

import functools
from contextlib import suppress
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from .errors import CriticError
from .formats import decoding, encoding
from .formats.color import ColorSpace, Samples, normalize_samples, quantize_values
from .formats.decoding import Raster
from .formats.libvips import translate_image_errors
from .imaging.geometry import Size
from .imaging.resampling import resize_image
from .imaging.types import ImageArray, Mask
from .utils.files import write_atomically


@dataclass(frozen=True, eq=False)
class ImageFile:
    """An image as upright sRGB `pixels`, and the `raster` from which it is written back."""

    # None for an image that came from no file.
    path: Path | None
    pixels: ImageArray
    # None for a floating-point array, which is quantized only if it is written.
    decoded_raster: Raster | None = None

    @classmethod
    def from_raster(cls, raster: Raster, path: Path | None = None) -> ImageFile:
        channel_count = raster.color_space.channel_count
        if raster.color_space == ColorSpace(3):
            return cls(path, normalize_samples(raster.samples), raster)
        pixels = raster.color_space.to_srgb(raster.samples[..., :channel_count])
        if raster.has_alpha:
            pixels = np.dstack([pixels, normalize_samples(raster.samples[..., channel_count])])
        return cls(path, pixels, raster)

    @functools.cached_property
    def raster(self) -> Raster:
        return self.decoded_raster or _quantize_pixels(self.pixels)

    @property
    def samples(self) -> Samples:
        return self.raster.samples

    @property
    def name(self) -> str:
        return str(self.path or "the image")

    def check_writable(self, path: Path) -> None:
        """Raise if the format of `path` would lose a property of this image."""
        if self.raster.frame_count > 1:
            raise CriticError(
                f"{self.name} has {self.raster.frame_count} frames or pages, and an output holds only one. "
                "Save each as a file of its own."
            )
        if feature := encoding.find_unsupported_feature(self.raster, encoding.get_format(path)):
            suffix = ".tif" if self.raster.color_space.channel_count == 4 else ".png"
            raise CriticError(f"{path} cannot hold the {feature} of {self.name}. Use the suffix {suffix}.")

    def resize(self, size: Size) -> ImageFile:
        """Return this image at `size`, in the same depth and color space."""
        if size == Size.from_image(self.samples):
            return self
        samples = quantize_values(
            np.atleast_3d(resize_image(normalize_samples(self.samples), size)), self.samples.dtype
        )
        return ImageFile.from_raster(replace(self.raster, samples=samples, is_jpeg=False), self.path)

    def apply_edit(self, pixels: ImageArray, mask: Mask) -> Raster:
        """Return the raster with sRGB `pixels` where `mask` is above 0, or everywhere if `pixels` has another size."""
        color_space = self.raster.color_space
        is_resized = Size.from_image(pixels) != Size.from_image(self.pixels)
        if is_resized and color_space == ColorSpace(3):
            return replace(self.raster, samples=quantize_values(pixels, self.samples.dtype), is_jpeg=False)
        if not is_resized and not mask.any():
            return self.raster
        resized = self.resize(Size.from_image(pixels))
        # Both indices select a (rows, columns, channels) array.
        index = np.s_[:, :] if is_resized else tuple(axis[None] for axis in np.nonzero(mask > 0))
        samples = resized.samples.copy()
        color_index = (*index, slice(color_space.channel_count))
        before, after = resized.pixels[index][..., :3], pixels[index][..., :3]
        samples[color_index] = color_space.apply_srgb_edit(samples[color_index], before, after)
        return replace(self.raster, samples=samples, is_jpeg=False)

    def is_copied(self, path: Path, pixels: ImageArray, mask: Mask) -> bool:
        """Return whether the output is a copy of the input file: an unchanged JPEG, which encoding would degrade."""
        is_unchanged = pixels.shape == self.pixels.shape and not (mask > 0).any()
        return is_unchanged and self.raster.is_jpeg and encoding.get_format(path) == "JPEG"

    def encode(self, path: Path, pixels: ImageArray, mask: Mask) -> bytes:
        """Return the edited image in the format of `path`."""
        self.check_writable(path)
        with translate_image_errors(f"Cannot write {path}"):
            if self.path and self.is_copied(path, pixels, mask):
                return self.path.read_bytes()
            return encoding.encode_raster(self.apply_edit(pixels, mask), encoding.get_format(path))

    def write(self, path: str | PathLike[str], pixels: ImageArray, mask: Mask) -> None:
        write_atomically(Path(path), self.encode(Path(path), pixels, mask))


def read(path: str | PathLike[str]) -> ImageFile:
    """Read the first frame of an image file."""
    path = Path(path)
    with translate_image_errors(f"Cannot read {path}"):
        return ImageFile.from_raster(decoding.decode_file(path), path)


def read_views(path: str | PathLike[str]) -> list[ImageFile]:
    """Read a reference file: an image, or a PDF with one view on each page."""
    path = Path(path)
    with translate_image_errors(f"Cannot read {path}"):
        rasters = decoding.render_pdf(path) if decoding.is_pdf(path) else [decoding.decode_file(path)]
        return [ImageFile.from_raster(raster, path) for raster in rasters]


def from_pil_image(image: Image.Image) -> ImageFile:
    """Convert `image` with its orientation, profile and metadata."""
    filename = getattr(image, "filename", None)
    path = Path(filename).absolute() if filename else None
    name = str(path or "the PIL image")
    with translate_image_errors(f"Cannot read {name}"):
        return ImageFile.from_raster(decoding.decode_pil_image(image, name), path)


def from_array(values: NDArray[np.generic]) -> ImageArray:
    """Convert gray, RGB or RGBA values, channels last. A float32 color image is not copied."""
    array: NDArray = np.atleast_3d(values)
    if array.ndim != 3 or array.shape[2] not in (1, 3, 4):
        raise CriticError(f"image: expected shape (height, width) or (height, width, 1, 3 or 4), got {values.shape}.")
    pixels = normalize_samples(array) if array.dtype in (np.uint8, np.uint16) else array.astype(np.float32, copy=False)
    # A VAE or a resize often overshoots 1 slightly.
    if not (maximum := pixels.max(initial=0)) <= 2:
        raise CriticError(
            f"image: expected uint8, uint16, or float values in [0, 1], got dtype={values.dtype} with max={maximum}."
        )
    return np.repeat(pixels, 3, 2) if pixels.shape[2] == 1 else pixels


def wrap_array(values: NDArray[Any]) -> ImageFile:
    """Return an array as an sRGB `ImageFile`, which is written with 16 bits if it is uint16 and otherwise with 8."""
    pixels = from_array(values)
    return ImageFile(None, pixels, _quantize_pixels(pixels, np.uint16) if values.dtype == np.uint16 else None)


def encode_pixels(path: Path, pixels: NDArray[np.floating]) -> bytes:
    """Return an image or a mask as 8-bit sRGB in the format of `path`."""
    raster = _quantize_pixels(pixels)
    ImageFile(None, pixels.astype(np.float32, copy=False), raster).check_writable(path)
    with translate_image_errors(f"Cannot write {path}"):
        return encoding.encode_raster(raster, encoding.get_format(path))


def write(path: str | PathLike[str], pixels: NDArray[np.floating]) -> None:
    """Write an image or a mask as 8-bit sRGB."""
    write_atomically(Path(path), encode_pixels(Path(path), pixels))


def get_lossless_suffix(path: Path) -> str:
    """Return the suffix of `path` if that format is written losslessly, or else that of the nearest such format."""
    if path.suffix.lower() in (".png", ".tif", ".tiff", ".webp"):
        return path.suffix.lower()
    # An unreadable file is reported when its job runs.
    with suppress(CriticError), translate_image_errors(str(path)):
        if path.is_file() and decoding.read_channel_count(path) == 4:
            return ".tif"
    return ".png"


def _quantize_pixels(pixels: NDArray[np.floating], dtype: type[np.unsignedinteger] = np.uint8) -> Raster:
    samples = quantize_values(np.atleast_3d(pixels), np.dtype(dtype))
    return Raster(samples, ColorSpace(1 if samples.shape[2] == 1 else 3))
