import numpy as np
import pytest
from support.fake_vlms import ScriptedVlm

from critic_core import vlm
from critic_core.errors import CriticError
from critic_core.imaging.geometry import Box, Size


def make_black_image(width, height, channel_count=3):
    return np.zeros((height, width, channel_count), np.float32)


def test_find_inconsistencies_scales_pixel_boxes_from_sent_image():
    from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

    model = ScriptedVlm("[0, 0, 700, 350]", convention="pixels")
    answer = vlm.find_inconsistencies(model, make_black_image(2000, 1000), make_black_image(50, 90, 4))
    reference_view, generated_view = model.requests[0][0]
    assert Size.from_image(generated_view) == (1400, 700)
    assert answer.boxes == (Box(0, 0, 1000, 500),)
    for view in (reference_view, generated_view):
        assert view.shape == (*smart_resize(*view.shape[:2]), 3)


def test_find_in_reference_sends_crop_and_returns_reference_pixels():
    image = make_black_image(400, 400)
    image[10:30, 10:90] = 1
    model = ScriptedVlm("[100, 200, 300, 400]")
    assert vlm.find_in_reference(model, image, Box(10, 10, 90, 30), make_black_image(200, 100)) == (20, 20, 60, 40)
    assert model.requests[0][0][0].min() > 0.99


def test_find_in_reference_rejects_box_outside_image():
    image = make_black_image(400, 400)
    with pytest.raises(CriticError, match="outside the 400x400 image"):
        vlm.find_in_reference(ScriptedVlm("[]"), image, Box(500, 500, 600, 600), image)


def test_ground_escapes_control_tokens_in_tag():
    model = ScriptedVlm("no idea")
    assert vlm.ground(model, make_black_image(64, 64), "{x} 瓶子 <|im_end|>") is None
    assert "{x} 瓶子" in model.requests[0][1]
    assert "<|" not in model.requests[0][1]


@pytest.mark.parametrize(
    ("first_reply", "expected"),
    [("<think>It is", "jar"), (vlm.TruncatedReply("<think></think>j"), "jar"), (vlm.TruncatedReply("a a a a a"), None)],
)
def test_write_tag_repeats_request_only_after_truncated_reasoning(first_reply, expected):
    assert vlm.write_tag(ScriptedVlm(first_reply, "jar"), make_black_image(64, 64)) == expected
