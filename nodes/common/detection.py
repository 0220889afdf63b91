"""Detection and the user's decisions, for InconsistencyDetect and CriticAgent."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...critic_core.agent.decisions import apply_decisions, parse_decisions
from ...critic_core.agent.inspection import detect_defects
from ...critic_core.detection.annotations import create_manual_findings, parse_boxes
from ...critic_core.imaging.geometry import Size
from ...critic_core.imaging.types import Mask
from ...critic_core.regions import Inspection
from ..backend.model_management import get_model_store
from ..backend.progress import map_with_progress
from .conversion import get_broadcast_item
from .image_inputs import DetectionInputs, InspectionInput, collect_batch, collect_masks, merge_masks, select_inputs
from .result_cache import get_or_compute


@dataclass(frozen=True)
class DecisionInputs:
    add_mask: Sequence[torch.Tensor] = ()
    add_boxes: Sequence[str] = ("",)
    reject_boxes: Sequence[str] = ("",)
    accept_boxes: Sequence[str] = ("",)
    corner_pins: Sequence[str] = ("",)
    # Only CriticAgent has these two. They refer to the findings before any is rejected.
    reference_boxes: Sequence[str] = ("",)
    reference_view: Sequence[int] = (0,)


def inspect_batch(inputs: Mapping[str, Any], item_index: int) -> list[Inspection]:
    """Return an inspection for each frame of one list item. Detection is cached, so new decisions do not repeat it."""
    detection_inputs = select_inputs(DetectionInputs, inputs)
    decision_inputs = select_inputs(DecisionInputs, inputs)
    detections = get_or_compute(
        detection_inputs.image[item_index],
        (item_index, vars(detection_inputs)),
        lambda: _detect_batch(detection_inputs, item_index),
    )
    add_masks = collect_masks(decision_inputs.add_mask, detection_inputs.image, item_index, "add_mask")
    reference_boxes = parse_boxes(get_broadcast_item(decision_inputs.reference_boxes, item_index))
    reference_view = get_broadcast_item(decision_inputs.reference_view, item_index)
    inspections = []
    for (inspection, painted_mask), add_mask in zip(detections, add_masks, strict=True):
        decisions = parse_decisions(
            inspection.generated,
            inspection.references,
            add_mask=merge_masks([add_mask, painted_mask]),
            add_boxes=get_broadcast_item(decision_inputs.add_boxes, item_index),
            reject_boxes=get_broadcast_item(decision_inputs.reject_boxes, item_index),
            accept_boxes=get_broadcast_item(decision_inputs.accept_boxes, item_index),
            corner_pins=get_broadcast_item(decision_inputs.corner_pins, item_index),
        )
        inspections.append(apply_decisions(inspection, decisions, reference_boxes, reference_view))
    return inspections


def _detect_batch(inputs: DetectionInputs, item_index: int) -> list[tuple[Inspection, Mask | None]]:
    """Return the inspection and the painted mask of each frame."""

    def detect_frame(frame: InspectionInput) -> tuple[Inspection, Mask | None]:
        inspection = detect_defects(
            frame.generated,
            frame.references,
            create_manual_findings(frame.boxes, frame.mask, Size.from_image(frame.generated)),
            models=get_model_store(),
            sensitivity=get_broadcast_item(inputs.sensitivity, item_index),
            assistant=get_broadcast_item(inputs.vlm, item_index),
            part=get_broadcast_item(inputs.part, item_index),
        )
        return inspection, frame.painted_mask

    return map_with_progress(detect_frame, collect_batch(inputs, item_index))
