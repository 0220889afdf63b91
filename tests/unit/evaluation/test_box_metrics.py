import pytest

from critic_core.evaluation.box_metrics import ImageBoxes, compute_average_precision, compute_mean_iou
from critic_core.imaging.geometry import Box

A, B, C, DISJOINT = (Box(x, 0, x + 10, 10) for x in (0, 20, 40, 90))
HALF_OF_A, THIRD_OF_B = Box(0, 0, 5, 10), Box(25, 0, 35, 10)


def test_mean_iou_counts_missed_box_as_zero():
    images = [
        ImageBoxes(true=[A, B], found=[(HALF_OF_A, 1), (THIRD_OF_B, 1), (DISJOINT, 1)]),
        ImageBoxes(true=[C], found=[]),
    ]
    assert compute_mean_iou(images) == pytest.approx(100 * (1 / 2 + 1 / 3) / 3)


def test_mean_iou_matches_each_prediction_once():
    assert compute_mean_iou([ImageBoxes(true=[A, HALF_OF_A], found=[(A, 1)])]) == 50


def test_average_precision_equals_hand_computed_value():
    # By score: match, duplicate, near miss, match, match. The interpolated precisions are 1, 3/5 and 3/5.
    images = [
        ImageBoxes(true=[A, B], found=[(HALF_OF_A, 0.9), (A, 0.8), (THIRD_OF_B, 0.7), (B, 0.5)]),
        ImageBoxes(true=[C, A], found=[(C, 0.6)]),
    ]
    assert compute_average_precision(images) == pytest.approx(100 * (1 + 0.6 + 0.6) / 4)


@pytest.mark.parametrize("order", [1, -1])
def test_average_precision_breaks_ties_independently_of_order(order):
    images = [ImageBoxes(true=[A], found=[(A, 1)]), ImageBoxes(true=[], found=[(B, 1)])]
    assert compute_average_precision(images[::order]) == 50


@pytest.mark.parametrize("compute_metric", [compute_mean_iou, compute_average_precision])
def test_box_metrics_handle_empty_lists(compute_metric):
    assert compute_metric([ImageBoxes(true=[], found=[(A, 1)])]) is None
    assert compute_metric([ImageBoxes(true=[A], found=[])]) == 0
