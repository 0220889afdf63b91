"""Validation of one record of a job file."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError

from .directories import list_views
from .jobs import PATH_HINTS, Job, SkipCallback

_KEY_SYNONYMS = {
    "box": "boxes",
    "bbox": "boxes",
    "bboxes": "boxes",
    "out": "output",
    "add": "add_boxes",
    "reject": "reject_boxes",
    "accept": "accept_boxes",
}
_MIN_KEY_SIMILARITY = 0.85
_EXPECTED_BOXES = "a list of boxes"


def _validate_path(path: str) -> str:
    if re.search(r"[\x00-\x1f]", path):
        raise ValueError("has a control character. In a Windows path, write / or \\\\ for each \\")
    if os.name != "nt" and re.match(r"[A-Za-z]:[\\/]|\\\\", path):
        raise ValueError("is a path on a Windows drive. Write it relative to the job file")
    return path


def _wrap_string(value: object) -> object:
    return [value] if isinstance(value, str) else value


_Path = Annotated[str, AfterValidator(_validate_path)]


class JobSpec(BaseModel):
    """The keys of a job. Boxes and pins are validated later, against the images."""

    reference: Annotated[list[_Path], BeforeValidator(_wrap_string)] = Field(
        min_length=1, description="a path or a list of paths"
    )
    generated: _Path = Field(description="a path")
    output: _Path | None = Field(None, description="a path")
    mask: _Path | None = Field(None, description="a path")
    boxes: list[Any] | str | None = Field(None, description=_EXPECTED_BOXES)
    part: str | None = Field(None, description="text")
    reference_boxes: list[Any] | str | None = Field(None, description=_EXPECTED_BOXES)
    reference_view: int | None = Field(None, description="an integer")
    tag: str | None = Field(None, description="text")
    add_boxes: list[Any] | str | None = Field(None, description=_EXPECTED_BOXES)
    add_mask: _Path | None = Field(None, description="a path")
    reject_boxes: list[Any] | str | None = Field(None, description=_EXPECTED_BOXES)
    accept_boxes: list[Any] | str | None = Field(None, description=_EXPECTED_BOXES)
    corner_pins: list[Any] | dict[str, Any] | str | None = Field(None, description="a list of corner pins")
    scale: float | None = Field(None, description="a number, such as 1.5")
    upscaled: _Path | None = Field(None, description="a path")


def create_job(record: Mapping[str, Any], directory: Path, location: str, on_skip: SkipCallback) -> Job:
    """Return the job of `record`, whose paths are relative to `directory`. An error message starts with `location`."""
    values = {key: value for key, value in record.items() if key in JobSpec.model_fields and value not in (None, "")}
    extra = {key: value for key, value in record.items() if key not in JobSpec.model_fields}

    def resolve_path(value: object) -> Path | None:
        return _resolve_path(value, directory) if isinstance(value, str) else None

    # The inputs of an invalid job are resolved too, because no other job may overwrite them.
    listed_references = _wrap_string(values.get("reference"))
    references = filter(None, map(resolve_path, listed_references if isinstance(listed_references, list) else ()))
    job = Job(
        name=str(values.get("generated", "")),
        generated=resolve_path(values.get("generated")),
        references=tuple(view for path in references for view in list_views(path, on_skip)),
        hints={key: path for key in PATH_HINTS if (path := resolve_path(values.get(key)))},
        extra=extra,
    )
    if misspelling := _describe_misspelled_key(extra, values):
        return replace(job, error=f"{location}: {misspelling}")
    try:
        spec = JobSpec.model_validate(values)
    except ValidationError as error:
        return replace(job, error=f"{location}: {_describe_validation_error(error, values)}")
    hints = spec.model_dump(exclude_none=True, exclude={"reference", "generated", "output"})
    return replace(job, output=resolve_path(spec.output), hints=hints | job.hints)


def _resolve_path(value: str, directory: Path) -> Path:
    """Return the path of `value`, where a backslash separates directories unless a file has it in its name."""
    path = directory / os.path.expanduser(value)
    is_literal = "\\" not in value or os.path.lexists(path)
    return path if is_literal else directory / os.path.expanduser(PureWindowsPath(value).as_posix())


def _describe_misspelled_key(extra: Mapping[str, Any], values: Mapping[str, Any]) -> str | None:
    """Return an error for a key that resembles an absent one, because ignoring it would change the result."""
    # `sale` is a shop's own key, not a misspelling of `scale`.
    candidates = JobSpec.model_fields.keys() - {"scale"}
    for key in sorted(extra):
        normalized = key.strip().lower()
        exact_match = normalized if normalized in JobSpec.model_fields else _KEY_SYNONYMS.get(normalized)
        intended = exact_match or next(
            iter(difflib.get_close_matches(normalized, candidates, 1, _MIN_KEY_SIMILARITY)), ""
        )
        if intended and intended not in values:
            return f"there is no key {key!r}. Write {intended!r}."
    return None


def _describe_validation_error(error: ValidationError, values: Mapping[str, Any]) -> str:
    detail = error.errors()[0]
    key = str(detail["loc"][0])
    if not values.get(key) and detail["type"] in ("missing", "too_short"):
        return f"{key!r} is missing."
    if detail["type"] == "value_error":
        return f"{key!r}: {detail['input']!r} {detail.get('ctx', {})['error']}."
    return f"{key!r} must be {JobSpec.model_fields[key].description}, not {values[key]!r}."
