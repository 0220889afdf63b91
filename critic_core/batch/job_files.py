"""Job files: JSON Lines, or CSV as a spreadsheet saves it."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..errors import CriticError
from .job_spec import JobSpec, create_job
from .jobs import Job, SkipCallback, ignore_skipped

_DELIMITERS = ",;\t|"
# Excel's plain "CSV" is in the Windows code page, and its "Unicode Text" in UTF-16.
_CSV_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def read_jobs(path: Path, on_skip: SkipCallback = ignore_skipped) -> list[Job]:
    """Return one job for each record. Relative paths start at the job file's directory."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise CriticError(f"Cannot read {path}: {error.strerror}.") from None
    start = data[:1024].decode(json.detect_encoding(data), "ignore").lstrip()
    is_json = start.startswith(("{", "[")) or path.suffix.lower() in (".json", ".jsonl", ".ndjson")
    jobs = list((_parse_json_lines if is_json else _parse_csv)(data, path, on_skip))
    if not jobs:
        raise CriticError(f"{path} has no jobs.")
    return jobs


def _parse_json_lines(data: bytes, path: Path, on_skip: SkipCallback) -> Iterator[Job]:
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        raise CriticError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if re.match(r"\s*(\[|\{\s*[\r\n])", text):
        raise CriticError(f"{path} is not JSON Lines. Write each job as one JSON object, on a line of its own.")
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if not line.strip():
            continue
        location = f"{path.name}, line {number}"
        try:
            # Data frames write NaN for a missing value.
            record = json.loads(line, parse_constant=lambda _: None)
        except (ValueError, RecursionError) as error:
            advice = " In a Windows path, write / or \\\\ for each \\." if "escape" in str(error) else ""
            yield Job("", error=f"{location} is not JSON: {getattr(error, 'msg', error)}.{advice}")
            continue
        if isinstance(record, dict):
            yield create_job(record, path.parent, location, on_skip)
        else:
            yield Job("", error=f"{location} is not a JSON object.")


def _parse_csv(data: bytes, path: Path, on_skip: SkipCallback) -> Iterator[Job]:
    import charset_normalizer

    text = str(charset_normalizer.from_bytes(data, cp_isolation=_CSV_ENCODINGS, threshold=1).best() or "")
    header, rows = _find_table(text, path)
    for number, cells in rows:
        if not any(cells) or [_normalize_heading(cell) for cell in cells] == header:
            continue
        location = f"{path.name}, row {number}"
        job = create_job(_create_record(header, cells), path.parent, location, on_skip)
        if any(cell for index, cell in enumerate(cells) if index >= len(header) or (not header[index] and index)):
            job = replace(job, error=f"{location} has a cell under no heading. Quote a cell that contains commas.")
        yield job


def _find_table(text: str, path: Path) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """Return the normalized header and the numbered rows below it. Titles above the header are ignored."""
    for delimiter in _DELIMITERS:
        # Unless it is strict, the reader joins every row after an unclosed quote into one cell.
        reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True, strict=True)
        rows = enumerate(([cell.strip() for cell in row] for row in reader), 1)
        headers = ([_normalize_heading(cell) for cell in cells] for _, cells in rows)
        header = None
        try:
            if header := next((keys for keys in headers if {"reference", "generated"} <= set(keys)), None):
                if repeated := [key for key in JobSpec.model_fields if key != "reference" and header.count(key) > 1]:
                    raise CriticError(f"{path} has more than one column {repeated[0]!r}.")
                return header, list(rows)
        except csv.Error as error:
            if header:
                raise CriticError(f"{path}, line {reader.line_num}: {error}. Check the quotation marks.") from None
    raise CriticError(f"{path} is neither JSON Lines nor CSV with a header row of at least reference and generated.")


def _normalize_heading(cell: str) -> str:
    """Return the job key of a column. `Reference 2` is another view."""
    return re.sub(r"^reference[_.]?\d+$", "reference", re.sub(r"[\s-]+", "_", cell.lower()))


def _create_record(header: Sequence[str], cells: Sequence[str]) -> dict[str, Any]:
    values = [(key, cell) for key, cell in zip(header, cells, strict=False) if key and cell]
    references = [line.strip() for key, cell in values if key == "reference" for line in cell.split("\n")]
    return dict(values) | {"reference": [reference for reference in references if reference]}
