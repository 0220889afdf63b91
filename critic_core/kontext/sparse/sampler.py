"""Sparse steps: only the active tokens run through the transformer, and attend to cached keys and values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from ..backend import ALL_TOKENS, StepStrategy, VelocityPredictor
from .kv_cache import KeyValueCache

# A full step updates the cache and every token's velocity, a sparse step the active tokens' velocity, and a skipped
# step nothing.
StepKind = Literal["full", "sparse", "skipped"]


@dataclass(frozen=True, eq=False)
class SparsePlan:
    # One for each step. The first is "full".
    step_kinds: Sequence[StepKind]
    # Boolean masks of the active text tokens and image tokens. Each has at least one true element.
    text_mask: Tensor
    image_mask: Tensor


class SparseStepStrategy(StepStrategy):
    """Between full steps, inactive noise tokens keep their last velocity, which amounts to a longer Euler step."""

    def __init__(self, plan: SparsePlan, sigmas: Tensor, cache_on_cpu: bool = False) -> None:
        super().__init__()
        self.plan = plan
        self.sigmas: list[float] = sigmas.tolist()
        self.cache = KeyValueCache(cache_on_cpu)
        self._step = self._last_full_step = -1
        self._velocity = torch.empty(0)
        self._text_indices = plan.text_mask.nonzero()[:, 0]
        self._image_indices = plan.image_mask.nonzero()[:, 0]
        self._sequence_indices = torch.cat([self._text_indices, len(plan.text_mask) + self._image_indices])

    @property
    def is_capturable(self) -> bool:
        return all(buffer.is_cuda for buffer in self.cache.layers.values())

    def compute_velocity(self, predict: VelocityPredictor, sigma: float) -> Tensor:
        # A cache node in ComfyUI can bypass steps. So the step index is derived from sigma, and the most expensive
        # kind since the previous call is run.
        step = min(range(len(self.plan.step_kinds)), key=lambda index: abs(self.sigmas[index] - sigma))
        pending_kinds = self.plan.step_kinds[min(self._step + 1, step) : step + 1]
        self._step = step
        if "full" in pending_kinds:
            return self._run_full_step(predict, step)
        if "sparse" in pending_kinds:
            self._velocity = self._velocity.index_copy(1, self._image_indices, self._run_sparse_pass(predict))
        return self._velocity

    def close(self) -> None:
        self.cache.clear()
        self._step = self._last_full_step = -1
        self._velocity = torch.empty(0)

    def _run_sparse_pass(self, predict: VelocityPredictor) -> Tensor:
        return predict(self._text_indices, self._image_indices, self._load_kv)

    def _run_full_step(self, predict: VelocityPredictor, step: int) -> Tensor:
        previous_step, self._last_full_step = self._last_full_step, step
        sigma, next_sigma = self.sigmas[step : step + 2]
        has_drift = self.cache.layers and next_sigma > 0 and "sparse" in self.plan.step_kinds[previous_step:step]
        stale_velocity = self._run_sparse_pass(predict) if has_drift else None
        needs_cache = "sparse" in self.plan.step_kinds[step:]
        self._velocity = predict(ALL_TOKENS, ALL_TOKENS, self._store_kv if needs_cache else None)
        self._move_indices(self._velocity.device)
        if stale_velocity is None:
            return self._velocity
        # The stale cache's velocity error grew from 0 at `previous_step` to `error` now. Integrate it with the
        # trapezoidal rule, scale it by the fraction that survives this Euler step, and cancel it in this step.
        error = self._velocity[:, self._image_indices] - stale_velocity
        drift_scale = (self.sigmas[previous_step] - sigma) / 2 * next_sigma / sigma
        return self._velocity.index_add(1, self._image_indices, error, alpha=drift_scale / (sigma - next_sigma))

    def _move_indices(self, device: torch.device) -> None:
        self._text_indices = self._text_indices.to(device)
        self._image_indices = self._image_indices.to(device)
        self._sequence_indices = self._sequence_indices.to(device)

    def _store_kv(self, layer_index: int, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        self.cache.store_kv(layer_index, k, v)
        return k, v

    def _load_kv(self, layer_index: int, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self.cache.load_kv(layer_index, k.device)
        return keys.index_copy_(2, self._sequence_indices, k), values.index_copy_(2, self._sequence_indices, v)
