"""The roles of a VLM in `Critic`. Its boxes are checked against the reference with the real models."""

import json
from dataclasses import replace

import numpy as np
import pytest
from support.fake_vlms import ScriptedVlm, link_smolvlm
from support.images import TOP, FakeEditor, draw_label, get_max_abs_error, make_texture

from critic_core import agent
from critic_core.api import TRANSFER, Assistant, Critic
from critic_core.datasets.synthetic.pairs import make_pair
from critic_core.detection import detector, localization
from critic_core.errors import CriticError
from critic_core.imaging.geometry import Box, Size
from critic_core.model_store import ModelStore
from critic_core.regions import Inspection
from critic_core.vlm import LocalVlm


def format_reply(image, *boxes):
    scale = 1000 / np.tile(Size.from_image(image), 2)
    return json.dumps([{"bbox_2d": np.round(box * scale).tolist(), "label": "wrong"} for box in boxes])


@pytest.fixture(scope="module")
def pair():
    return make_pair(3, ["garbled"], height=0.7)


@pytest.fixture
def disabled_detector(monkeypatch):
    """Makes the detector report `clean`, so that every finding comes from the VLM."""

    def inspect_image(generated, references, **_):
        return Inspection(generated, tuple(references), "clean")

    monkeypatch.setattr(detector, "inspect_image", inspect_image)


@pytest.mark.usefixtures("disabled_detector")
def test_fix_skips_unverified_vlm_boxes(pair):
    (defect,) = pair.defects
    corner_boxes = Box(10, 10, 90, 50), Box(670, 710, 750, 750)
    background_box = next(box for box in corner_boxes if not pair.subject[box.slices].any())
    emblem_box = make_pair(3, ["wrong_emblem"], height=0.7).defects[0].box
    model = ScriptedVlm(format_reply(pair.generated, defect.box, background_box, emblem_box))
    result = Critic(assistant=Assistant(model, ["detect"])).fix(pair.reference, pair.generated)
    assert [region.verdict for region in result.regions] == ["fixed", "doubtful", "doubtful"]
    assert result.status == "needs_review"
    assert not result.mask[background_box.slices].any()
    assert not result.mask[emblem_box.slices].any()


@pytest.mark.usefixtures("disabled_detector")
@pytest.mark.parametrize(
    ("reply", "expected_status"),
    [("[]", "clean"), ("It looks fine to me.", "needs_review"), ('[{"bbox_2d": [1, 2', "needs_review")],
)
def test_fix_is_clean_only_for_empty_box_list(reply, expected_status):
    result = Critic(assistant=Assistant(ScriptedVlm(reply))).fix(draw_label(), draw_label())
    assert result.status == expected_status
    assert not result.mask.any()


def test_check_grounds_part_unless_box_is_given(pair):
    model = ScriptedVlm(format_reply(pair.generated, pair.defects[0].box))
    critic = Critic(assistant=Assistant(model, ()))
    (region,) = critic.check(pair.reference, pair.generated, part="the name").regions
    assert region.verdict == "found"
    assert region.finding.source.box.iou(pair.defects[0].reference_box) > 0.4
    critic.check(draw_label(), draw_label(), part="the name", boxes=[TOP], reference_boxes=[TOP])
    assert len(model.requests) == 1


def test_check_rejects_part_without_vlm():
    with pytest.raises(CriticError, match="needs a VLM"):
        Critic().check(draw_label(), draw_label(), part="the name")


def test_check_accepts_vlm_reference_box_only_if_context_matches(monkeypatch):
    monkeypatch.setattr(localization, "locate_findings", lambda inspection: inspection)
    views = [make_texture(Size(420, 300)), draw_label()]
    critic = Critic(assistant=Assistant(ScriptedVlm(format_reply(draw_label(), TOP)), ["find"]))
    source = critic.check(views, draw_label("LEWQN"), boxes=[TOP]).regions[0].finding.source
    assert source.view == 1
    assert source.box.iou(TOP) > 0.9
    assert critic.check(views[:1], draw_label("LEWQN"), boxes=[TOP]).regions[0].verdict == "not_located"


def test_fix_requests_tag_only_if_corrector_needs_one():
    model = ScriptedVlm("It is a bottle.")
    images = draw_label(), draw_label("LEWQN")
    boxes = {"boxes": [TOP], "reference_boxes": [TOP]}
    critic = Critic(corrector=agent.critic(FakeEditor(draw_label())), assistant=Assistant(model))
    assert critic.fix(*images, **boxes).tag == "bottle"
    assert critic.fix(*images, tag="jar", **boxes).tag == "jar"
    assert replace(critic, corrector=TRANSFER).fix(*images, **boxes).tag is None
    assert len(model.requests) == 1


@pytest.mark.usefixtures("disabled_detector")
def test_fix_keeps_correct_image_despite_smolvlm_boxes(pair, tmp_path):
    class ShortReplyVlm(LocalVlm):
        """SmolVLM repeats itself until it reaches `max_tokens`."""

        def ask(self, pictures, prompt, max_tokens):
            return super().ask(pictures, prompt, min(max_tokens, 80))

    model = ShortReplyVlm(link_smolvlm(tmp_path), models=ModelStore())
    result = Critic(assistant=Assistant(model)).fix(pair.reference, pair.truth)
    assert result.status == "needs_review"
    assert get_max_abs_error(result.image, pair.truth) == 0
