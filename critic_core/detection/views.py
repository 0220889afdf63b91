"""Chooses between reference views that show the same instance or the same element."""

from __future__ import annotations

from collections.abc import Sequence

from ..imaging.geometry import Box
from .instance_result import InstanceResult
from .measurements import Measurement


def select_results(results: Sequence[InstanceResult]) -> list[InstanceResult]:
    """Drop other products, and views that match an instance worse than another view, such as the product's back."""

    def get_rank(result: InstanceResult) -> tuple[bool, bool]:
        evidence = result.identity_evidence
        return result.identity == "same", evidence.matching_letter_count > 2 or evidence.has_matching_graphic

    candidates = [result for result in results if result.identity != "other"]
    return [
        result
        for result in candidates
        if not any(_is_same_instance(result, other) and get_rank(other) > get_rank(result) for other in candidates)
    ]


def has_better_view(measurement: Measurement, results: Sequence[InstanceResult]) -> bool:
    """Return whether another view shows the position of `measurement` better."""
    view = measurement.pair.instance.view
    return any(
        _is_same_position(measurement, other)
        and (_compute_view_quality(other), view) > (_compute_view_quality(measurement), result.instance.view)
        for result in results
        if result.instance.view != view
        for other in result.measurements
    )


def _is_same_instance(first: InstanceResult, second: InstanceResult) -> bool:
    return first.instance.view != second.instance.view and first.instance.box.iou(second.instance.box) > 0.3


def _is_same_position(measurement: Measurement, other: Measurement) -> bool:
    """A side view may show only a part of an element that the other view shows whole."""
    box, other_box = measurement.pair.image_box, other.pair.image_box
    is_part = other.evidence.is_line and box.intersection_over_area(other_box) > 0.7
    return is_part or box.iou(other_box) > 0.45


def _compute_view_quality(measurement: Measurement) -> float:
    """A view shows an element well if it faces it, has it unoccluded and legible, and has more pixels of it."""
    pair, evidence = measurement.pair, measurement.evidence
    resolution = (Box.from_points(pair.reference_points).area / max(Box.from_points(pair.image_points).area, 1)) ** 0.5
    quality = pair.correlation + evidence.visible_fraction + evidence.is_line - evidence.is_extra
    return quality + 0.15 * min(resolution, 2) - abs(pair.instance.yaw)
