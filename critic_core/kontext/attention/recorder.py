"""Record the attention of the two condition images to the noise tokens."""

from __future__ import annotations

import math
from collections.abc import Container

import torch
from torch import Tensor

from ..backend import Condition
from ..tokens import count_tokens, get_token_grid_size


class AttentionMaps:
    """An AttentionHook that stores (batch, 2, rows, columns) logits by layer: reference, then generated.

    A map is `q_condition . k_noise / sqrt(head_width)` before softmax, averaged over heads and queries. It is linear
    in the queries, so they are averaged first and no tokens-by-tokens matrix is computed.
    """

    def __init__(self, condition: Condition, layer_indices: Container[int] | None = None) -> None:
        self.by_layer: dict[int, Tensor] = {}
        self._layer_indices = layer_indices
        self._grid = get_token_grid_size(condition.generated)
        latents = condition.generated, condition.reference, condition.generated
        self._segment_lengths = [condition.token_embeddings.shape[1], *map(count_tokens, latents)]

    def __call__(self, layer_index: int, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if self._layer_indices is None or layer_index in self._layer_indices:
            noise_keys = k.split(self._segment_lengths, 2)[1].float()
            queries = torch.stack([segment.float().mean(2) for segment in q.split(self._segment_lengths, 2)[2:]], 1)
            with torch.autocast(q.device.type, enabled=False):
                logits = torch.einsum("bchd,bhnd->bcn", queries, noise_keys) / (q.shape[1] * math.sqrt(q.shape[3]))
            self.by_layer[layer_index] = logits.unflatten(2, (self._grid.height, self._grid.width))
        return k, v

    def stack_layers(self) -> Tensor:
        """Return the maps as (layers, batch, 2, rows, columns)."""
        return torch.stack([self.by_layer[index] for index in sorted(self.by_layer)])


def normalize_maps(maps: Tensor) -> Tensor:
    """Min-max normalize each map to [0, 1]. A constant map becomes 0."""
    minimum = maps.amin((-2, -1), keepdim=True)
    maximum = maps.amax((-2, -1), keepdim=True)
    return (maps - minimum) / (maximum - minimum).clamp_min(1e-8)
