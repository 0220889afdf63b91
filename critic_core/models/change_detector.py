"""A Siamese network that finds where two aligned crops differ in their print, and where either is occluded.

scripts/detector_training trains it.
"""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from ..imaging.conversion import LUMA, to_tensor
from ..imaging.types import ImageArray, Mask
from ..model_store import ModelStore

WEIGHTS_PATH = Path(__file__).with_name("change_detector.safetensors")


class ChangeMaps(NamedTuple):
    """Per pixel of the reference crop."""

    defect_logit: Mask
    occlusion_probability: Mask


def _make_convolution(inputs: int, outputs: int, stride: int = 1, dilation: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, dilation, dilation, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class ChangeDetector(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder_half = nn.Sequential(_make_convolution(4, 16, 2), _make_convolution(16, 16))
        self.encoder_quarter = nn.Sequential(_make_convolution(16, 32, 2), _make_convolution(32, 32))
        self.compare_half = nn.Sequential(_make_convolution(48, 16), _make_convolution(16, 32, 2))
        self.compare_quarter = nn.Sequential(_make_convolution(128, 48), _make_convolution(48, 48))
        self.context = nn.Sequential(
            _make_convolution(48, 64, 2),
            _make_convolution(64, 64, dilation=2),
            _make_convolution(64, 64, dilation=4),
            _make_convolution(64, 48),
        )
        self.merge = nn.Sequential(_make_convolution(48, 32), nn.Conv2d(32, 16, 1))
        self.head = nn.Sequential(_make_convolution(48, 16), nn.Conv2d(16, 2, 1))

    def forward(self, reference: Tensor, generated: Tensor) -> Tensor:
        """Return the defect and occlusion logits at half the resolution of the RGB inputs, which are in [0, 1]."""
        half = self.encoder_half(_normalize_input(torch.cat([reference, generated])))
        differences = [_pair_features(self.encoder_quarter(half)), self.compare_half(_pair_features(half))]
        local = self.compare_quarter(torch.cat(differences, 1))
        merged = self.merge(local + F.interpolate(self.context(local), local.shape[2:], mode="bilinear"))
        return self.head(torch.cat([F.interpolate(merged, half.shape[2:], mode="bilinear"), *half.chunk(2)], 1))


def _pair_features(features: Tensor) -> Tensor:
    reference, generated = features.chunk(2)
    return torch.cat([reference, generated, (reference - generated).abs()], 1)


def _normalize_input(images: Tensor) -> Tensor:
    """Return 3 channels of log color relative to the exposure, and 1 of luma detail at about unit local contrast."""

    def compute_local_mean(values: Tensor) -> Tensor:
        coarse = F.avg_pool2d(F.avg_pool2d(values, 4), 5, 1, 2, count_include_pad=False)
        return F.interpolate(coarse, values.shape[2:], mode="bilinear")

    luma = (images * images.new_tensor(LUMA).view(1, 3, 1, 1)).sum(1, keepdim=True)
    detail = luma - compute_local_mean(luma)
    energy = detail.square()
    detail = detail / (compute_local_mean(energy) + 0.3 * energy.mean((2, 3), keepdim=True) + 0.01**2).sqrt()
    color = (images + 0.08).log() - (luma.mean((2, 3), keepdim=True) + 0.08).log()
    return torch.cat([color * 2, detail], 1).contiguous(memory_format=torch.channels_last)


def load_change_detector(models: ModelStore) -> ChangeDetector:
    """Load the weights in float32, whatever the store's dtype, so that a verdict does not depend on it."""
    model = ChangeDetector().eval()
    model.load_state_dict(load_file(WEIGHTS_PATH))
    return models.move_to_device(model)


@torch.inference_mode()
def predict_changes(models: ModelStore, reference: ImageArray, generated: ImageArray) -> ChangeMaps:
    """Compare two RGB crops of one size, which are aligned to about 4 px and have glyphs of 15 to 60 px."""
    logits = models.get(load_change_detector)(*(to_tensor(crop).to(models.device) for crop in (reference, generated)))
    defect_logit, occlusion_logit = F.interpolate(logits, reference.shape[:2], mode="bilinear")[0].cpu()
    return ChangeMaps(defect_logit.numpy(), occlusion_logit.sigmoid().numpy())
