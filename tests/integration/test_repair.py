"""A repair with default settings moves the image towards the correct rendering."""

import numpy as np
from PIL import Image
from support.drawing import (
    apply_folds,
    compute_error_ratio,
    draw_bottle,
    draw_shirt,
    draw_text,
    render_reference,
    render_scene,
    replace_line,
)

from critic_core.api import Critic


def assert_repaired(reference, generated, expected):
    result = Critic().fix(reference, generated)
    assert result.status == "fixed"
    assert compute_error_ratio(generated, expected, result) < 0.7


def test_fix_repairs_rotated_product():
    generated = render_scene(draw_bottle(replace_line(0, "SOLBRK")), angle=180)
    assert_repaired(render_reference(draw_bottle()), generated, render_scene(draw_bottle(), angle=180))


def test_fix_follows_folds():
    generated, expected = (render_scene(apply_folds(draw_shirt(word)), 0.8) for word in ("CQRST", "COAST"))
    assert_repaired(render_reference(draw_shirt()), generated, expected)


def test_fix_keeps_color_of_transparent_logo():
    logo = Image.new("RGBA", (900, 260))
    draw_text(logo, (450, 130), "HARBOR", 170, (215, 40, 45))
    generated = Image.new("RGB", (512, 512), (22, 30, 66))
    draw_text(generated, (256, 256), "HAKBQR", 34, (215, 40, 45))
    result = Critic().fix(logo, generated, boxes=[[172, 238, 340, 274]], reference_boxes=[[30, 40, 870, 220]])
    assert result.status == "fixed"
    assert np.percentile(result.image[238:274, 172:340, 0], 90) > 0.7
