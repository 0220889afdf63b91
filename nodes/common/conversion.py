"""Conversion between ComfyUI's batch tensors and the core's arrays."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from ...critic_core.images import from_array
from ...critic_core.imaging.types import ImageArray, Mask


def to_images(image: torch.Tensor) -> list[ImageArray]:
    return [from_array(frame) for frame in image.detach().float().cpu().numpy()]


def to_masks(mask: torch.Tensor) -> list[Mask]:
    """Return the masks of a batch. Some nodes omit the batch axis."""
    return list(mask.detach().float().cpu().reshape(-1, *mask.shape[-2:]).numpy())


def to_batch(frames: Sequence[NDArray]) -> torch.Tensor:
    """Stack `frames`. A single frame is not copied."""
    return torch.from_numpy(np.ascontiguousarray(frames[0][None]) if len(frames) == 1 else np.stack(frames))


def get_broadcast_item[Item](items: Sequence[Item], index: int) -> Item:
    """Return `items[index]`, or the last item of a shorter list, as ComfyUI does when it pairs lists."""
    return items[min(index, len(items) - 1)]
