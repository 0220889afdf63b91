import numpy as np
import pytest
from support.images import SIZE, TOP, add_alpha, draw_label, make_box_mask

from critic_core.imaging.geometry import Box
from critic_core.imaging.mask_images import extract_mask

GENERATED = draw_label()
SMALL, LARGE = make_box_mask(SIZE, TOP), make_box_mask(SIZE, Box(0, 0, 300, 300))
CASES = {
    "white on black": (np.dstack([SMALL] * 3), SMALL),
    "black strokes on a layer": (add_alpha(GENERATED * 0, SMALL), SMALL),
    "white strokes over most of a layer": (add_alpha(GENERATED * 0 + 1, LARGE), LARGE),
    "cutout on a layer": (add_alpha(GENERATED, SMALL), SMALL),
    "small hole": (add_alpha(GENERATED, 1 - SMALL), SMALL),
    "hole in a black canvas": (add_alpha(GENERATED * 0, 1 - SMALL), SMALL),
    "large hole": (add_alpha(GENERATED, 1 - LARGE), LARGE),
    "large hole with erased colors": (add_alpha(GENERATED * (1 - LARGE[..., None]), 1 - LARGE), LARGE),
    "large hole in another image": (add_alpha(1 - GENERATED, 1 - LARGE), LARGE),
}


@pytest.mark.parametrize("name", CASES)
def test_extract_mask_returns_selection(name):
    mask_image, expected = CASES[name]
    np.testing.assert_array_equal(extract_mask(mask_image, GENERATED), expected)


def test_transparent_background_is_not_selected():
    subject = make_box_mask(SIZE, Box(10, 10, 260, 200))
    mask = extract_mask(add_alpha(GENERATED, subject - SMALL), add_alpha(GENERATED, subject))
    np.testing.assert_array_equal(mask, SMALL)
