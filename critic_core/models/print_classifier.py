"""A head on DINOv2 patch features that separates print from seams, straps, highlights and other structure.

scripts/detector_training trains it.
"""

from __future__ import annotations

from pathlib import Path

import torch
from numpy.typing import NDArray
from safetensors.torch import load_file
from torch import nn

from ..imaging.types import Mask
from ..model_store import ModelStore

WEIGHTS_PATH = Path(__file__).with_name("print_classifier.safetensors")


def create_print_classifier() -> nn.Module:
    return nn.Sequential(nn.Linear(768, 32), nn.GELU(), nn.Linear(32, 1))


def load_print_classifier(models: ModelStore) -> nn.Module:
    """Load the head on the CPU, where the patch features are."""
    classifier = create_print_classifier()
    classifier.load_state_dict(load_file(WEIGHTS_PATH))
    return classifier


@torch.inference_mode()
def predict_print_logits(models: ModelStore, patch_features: NDArray) -> Mask:
    """Return, for a (rows, columns, channels) grid of features, the logit that each patch shows text or artwork."""
    return models.get(load_print_classifier)(torch.from_numpy(patch_features))[..., 0].numpy()
