"""Boxes are compared with the sets of pixels that they cover."""

import itertools
import math

import numpy as np
import pytest

from critic_core.imaging.geometry import Box, Size

_RNG = np.random.default_rng(0)
BOXES = [Box(*np.sort(_RNG.integers(-8, 9, (2, 2)), axis=0).ravel().tolist()) for _ in range(2000)]
BOX_PAIRS = list(itertools.batched(BOXES, 2))


def get_pixels(box):
    return set(itertools.product(range(box.x0, box.x1), range(box.y0, box.y1)))


def test_box_overlap_measures_match_pixel_sets():
    for first, second in BOX_PAIRS:
        intersection = get_pixels(first) & get_pixels(second)
        union = get_pixels(first) | get_pixels(second)
        assert first.area == len(get_pixels(first))
        assert get_pixels(first.intersect(second)) == intersection
        assert first.iou(second) == len(intersection) / max(len(union), 1)
        assert first.intersection_over_area(second) == len(intersection) / max(first.area, 1)
        assert union <= get_pixels(Box.union([first, second]))


def test_relative_to_translates_every_pixel():
    for box, outer in BOX_PAIRS:
        assert get_pixels(box.relative_to(outer)) == {(x - outer.x0, y - outer.y0) for x, y in get_pixels(box)}


def test_from_points_rounds_outwards():
    for box in BOXES:
        assert Box.from_points(box.corners) == box
        assert Box.from_points(box.corners + 0.5) == box._replace(x1=box.x1 + 1, y1=box.y1 + 1)


@pytest.mark.parametrize(("size", "expected"), [((400, 100), (200, 50)), ((10, 20), (50, 100)), ((5000, 1), (200, 1))])
def test_fit_within_keeps_aspect_ratio(size, expected):
    assert Size(*size).fit_within(Size(200, 100)) == expected


def test_aspect_distance_is_symmetric_and_ignores_scale():
    assert Size(40, 20).aspect_distance(Size(400, 200)) == 0
    assert Size(40, 20).aspect_distance(Size(7, 7)) == pytest.approx(math.log(2))
    assert Size(7, 7).aspect_distance(Size(40, 20)) == pytest.approx(math.log(2))
