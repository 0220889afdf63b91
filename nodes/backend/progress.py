"""Connects the core's progress reports to ComfyUI's progress bar and cancel button."""

import functools
from collections.abc import Callable, Sequence

import comfy.model_management
import comfy.utils
from comfy_api.latest import io

from ...critic_core.utils.progress import enter_stage, observe_progress

PROGRESS_STEP_COUNT = 1000


def add_progress_reporting(node: type[io.ComfyNode]) -> type[io.ComfyNode]:
    """Wrap the methods of `node` that ComfyUI runs during a job, in place, and return `node`."""
    for name in ("check_lazy_status", "execute"):
        if method := vars(node).get(name):
            setattr(node, name, classmethod(_observe(method.__func__)))
    return node


def map_with_progress[Item, Result](function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Apply `function` to each item, within an equal fraction of the progress bar."""
    results = []
    for index, item in enumerate(items):
        with enter_stage("batch", index / len(items), (index + 1) / len(items)):
            results.append(function(item))
    return results


def _observe[**Parameters, Result](function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    @functools.wraps(function)
    def run_observed(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        progress_bar = comfy.utils.ProgressBar(PROGRESS_STEP_COUNT)

        def update_progress(_stage: str, fraction: float) -> None:
            # The bar checks for cancellation only in the updates that it does not throttle.
            comfy.model_management.throw_exception_if_processing_interrupted()
            if (value := round(fraction * PROGRESS_STEP_COUNT)) > progress_bar.current:
                progress_bar.update_absolute(value)

        with observe_progress(update_progress):
            return function(*args, **kwargs)

    return run_observed
