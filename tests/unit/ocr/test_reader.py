import math

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from critic_core.imaging.conversion import from_pil
from critic_core.imaging.geometry import Box
from critic_core.model_store import get_default_store
from critic_core.ocr.line_matching import match_lines
from critic_core.ocr.reader import read_box, read_lines
from critic_core.ocr.recognition import LINE_HEIGHT, compute_log_likelihood, recognize_line, recognize_lines

FONT = ImageFont.load_default(36)


def draw_strip(text):
    strip = Image.new("RGB", (8 * math.ceil(FONT.getlength(text) / 8) + 16, LINE_HEIGHT), "white")
    ImageDraw.Draw(strip).text((8, LINE_HEIGHT / 2), text, "black", FONT, anchor="lm")
    return from_pil(strip)


def draw_page(text, degrees=0):
    page = Image.new("RGB", (352, 352), "white")
    ImageDraw.Draw(page).multiline_text((176, 176), text, "navy", FONT, anchor="mm", spacing=24)
    return from_pil(page.rotate(degrees, Image.Resampling.BICUBIC, fillcolor="white"))


@pytest.fixture(scope="module")
def models():
    return get_default_store()


@pytest.mark.parametrize("degrees", [0, 25, 90, -90])
def test_read_lines_reads_rotated_text(models, degrees):
    (line,) = read_lines(models, draw_page("Net weight 250 g", degrees), side=352)
    assert line.letters == "netweight250g"
    assert math.dist(line.curved_box.center, (176, 176)) < 8


@pytest.mark.parametrize("text", ["LEMON", "HELM", "TONIC"])
def test_read_box_reads_bold_text_in_tight_box(models, text):
    image = Image.new("RGB", (200, 80), "wheat")
    draw = ImageDraw.Draw(image)
    draw.text((20, 20), text, "navy", FONT, stroke_width=2)
    box = Box(*map(int, draw.textbbox((20, 20), text, FONT, stroke_width=2)))
    assert read_box(models, from_pil(image), box)[0] == text


def test_recognition_keeps_punctuation_and_case(models):
    text = "SPF50+/$9.99"
    strip = draw_strip(text)
    recognition = recognize_line(models, strip)
    assert recognition.characters == text
    assert recognition.letters == "spf50999"
    assert recognition.character_probabilities.min() > 0.5
    expected_centers = [8 + FONT.getlength(text[:index]) + FONT.getlength(c) / 2 for index, c in enumerate(text)]
    np.testing.assert_allclose((recognition.character_positions + 1) / 2 * strip.shape[1], expected_centers, atol=12)
    np.testing.assert_array_equal(recognition.positions, recognition.character_positions[[0, 1, 2, 3, 4, 8, 10, 11]])


def test_recognize_lines_keeps_input_order(models):
    texts = ["LEMON", "a much longer line", "MELON", "7"]
    assert [result.text for result in recognize_lines(models, list(map(draw_strip, texts)))] == texts


@pytest.mark.parametrize("wrong_text", ["Only $999", "Only $9.98", "Only 9.99", "ONLY $9.99", "Only $9.99!", ""])
def test_log_likelihood_prefers_printed_text(models, wrong_text):
    recognition = recognize_line(models, draw_strip("Only $9.99"))
    assert compute_log_likelihood(models, recognition, "Only $9.99") > -0.2
    assert compute_log_likelihood(models, recognition, wrong_text) < -4


def test_log_likelihood_ignores_spaces_but_not_case(models):
    recognition = recognize_line(models, draw_strip("Green Tea"))
    assert compute_log_likelihood(models, recognition, "GreenTea") > -0.2
    assert compute_log_likelihood(models, recognition, "GREEN TEA") < -4


@pytest.mark.parametrize("text", ["Tea\ue000", "x" * 100])
def test_log_likelihood_of_impossible_text_is_minus_infinity(models, text):
    assert compute_log_likelihood(models, recognize_line(models, draw_strip("Tea")), text) == -math.inf


def test_match_lines_pairs_misspelled_line_and_omits_missing_line(models):
    reference_lines = read_lines(models, draw_page("Mountain Tea\nwhole leaf"), side=352)
    generated_lines = read_lines(models, draw_page("Mountian Taa\n "), side=352)
    matches = match_lines(reference_lines, generated_lines, lambda points: points)
    assert [(line.text, match.generated.text) for line, match in matches.items()] == [("Mountain Tea", "Mountian Taa")]
