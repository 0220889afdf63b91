"""The prompts for each VLM role. Images are passed at full size, and boxes are returned in their pixels.

None, or an `Answer` that is not `complete`, means that the reply could not be parsed; it never means clean. Boxes are
proposals, which the caller validates before it changes any pixel.
"""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from contextlib import suppress

from ..errors import CriticError
from ..imaging.alpha import flatten_alpha
from ..imaging.geometry import Box, Size
from ..imaging.resampling import resize_image
from ..imaging.types import ImageArray
from .interface import Vlm
from .parsing import Answer, parse_boxes, parse_tag, parse_yes_no
from .reasoning import has_reasoning, is_truncated

# Added to `max_tokens` for the second request to a model that used all its tokens for reasoning.
REASONING_TOKENS = 8192

# Qwen2.5-VL answers in pixels of the image after its own resize. That resize is the identity if the sides are
# multiples of 28 and the area is within these limits, so the scale is known even behind a server.
_SIDE_MULTIPLE = 28
_MIN_AREA = 64 * _SIDE_MULTIPLE**2
_MAX_AREA = 1280 * _SIDE_MULTIPLE**2

# The JSON key, coordinate order and unit of each convention.
_BOX_FORMATS = {
    "thousandths": ("bbox_2d", "left, top, right, bottom", "from 0 to 1000 across the picture"),
    "pixels": ("bbox_2d", "left, top, right, bottom", "in pixels"),
    "thousandths_yx": ("box_2d", "top, left, bottom, right", "from 0 to 1000 across the picture"),
}


def find_inconsistencies(vlm: Vlm, image: ImageArray, reference: ImageArray) -> Answer:
    """Return the regions of the generated `image` that the model considers different from `reference`."""
    question = (
        "The first picture is a photograph of a real product. The second was made by an image model and should show "
        "the same product. Check its lettering, logos and small parts one by one against the photograph. Mark each "
        "place in the second picture where they are misspelt, garbled, missing or made up, with a tight box and a few "
        "words on what is wrong. A different scene, angle or light is not a fault."
    )
    return _request_boxes(vlm, [reference, image], question, max_tokens=768)


def find_in_reference(vlm: Vlm, image: ImageArray, box: Box, reference: ImageArray) -> Box | None:
    """Return the box of `reference` that shows the same part as `box` of `image`."""
    crop_box = box.intersect(Box.from_image(image))
    if not crop_box.area:
        raise CriticError(f"box={tuple(box)} is outside the {image.shape[1]}x{image.shape[0]} image.")
    question = (
        "The first picture is a close-up of one part of a product, and its details may be drawn wrongly. The second "
        "is a photograph of the whole product. Mark that same part in the second picture with one box."
    )
    return _request_one_box(vlm, [image[crop_box.slices], reference], question)


def ground(vlm: Vlm, image: ImageArray, tag: str) -> Box | None:
    """Return the box of the object that `tag` names."""
    # Angle brackets would let a tag spell a model's control tokens.
    quoted_tag = json.dumps(tag.replace("<", "‹").replace(">", "›"), ensure_ascii=False)
    return _request_one_box(vlm, [image], f"Mark the {quoted_tag} in this picture with one box.")


def write_tag(vlm: Vlm, picture: ImageArray) -> str | None:
    """Return a noun for the product, for the corrector's prompt."""
    question = "What kind of object is this? Answer with a common noun of one to three words, and no brand name."
    return parse_tag(_request_reply(vlm, [_resize_for_model(picture)], question, max_tokens=24))


def confirm(vlm: Vlm, images: Sequence[ImageArray], question: str) -> bool | None:
    """Return the model's answer to a yes-or-no `question`."""
    views = [_resize_for_model(image) for image in images]
    return parse_yes_no(_request_reply(vlm, views, f"{question} Answer yes or no.", max_tokens=8))


def _request_reply(vlm: Vlm, views: Sequence[ImageArray], prompt: str, max_tokens: int) -> str:
    """Return the reply, after a second request with more tokens if reasoning left too few for the answer."""
    reply = vlm.ask(views, prompt, max_tokens)
    if is_truncated(reply) and has_reasoning(reply):
        # A server with a short context rejects the larger request. The truncated reply is then the result.
        with suppress(CriticError):
            reply = vlm.ask(views, prompt, max_tokens + REASONING_TOKENS)
    return reply


def _request_boxes(vlm: Vlm, images: Sequence[ImageArray], question: str, max_tokens: int) -> Answer:
    key, order, unit = _BOX_FORMATS[vlm.convention]
    prompt = (
        f'{question} Reply with JSON alone, as [{{"{key}": [{order}], "label": "..."}}], with coordinates {unit}. '
        "If there is nothing to mark, reply []."
    )
    views = [_resize_for_model(image) for image in images]
    reply = _request_reply(vlm, views, prompt, max_tokens)
    return parse_boxes(reply, vlm.convention, Size.from_image(views[-1]), Size.from_image(images[-1]))


def _request_one_box(vlm: Vlm, images: Sequence[ImageArray], question: str) -> Box | None:
    return next(iter(_request_boxes(vlm, images, question, max_tokens=96).boxes), None)


def _resize_for_model(image: ImageArray) -> ImageArray:
    width, height = Size.from_image(image)
    scale = math.sqrt(min(max(width * height, _MIN_AREA), _MAX_AREA) / (width * height))
    sides = (max(int(side * scale) // _SIDE_MULTIPLE, 2) * _SIDE_MULTIPLE for side in (width, height))
    return resize_image(flatten_alpha(image), Size(*sides))
