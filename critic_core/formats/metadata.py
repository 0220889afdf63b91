"""The metadata that an output inherits, without the thumbnails and the orientation of the input."""

from __future__ import annotations

import contextlib
import io
import re
import struct
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from .png_chunks import Chunk

EXIF_PREFIX = b"Exif\0\0"
PHOTOSHOP_PREFIX = b"Photoshop 3.0\0"
XMP_KEYWORD = b"XML:com.adobe.xmp"
PNG_TEXT_TYPES = (b"tEXt", b"zTXt", b"iTXt")
PNG_COLOR_TYPES = (b"gAMA", b"cHRM", b"sRGB", b"cICP", b"mDCV", b"cLLI")
# ImageDescription, Make, Model, Software, DateTime, Artist and Copyright, which EXIF and TIFF share.
DESCRIPTIVE_TAGS = (270, 271, 272, 305, 306, 315, 33432)

_RAW_EXIF_KEYWORDS = (b"Raw profile type exif", b"Raw profile type APP1")
_MAX_RAW_EXIF_LENGTH = 1 << 20
ORIENTATION_TAG = 274
# The tags of IFD1 with the offset and the length of a JPEG or an uncompressed thumbnail.
_THUMBNAIL_TAGS = ((513, 514), (273, 279))
_IPTC_RESOURCE = 1028
# Two thumbnails, and copies of the ICC profile, EXIF and XMP.
_DROPPED_RESOURCES = (1033, 1036, 1039, 1058, 1059, 1060)


@dataclass(frozen=True)
class Metadata:
    # A TIFF structure, without `EXIF_PREFIX`.
    exif: bytes = b""
    xmp: bytes = b""
    # Photoshop image resource blocks, which hold IPTC records and clipping paths.
    photoshop: bytes = b""
    # Text and color chunks, other than XMP.
    png_chunks: tuple[Chunk, ...] = ()
    # A JPEG's comment segment.
    comment: bytes = b""
    dpi: tuple[float, float] | None = None


def clean_exif(exif: bytes) -> bytes:
    """Return `exif` with orientation 1 and no thumbnail, or nothing if it is damaged.

    The bytes are edited in place. Serializing them again would corrupt maker notes and non-ASCII strings.
    """
    data = bytearray(exif.removeprefix(EXIF_PREFIX))
    byte_order = "<" if data.startswith(b"II") else ">"

    def read_integer(code: str, offset: int) -> int:
        return struct.unpack_from(byte_order + code, data, offset)[0]

    def iterate_entries(directory_offset: int) -> Iterator[tuple[int, int]]:
        """Yield the tag and the offset of each entry."""
        for index in range(read_integer("H", directory_offset)):
            offset = directory_offset + 2 + 12 * index
            yield read_integer("H", offset), offset

    try:
        first_offset = read_integer("I", 4)
        for tag, offset in iterate_entries(first_offset):
            if tag == ORIENTATION_TAG:
                struct.pack_into(byte_order + "HIHH", data, offset + 2, 3, 1, 1, 0)
        link_offset = first_offset + 2 + 12 * read_integer("H", first_offset)
        thumbnail_offset = read_integer("I", link_offset)
    except struct.error:
        return b""
    struct.pack_into("I", data, link_offset, 0)
    # Some editors cut the thumbnail's directory off and leave the link to it.
    with contextlib.suppress(struct.error):
        entries = iterate_entries(thumbnail_offset) if thumbnail_offset else ()
        values = {tag: read_integer("H" if read_integer("H", at + 2) == 3 else "I", at + 8) for tag, at in entries}
        for offset_tag, length_tag in _THUMBNAIL_TAGS:
            thumbnail = slice(values.get(offset_tag, 0), values.get(offset_tag, 0) + values.get(length_tag, 0))
            data[thumbnail] = bytes(len(data[thumbnail]))
    return bytes(data)


def extract_raw_exif(chunks: Sequence[Chunk]) -> tuple[bytes, list[Chunk]]:
    """Return the EXIF that ImageMagick and GIMP store as hexadecimal text, and the other chunks."""
    exif, other_chunks = b"", []
    for chunk_type, data in chunks:
        keyword, _, text = data.partition(b"\0")
        if chunk_type not in (b"tEXt", b"zTXt") or keyword not in _RAW_EXIF_KEYWORDS:
            other_chunks.append((chunk_type, data))
            continue
        with contextlib.suppress(ValueError, zlib.error):
            if chunk_type == b"zTXt":
                text = zlib.decompressobj().decompress(text[1:], _MAX_RAW_EXIF_LENGTH)
            # The profile's name and length precede the digits.
            exif = bytes.fromhex(b"".join(text.split()[2:]).decode())
    return exif, other_chunks


def clean_xmp(xmp: bytes) -> bytes:
    """Return `xmp` with orientation 1 and no thumbnail."""
    xmp = re.sub(rb"<(x[ma]p:Thumbnails)(?:\s[^>]*)?(?<!/)>.*?</\1>", b"", xmp, flags=re.DOTALL)
    return re.sub(rb"""(tiff:Orientation(?:=["']|>))\d""", rb"\g<1>1", xmp)


def clean_photoshop_resources(blocks: bytes, iptc: bytes = b"") -> bytes:
    """Return the resource `blocks` without thumbnails, and with the `iptc` records if there are any."""
    if not (blocks or iptc):
        return b""
    from psd_tools.psd.image_resources import ImageResource

    resources = {}
    stream = io.BytesIO(blocks.removeprefix(PHOTOSHOP_PREFIX))
    # psd-tools raises these at the end of the blocks, or at a damaged one.
    with contextlib.suppress(OSError, ValueError, AssertionError, struct.error):
        while True:
            resource = ImageResource.read(stream)
            resources[resource.key] = resource
    if iptc:
        resources[_IPTC_RESOURCE] = ImageResource(key=_IPTC_RESOURCE, data=iptc)
    return b"".join(resource.tobytes() for key, resource in resources.items() if key not in _DROPPED_RESOURCES)
