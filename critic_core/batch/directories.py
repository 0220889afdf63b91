"""Jobs from the paths on the command line, each of which is a file or a directory."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..errors import CriticError
from ..formats.suffixes import IMAGE_SUFFIXES, REFERENCE_SUFFIXES
from ..utils.files import get_file_identity
from .jobs import Job, SkipCallback, ignore_skipped

_OUTPUT_STEM = re.compile(r".+\.(fixed|preview|fixed\.(sheet|layer|mask))", re.DOTALL)


def create_jobs(
    reference: Path,
    views: Sequence[Path],
    generated: Path,
    hints: Mapping[str, Any],
    on_skip: SkipCallback = ignore_skipped,
) -> list[Job]:
    """Return one job for each generated image.

    If both paths are directories, they are paired by file stem. Otherwise a reference directory holds the views of
    one product.
    """
    extra_views = [path for view in views for path in list_views(view, on_skip)]
    template = Job("", references=tuple(extra_views), hints=dict(hints))

    def create_job(path: Path, references: Sequence[Path]) -> Job:
        return replace(template, name=str(path), generated=path, references=(*references, *extra_views))

    def exclude_image(path: Path, references: Sequence[Path]) -> list[Path]:
        """A directory of views may contain the generated image, which would always match itself."""
        identity = get_file_identity(path)
        if identity in map(get_file_identity, references):
            on_skip(path, "it cannot be its own reference")
        return [view for view in references if get_file_identity(view) != identity]

    if not os.path.isdir(generated):
        is_directory = os.path.isdir(reference)
        return [
            create_job(
                generated, exclude_image(generated, list_views(reference, on_skip)) if is_directory else [reference]
            )
        ]
    paths = _list_generated_images(generated, [reference, *template.inputs], on_skip)
    if not os.path.isdir(reference):
        return [create_job(path, [reference]) for path in paths]
    references_by_stem = pair_references(reference, {path.stem for path in paths}, on_skip)
    return [
        create_job(path, references)
        if (references := exclude_image(path, references_by_stem.get(path.stem, [])))
        else replace(create_job(path, []), error=f"{reference} has no image or directory named {path.stem}.")
        for path in paths
    ]


def list_views(reference: Path, on_skip: SkipCallback) -> list[Path]:
    """Return the reference files in the directory `reference`, or else `reference` itself."""
    if not os.path.isdir(reference):
        return [reference]
    return [path for path in _list_entries(reference) if _accept_file(path, REFERENCE_SUFFIXES, on_skip)]


def _list_generated_images(directory: Path, other_inputs: Sequence[Path], on_skip: SkipCallback) -> list[Path]:
    input_identities = set(map(get_file_identity, other_inputs))
    paths = []
    for path in _list_entries(directory):
        if get_file_identity(path) in input_identities:
            on_skip(path, "it is a reference or a mask")
        elif _accept_file(path, IMAGE_SUFFIXES, on_skip):
            paths.append(path)
    if not paths:
        raise CriticError(f"There are no images in {directory}.")
    return paths


def pair_references(directory: Path, stems: Collection[str], on_skip: SkipCallback) -> dict[str, list[Path]]:
    """Return the views in `directory` for each of `stems`: a file with that stem, or a subdirectory of that name."""
    references_by_stem = defaultdict(list)
    for path in _list_entries(directory):
        stem = path.name if path.is_dir() else path.stem
        if stem not in stems:
            on_skip(path, "no generated image has its name")
        elif path.is_dir() or _accept_file(path, REFERENCE_SUFFIXES, on_skip):
            references_by_stem[stem] += list_views(path, on_skip)
    return references_by_stem


def _list_entries(directory: Path) -> list[Path]:
    try:
        return sorted(directory.iterdir())
    except OSError as error:
        raise CriticError(f"Cannot list {directory}: {error.strerror}.") from None


def _accept_file(path: Path, suffixes: Collection[str], on_skip: SkipCallback) -> bool:
    """Return whether `path` is a visible file with one of `suffixes`. A broken link counts, and fails in its job."""
    if path.is_dir():
        on_skip(path, "subdirectories are not searched")
    elif path.name.startswith("."):
        on_skip(path, "it is hidden")
    elif _OUTPUT_STEM.fullmatch(path.stem):
        on_skip(path, "it has the name of an output")
    elif path.suffix.lower() not in suffixes:
        on_skip(path, "its suffix is not that of a supported image format")
    elif path.exists() and not path.is_file():
        on_skip(path, "it is not a regular file")
    else:
        return True
    return False
