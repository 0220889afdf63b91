"""The critic's prompt and its token ids. A tag is always plain text: never a trigger, a weight or an embedding name."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from ..diffusion.sampling import normalize_tag, pad_token_ids, tokenize_plain_text
from ..errors import CriticError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

REFERENCE_TRIGGER = "IMG1"
GENERATED_TRIGGER = "IMG2"
# Unused rows of T5's embedding table.
TRIGGER_IDS = (32100, 32101)
T5_LENGTH = 512
CLIP_LENGTH = 77

_T5_EOS_ID = 1
_T5_PAD_ID = 0


class PromptTemplate(NamedTuple):
    """A prompt, split at its two triggers."""

    before: str
    between: str
    after: str = ""

    @classmethod
    def from_tag(cls, tag: str) -> PromptTemplate:
        """Build the prompt that the critic was trained with."""
        tag = normalize_tag(tag)
        return cls(f"use the {tag} in ", f" as a reference to refine, replace, enhance the {tag} in ")

    @classmethod
    def parse(cls, prompt: str) -> PromptTemplate:
        """Split a complete prompt, as stored in a data set."""
        before, _, remainder = prompt.partition(REFERENCE_TRIGGER)
        between, separator, after = remainder.partition(GENERATED_TRIGGER)
        if not separator:
            raise CriticError(
                f"A prompt must contain {REFERENCE_TRIGGER} and then {GENERATED_TRIGGER}, got {prompt!r}."
            )
        return cls(before, between, after)

    @property
    def text(self) -> str:
        return f"{self.before}{REFERENCE_TRIGGER}{self.between}{GENERATED_TRIGGER}{self.after}"


@dataclass(frozen=True, eq=False)
class Prompt:
    """The output of the text encoders, before the detail encoder is applied."""

    # (1, length, width)
    token_embeddings: Tensor
    # (1, width)
    pooled_embedding: Tensor
    # Token indices of REFERENCE_TRIGGER and GENERATED_TRIGGER.
    trigger_positions: tuple[int, int]


def tokenize_t5(template: PromptTemplate, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Return T5_LENGTH token ids. `tokenizer` is an unmodified T5 tokenizer, without the triggers."""
    before, between, after = (tokenize_plain_text(part.strip(), tokenizer) for part in template)
    ids = [*before, TRIGGER_IDS[0], *between, TRIGGER_IDS[1], *after, _T5_EOS_ID]
    return pad_token_ids(ids, T5_LENGTH, _T5_PAD_ID)


def find_trigger_positions(ids: list[int]) -> tuple[int, int]:
    return ids.index(TRIGGER_IDS[0]), ids.index(TRIGGER_IDS[1])


def tokenize_clip(template: PromptTemplate, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Return CLIP_LENGTH token ids of the truncated prompt. CLIP reads the triggers as ordinary text."""
    bos_id, eos_id = tokenizer.encode("")
    ids = [bos_id, *tokenize_plain_text(template.text, tokenizer)[: CLIP_LENGTH - 2]]
    return pad_token_ids(ids, CLIP_LENGTH, eos_id)
