"""A ComfyUI CLIP input as a VLM. It is duck-typed, so the core does not import ComfyUI."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..errors import CriticError
from ..imaging.geometry import Size
from ..imaging.resampling import letterbox_image
from ..imaging.types import ImageArray
from .interface import Convention, TruncatedReply, select_convention


class ComfyVlm:
    def __init__(self, clip: Any, convention: Convention | None = None) -> None:
        self._clip = clip
        self.convention: Convention = select_convention(getattr(clip.tokenizer, "clip_name", ""), convention)

    def ask(self, pictures: Sequence[ImageArray], prompt: str, max_tokens: int) -> str:
        # The images form one batch, so they take the size of the last one, which the boxes refer to.
        size = Size.from_image(pictures[-1])
        batch = np.stack([letterbox_image(image, size, 0.5, centered=False) for image in pictures])
        # ComfyUI's tokenizers open a file for `embedding:name`.
        text = prompt.replace("embedding:", "embedding :")
        tokens = self._clip.tokenize(text, image=torch.from_numpy(batch), skip_template=False, min_length=1)
        image_count = sum(isinstance(token[0], dict) for rows in tokens.values() for row in rows for token in row)
        if image_count != len(pictures):
            raise CriticError(
                f"This CLIP accepts {image_count} of the {len(pictures)} images in the request. "
                "Load a Qwen3-VL text encoder with CLIPLoader."
            )
        # ComfyUI checks for an interrupt after each token.
        token_ids = self._clip.generate(tokens, do_sample=False, max_length=max_tokens, seed=0)
        reply = self._clip.decode(token_ids)
        return TruncatedReply(reply) if len(token_ids) >= max_tokens else reply
