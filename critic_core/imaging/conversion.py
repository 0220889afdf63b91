"""Conversions between image arrays, tensors, PIL images and luma."""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from .opencv import cv2
from .types import ImageArray, Mask

# ITU-R BT.601 weights.
LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def to_tensor(image: NDArray) -> torch.Tensor:
    """Return an image or mask as (1, channels, height, width). A writable array shares its memory with the tensor."""
    return torch.from_numpy(np.atleast_3d(np.require(image, requirements="W"))).permute(2, 0, 1)[None]


def from_tensor(tensor: torch.Tensor) -> ImageArray:
    """Return the first item of a (batch, channels, height, width) tensor as (height, width, channels)."""
    return tensor[0].permute(1, 2, 0).float().cpu().numpy()


def from_pil(image: Image.Image) -> ImageArray:
    return np.asarray(image, np.float32) / np.float32(255)


def to_pil(image: NDArray) -> Image.Image:
    return Image.fromarray((np.clip(image, 0, 1) * 255 + 0.5).astype(np.uint8))


def to_gray(image: NDArray) -> Mask:
    """Return the luma of RGB values along the last axis. Alpha is ignored."""
    if image.ndim == 3 and image.dtype == np.float32 and image.size:
        return np.asarray(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY))
    return image[..., :3] @ LUMA
