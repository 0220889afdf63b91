import threading
import time

import pytest
import torch

from critic_core.utils.parallel import map_in_threads
from critic_core.utils.progress import check_cancelled, observe_progress


@pytest.fixture(autouse=True)
def two_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)


def test_map_in_threads_runs_concurrently_and_keeps_order():
    barrier = threading.Barrier(2, timeout=10)
    reporting_threads = set()

    def square(value):
        barrier.wait()
        check_cancelled()
        return value * value

    with observe_progress(lambda *_: reporting_threads.add(threading.current_thread())):
        assert map_in_threads(square, [1, 2, 3, 4]) == [1, 4, 9, 16]
    assert reporting_threads == {threading.current_thread()}


def test_map_in_threads_stops_workers_after_cancellation():
    has_started = threading.Event()
    completed_items = []

    def process_slowly(item):
        has_started.set()
        for _ in range(500):
            check_cancelled()
            time.sleep(0.01)
        completed_items.append(item)

    def cancel_after_start(stage, fraction):
        if has_started.is_set():
            raise InterruptedError

    with observe_progress(cancel_after_start), pytest.raises(InterruptedError):
        map_in_threads(process_slowly, range(6))
    assert completed_items == []


def test_map_in_threads_raises_error_of_item():
    with pytest.raises(ZeroDivisionError):
        map_in_threads(lambda value: 1 / value, [1, 0, 2])
