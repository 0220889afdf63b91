"""Terminal output: escaped lines and a progress display."""

from __future__ import annotations

import re
import sys
import time
from pathlib import Path
from typing import TextIO

from tqdm import tqdm

# Where standard error is not a terminal, a long job logs its progress at this interval.
LOG_INTERVAL_SECONDS = 5.0

# C0 and C1 controls, and the characters that reorder text.
_CONTROL_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def escape_controls(text: str) -> str:
    """Return `text` without the characters by which a file name or OCR text could control a terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def print_line(text: str, stream: TextIO | None) -> None:
    """Print one escaped line above any progress bar. `stream` is None if the process started without it."""
    if stream:
        encoding = stream.encoding or "utf-8"
        tqdm.write(escape_controls(text).encode(encoding, "backslashreplace").decode(encoding), stream)
        stream.flush()


def print_skipped(path: Path, reason: str) -> None:
    print_line(f"Skipped {path}: {reason}", sys.stderr)


class ProgressDisplay:
    """A bar over all jobs on a terminal, and otherwise a line at intervals."""

    def __init__(self, job_count: int, *, enabled: bool) -> None:
        self.completed_count = 0
        self._job_count = job_count
        self._enabled = enabled
        self._name = ""
        self._fraction = 0.0
        self._log_time = time.monotonic()
        bar_format = "{percentage:3.0f}%|{bar:20}| {elapsed}<{remaining} {desc}"
        disable = None if enabled else True
        self._bar = tqdm(total=job_count, bar_format=bar_format, disable=disable, leave=False, miniters=0, smoothing=0)

    def start_job(self, name: str) -> None:
        self._name, self._fraction, self._log_time = escape_controls(name), 0.0, time.monotonic()

    def show_progress(self, stage: str, fraction: float) -> None:
        self._fraction = max(self._fraction, min(fraction, 1))
        if not self._bar.disable:
            self._bar.set_description_str(f"{stage} {self._name}", refresh=False)
            self._bar.update(self.completed_count + self._fraction - self._bar.n)
        elif self._enabled and time.monotonic() - self._log_time >= LOG_INTERVAL_SECONDS:
            self._log_time = time.monotonic()
            print_line(f"{self._name}: {self._fraction:.0%} {stage}", sys.stderr)

    def complete_job(self) -> str:
        """Count a job, and return the prefix of its line, such as `[2/5] `."""
        self.completed_count += 1
        self._bar.update(self.completed_count - self._bar.n)
        return f"[{self.completed_count}/{self._job_count}] " if self._job_count > 1 else ""

    def close(self) -> None:
        self._bar.close()
