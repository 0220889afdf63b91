"""Select the active tokens and the step kinds of fast mode for one crop."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ...imaging.geometry import Box, Size
from ...regions import CropPair
from ..backend import Condition
from ..tokens import count_tokens, get_token_grid_size
from .sampler import SparsePlan, StepKind

# Padding around each finding, as a fraction of the crop's side. Corrected text can be wider than the defective text.
MARGIN_FRACTION = 1 / 32
# Above this fraction of active noise tokens, transferring the cache can cost more than sparse steps save.
MAX_ACTIVE_FRACTION = 0.5
# Positions of the full steps, from the first step (0) to the last (1). They are about evenly spaced in sigma.
FULL_STEP_POSITIONS = (0.0, 0.6, 0.85, 1.0)
# With at least this many steps, those before the second full step are so short that two in three are skipped.
MIN_STEPS_FOR_SKIPPING = 20


def make_sparse_plan(pair: CropPair, condition: Condition, steps: int) -> SparsePlan | None:
    """Return None if sparse sampling would save too little."""
    noise_mask = get_active_tokens(pair, get_token_grid_size(condition.generated)).flatten()
    step_kinds = get_step_kinds(steps)
    if not 0 < noise_mask.float().mean() <= MAX_ACTIVE_FRACTION or "sparse" not in step_kinds:
        return None
    # Both backends require at least one text token.
    text_mask = torch.arange(condition.token_embeddings.shape[1]) == 0
    condition_mask = noise_mask.new_zeros(count_tokens(condition.reference) + count_tokens(condition.generated))
    return SparsePlan(step_kinds, text_mask, torch.cat([noise_mask, condition_mask]))


def get_step_kinds(steps: int) -> list[StepKind]:
    full = [round(position * (steps - 1)) for position in FULL_STEP_POSITIONS]
    skipped = [step for step in range(full[1]) if step % 3 and steps >= MIN_STEPS_FOR_SKIPPING]
    return ["full" if step in full else "skipped" if step in skipped else "sparse" for step in range(steps)]


def get_active_tokens(pair: CropPair, grid: Size) -> Tensor:
    """Return a (rows, columns) mask of the tokens that intersect a finding's padded box."""
    mask = torch.zeros(grid.height, grid.width, dtype=torch.bool)
    margin = round(MARGIN_FRACTION * math.sqrt(grid.width * grid.height))
    for finding in pair.findings:
        token_box = Box.from_points(finding.box.relative_to(pair.box).corners * grid / pair.box.size)
        mask[token_box.pad(margin).intersect(Box(0, 0, *grid)).slices] = True
    return mask
