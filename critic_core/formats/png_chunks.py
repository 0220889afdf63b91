"""Raw PNG chunks. libvips rewrites text as zTXt, which ComfyUI cannot read, and drops the color chunks."""

import os
import struct
import zlib
from collections.abc import Collection, Iterable
from typing import BinaryIO

SIGNATURE = b"\x89PNG\r\n\x1a\n"
# The signature and the IHDR chunk.
_HEADER_LENGTH = 33

# The type and the data.
Chunk = tuple[bytes, bytes]


def read_chunks(file: BinaryIO, chunk_types: Collection[bytes]) -> list[Chunk]:
    """Return the chunks of the given types, without reading the others."""
    chunks = []
    file.seek(len(SIGNATURE))
    while len(header := file.read(8)) == 8:
        length, chunk_type = struct.unpack(">I4s", header)
        if chunk_type == b"IEND":
            break
        next_offset = file.tell() + length + 4
        if chunk_type in chunk_types:
            chunks.append((chunk_type, file.read(length)))
        file.seek(next_offset, os.SEEK_SET)
    return chunks


def encode_chunk(chunk_type: bytes, data: bytes) -> bytes:
    return struct.pack(">I4s", len(data), chunk_type) + data + struct.pack(">I", zlib.crc32(chunk_type + data))


def insert_chunks(content: bytes, chunks: Iterable[Chunk]) -> bytes:
    """Return the PNG file `content` with `chunks` after its header."""
    return b"".join([content[:_HEADER_LENGTH], *(encode_chunk(*chunk) for chunk in chunks), content[_HEADER_LENGTH:]])
