"""Atomic writes, and comparison of paths by the file that they name."""

import errno
import os
import shutil
import uuid
from collections.abc import Generator, Hashable
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import CriticError, DiskFullError


@contextmanager
def translate_write_errors(path: Path) -> Generator[None]:
    """Raise an `OSError` of the enclosed code as a `CriticError` that names `path`."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        error_type = DiskFullError if error.errno in (errno.ENOSPC, errno.EDQUOT) else CriticError
        raise error_type(f"Cannot write {path}: {error.strerror}.") from None


def write_atomically(path: Path, data: bytes) -> None:
    """Write `data` to a temporary file and rename it. A symlink at `path` and the file's permissions are kept."""
    with translate_write_errors(path):
        target = path.resolve()
        if target.exists() and not target.is_file():
            raise CriticError(f"Cannot write {path}: it is not a regular file.")
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = target.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            with temporary_path.open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            with suppress(OSError):
                shutil.copymode(target, temporary_path)
            temporary_path.replace(target)
        finally:
            temporary_path.unlink(missing_ok=True)


def get_file_identity(path: Path) -> Hashable:
    """Return a key that is equal for all spellings of a path: links, `..`, and case where the disk ignores it."""
    try:
        path = path.resolve()
        status = path.stat()
    except (OSError, ValueError):
        return os.path.normcase(path)
    # Some network file systems report inode 0 for every file.
    return (status.st_dev, status.st_ino) if status.st_ino else os.path.normcase(path)


def get_relative_path(path: Path, directory: Path) -> str:
    """Return `path` relative to `directory` with forward slashes, or absolute if it is on another drive."""
    try:
        return Path(os.path.relpath(path.resolve(), directory.resolve())).as_posix()
    except ValueError:
        return path.absolute().as_posix()
