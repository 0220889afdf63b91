"""Processes independent items on several threads, with progress reports and cancellation in the calling thread."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait

import torch

from .progress import observe_progress, report_progress, track_progress

# With more threads, the interpreter lock limits the speed.
MAX_THREAD_COUNT = 4
_POLL_INTERVAL_SECONDS = 0.1


def map_in_threads[Item, Result](function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Return the result of `function` for each of `items`, in order, on at most as many threads as torch uses.

    After an error or a cancellation, the running calls stop at their next `check_cancelled`.
    """
    thread_count = min(torch.get_num_threads(), MAX_THREAD_COUNT, len(items))
    if thread_count < 2:
        return [function(item) for item in track_progress(items)]
    is_stopped = threading.Event()

    def raise_if_stopped(stage: str, fraction: float) -> None:
        if is_stopped.is_set():
            raise CancelledError

    def process_item(item: Item) -> Result:
        with observe_progress(raise_if_stopped):
            return function(item)

    results = []
    with ThreadPoolExecutor(thread_count) as executor:
        try:
            for index, future in enumerate([executor.submit(process_item, item) for item in items]):
                report_progress(index / len(items))
                while not wait([future], _POLL_INTERVAL_SECONDS).done:
                    report_progress(index / len(items))
                results.append(future.result())
        finally:
            is_stopped.set()
    return results
