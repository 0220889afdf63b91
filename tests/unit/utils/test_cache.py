import pytest
import torch

from critic_core.utils.cache import LruCache


def get_computed_indices(capacity, arguments):
    cache = LruCache(capacity)
    return [index for index, argument in enumerate(arguments) if cache.call(lambda _, i=index: i, argument) == index]


@pytest.mark.parametrize(("capacity", "expected"), [(0, [0, 1, 2, 3, 4, 5]), (2, [0, 1, 3, 5])])
def test_cache_evicts_least_recently_used_result(capacity, expected):
    assert get_computed_indices(capacity, "abacab") == expected


def test_cache_compares_tensors_by_content_shape_and_dtype():
    zeros = torch.zeros(4, dtype=torch.bfloat16)
    assert get_computed_indices(8, [zeros, zeros.clone(), zeros + 1, zeros.view(2, 2), zeros.half()]) == [0, 2, 3, 4]
