"""Text lines, redrawn with the variation that is no defect and with the errors that image models make."""

import string
from pathlib import Path

import cv2
import numpy as np
from numpy.random import Generator

from .assets import FONT_SIZE, SCRIPTS, Assets, render_glyph
from .layers import (
    AMBIGUOUS,
    DEFECT,
    HEIGHT,
    WIDTH,
    Array,
    PrintPair,
    apply_elastic_transform,
    colorize_coverage,
    composite_layer,
    measure_visible_difference,
    sample_color,
    sample_noise,
    sample_print_color,
)

SYMBOLS = ".,-+%$€&'/:!°®éÉñüÄç"
CONFUSABLE_GROUPS = (
    "OQCGD08 EFBPRH ILTJ1 MNWHK VYUX S5839 6689B Z27 aeocs0 nhmru ilftj1 bdpqg vywx eéè EÉ uü nñ .,: $€S"
)
EDIT_WEIGHTS = {
    "none": 0.44,
    "character": 0.24,
    "length": 0.08,
    "several": 0.08,
    "gibberish": 0.09,
    "missing": 0.03,
    "invented": 0.025,
    "color": 0.015,
}
_LETTER_FREQUENCY = "eeeeeeaaaaattttooooiiiinnnnssssrrrrhhlllddccuummppggffbbyywvkxjqz"


def choose[Item](rng: Generator, items: list[Item] | str) -> Item | str:
    return items[rng.integers(len(items))]


def sample_key(rng: Generator, weights: dict[str, float]) -> str:
    cumulative = np.cumsum(list(weights.values()))
    return list(weights)[np.searchsorted(cumulative, rng.random() * cumulative[-1])]


def sample_text(rng: Generator, script: str, case: str, length: int) -> str:
    if script != "latin":
        return "".join(choose(rng, SCRIPTS[script][0]) for _ in range(length))
    text = ""
    while len(text) < length:
        alphabet = string.digits if rng.random() < (0.8 if case == "digits" else 0.08) else _LETTER_FREQUENCY
        text += "".join(choose(rng, alphabet) for _ in range(rng.integers(1, 9)))
        text += (choose(rng, SYMBOLS) if rng.random() < 0.25 else "") + " " * (rng.random() < 0.8)
    return {"upper": str.upper, "title": str.title}.get(case, str.lower)(text[:length])


def sample_substitute(rng: Generator, character: str, script: str) -> str:
    alphabets = [group for group in CONFUSABLE_GROUPS.split() if character in group and rng.random() < 0.5]
    alphabets += [a for a in (string.ascii_uppercase, string.ascii_lowercase, string.digits) if character in a]
    alphabet = alphabets[0] if alphabets else SYMBOLS if script == "latin" else SCRIPTS[script][0]
    return choose(rng, alphabet.replace(character, ""))


def corrupt_glyph(rng: Generator, coverage: Array, other: Array) -> Array:
    """Return `coverage` distorted, smeared, or with a part replaced by a part of `other`."""
    size, mode = max(coverage.shape), rng.random()
    if mode < 0.35:
        return apply_elastic_transform(coverage, rng, size * 0.3, size * rng.uniform(0.06, 0.15))
    if mode < 0.5:
        distorted = apply_elastic_transform(coverage, rng, size * 0.3, size * 0.07)
        return np.minimum(cv2.GaussianBlur(distorted, (0, 0), size * rng.uniform(0.07, 0.13)) * 1.6, 1)
    other = cv2.resize(other, coverage.shape[::-1])
    if mode < 0.65:
        return np.maximum(coverage, other * (sample_noise(rng, coverage.shape, size / 2) > 0))
    return np.where(sample_noise(rng, coverage.shape, size * 0.7) > 0, coverage, other * (rng.random() < 0.7))


class LineRenderer:
    """Places glyphs on the baseline of one line."""

    def __init__(self, rng: Generator, script: str, center_y: float, height: float, is_rotated: bool) -> None:
        self.rng = rng
        self.height = height
        self.scale = height / (
            FONT_SIZE * (0.9 if script.startswith(("chinese", "japanese", "korean")) else rng.uniform(0.7, 0.85))
        )
        self.baseline = center_y + height * 0.45
        self.x_scale = self.scale * np.exp(rng.normal(-0.08, 0.2))
        self.tracking = height * (rng.uniform(-0.03, 0.6) * rng.random() if rng.random() < 0.35 else 0)
        self.rotation = cv2.getRotationMatrix2D((WIDTH / 2, center_y), rng.uniform(-90, 90) * is_rotated, 1)

    def get_pen_positions(self, font: Path, text: str) -> Array:
        return np.cumsum([0, *(render_glyph(font, c).advance * self.x_scale + self.tracking for c in text)])

    def draw_glyph(
        self, canvas: Array, coverage: Array, left: float, top: float, x_scale: float, jitter: float = 0
    ) -> None:
        """Draw `coverage` with its left edge at `left`, and its top `top` font units below the baseline."""
        height, width = coverage.shape
        if left > WIDTH or left + width * x_scale < 0:
            return
        size = max(1, round(width * x_scale)), max(1, round(height * self.scale))
        resized = cv2.resize(coverage, size, interpolation=cv2.INTER_AREA)
        linear = np.eye(2) + self.rng.normal(0, 0.03, (2, 2)) * jitter
        offset = (
            np.array([left, self.baseline + top * self.scale])
            + self.rng.normal(0, (0.025, 0.012)) * jitter * self.height
        )
        matrix = np.c_[linear, offset + (np.eye(2) - linear) @ size / 2]
        np.maximum(canvas, cv2.warpAffine(resized, matrix, (WIDTH, HEIGHT)), out=canvas)

    def rotate(self, canvas: Array) -> Array:
        return cv2.warpAffine(canvas, self.rotation, (WIDTH, HEIGHT))


def edit_text(rng: Generator, text: str, script: str, case: str, edit: str) -> list[tuple[str, bool]]:
    """Return the generated line's characters, each with whether it is an error."""
    characters = [(character, False) for character in text]
    index = int(rng.integers(len(text)))
    if edit == "gibberish":
        return [(c, True) for c in sample_text(rng, script, case, max(1, round(len(text) * rng.uniform(0.65, 1.3))))]
    if edit == "length" and len(text) > 2 and text[index] != " ":
        index = index if rng.random() < 0.7 else len(text) - 1
        # The empty string marks the position of a deleted character.
        characters[index : index + 1] = (
            [("", True)]
            if rng.random() < 0.6
            else [(text[index], False), (sample_substitute(rng, text[index], script), True)]
        )
    if edit in ("character", "several"):
        indices = [index] if edit == "character" else np.flatnonzero(rng.random(len(text)) < 0.5)
        for index in indices:
            if text[index] != " ":
                characters[index] = (
                    sample_substitute(rng, text[index], script) if rng.random() < 0.55 else text[index],
                    True,
                )
    return characters


def draw_line(
    pair: PrintPair,
    assets: Assets,
    rng: Generator,
    center_y: float,
    height: float,
    *,
    edit: str | None = None,
    length: int | None = None,
) -> None:
    """Draw one line into `pair`. A `length` makes it a short, centered and possibly rotated mark."""
    script = sample_key(rng, {name: weight for name, (_, weight) in SCRIPTS.items()})
    case = (
        "digits"
        if length and rng.random() < 0.6
        else choose(rng, ["upper", "upper", "title", "title", "lower", "digits"])
    )
    edit = edit or sample_key(rng, EDIT_WEIGHTS)
    font = assets.sample_font(rng, script)
    renderer = LineRenderer(rng, script, center_y, height, bool(length) and rng.random() < 0.5)
    text = sample_text(rng, script, case, length or int(rng.uniform(0.25, 1.3) * 330 / height) + 1).strip() or "8"
    pens = renderer.get_pen_positions(font, text)
    start = (WIDTH - pens[-1]) / 2 + (0 if length else rng.uniform(-35, 35))
    reference, generated, errors, label = np.zeros((4, HEIGHT, WIDTH), np.float32)
    for character, pen in zip(text, pens[:-1] + start, strict=True):
        glyph = render_glyph(font, character)
        renderer.draw_glyph(reference, glyph.coverage, pen + glyph.left * renderer.x_scale, glyph.top, renderer.x_scale)

    characters = edit_text(rng, text, script, case, edit)
    is_reflowed = edit in ("gibberish", "length")
    new_pens = renderer.get_pen_positions(font, "".join(c for c, _ in characters)) if is_reflowed else pens
    # Alignment stretches a line of another length to the reference's, or leaves its start in place.
    stretch = pens[-1] / max(new_pens[-1], 1) if rng.random() < 0.6 else 1
    jitter, index = rng.uniform(0, 1.3) * (rng.random() < 0.6), 0
    rows = slice(max(0, round(center_y - 0.6 * height)), max(0, round(center_y + 0.6 * height)))
    for character, is_error in characters:
        left = start + new_pens[index] * stretch
        index += len(character)
        right = start + new_pens[index] * stretch
        if is_error:
            margin = 0.1 * height if character else 0.4 * height
            errors[rows, max(0, round(left - margin)) : max(0, round(right + margin))] = 1
        if character:
            glyph = render_glyph(font, character)
            coverage, x_scale = glyph.coverage, renderer.x_scale * stretch
            if is_error and not is_reflowed:
                x_scale *= np.clip(render_glyph(font, text[index - 1]).advance / max(glyph.advance, 1), 0.6, 1.6)
            if is_error and (rng.random() < 0.4 if is_reflowed else character == text[index - 1]):
                coverage = corrupt_glyph(
                    rng, coverage, render_glyph(font, sample_substitute(rng, character, script)).coverage
                )
            renderer.draw_glyph(generated, coverage, left + glyph.left * x_scale, glyph.top, x_scale, jitter)

    if edit in ("missing", "invented", "color"):
        errors = cv2.dilate((reference > 0.3).astype(np.float32), np.ones((7, 7), np.uint8))
        reference, generated = reference * (edit != "invented"), generated * (edit != "missing")
        label = errors * DEFECT
    elif errors.any():
        difference = measure_visible_difference(reference, generated, pair.pixel_size)
        peak = cv2.GaussianBlur(reference, (0, 0), 0.5 + 0.45 * pair.pixel_size).max() + 0.05
        is_visible = cv2.dilate(
            (difference > 0.2 * peak).astype(np.float32), np.ones((round(0.6 * height) | 1,) * 2, np.uint8)
        )
        label = errors * np.maximum(is_visible, AMBIGUOUS)
    if edit == "length" and errors.any():
        label[rows] = np.maximum(label[rows], AMBIGUOUS)

    # Another stroke weight is no defect.
    blurred = cv2.GaussianBlur(generated, (0, 0), 0.9)
    generated += (
        (np.clip((blurred - rng.uniform(0.05, 0.38)) * 2.2, 0, 1) - generated) * rng.random() * (rng.random() < 0.6)
    )
    color = generated_color = sample_print_color(rng, pair.background)
    if edit == "color":
        generated_color = sample_print_color(rng, pair.background)
        chroma_distance = np.ptp(color - generated_color)
        label *= 1 if chroma_distance > 0.55 or np.abs(color - generated_color).mean() > 0.6 else AMBIGUOUS
    outline_color = sample_color(rng) if rng.random() < 0.08 else None
    for layer, coverage, layer_color in (
        (pair.reference, reference, color),
        (pair.generated, generated, generated_color),
    ):
        coverage = renderer.rotate(coverage)
        if outline_color is not None:
            composite_layer(layer, colorize_coverage(cv2.dilate(coverage, np.ones((4, 4), np.uint8)), outline_color))
        composite_layer(layer, colorize_coverage(coverage, layer_color))
    np.maximum(pair.label, renderer.rotate(label), out=pair.label)


def draw_text_block(pair: PrintPair, assets: Assets, rng: Generator, edit: str | None = None) -> None:
    """Draw a line of about the height to which the detector scales text, and up to two neighbors."""
    height = rng.uniform(17, 33) if rng.random() < 0.85 else rng.uniform(33, 60)
    center_y = HEIGHT / 2 + rng.uniform(-5, 5)
    draw_line(pair, assets, rng, center_y, height, edit=edit)
    for side in (-1, 1):
        if rng.random() < 0.45:
            other_height = height * rng.uniform(0.45, 1.3)
            offset = (height + other_height) * rng.uniform(0.58, 0.95)
            draw_line(
                pair, assets, rng, center_y + side * offset, other_height, edit=edit if rng.random() < 0.6 else "none"
            )
