"""Memoization by the content of tensor arguments."""

import hashlib
from collections.abc import Callable, Hashable
from typing import Any

import cachetools
import torch
from torch import Tensor


class LruCache:
    """The most recent results of one frozen model, so that regions, rounds and batches do not recompute them."""

    def __init__(self, capacity: int = 64) -> None:
        """A `capacity` of 0 disables caching."""
        self._results = cachetools.LRUCache[Hashable, Any](capacity)

    def call[Result](self, compute: Callable[..., Result], *arguments: Tensor | Hashable) -> Result:
        """Return `compute(*arguments)`. The key is `arguments` alone, so use one cache for each function."""
        if not self._results.maxsize:
            return compute(*arguments)
        key = tuple(map(_make_key, arguments))
        if key not in self._results:
            self._results[key] = compute(*arguments)
        return self._results[key]


def _make_key(argument: Tensor | Hashable) -> Hashable:
    if not isinstance(argument, Tensor):
        return argument
    content = argument.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
    return argument.shape, argument.dtype, hashlib.sha256(content.data).digest()
