"""Contrast normalization for the OCR networks."""

from __future__ import annotations

import numpy as np
from torch import Tensor

from ..imaging.conversion import to_gray, to_tensor
from ..imaging.types import ImageArray


def to_network_input(image: ImageArray) -> Tensor:
    """Return an RGB image as a BGR batch in [-1, 1], with its contrast stretched so that pale text is not missed."""
    low, high = np.percentile(to_gray(image[::4, ::4]), [1, 99]).tolist()
    normalized = (image - (low + high) / 2) * (1.7 / max(high - low, 0.2))
    return to_tensor(normalized).clamp_(-1, 1).flip(1)
