import numpy as np
import pytest
from PIL import Image, ImageDraw

from critic_core.imaging.filters import apply_gaussian_blur
from critic_core.imaging.painted_mask import split_inverted_alpha

SIZE = (300, 240)


def draw_mask(shape, box):
    image = Image.new("L", SIZE)
    getattr(ImageDraw.Draw(image), shape)(box, fill=255)
    return np.asarray(image, np.float32) / 255


# A mug: a body with print, and a handle that encloses a hole.
HOLE = draw_mask("ellipse", (205, 95, 245, 145))
SUBJECT = np.maximum(draw_mask("rectangle", (40, 30, 200, 210)), draw_mask("ellipse", (185, 75, 265, 165)) - HOLE)
TRANSPARENCY = 1 - apply_gaussian_blur(SUBJECT, 0.7).clip(0, 1).round(2)
STROKE = draw_mask("rectangle", (70, 100, 160, 130))


def draw_mug(background):
    body = np.full((*SUBJECT.shape, 3), (0.2, 0.5, 0.4), np.float32)
    body[108:122, 80:150:4] = 0
    noise = apply_gaussian_blur(np.random.default_rng(0).random(body.shape, np.float32), 2)
    hidden = {"black": 0, "white": 1, "photo": noise * (3, 1, 1) - (0.7, 0.3, 0.3)}[background]
    return np.where(SUBJECT[..., None] > 0, body, hidden).astype(np.float32)


@pytest.mark.parametrize("background", ["black", "white", "photo"])
@pytest.mark.parametrize("stroke", [0 * STROKE, STROKE, apply_gaussian_blur(STROKE, 3)], ids=["none", "hard", "soft"])
def test_split_keeps_background_and_hole_transparent(background, stroke):
    transparency, painted = split_inverted_alpha(draw_mug(background), np.maximum(TRANSPARENCY, stroke))
    assert np.array_equal(transparency, TRANSPARENCY)
    assert np.array_equal(painted, stroke)


@pytest.mark.parametrize("box", [(70, 100, 160, 130), (0, 100, 160, 130), (60, 160, 90, 190)])
def test_split_treats_strokes_on_opaque_image_as_paint(box):
    stroke = draw_mask("rectangle", box)
    transparency, painted = split_inverted_alpha(draw_mug("photo"), stroke)
    assert not transparency.any()
    assert np.array_equal(painted, stroke)


@pytest.mark.parametrize("background", ["black", "white"])
def test_split_recovers_stroke_that_crosses_subject_edge(background):
    stroke = draw_mask("rectangle", (20, 100, 160, 130))
    transparency, painted = split_inverted_alpha(draw_mug(background), np.maximum(TRANSPARENCY, stroke))
    assert np.array_equal(painted[:, 44:], stroke[:, 44:])
    assert np.array_equal(transparency[:, :38], TRANSPARENCY[:, :38])


def test_split_ignores_colors_extended_under_transparency():
    image = draw_mug("white")
    image[(apply_gaussian_blur(SUBJECT, 8) > 0.02) & (SUBJECT == 0)] = (0.2, 0.5, 0.4)
    _, painted = split_inverted_alpha(image, np.where(HOLE > 0, 0, TRANSPARENCY).astype(np.float32))
    assert not painted.any()


def test_split_keeps_erased_window_transparent():
    image = draw_mug("photo") * (1 - STROKE[..., None])
    transparency, _ = split_inverted_alpha(image, STROKE)
    assert np.array_equal(transparency, STROKE)
