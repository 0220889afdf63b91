import itertools
from dataclasses import replace

import numpy as np
import pytest
from support.images import TOP, draw_label, make_inspection

from critic_core.imaging.geometry import Box, Size
from critic_core.reporting.captions import escape_missing_glyphs, load_font, wrap_text
from critic_core.reporting.report import Outcome
from critic_core.reporting.visualization import draw_sheet, place_label


def draw_sheet_with_reason(reason):
    inspection = make_inspection(draw_label("LEWQN"), draw_label(), TOP)
    inspection = replace(inspection, findings=(replace(inspection.findings[0], reason=reason),))
    return draw_sheet(Outcome.from_inspection(inspection))


@pytest.mark.parametrize("texts", [("绿茶", "红酒"), ("おちゃ", "カフェ"), ("녹차", "홍삼"), ("Чай", "Сок")])
def test_caption_draws_distinct_glyphs(texts):
    assert [escape_missing_glyphs(text) for text in texts] == list(texts)
    assert not np.array_equal(*map(draw_sheet_with_reason, texts))


def test_missing_glyph_is_written_as_code_point():
    assert escape_missing_glyphs("a\n ש") == "a <U+05E9>"


def test_wrap_text_breaks_text_without_spaces():
    font = load_font(18)
    lines = wrap_text("茶" * 30, font, 200)
    assert "".join(lines) == "茶" * 30
    assert max(map(font.getlength, lines)) <= 200


def test_labels_of_adjacent_regions_do_not_overlap():
    bounds, labels = Box(0, 0, 400, 300), []
    for index in range(20):
        labels.append(place_label(Size(30, 20), Box(2, 3 * index, 90, 3 * index + 3), bounds, labels))
    assert [label.intersect(bounds) for label in labels] == labels
    assert not any(first.intersect(second).area for first, second in itertools.combinations(labels, 2))
