"""The flow matching and attention alignment losses. Both are per sample, so they are independent of micro-batching."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kontext.attention.recorder import normalize_maps


def compute_flow_loss(velocity: Tensor, target_velocity: Tensor, subject_mask: Tensor) -> Tensor:
    """Return the squared error, with subject positions weighted by the inverse of the subject's area fraction."""
    is_subject = _resize_mask(subject_mask, velocity)
    weight = torch.where(is_subject, 1 / is_subject.float().mean((1, 2, 3), keepdim=True).clamp_min(1e-8), 1)
    return (weight * (velocity.float() - target_velocity).square()).mean((1, 2, 3))


def compute_alignment_loss(attention_maps: Tensor, subject_mask: Tensor) -> Tensor:
    """Penalize the reference's attention on the background, and the generated image's attention on the subject.

    `attention_maps` has shape (layers, batch, 2, rows, columns). A term whose mask is empty is 0.
    """
    is_subject = _resize_mask(subject_mask, attention_maps)
    is_penalized = torch.cat([~is_subject, is_subject], 1)
    squared_sums = (normalize_maps(attention_maps).square() * is_penalized).sum((-2, -1))
    return (squared_sums / is_penalized.sum((-2, -1)).clamp_min(1)).sum(-1).mean(0)


def _resize_mask(mask: Tensor, grid: Tensor) -> Tensor:
    """Resize a (batch, 1, height, width) mask to the last two dimensions of `grid`, and binarize it."""
    return F.interpolate(mask, grid.shape[-2:], mode="nearest") > 0.5
