"""Separates the answer of a reasoning model from its reasoning."""

from __future__ import annotations

import re

from .interface import TruncatedReply

# The opening and closing delimiters of a reasoning section.
DELIMITERS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<reasoning>": "</reasoning>",
    "[THINK]": "[/THINK]",  # Mistral
    "◁think▷": "◁/think▷",  # Kimi
    "<|channel>": "<channel|>",  # Gemma
}

_OPENING = re.compile("|".join(map(re.escape, DELIMITERS)))
_CLOSING = re.compile("|".join(map(re.escape, DELIMITERS.values())))
_ANSWER_WRAPPER = re.compile(r"```(?:json)?|</?answer>|<\|(?:begin|end)_of_box\|>")
# How the answers to our prompts begin.
_ANSWER_START = re.compile(r"[\[{(]|\W*(?:yes|no)\b", re.IGNORECASE)


def extract_answer(reply: str) -> str:
    """Return the text after the last reasoning section, without code fences. It is empty if there is only reasoning."""
    # Some chat templates open the section in the prompt, so a closing delimiter can come alone.
    remainder = _CLOSING.split(reply)[-1]
    return _ANSWER_WRAPPER.sub("", _OPENING.split(remainder)[0]).strip()


def has_reasoning(reply: str) -> bool:
    return bool(_OPENING.search(reply) or _CLOSING.search(reply))


def is_truncated(reply: str) -> bool:
    """Return whether the back end stopped `reply`, or it ends inside a reasoning section."""
    return isinstance(reply, TruncatedReply) or bool(_OPENING.search(_CLOSING.split(reply)[-1]))


def restore_delimiters(text: str, *, has_separate_reasoning: bool) -> TruncatedReply:
    """Return a server's truncated `text` with the reasoning delimiters that the server did not send.

    A server can hide the reasoning or send it in another field. If its chat template opened the section, truncated
    reasoning has no delimiter at all, so text that does not begin like an answer is taken for reasoning.
    """
    if has_separate_reasoning:
        return TruncatedReply(f"<think></think>{text}")
    is_reasoning = not has_reasoning(text) and not _ANSWER_START.match(extract_answer(text))
    return TruncatedReply(f"<think>{text}" if is_reasoning else text)
