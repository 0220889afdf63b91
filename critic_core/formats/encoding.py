"""Encoders for PNG, TIFF, WebP and JPEG, each with all the metadata that its format can hold."""

from __future__ import annotations

import io
import struct
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from ..errors import CriticError
from . import png_chunks
from .decoding import Raster
from .libvips import import_pyvips
from .metadata import DESCRIPTIVE_TAGS, EXIF_PREFIX, PHOTOSHOP_PREFIX, XMP_KEYWORD
from .suffixes import OUTPUT_FORMATS

JPEG_QUALITY = 95

_XMP_TAG, _PHOTOSHOP_TAG = 700, 34377
_MAX_JPEG_SEGMENT_LENGTH = 65535


def get_format(path: Path) -> str:
    if path.suffix.lower() not in OUTPUT_FORMATS:
        raise CriticError(f"Cannot write {path}: expected one of the suffixes {', '.join(OUTPUT_FORMATS)}.")
    return OUTPUT_FORMATS[path.suffix.lower()]


def find_unsupported_feature(raster: Raster, file_format: str) -> str | None:
    """Return the name of a property of `raster` that `file_format` cannot store."""
    color_space = raster.color_space
    if raster.samples.dtype == np.uint16 and file_format in ("JPEG", "WEBP"):
        return "16-bit depth"
    if raster.has_alpha and file_format == "JPEG":
        return "transparency"
    if color_space.channel_count == 4 and file_format in ("PNG", "WEBP"):
        return "CMYK colors"
    if color_space.channel_count == 1 and color_space.profile and file_format == "WEBP":
        return "gray profile"
    return None


def encode_raster(raster: Raster, file_format: str) -> bytes:
    return _ENCODERS[file_format](raster)


def _encode_png(raster: Raster) -> bytes:
    metadata, profile = raster.metadata, raster.color_space.profile
    interpretation = raster.color_space.get_interpretation(raster.samples.dtype)
    image = import_pyvips().Image.new_from_array(raster.samples, interpretation=interpretation)
    horizontal_dpi, vertical_dpi = metadata.dpi or (72, 72)
    image = image.copy(xres=horizontal_dpi / 25.4, yres=vertical_dpi / 25.4)
    chunks = list(metadata.png_chunks)
    if profile:
        chunks.append((b"iCCP", b"ICC profile\0\0" + zlib.compress(profile)))
    if metadata.comment:
        chunks.append((b"iTXt", b"Comment" + bytes(5) + metadata.comment.decode(errors="replace").encode()))
    if metadata.exif:
        chunks.append((b"eXIf", metadata.exif))
    if metadata.xmp:
        chunks.append((b"iTXt", XMP_KEYWORD + bytes(5) + metadata.xmp))
    if blocks := metadata.photoshop:
        # PNG defines no chunk for IPTC. ImageMagick and ExifTool read this one.
        chunks.append((b"tEXt", f"Raw profile type iptc\0\niptc\n{len(blocks):8}\n{blocks.hex()}\n".encode()))
    return png_chunks.insert_chunks(image.pngsave_buffer(compression=4, filter="up", keep="none"), chunks)


def _encode_tiff(raster: Raster) -> bytes:
    """Encode with tifffile, because libvips writes no descriptive tags and Pillow no 16-bit color."""
    import tifffile

    metadata = raster.metadata
    exif = Image.Exif()
    exif.load(metadata.exif)
    strings = {tag: value.encode("latin-1") for tag in DESCRIPTIVE_TAGS if isinstance(value := exif.get(tag), str)}
    blobs = {_XMP_TAG: metadata.xmp, _PHOTOSHOP_TAG: metadata.photoshop}
    buffer = io.BytesIO()
    tifffile.imwrite(
        buffer,
        raster.samples[..., 0] if raster.samples.shape[2] == 1 else raster.samples,
        photometric={1: "minisblack", 3: "rgb", 4: "separated"}[raster.color_space.channel_count],
        planarconfig="contig",
        extrasamples=["unassalpha"] if raster.has_alpha else None,
        compression="zlib",
        compressionargs={"level": 1},
        predictor=True,
        iccprofile=raster.color_space.profile,
        resolution=metadata.dpi or (72, 72),
        resolutionunit="inch",
        description=strings.pop(270, None),
        software=strings.pop(305, False),
        metadata=None,
        extratags=[(tag, "s", 0, value, True) for tag, value in strings.items()]
        + [(tag, "B", len(value), value, True) for tag, value in blobs.items() if value],
    )
    return buffer.getvalue()


def _encode_webp(raster: Raster) -> bytes:
    return _encode_with_pillow(raster, "WEBP", lossless=True, exact=True, method=0, quality=25)


def _encode_jpeg(raster: Raster) -> bytes:
    payload = PHOTOSHOP_PREFIX + raster.metadata.photoshop
    if len(payload) + 2 > _MAX_JPEG_SEGMENT_LENGTH:
        raise ValueError("the Photoshop resources do not fit in a JPEG segment. Use the suffix .png or .tif")
    segment = struct.pack(">HH", 0xFFED, len(payload) + 2) + payload if raster.metadata.photoshop else b""
    dpi = raster.metadata.dpi or (72, 72)
    options = {"quality": JPEG_QUALITY, "subsampling": 0, "comment": raster.metadata.comment}
    return _encode_with_pillow(raster, "JPEG", extra=segment, dpi=dpi, **options)


def _encode_with_pillow(raster: Raster, file_format: str, **options: object) -> bytes:
    """Encode with Pillow, which writes EXIF as given. libvips would truncate a workflow stored in it."""
    height, width, channel_count = raster.samples.shape
    mode = "CMYK" if raster.color_space.channel_count == 4 else ("L", "LA", "RGB", "RGBA")[channel_count - 1]
    buffer = io.BytesIO()
    Image.frombytes(mode, (width, height), raster.samples.tobytes()).save(
        buffer,
        file_format,
        icc_profile=raster.color_space.profile,
        exif=raster.metadata.exif and EXIF_PREFIX + raster.metadata.exif,
        xmp=raster.metadata.xmp,
        **options,
    )
    return buffer.getvalue()


_ENCODERS: dict[str, Callable[[Raster], bytes]] = {
    "PNG": _encode_png,
    "TIFF": _encode_tiff,
    "WEBP": _encode_webp,
    "JPEG": _encode_jpeg,
}
