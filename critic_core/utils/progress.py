"""Progress reports and cancellation for long operations."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace

# Receives the stage name and the overall completed fraction in [0, 1]. It cancels the operation by raising.
ProgressCallback = Callable[[str, float], None]


@dataclass(frozen=True)
class _Interval:
    callback: ProgressCallback | None = None
    stage: str = ""
    start: float = 0.0
    end: float = 1.0


_interval: ContextVar[_Interval] = ContextVar("progress_interval", default=_Interval())  # noqa: B039 (immutable)


@contextmanager
def _use_interval(interval: _Interval) -> Generator[None]:
    token = _interval.set(interval)
    try:
        check_cancelled()
        yield
    finally:
        _interval.reset(token)


@contextmanager
def observe_progress(callback: ProgressCallback) -> Generator[None]:
    """Send the progress reports of the enclosed code, in this thread, to `callback`."""
    with _use_interval(_Interval(callback)):
        yield


@contextmanager
def enter_stage(stage: str, start: float, end: float) -> Generator[None]:
    """Map the progress of the enclosed code to [start, end] of the current stage."""
    parent = _interval.get()
    length = parent.end - parent.start
    bounds = {"start": parent.start + start * length, "end": parent.start + end * length}
    with _use_interval(replace(parent, stage=stage, **bounds)):
        yield


def report_progress(fraction: float) -> None:
    """Report that `fraction` of the current stage is complete. Observers keep the maximum that they have received."""
    interval = _interval.get()
    if interval.callback:
        interval.callback(interval.stage, interval.start + fraction * (interval.end - interval.start))


def check_cancelled() -> None:
    """Call the callback without advancing, so that it can raise. Long operations call this at least once a second."""
    report_progress(0)


def track_progress[Item](items: Sequence[Item]) -> Iterator[Item]:
    """Yield `items`, and report the completed fraction before each."""
    for index, item in enumerate(items):
        report_progress(index / len(items))
        yield item
