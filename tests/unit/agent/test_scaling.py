from dataclasses import replace

import numpy as np
import pytest
from support.images import BOTTOM, SIZE, TOP, add_alpha, draw_label, make_inspection

from critic_core.agent.correction_loop import CorrectionLoop
from critic_core.agent.correctors import TRANSFER
from critic_core.agent.scaling import scale_inspection
from critic_core.errors import CriticError
from critic_core.imaging.geometry import Box, Size
from critic_core.imaging.resampling import resize_image
from critic_core.regions import Correspondence, Decisions, Element, Finding, Inspection

REFERENCE = draw_label()


def reduce_box(box):
    return Box.from_points(box.corners / 4)


def make_small_inspection():
    """Return an inspection at a quarter of the reference's size, with a defect in TOP and an element in BOTTOM."""
    generated = resize_image(draw_label("LEWQN"), SIZE.scale(0.25))
    top, bottom = (Correspondence(0, box, 4 * np.eye(2, 3)) for box in (TOP, BOTTOM))
    finding = Finding(reduce_box(TOP), "text", 1, "", source=top)
    element = Element(reduce_box(BOTTOM), 0, BOTTOM, "text", "matches", source=bottom)
    return Inspection(generated, (REFERENCE,), "defects", (finding,), elements=(element,))


def test_scale_renders_defects_and_elements_from_reference():
    inspection = scale_inspection(make_small_inspection(), 4)
    outcome = CorrectionLoop(TRANSFER).run(inspection, "can")
    assert Size.from_image(outcome.image) == SIZE
    assert outcome.status == "fixed"
    for box in (TOP, BOTTOM):
        before, after = (
            np.square(each - REFERENCE)[box.slices].mean() for each in (inspection.generated, outcome.image)
        )
        assert after < 0.5 * before


def test_scale_omits_element_that_cannot_be_redrawn():
    inspection = replace(
        scale_inspection(make_small_inspection(), 4), decisions=Decisions(reject_boxes=(BOTTOM.pad(30),))
    )
    outcome = CorrectionLoop(TRANSFER).run(inspection, "can")
    assert [region.finding.optional for region in outcome.regions] == [False]
    assert outcome.status == "fixed"


def test_upscaled_image_gets_alpha_of_input():
    inspection = make_inspection(add_alpha(REFERENCE, 0.5), REFERENCE, TOP)
    upscaled = resize_image(REFERENCE, SIZE.scale(2))
    scaled = scale_inspection(inspection, upscaled=upscaled)
    assert np.array_equal(scaled.generated[..., :3], upscaled)
    assert scaled.generated[..., 3] == pytest.approx(0.5)
    assert scaled.findings[0].box == tuple(2 * edge for edge in TOP)
    assert scaled.scale == 2


@pytest.mark.parametrize(
    ("scale", "size", "message"),
    [
        (1, Size(840, 300), "not an enlargement"),
        (1, Size(210, 150), "not an enlargement"),
        (3, Size(840, 600), "scale=3"),
    ],
)
def test_scale_rejects_inconsistent_upscaled_image(scale, size, message):
    with pytest.raises(CriticError, match=message):
        scale_inspection(make_inspection(REFERENCE, REFERENCE, TOP), scale, resize_image(REFERENCE, size))
