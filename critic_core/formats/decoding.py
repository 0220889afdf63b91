"""Decoders: pillow-heif for HEIC, Pillow for BMP, PDFium for PDF, and libvips for the other formats."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import BmpImagePlugin, Image, ImageOps, JpegImagePlugin, PngImagePlugin

from ..errors import CriticError
from ..imaging.geometry import Size
from ..utils.validation import check_size, check_view_count
from . import png_chunks
from .color import ColorSpace, Samples
from .libvips import import_pyvips
from .metadata import (
    DESCRIPTIVE_TAGS,
    ORIENTATION_TAG,
    PNG_COLOR_TYPES,
    PNG_TEXT_TYPES,
    XMP_KEYWORD,
    Metadata,
    clean_exif,
    clean_photoshop_resources,
    clean_xmp,
    extract_raw_exif,
)

# The longer side of a rendered PDF page, in pixels.
PDF_RENDER_SIZE = 3000

_CHANNEL_COUNTS = {"b-w": 1, "grey16": 1, "srgb": 3, "rgb": 3, "rgb16": 3, "cmyk": 4}
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")


@dataclass(frozen=True, eq=False)
class Raster:
    """The upright samples of an image, with alpha last, in the file's depth and color space."""

    samples: Samples
    color_space: ColorSpace
    metadata: Metadata = Metadata()  # noqa: RUF009 (immutable)
    frame_count: int = 1
    is_jpeg: bool = False

    @property
    def has_alpha(self) -> bool:
        return self.samples.shape[2] > self.color_space.channel_count


def is_pdf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(5) == b"%PDF-"


def decode_file(path: Path) -> Raster:
    """Decode the first frame. The format is identified by content, and the size is checked from the header."""
    with path.open("rb") as file:
        header = file.read(32)
        file.seek(0)
        if header.startswith(b"%PDF-"):
            raise CriticError(f"{path} is a PDF, which is accepted only as a reference.")
        if header.startswith(b"BM"):
            # The plugin's class skips Pillow's pixel limit, which is below the project's.
            return decode_pil_image(BmpImagePlugin.BmpImageFile(file), str(path))
        if header[4:8] == b"ftyp" and header[8:12] in _HEIC_BRANDS and b"avif" not in header:
            return _decode_heic(file, path)
        return _decode_with_libvips(file, path)


def decode_pil_image(image: Image.Image, name: str) -> Raster:
    check_size(Size(*image.size), name)
    upright = ImageOps.exif_transpose(image)
    if upright.mode == "I" or upright.mode.startswith("I;16"):
        samples = np.asarray(upright).clip(0, 65535).astype(np.uint16)
    elif upright.mode == "CMYK":
        samples = np.asarray(upright)
    elif upright.mode == "F":
        raise CriticError(f"{name}: PIL mode F has no defined range. Pass a NumPy array with values in [0, 1].")
    else:
        samples = np.asarray(upright.convert("RGBA" if upright.has_transparency_data else "RGB"))
        if upright.mode in ("L", "LA") and upright.info.get("icc_profile"):
            samples = np.delete(samples, [1, 2], 2)
    samples = np.atleast_3d(samples)
    channel_count = 4 if upright.mode == "CMYK" else 1 if samples.shape[2] < 3 else 3
    chunks = PngImagePlugin.PngInfo()
    for keyword, text in getattr(image, "text", {}).items():
        chunks.add_text(keyword, text)
    raw_exif, text_chunks = extract_raw_exif([chunk[:2] for chunk in chunks.chunks])
    exif = _encode_descriptive_tags(image.getexif()) if image.format == "TIFF" else image.info.get("exif") or raw_exif
    metadata = replace(_read_info(image.info | {"exif": exif}), png_chunks=_drop_xmp_chunk(text_chunks))
    return Raster(samples, ColorSpace.from_embedded_profile(channel_count, image.info.get("icc_profile")), metadata)


def render_pdf(path: Path) -> list[Raster]:
    """Render each page on white, as a viewer shows it."""
    import pypdfium2

    with pypdfium2.PdfDocument(path) as document:
        check_view_count(len(document))
        pages = (page.render(scale=PDF_RENDER_SIZE / max(page.get_size()), draw_annots=False) for page in document)
        return [decode_pil_image(page.to_pil(), str(path)) for page in pages]


def read_channel_count(path: Path) -> int | None:
    """Return the number of color channels from the header of a file that libvips reads."""
    return _CHANNEL_COUNTS.get(_open_with_libvips(path).interpretation)


def _open_with_libvips(path: Path) -> Any:
    pyvips = import_pyvips()
    # `Image.new_from_file` would parse brackets in the name as options, and would cache the image.
    source = pyvips.Source.new_from_file(os.fsencode(path))
    return pyvips.Image.new_from_source(source, "", fail_on="truncated", access="sequential")


def _decode_with_libvips(file: BinaryIO, path: Path) -> Raster:
    image = _open_with_libvips(path)
    check_size(Size(image.width, image.height), str(path))
    if image.interpretation not in _CHANNEL_COUNTS or image.format not in ("uchar", "ushort"):
        raise CriticError(
            f"{path}: expected 8-bit or 16-bit RGB, gray or CMYK, got {image.interpretation} in {image.format} samples."
        )

    def get_field(name: str, default: Any = b"") -> Any:
        return image.get(name) if image.get_typeof(name) else default

    loader = image.get("vips-loader")
    # libvips names a JPEG's resource blocks `iptc-data`, as it does a TIFF's bare IPTC records.
    resources = (get_field("photoshop-data"), get_field("iptc-data"))[0 if loader.startswith("tiff") else 1 :]
    chunk_types = (*PNG_TEXT_TYPES, *PNG_COLOR_TYPES, b"acTL")
    chunks = png_chunks.read_chunks(file, chunk_types) if loader.startswith("png") else []
    raw_exif, chunks = extract_raw_exif(chunks)
    exif = _read_tiff_tags(file) if loader.startswith("tiff") else get_field("exif-data") or raw_exif
    orientation = _read_orientation(exif) if raw_exif else get_field("orientation", 1)
    samples = _apply_orientation(np.atleast_3d(image.numpy()), orientation)
    is_jpeg = loader.startswith(("jpeg", "uhdr"))
    animation_control = dict(chunks).get(b"acTL", b"")
    metadata = Metadata(
        exif=clean_exif(exif),
        xmp=clean_xmp(get_field("xmp-data")),
        photoshop=clean_photoshop_resources(*resources),
        png_chunks=_drop_xmp_chunk([chunk for chunk in chunks if chunk[0] != b"acTL"]),
        comment=_read_jpeg_comment(file) if is_jpeg else b"",
        dpi=(image.xres * 25.4, image.yres * 25.4),
    )
    return Raster(
        samples,
        ColorSpace.from_embedded_profile(_CHANNEL_COUNTS[image.interpretation], get_field("icc-profile-data")),
        metadata,
        frame_count=max(get_field("n-pages", 1), int.from_bytes(animation_control[:4])),
        is_jpeg=is_jpeg,
    )


def _decode_heic(file: BinaryIO, path: Path) -> Raster:
    import pillow_heif

    heif = pillow_heif.open_heif(file, convert_hdr_to_8bit=False)
    check_size(Size(*heif.size), str(path))
    # libheif applies the container's rotation, which overrides the EXIF orientation.
    samples = np.atleast_3d(np.array(heif))[:, : heif.size[0]]
    color_space = ColorSpace.from_embedded_profile(1 if samples.shape[2] < 3 else 3, heif.info.get("icc_profile"))
    return Raster(samples, color_space, _read_info(heif.info), frame_count=len(heif))


def _read_info(info: dict[Any, Any]) -> Metadata:
    """Return the metadata in the `info` of a Pillow or pillow-heif image."""
    dpi = tuple(map(float, info.get("dpi", ())))
    return Metadata(
        exif=clean_exif(info.get("exif") or b""),
        xmp=clean_xmp(info.get("xmp") or b""),
        photoshop=clean_photoshop_resources(b"", info.get("photoshop", {}).get(1028, b"")),
        dpi=(dpi[0], dpi[1]) if dpi and min(dpi) > 0 else None,
    )


def _read_tiff_tags(file: BinaryIO) -> bytes:
    """Return the descriptive tags of a TIFF file as EXIF."""
    tags = Image.Exif()
    file.seek(0)
    tags.load_from_fp(file)
    return _encode_descriptive_tags(tags)


def _encode_descriptive_tags(tags: Image.Exif) -> bytes:
    exif = Image.Exif()
    for tag in DESCRIPTIVE_TAGS:
        if isinstance(value := tags.get(tag), str):
            # Pillow decodes these as Latin-1, whatever their encoding.
            exif[tag] = value.encode("latin-1")
    return exif.tobytes() if exif else b""


def _read_orientation(exif: bytes) -> int:
    tags = Image.Exif()
    with contextlib.suppress(SyntaxError, ValueError):
        tags.load(exif)
    return tags.get(ORIENTATION_TAG, 1)


def _read_jpeg_comment(file: BinaryIO) -> bytes:
    file.seek(0)
    # Pillow rejects some files that libvips decodes, such as 12-bit ones.
    with contextlib.suppress(SyntaxError, OSError):
        return JpegImagePlugin.JpegImageFile(file).info.get("comment", b"")
    return b""


def _drop_xmp_chunk(chunks: list[png_chunks.Chunk]) -> tuple[png_chunks.Chunk, ...]:
    return tuple(chunk for chunk in chunks if not chunk[1].startswith(XMP_KEYWORD + b"\0"))


def _apply_orientation(samples: Samples, orientation: int) -> Samples:
    """Return `samples` upright. libvips' `autorot` would keep a decoded copy in its operation cache."""
    if orientation in (5, 6, 7, 8):
        samples = samples.swapaxes(0, 1)
    row_step = -1 if orientation in (3, 4, 7, 8) else 1
    column_step = -1 if orientation in (2, 3, 6, 7) else 1
    return np.ascontiguousarray(samples[::row_step, ::column_step])
