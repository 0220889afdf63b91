"""Parses boxes, tags and yes-or-no answers from a model's reply."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from typing import NamedTuple

from ..imaging.geometry import Box, Size
from .interface import Convention
from .reasoning import extract_answer, is_truncated

MAX_CHARACTERS = 16_000
MAX_BOXES = 32
MAX_TAG_WORDS = 4
MAX_TAG_CHARACTERS = 60

_BOX_KEYS = ("bbox_2d", "box_2d", "bbox", "box", "bounding_box")
_NUMBER = r"\s*\"?(-?\d{1,6}(?:\.\d{1,20})?)\"?\s*"
_BOX = re.compile(
    rf"\[{_NUMBER},{_NUMBER},{_NUMBER},{_NUMBER}\]"
    # Qwen2-VL writes two corners.
    rf"|\({_NUMBER},{_NUMBER}\)\s*,\s*\({_NUMBER},{_NUMBER}\)"
)
_NUMBER_LIST_START = re.compile(r"\[\s*\"?-?\d")
_TRAILING_COMMA = re.compile(r",\s*(?=[\]}])")
_TAG_PREFIX = re.compile(r"^(?:.*?\b(?:is|are|shows)\s+)?(?:(?:an?|the)\s+)?", re.IGNORECASE)


@dataclass(frozen=True)
class Answer:
    boxes: tuple[Box, ...]
    # The model's description of each box, or "".
    labels: tuple[str, ...]
    # False if the reply was prose, was truncated or had an invalid box, so that defects may be missing from `boxes`.
    complete: bool
    text: str

    @property
    def clean(self) -> bool:
        return self.complete and not self.boxes


class _Entry(NamedTuple):
    offset: int
    # A match of `_BOX`, or None for an object whose box is malformed.
    coordinates: re.Match[str] | None
    label: str


def parse_boxes(reply: str, convention: Convention, view_size: Size, image_size: Size) -> Answer:
    """Return each valid box of `reply` in pixels of the image. The model saw that image resized to `view_size`."""
    answer = extract_answer(reply)
    text = _TRAILING_COMMA.sub("", answer[:MAX_CHARACTERS])
    entries, remainder = _extract_box_objects(text)
    entries += [_Entry(match.start(), match, "") for match in _BOX.finditer(remainder)]
    entries.sort(key=lambda entry: entry.offset)

    is_complete = len(entries) <= MAX_BOXES and len(answer) <= MAX_CHARACTERS and not is_truncated(reply)
    labels_by_box: dict[Box, str] = {}
    for _, coordinates, label in entries[:MAX_BOXES]:
        box = coordinates and _convert_box(coordinates, convention, view_size, image_size)
        if box and box.area:
            labels_by_box.setdefault(box, label)
        else:
            is_complete = False
    is_balanced = remainder.count("[") == remainder.count("]")
    has_malformed_box = bool(_NUMBER_LIST_START.search(_BOX.sub("", remainder)))
    is_box_list = bool(entries) or "".join(text.split()) == "[]"
    is_complete = is_complete and is_balanced and is_box_list and not has_malformed_box
    return Answer(tuple(labels_by_box), tuple(labels_by_box.values()), is_complete, text)


def parse_tag(reply: str) -> str | None:
    """Return the first sentence's noun phrase in lower case, or None if it is truncated, too long or has no letter."""
    sentence, *remainder = re.split(r"\n|[.!?](?:\s|$)", extract_answer(reply)[:MAX_CHARACTERS], maxsplit=1)
    if is_truncated(reply) and not remainder:
        return None
    words = _TAG_PREFIX.sub("", sentence.strip(" \"'*`")).strip(" \"'*`").lower().split()
    tag = " ".join(words)
    is_short = len(words) <= MAX_TAG_WORDS and len(tag) <= MAX_TAG_CHARACTERS
    return tag if is_short and any(map(str.isalpha, tag)) else None


def parse_yes_no(reply: str) -> bool | None:
    """Return whether the first word is "yes", or None if it is neither "yes" nor "no"."""
    first_word = re.match(r"[\W\d]*(yes|no)\b", extract_answer(reply), re.IGNORECASE)
    return None if first_word is None else first_word[1].lower() == "yes"


def _extract_box_objects(text: str) -> tuple[list[_Entry], str]:
    """Return the JSON objects that have a box key, and `text` with those objects replaced by spaces.

    Their other keys are ignored, so a list of numbers or a bracket in one of them is not mistaken for a box.
    """
    decoder = json.JSONDecoder(strict=False)
    entries = []
    start = -1
    while (start := text.find("{", start + 1)) >= 0:
        try:
            fields, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError):
            continue
        if key := next((key for key in _BOX_KEYS if key in fields), None):
            label = fields.get("label")
            entries.append(
                _Entry(start, _BOX.search(json.dumps(fields[key])), label[:200] if isinstance(label, str) else "")
            )
            text = text[:start] + " " * (end - start) + text[end:]
    return entries, text


def _convert_box(coordinates: re.Match[str], convention: Convention, view_size: Size, image_size: Size) -> Box:
    numbers = [float(number) for number in coordinates.groups() if number]
    xs, ys = (numbers[1::2], numbers[::2]) if convention == "thousandths_yx" else (numbers[::2], numbers[1::2])
    coordinate_range = view_size if convention == "pixels" else Size(1000, 1000)
    x0, x1 = sorted(round(x * image_size.width / coordinate_range.width) for x in xs)
    y0, y1 = sorted(round(y * image_size.height / coordinate_range.height) for y in ys)
    return Box(x0, y0, x1, y1).intersect(Box(0, 0, *image_size))
