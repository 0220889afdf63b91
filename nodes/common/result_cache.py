"""Caches intermediate results for as long as ComfyUI caches the image that they were computed from.

ComfyUI runs a whole node again when any of its inputs changes, and calls `check_lazy_status` before `execute`. It
passes the same objects for unchanged links, so identity is the key and no pixels are hashed.
"""

from collections.abc import Callable, Hashable, Mapping
from numbers import Number
from typing import Any

import torch
from cachetools import LRUCache
from torch.utils.weak import WeakIdKeyDictionary, WeakIdRef

MAX_RESULTS_PER_IMAGE = 4

_caches = WeakIdKeyDictionary()


def get_or_compute[Result](image: torch.Tensor, key: object, compute: Callable[[], Result]) -> Result:
    """Return the cached result of `compute`. `key` holds all its inputs. The result must not refer to `image`."""
    cache: LRUCache[Hashable, Any] = _caches.setdefault(image, LRUCache(MAX_RESULTS_PER_IMAGE))
    frozen_key = _freeze(key)
    if frozen_key not in cache:
        cache[frozen_key] = compute()
    return cache[frozen_key]


def _freeze(value: object) -> Hashable:
    """Return a hashable form of `value` that does not keep tensors or models alive."""
    match value:
        case None | str() | Number():
            return value
        case Mapping():
            return tuple((name, _freeze(item)) for name, item in value.items())
        case list() | tuple():
            return tuple(map(_freeze, value))
        case _:
            return WeakIdRef(value)
