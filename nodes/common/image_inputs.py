"""Pairs each generated image with its reference views, masks and boxes. The inputs arrive as ComfyUI lists."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
import torch

from ...critic_core.agent.inspection import Assistant
from ...critic_core.detection.annotations import flatten_boxes, is_blank, parse_boxes, resize_mask
from ...critic_core.errors import CriticError
from ...critic_core.imaging.geometry import Size
from ...critic_core.imaging.painted_mask import split_inverted_alpha, surrounds_subject
from ...critic_core.imaging.types import ImageArray, Mask
from .conversion import get_broadcast_item, to_images, to_masks

# Just under one 8-bit level. LoadImage decodes some opaque files, such as WebP and CMYK JPEG, with less error.
MIN_TRANSPARENCY = 0.995 / 255


@dataclass(frozen=True)
class DetectionInputs:
    """All node inputs that the result of detection depends on."""

    image: Sequence[torch.Tensor]
    reference: Sequence[torch.Tensor]
    sensitivity: Sequence[float]
    reference_mask: Sequence[torch.Tensor] = ()
    image_mask: Sequence[torch.Tensor] = ()
    mask: Sequence[torch.Tensor] = ()
    bounding_boxes: Sequence[object] = ()
    more_views: Mapping[str, Sequence[torch.Tensor]] = field(default_factory=dict)
    vlm: Sequence[Assistant | None] = (None,)
    boxes: Sequence[str] = ("",)
    part: Sequence[str] = ("",)


@dataclass(frozen=True, eq=False)
class InspectionInput:
    generated: ImageArray
    references: list[ImageArray]
    # These two replace detection.
    boxes: list[Any]
    mask: Mask | None
    # The areas of `image_mask` that were painted. They are added to the findings.
    painted_mask: Mask | None = None


def select_inputs[Inputs](inputs_type: type[Inputs], inputs: Mapping[str, Any]) -> Inputs:
    """Return the dataclass `inputs_type`, built from those node inputs that it has a field for."""
    names = {each.name for each in fields(inputs_type)}  # ty: ignore[invalid-argument-type]
    return inputs_type(**{name: value for name, value in inputs.items() if name in names})


def collect_batch(inputs: DetectionInputs, item_index: int) -> list[InspectionInput]:
    """Return one input for each frame of the batch `inputs.image[item_index]`."""
    reference_masks = inputs.reference_mask or [None]
    reference_batches = [(batch, get_broadcast_item(reference_masks, i)) for i, batch in enumerate(inputs.reference)]
    reference_batches = _select_for_item(reference_batches, item_index, len(inputs.image))
    reference_batches += [(batch, None) for batches in inputs.more_views.values() for batch in batches]
    references = [view for batch, mask in reference_batches for view in to_references(batch, mask)]

    typed_boxes = parse_boxes(get_broadcast_item(inputs.boxes, item_index))
    linked_boxes = _select_for_item(inputs.bounding_boxes, item_index, len(inputs.image))
    box_lists = [boxes for value in linked_boxes for boxes in _split_boxes_by_frame(value)]
    frames = to_images(inputs.image[item_index])
    masks = collect_masks(inputs.mask, inputs.image, item_index, "mask")
    image_masks = collect_masks(inputs.image_mask, inputs.image, item_index, "image_mask", is_alpha=True)
    batch = []
    for index, frame in enumerate(frames):
        boxes = typed_boxes + flatten_boxes(_select_for_frame(box_lists, index, len(frames), "bounding_boxes"))
        batch.append(_apply_image_mask(InspectionInput(frame, references, boxes, masks[index]), image_masks[index]))
    if len({each.generated.shape for each in batch}) > 1:
        # The frames of one batch need the same number of channels.
        batch = [
            replace(each, generated=_add_alpha(each.generated, np.zeros_like(each.generated[..., 0]))) for each in batch
        ]
    return batch


def collect_masks(
    masks: Sequence[torch.Tensor], images: Sequence[torch.Tensor], item_index: int, name: str, is_alpha: bool = False
) -> list[Mask | None]:
    """Return the union of the masks for each frame of `images[item_index]`, or None where they are blank."""
    frame_count, height, width, _ = images[item_index].shape
    item_masks = [mask for batch in _select_for_item(masks, item_index, len(images)) for mask in to_masks(batch)]
    unions = []
    for index in range(frame_count):
        frame_masks = _select_for_frame(item_masks, index, frame_count, name)
        # A faint mask is noise, but faint transparency has to be kept.
        frame_masks = [
            mask for mask in frame_masks if (mask.max() >= MIN_TRANSPARENCY if is_alpha else not is_blank(mask))
        ]
        unions.append(merge_masks([resize_mask(mask, Size(width, height)) for mask in frame_masks]))
    return unions


def merge_masks(masks: Sequence[Mask | None]) -> Mask | None:
    present = [mask for mask in masks if mask is not None]
    return np.maximum.reduce(present) if len(present) > 1 else next(iter(present), None)


def to_references(batch: torch.Tensor, inverted_alphas: torch.Tensor | None) -> list[ImageArray]:
    """Return the views of `batch`. A view has an alpha channel only if part of it is transparent."""
    views = [view[..., :3] if view[..., 3:].min(initial=1) == 1 else view for view in to_images(batch)]
    if inverted_alphas is not None:
        for index, view in enumerate(views):
            if not is_blank(mask := get_broadcast_item(to_masks(inverted_alphas), index)):
                views[index] = _add_alpha(view, resize_mask(mask, Size.from_image(view), "reference"))
    return views


def _apply_image_mask(inputs: InspectionInput, image_mask: Mask | None) -> InspectionInput:
    """Split LoadImage's MASK into the image's alpha channel and a painted mask."""
    if image_mask is None and inputs.mask is not None and surrounds_subject(inputs.mask):
        # Workflows from before `image_mask` existed connect that MASK to `mask` only.
        image_mask = inputs.mask
    if image_mask is None:
        return inputs
    transparency, painted_mask = split_inverted_alpha(inputs.generated, image_mask)
    painted_mask = None if is_blank(painted_mask) else painted_mask
    if transparency.max() >= MIN_TRANSPARENCY:
        inputs = replace(inputs, generated=_add_alpha(inputs.generated, transparency))
    if inputs.mask is not None and np.array_equal(inputs.mask, image_mask):
        return replace(inputs, mask=painted_mask)
    return replace(inputs, painted_mask=painted_mask)


def _add_alpha(image: ImageArray, transparency: Mask) -> ImageArray:
    # Rounding to 16 bits removes the error of inverting twice, which SaveImage would truncate to the next lower level.
    alpha = np.round((1 - transparency) * 65535) / np.float32(65535)
    alpha[transparency < MIN_TRANSPARENCY] = 1
    return np.dstack([image[..., :3], np.minimum(alpha, image[..., 3]) if image.shape[2] == 4 else alpha])


def _select_for_item[Item](items: Sequence[Item], item_index: int, item_count: int) -> list[Item]:
    """A list as long as the list of images has one item for each. Any other applies to all of them."""
    return [items[item_index]] if len(items) == item_count else list(items)


def _select_for_frame[Item](items: list[Item], frame_index: int, frame_count: int, name: str) -> list[Item]:
    if frame_count == 1 or len(items) <= 1:
        return items
    if len(items) != frame_count:
        raise CriticError(
            f"Batch size mismatch: {name}={len(items)}, image={frame_count}. {name} must be 1 or equal image."
        )
    return [items[frame_index]]


def _split_boxes_by_frame(value: object) -> list[object]:
    """ComfyUI's detectors return one list of boxes for each frame."""
    return value if isinstance(value, list) and all(isinstance(boxes, list) for boxes in value) else [value]
