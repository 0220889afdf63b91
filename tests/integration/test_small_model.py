"""The trained miniature, on test labels."""

from dataclasses import replace

import numpy as np
import pytest
from support.models import miniature

from critic_core.datasets.synthetic.glyph_grid import draw_test_label
from critic_core.kontext.attention.visualization import record_attention
from critic_core.kontext.corrector import SamplingConfig, correct_crops, encode_crops

pytestmark = pytest.mark.training

LABELS = [draw_test_label(index) for index in range(8)]


@pytest.fixture(scope="module")
def backend():
    return miniature.load_backend()


def get_restored_fraction(backend, references):
    restored = []
    for label, reference in zip(LABELS, references, strict=True):
        inspection, pair = label.make_crop()
        (patch,) = correct_crops(backend, replace(inspection, references=(reference,)), [pair])
        restored.extend(label.get_restored_glyphs(patch.pixels))
    return np.mean(restored)


def test_glyph_metric_accepts_target_and_rejects_degraded_image():
    for label in LABELS:
        assert label.get_restored_glyphs(label.triplet.target).all()
        assert not label.get_restored_glyphs(label.triplet.degraded).any()
        assert sum(box.area for box in label.corrupted_boxes) / 128**2 == pytest.approx(0.1, abs=0.01)


def test_miniature_restores_glyphs(backend):
    assert get_restored_fraction(backend, [label.triplet.reference for label in LABELS]) >= 0.9


def test_miniature_fails_with_wrong_reference(backend):
    assert get_restored_fraction(backend, [label.wrong_reference for label in LABELS]) < 0.1


def test_miniature_attention_separates_subject_from_background(backend):
    inspection, pair = LABELS[0].make_crop()
    ((crop,),) = encode_crops(backend, [(inspection, [pair])])
    maps = record_attention(backend, crop, SamplingConfig(), step=14, double_blocks=2).numpy()
    reference_map, generated_map = maps[:2]
    is_subject = LABELS[0].glyphs >= 0
    assert reference_map[is_subject].mean() > reference_map[~is_subject].mean() + 0.1
    assert generated_map[~is_subject].mean() > generated_map[is_subject].mean() + 0.1
