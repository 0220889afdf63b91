import io

import numpy as np
import pytest
from PIL import Image
from support.images import BOTTOM, SIZE, TOP, draw_label, make_box_mask

from critic_core import defaults
from critic_core.api import Critic
from critic_core.detection.annotations import create_box_findings, create_mask_findings, parse_box, parse_boxes
from critic_core.errors import CriticError
from critic_core.imaging.conversion import from_pil, to_pil
from critic_core.imaging.geometry import Box, Size

BOUNDS = Box(0, 0, *SIZE)


def get_mask_boxes(mask):
    return [finding.box for finding in create_mask_findings(mask, SIZE)]


def test_blank_mask_of_any_size_has_no_findings():
    assert get_mask_boxes(np.zeros((64, 64), np.float32)) == []


@pytest.mark.parametrize("strength", [1, 0.3])
def test_components_become_findings_with_outlines(strength):
    overlapping = TOP.translate(20, 20)
    first, second = create_mask_findings(strength * make_box_mask(SIZE, TOP, BOTTOM, overlapping), SIZE)
    assert (first.box, second.box) == (Box.union([TOP, overlapping]), BOTTOM)
    assert np.array_equal(first.mask, make_box_mask(SIZE, TOP, overlapping)[first.box.slices])


def test_mask_at_twice_the_size_is_resized():
    assert get_mask_boxes(make_box_mask(SIZE, TOP).repeat(2, 0).repeat(2, 1)) == [TOP]


def test_transposed_mask_error_names_both_sizes():
    with pytest.raises(CriticError, match=r"300x420.*420x300"):
        get_mask_boxes(make_box_mask(SIZE, TOP).T)


def test_jpeg_mask_is_one_solid_region():
    saved = io.BytesIO()
    to_pil(1 / 255 + 0.976 * make_box_mask(SIZE, TOP)).save(saved, "JPEG", quality=60)
    (finding,) = create_mask_findings(from_pil(Image.open(saved)), SIZE)
    assert (finding.box, finding.mask.min()) == (TOP, 1)


@pytest.mark.parametrize("seed", range(50))
def test_parse_box_orders_and_clips(seed):
    x0, y0, x1, y1 = (int(n) for n in np.random.default_rng(seed).integers(-100, 500, 4))
    expected = np.zeros((600, 600), bool)
    expected[min(y0, y1) + 100 : max(y0, y1) + 100, min(x0, x1) + 100 : max(x0, x1) + 100] = True
    expected = expected[100 : 100 + SIZE.height, 100 : 100 + SIZE.width]
    if expected.any():
        assert np.array_equal(make_box_mask(SIZE, parse_box([x0, y0, x1, y1], BOUNDS)), expected)
    else:
        with pytest.raises(CriticError, match="empty"):
            parse_box([x0, y0, x1, y1], BOUNDS)


@pytest.mark.parametrize(
    ("box", "cause"),
    [
        ([5, 5, 5, 40], "is empty"),
        ([5.5, 5, 5.5, 40], "is empty"),
        ([1, 2, 3], "four numbers"),
        ([0, 0, float("nan"), 9], "four numbers"),
        ("1234", "four numbers"),
        ([0.1, 0.2, 0.5, 0.6], "fractions"),
    ],
)
def test_invalid_box_error_names_cause(box, cause):
    with pytest.raises(CriticError, match=cause):
        parse_box(box, BOUNDS)


@pytest.mark.parametrize(
    "text",
    [
        "1,2,30,40; 5,6,70,80",
        "1 2 30 40\n5, 6, 70, 80\n",
        "[1, 2, 30, 40], [5, 6, 70, 80]",
        "[[1, 2, 30, 40], [5, 6, 70.0, 80]]",
        '[[{"x": 1, "y": 2, "width": 29, "height": 38}], [{"x": 5, "y": 6, "width": 65, "height": 74}]]',
    ],
)
def test_parse_boxes_accepts_text_forms(text):
    assert [f.box for f in create_box_findings(parse_boxes(text), SIZE)] == [(1, 2, 30, 40), (5, 6, 70, 80)]


def test_input_over_limits_is_rejected():
    dots = np.zeros((1000, 1000), np.float32)
    dots[::40, ::40] = 1
    with pytest.raises(CriticError, match=f"625 regions.*{defaults.MAX_REGIONS}"):
        create_mask_findings(dots, Size(1000, 1000))
    with pytest.raises(CriticError, match="reference views"):
        Critic().check([draw_label()] * (defaults.MAX_VIEWS + 1), draw_label())
    with pytest.raises(CriticError, match="megapixels"):
        Critic().check(draw_label(), np.broadcast_to(np.float32(0), (17_000, 17_000, 3)))
