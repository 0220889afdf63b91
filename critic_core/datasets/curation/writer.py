"""Writes samples atomically. A sample that is already on disk, kept or dropped, is not built again."""

from __future__ import annotations

import json
import os
import shutil
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import TypedDict

import numpy as np

from ...errors import CriticError
from ...utils.files import write_atomically
from ...utils.settings import describe_changed_settings
from ..triplets import FORMAT_VERSION, MANIFEST_FILE, Manifest, read_manifest
from .pipeline import CurationConfig, SampleDroppedError, Step
from .tasks import Task

RECORD_FILE = "record.json"
DROPPED_DIRECTORY = "dropped"


class DropRecord(TypedDict):
    """The contents of dropped/NAME.json."""

    step: Step
    reason: str


def initialize_dataset(root: Path, settings: Mapping[str, object]) -> None:
    """Write the manifest into an empty `root`, or check that its manifest has the same `settings`."""
    if manifest := read_manifest(root):
        if changes := describe_changed_settings(manifest.get("settings", {}), settings):
            raise CriticError(f"{root} has other settings ({'; '.join(changes)}). Choose another output directory.")
    elif root.is_file() or any(root.glob("[!.]*")):
        raise CriticError(f"{root} is in use and is not a dataset. Choose a new or empty output directory.")
    else:
        _write_json(root / MANIFEST_FILE, Manifest(format=FORMAT_VERSION, settings=dict(settings)))


def write_sample(root: Path, task: Task, config: CurationConfig, seed: int) -> DropRecord | None:
    """Build and write the sample of `task`. Return why it was dropped, or None if it was kept."""
    directory = root / task.name
    drop_path = root / DROPPED_DIRECTORY / f"{task.name}.json"
    if (directory / RECORD_FILE).is_file():
        return None
    if os.path.lexists(directory) and (not directory.is_dir() or any(directory.iterdir())):
        raise CriticError(f"{directory} exists and has no {RECORD_FILE}. Move it, or choose another output directory.")
    # An unreadable input may have been repaired since, so that step is retried.
    if drop_path.is_file() and (stored_drop := json.loads(drop_path.read_bytes()))["step"] != "read":
        return stored_drop
    rng = np.random.default_rng([seed, zlib.crc32(ascii(task.name).encode())])
    try:
        triplet, record = task.build_sample(config, rng)
    except SampleDroppedError as error:
        drop = DropRecord(step=error.step, reason=str(error))
        _write_json(drop_path, drop)
        return drop
    partial_directory = root / f".{task.name}.partial"
    shutil.rmtree(partial_directory, ignore_errors=True)
    triplet.write_files(partial_directory)
    _write_json(partial_directory / RECORD_FILE, record)
    drop_path.unlink(missing_ok=True)
    partial_directory.rename(directory)
    return None


def _write_json(path: Path, value: Mapping[str, object]) -> None:
    write_atomically(path, json.dumps(value, indent=1).encode())
