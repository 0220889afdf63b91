"""Mean IoU and average precision of predicted boxes, as in the paper's table 4."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypedDict

import numpy as np
from scipy.optimize import linear_sum_assignment

from ..imaging.geometry import Box


class ImageBoxes(TypedDict):
    """The ground truth and the (box, score) predictions of one image. The keys are stored in the result."""

    true: Sequence[Box]
    found: Sequence[tuple[Box, float]]


def compute_mean_iou(images: Sequence[ImageBoxes]) -> float | None:
    """Return the mean IoU over the true boxes in percent, under one-to-one matching. An unmatched box counts as 0."""
    if not (true_count := sum(len(image["true"]) for image in images)):
        return None
    total = 0.0
    for image in filter(lambda image: image["true"], images):
        ious = np.array([[true_box.iou(box) for box, _ in image["found"]] for true_box in image["true"]])
        total += ious[linear_sum_assignment(ious, maximize=True)].sum()
    return float(100 * total / true_count)


def compute_average_precision(images: Sequence[ImageBoxes], min_iou: float = 0.5) -> float | None:
    """Return the area under the interpolated precision-recall curve in percent. A duplicate is a false positive."""
    if not (true_count := sum(len(image["true"]) for image in images)):
        return None
    predictions = []
    for image in images:
        unmatched = list(image["true"])
        for box, score in sorted(image["found"], key=lambda prediction: -prediction[1]):
            if is_match := any(box.iou(true_box) >= min_iou for true_box in unmatched):
                unmatched.remove(max(unmatched, key=box.iou))
            predictions.append((-score, is_match))
    # False positives sort first among equal scores, so the order of the images has no effect.
    matches = np.array([is_match for _, is_match in sorted(predictions)], bool)
    precision = matches.cumsum() / np.arange(1, len(matches) + 1)
    return float(100 * np.maximum.accumulate(precision[::-1])[::-1][matches].sum() / true_count)
