"""The editing instruction for klein, and its token ids."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..diffusion.sampling import normalize_tag, pad_token_ids, tokenize_plain_text

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

TOKEN_COUNT = 512
PAD_ID = 151643

# Qwen3's chat format around one user message, with thinking disabled.
_CHAT_PREFIX = "<|im_start|>user\n"
_CHAT_SUFFIX = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"


def make_instruction(tag: str) -> str:
    """Return the prompt. Image 1 is the generated crop, and image 2 the reference crop."""
    return (
        f"Edit image 1: replace the text and logos on the {normalize_tag(tag)} with exactly those in image 2, with the "
        "same spelling, typeface and layout. Keep the framing, perspective, lighting and background of image 1."
    )


def tokenize_instruction(instruction: str, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Return TOKEN_COUNT ids, padded on the right with PAD_ID."""
    prefix, suffix = (tokenizer.encode(text, add_special_tokens=False) for text in (_CHAT_PREFIX, _CHAT_SUFFIX))
    return pad_token_ids([*prefix, *tokenize_plain_text(instruction, tokenizer), *suffix], TOKEN_COUNT, PAD_ID)
