"""One image to check or fix."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

# The hints whose values are paths of input files.
PATH_HINTS = ("mask", "add_mask", "upscaled")
# Receives each directory entry that is left out, and the reason.
SkipCallback = Callable[[Path, str], object]


def ignore_skipped(path: Path, reason: str) -> None:
    pass


@dataclass(frozen=True)
class Job:
    # The generated image as the user named it.
    name: str
    generated: Path | None = None
    references: tuple[Path, ...] = ()
    # The corrected image.
    output: Path | None = None
    # Keyword arguments of `Critic.check` and `Critic.fix`.
    hints: dict[str, Any] = field(default_factory=dict)
    # An invalid job stays in its batch, so that the report has a line for it.
    error: str | None = None
    # The user's own keys in a job file.
    extra: dict[str, Any] = field(default_factory=dict)
    # The files that this run writes, by report key.
    output_paths: dict[str, Path] = field(default_factory=dict)

    @property
    def inputs(self) -> list[Path]:
        return [path for path in (self.generated, *self.references, *map(self.hints.get, PATH_HINTS)) if path]

    def to_spec(self, format_path: Callable[[Path], str]) -> dict[str, Any]:
        """Return the job as a line of a job file."""
        paths = {"generated": self.generated, "output": self.output} | {key: self.hints.get(key) for key in PATH_HINTS}
        return (
            {"reference": [format_path(path) for path in self.references]}
            | {key: format_path(path) for key, path in paths.items() if path}
            | {key: value for key, value in self.hints.items() if key not in PATH_HINTS}
        )
