"""The protocol of a VLM back end, and the box conventions of the model families."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Literal, Protocol, get_args

from ..errors import CriticError
from ..imaging.types import ImageArray

Convention = Literal["thousandths", "pixels", "thousandths_yx"]
CONVENTIONS: tuple[Convention, ...] = get_args(Convention)


class TruncatedReply(str):
    """The text of a reply that was stopped before the model ended it, usually by `max_tokens`."""

    __slots__ = ()


class Vlm(Protocol):
    @property
    def convention(self) -> Convention: ...

    def ask(self, pictures: Sequence[ImageArray], prompt: str, max_tokens: int) -> str:
        """Return the greedy reply to the RGB `pictures` followed by `prompt`. Its boxes refer to the last image.

        A reply that the model did not finish is a `TruncatedReply`. A failure raises `CriticError`.
        """
        ...


def select_convention(model_name: str, requested: Convention | None = None) -> Convention:
    """Return `requested`, or else the convention of the model family. Coordinates alone cannot identify it."""
    if requested is not None:
        if requested not in CONVENTIONS:
            raise CriticError(f"convention={requested!r} is not supported. Choose one of: {', '.join(CONVENTIONS)}.")
        return requested
    normalized_name = re.sub(r"[^a-z0-9]", "", model_name.lower())
    if "qwen25" in normalized_name:
        return "pixels"
    return "thousandths_yx" if "gemma" in normalized_name or "gemini" in normalized_name else "thousandths"
