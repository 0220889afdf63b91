"""A patch that a diffusion model sampled passes compositing and verification."""

from dataclasses import replace

import numpy as np
from support.models import miniature

from critic_core.agent.correctors import critic
from critic_core.api import Critic
from critic_core.datasets.synthetic.glyph_grid import draw_test_label
from critic_core.kontext.corrector import SamplingConfig, correct_crops


def test_fix_keeps_glyphs_that_miniature_restored():
    label = draw_test_label(0)
    backend = miniature.load_backend()
    _, whole_crop = label.make_crop()

    def paint(inspection, pairs, *, tag, seed):
        # The miniature was trained on the whole, unscaled label.
        pair = replace(whole_crop, findings=tuple(finding for pair in pairs for finding in pair.findings))
        return correct_crops(backend, inspection, [pair], config=SamplingConfig(steps=8), tag=tag, seed=seed)

    boxes = label.corrupted_boxes
    degraded = label.triplet.degraded
    result = Critic(corrector=critic(paint)).fix(label.triplet.reference, degraded, boxes=boxes, reference_boxes=boxes)
    assert [region.verdict for region in result.regions] == ["fixed"] * len(boxes)
    assert not label.get_restored_glyphs(degraded).any()
    assert label.get_restored_glyphs(result.image).all()
    assert np.array_equal(result.image[result.mask == 0], degraded[result.mask == 0])
