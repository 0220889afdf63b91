"""PaddlePaddle's PP-OCRv6 networks, prepared for inference. Both take BGR batches in [-1, 1]."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn


class TextDetector(nn.Module):
    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        """`model` is a float32 PPOCRV6SmallDetForObjectDetection."""
        super().__init__()
        self.model = _optimize_for_inference(model, dtype)
        self._dtype = dtype

    @torch.inference_mode()
    def forward(self, images: Tensor) -> Tensor:
        """Return each pixel's probability of lying in the shrunken core of a text line, as (batch, height, width)."""
        images = images.to(self.model.device, self._dtype, memory_format=torch.channels_last)
        return self.model(images).last_hidden_state[:, 0].float()


class TextRecognizer(nn.Module):
    def __init__(self, model: Any, characters: Sequence[str], dtype: torch.dtype) -> None:
        """`model` is a float32 PPOCRV6SmallRecForTextRecognition. `characters` names its classes; 0 is the blank."""
        super().__init__()
        self.backbone = _optimize_for_inference(model.model, dtype)
        self.encoder = _optimize_for_inference(model.head.encoder, dtype)
        # Maps features to CTC logits. It stays in float32, because bfloat16 rounds the logits to steps of 0.125.
        self.classifier: nn.Linear = model.head.head
        self.characters = ["", *characters[1:], *[""] * (self.classifier.out_features - len(characters))]
        self.character_indices = {character: index for index, character in enumerate(self.characters) if character}
        self._dtype = dtype

    @torch.inference_mode()
    def forward(self, strips: Tensor) -> Tensor:
        """Return the input of `classifier`, as (batch, time steps, channels)."""
        strips = strips.to(self.classifier.weight.device, self._dtype, memory_format=torch.channels_last)
        return self.encoder(self.backbone(strips).last_hidden_state).last_hidden_state.float()


def _optimize_for_inference(model: Any, dtype: torch.dtype) -> Any:
    """Fold each batch normalization into the convolution before it, then convert to `dtype` and channels-last."""
    for parent in list(model.modules()):
        for (convolution_name, convolution), (norm_name, norm) in pairwise(list(parent.named_children())):
            if isinstance(convolution, nn.Conv2d | nn.ConvTranspose2d) and isinstance(norm, nn.BatchNorm2d):
                is_transposed = isinstance(convolution, nn.ConvTranspose2d)
                setattr(parent, convolution_name, nn.utils.fuse_conv_bn_eval(convolution, norm, is_transposed))
                setattr(parent, norm_name, nn.Identity())
    return model.to(dtype, memory_format=torch.channels_last)
