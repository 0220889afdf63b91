"""A checksum at the end of each output of the command, which identifies it as the unedited output of one input.

It lets a second run replace its own output and no other file. The checksum covers the file's content and the input's
path relative to it, so it stays valid when both are moved together, and becomes invalid when the output is retouched.
"""

import hashlib
import struct
from pathlib import Path

from ..utils.files import get_relative_path
from . import png_chunks

_PREFIX = b"ImageCritic:"
_MARKER_LENGTH = len(_PREFIX) + 32


def add_provenance(content: bytes, path: Path, source: Path) -> bytes:
    """Return the encoded image `content`, to be written to `path`, marked as an output of `source`."""
    head, tail = _split_content(content)
    if content.startswith(b"RIFF"):
        head = b"RIFF" + struct.pack("<I", len(content) + _MARKER_LENGTH) + head[8:]
    return head + _create_marker(head, path, source) + tail


def is_output_of(path: Path, source: Path) -> bool:
    """Return whether the file at `path` is as `add_provenance` left it for `source`."""
    head, _ = _split_content(path.read_bytes())
    marker_length = len(_wrap_marker(head, bytes(_MARKER_LENGTH)))
    return head[-marker_length:] == _create_marker(head[:-marker_length], path, source)


def _split_content(content: bytes) -> tuple[bytes, bytes]:
    """Split off the end marker of a PNG or JPEG file."""
    tail_length = 12 if content.startswith(png_chunks.SIGNATURE) else 2 if content.startswith(b"\xff\xd8") else 0
    return content[: len(content) - tail_length], content[len(content) - tail_length :]


def _create_marker(head: bytes, path: Path, source: Path) -> bytes:
    digest = hashlib.sha256(head)
    digest.update(ascii(get_relative_path(source, path.resolve().parent)).encode())
    return _wrap_marker(head, _PREFIX + digest.hexdigest()[:32].encode())


def _wrap_marker(head: bytes, marker: bytes) -> bytes:
    """Return `marker` in a container that the readers of the format skip."""
    if head.startswith(png_chunks.SIGNATURE):
        return png_chunks.encode_chunk(b"crIT", marker)
    if head.startswith(b"\xff\xd8"):
        return struct.pack(">HH", 0xFFFE, len(marker) + 2) + marker
    if head.startswith(b"RIFF"):
        return struct.pack("<4sI", b"CRIT", len(marker)) + marker
    # TIFF and PSD readers ignore trailing bytes.
    return marker
