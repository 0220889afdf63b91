"""A batch's report: JSON Lines that grow during a run, and that later runs update."""

from __future__ import annotations

import contextlib
import glob
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import CriticError
from ..reporting.schema import ReportLine
from ..utils.files import get_file_identity, get_relative_path, translate_write_errors, write_atomically

OUTPUT_KEYS = ("output", "sheet", "layer", "mask", "psd", "preview")

_LINE_PREFIX = b'{"format": '


@dataclass(frozen=True)
class ReportFile:
    path: Path

    @property
    def directory(self) -> Path:
        """The directory at which the paths in each line's `spec` start."""
        return self.path.resolve().parent

    def read_lines(self) -> list[ReportLine]:
        """Return the lines of the report and of a killed run's shards. Without the report, there are none."""
        if not self.path.resolve().is_file():
            return []
        lines = [line for path in (self.path, *self._find_shard_paths()) for line in _parse_report(path)]
        # A killed run leaves a job's new line after its old one.
        return list({_get_output(line) or index: line for index, line in enumerate(lines)}.values())

    def append_line(self, line: ReportLine, rank: int) -> None:
        path = self._get_shard_path(rank) if rank else self.path
        with translate_write_errors(path):
            path.resolve().parent.mkdir(parents=True, exist_ok=True)
            with path.resolve().open("ab") as file:
                file.write(encode_lines([line]))

    def write_lines(self, lines: Iterable[ReportLine]) -> None:
        write_atomically(self.path, encode_lines(lines))
        for path in self._find_shard_paths():
            path.unlink(missing_ok=True)

    def remove_shard(self, rank: int) -> None:
        self._get_shard_path(rank).unlink(missing_ok=True)

    def merge_lines(self, old_lines: Sequence[ReportLine], new_lines: Sequence[ReportLine]) -> list[ReportLine]:
        """Return `old_lines` updated by `new_lines`. A job's line keeps its position, and a new job's goes last."""
        # Unreadable records of a job file have no image, so they cannot be matched to their corrected forms.
        old_lines = [line for line in old_lines if line["generated"]]
        lines_by_image: dict[str, dict[int, ReportLine]] = defaultdict(dict)
        for index, line in enumerate(old_lines):
            lines_by_image[self._get_image(line)][index] = line
            if "spec" not in line:
                lines_by_image[line["generated"]][index] = line
        indices_by_output = {output: index for index, line in enumerate(old_lines) if (output := _get_output(line))}
        kept_lines = dict(enumerate(old_lines))
        positioned_lines = []
        for line in new_lines:
            namesakes = {index: old for index, old in lines_by_image[line["generated"]].items() if "spec" not in old}
            indices = _select_superseded(namesakes | lines_by_image[self._get_image(line)], line)
            if (output := _get_output(line)) and output in indices_by_output:
                indices.append(indices_by_output[output])
            positioned_lines.append((min(indices, default=len(old_lines)), line))
            for index in indices:
                kept_lines.pop(index, None)
        if not kept_lines:
            return list(new_lines)
        return [line for _, line in sorted([*kept_lines.items(), *positioned_lines], key=lambda item: item[0])]

    def resolve_logged_path(self, line: ReportLine, key: str) -> Path:
        """Return the file that `line[key]` names. It is relative to a directory that release 0.1.0 did not record."""
        value = str(line.get(key))
        paths = [base / value for base in (*(self.directory, *self.directory.parents)[:4], Path())]
        if key == "generated" and "output" in line:
            # In an output directory, the output has the name of its input.
            output_identity = get_file_identity(self.resolve_logged_path(line, "output"))
            paths = [path for path in paths if get_file_identity(path) != output_identity]
        return next(filter(os.path.isfile, paths), Path(value))

    def _get_image(self, line: ReportLine) -> str:
        """Return the generated image of `line`, relative to the report."""
        recorded_path = _get_spec(line).get("generated")
        return recorded_path or get_relative_path(self.resolve_logged_path(line, "generated"), self.directory)

    def _get_shard_path(self, rank: int) -> Path:
        return self.path.parent.resolve() / f"{self.path.name}.part{rank}"

    def _find_shard_paths(self) -> list[Path]:
        paths = []
        for path in self.path.parent.resolve().glob(f"{glob.escape(self.path.name)}.part[0-9]*"):
            with contextlib.suppress(CriticError):
                if path.name.rpartition(".part")[2].isdecimal():
                    _parse_report(path)
                    paths.append(path)
        return paths


def encode_lines(lines: Iterable[ReportLine]) -> bytes:
    # A file name that is not valid Unicode is written as a JSON escape.
    return "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines).encode(errors="backslashreplace")


def _select_superseded(old_lines: dict[int, ReportLine], line: ReportLine) -> list[int]:
    """Return the indices of the `old_lines`, all of one image, that are most similar to the job of `line`."""
    spec = _get_spec(line)
    specs = {
        index: _get_spec(old) for index, old in old_lines.items() if _get_output(old) in (None, spec.get("output"))
    }
    return (
        [index for index, old_spec in specs.items() if old_spec == spec]
        or [index for index, old_spec in specs.items() if old_spec.get("reference") == spec.get("reference")]
        or list(specs)
    )


def _get_spec(line: ReportLine) -> dict[str, Any]:
    """Return the job of `line`. Release 0.1.0 did not record it."""
    return line.get("spec", {})


def _get_output(line: ReportLine) -> str | None:
    """Return the corrected image that the job of `line` wrote, relative to the report."""
    return _get_spec(line).get("output") if "output" in line else None


def _parse_report(path: Path) -> list[ReportLine]:
    try:
        data = path.resolve().read_bytes()
    except OSError as error:
        raise CriticError(f"Cannot read {path}: {error.strerror}.") from None
    lines = []
    for number, text in enumerate(data.decode(json.detect_encoding(data), "replace").split("\n"), 1):
        try:
            line = json.loads(text)
        except (ValueError, RecursionError):
            # A kill or a full disk truncates a line.
            if not text.strip() or _LINE_PREFIX.startswith(text.encode()[: len(_LINE_PREFIX)]):
                continue
            line = None
        if line is None or not _is_report_line(line):
            raise CriticError(f"{path} is not a report: line {number} is not the result of a job. Choose another file.")
        lines.append(line)
    return lines


def _is_report_line(line: Any) -> bool:
    types = {"format": int, "generated": str, "status": str, "regions": list}
    return isinstance(line, dict) and all(isinstance(line.get(key), kind) for key, kind in types.items())
