"""Writes an evaluation result as NAME.json and NAME.md. They replace only an earlier evaluation result."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path

from ..errors import CriticError
from ..utils.files import get_file_identity, write_atomically
from .summary import EvaluationResult, format_table

_TABLE_PATTERN = re.compile(r"\| Generator +\| Pictures .*\n(?:\|.*\n)+\n- Scored on .*\n(?:- .*\n)*")


def check_result_path(path: Path, input_paths: Iterable[Path]) -> None:
    """Raise `CriticError` if `write_result` would overwrite one of `input_paths` or an unrelated file."""
    if path.suffix != ".json":
        raise CriticError(f"The output must be a .json file, got {path}.")
    input_identities = set(map(get_file_identity, input_paths))
    for output_path in (path, path.with_suffix(".md")):
        if get_file_identity(output_path) in input_identities:
            raise CriticError(f"Writing {output_path} would overwrite an input. Choose another output.")
        if os.path.lexists(output_path) and not _is_result_file(output_path):
            raise CriticError(f"{output_path} exists and is not an evaluation result. Choose another output.")


def write_result(path: Path, result: EvaluationResult) -> None:
    for output_path, text in {
        path: json.dumps(result, indent=1),
        path.with_suffix(".md"): format_table(result),
    }.items():
        write_atomically(output_path, f"{text}\n".encode(errors="backslashreplace"))


def _is_result_file(path: Path) -> bool:
    try:
        text = path.read_text("utf-8")
        if path.suffix == ".md":
            return bool(_TABLE_PATTERN.fullmatch(text))
        return json.loads(text).keys() >= {"format", "checkpoints", "generators", "pictures"}
    except (OSError, ValueError, AttributeError):
        return False
