"""Cancellable blocking calls, and the BLAS thread limit of the command line."""

from __future__ import annotations

import asyncio
import functools
import importlib
import threading
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any

from threadpoolctl import ThreadpoolController

from .progress import check_cancelled

_POLL_INTERVAL_SECONDS = 0.1


def run_cancellable[Result](function: Callable[[], Result]) -> Result:
    """Return `function()`, while calling `check_cancelled` in this thread.

    After a cancellation, `function` continues in a daemon thread and its result is discarded.
    """
    future = Future[Result]()

    def run_function() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    # The interpreter would wait at exit for the threads of a ThreadPoolExecutor.
    threading.Thread(target=run_function, daemon=True).start()
    while not wait([future], _POLL_INTERVAL_SECONDS).done:
        check_cancelled()
    return future.result()


def run_cancellable_async[Result](coroutine: Coroutine[Any, Any, Result]) -> Result:
    """Run `coroutine` as `run_cancellable` runs a function. A cancellation also cancels it, closing its connections."""
    is_abandoned = threading.Event()

    async def await_until_abandoned() -> Result:
        task = asyncio.create_task(coroutine)
        while not task.done() and not is_abandoned.is_set():
            await asyncio.wait([task], timeout=_POLL_INTERVAL_SECONDS)
        task.cancel()
        return await task

    try:
        return run_cancellable(lambda: asyncio.run(await_until_abandoned()))
    finally:
        is_abandoned.set()


@contextmanager
def limit_blas_threads() -> Generator[None]:
    """Run NumPy's and SciPy's BLAS on one thread, because its idle threads spin on the cores that torch needs.

    The limit applies to the whole process, so only a program's entry point may set it.
    """
    with _get_blas_controller().limit(limits=1):
        yield


@functools.cache
def _get_blas_controller() -> ThreadpoolController:
    # The controller finds only the libraries that are already loaded.
    importlib.import_module("scipy.linalg")
    return ThreadpoolController().select(prefix="libscipy_openblas")
