"""Flat artwork of a synthetic product, and the defects that an image model gives it."""

from __future__ import annotations

import colorsys
import string
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, SupportsInt, get_args

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from ...imaging.conversion import from_pil, to_pil
from ...imaging.distortion import apply_elastic_transform
from ...imaging.geometry import Box, Size
from ...imaging.types import ImageArray

SIZE = Size(800, 1300)
DefectType = Literal["misspelt", "garbled", "wrong_emblem", "smeared", "missing", "invented"]
DEFECT_TYPES: tuple[DefectType, ...] = get_args(DefectType)
Color = tuple[int, int, int]
Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

_MAX_LINE_WIDTH = 540
_BRANDS = "Alder Borea Calyx Dunmore Elvan Fenwick Gorse Halden Ivory Juniper Kestrel Larch Marlow Norden Osprey"
_WORDS = (
    "pure fresh daily natural organic gentle classic smooth roast blend tonic cream lemon ginger honey mint cocoa "
    "vanilla spring water repair serum shampoo coffee sparkling original premium extra light amber forest ocean"
)
_CJK_WORDS = "天然 温和 清新 保湿 绿茶 咖啡 经典 配方 净含量 洗发露 柠檬 蜂蜜 精华 护理 山泉 有机"


@dataclass(frozen=True)
class Fonts:
    """Paths of font files. Without any, Pillow's bundled font is used, so a seed gives the same pair anywhere."""

    latin: tuple[str, ...] = ()
    cjk: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class ArtworkElement:
    """One line of text or one emblem."""

    sprite: Image.Image
    center: tuple[int, int]
    text: str | None = None
    font: Font | None = None

    @property
    def box(self) -> Box:
        width, height = self.sprite.size
        return Box(0, 0, width, height).translate(self.center[0] - width // 2, self.center[1] - height // 2)


@dataclass(frozen=True, eq=False)
class Artwork:
    body: Image.Image
    foreground_color: Color
    elements: tuple[ArtworkElement, ...]
    # The center of an empty area of the label, for an invented element.
    empty_position: tuple[int, int]

    def render_image(self) -> ImageArray:
        canvas = self.body.copy()
        for element in self.elements:
            canvas.alpha_composite(element.sprite, element.box[:2])
        return from_pil(canvas)


@dataclass(frozen=True)
class InjectedDefect:
    """Boxes are in the artwork's pixels."""

    kind: DefectType
    box: Box
    original_box: Box | None
    text: str | None


def sample_color(rng: Generator, lightness_range: tuple[float, float] = (0.2, 0.8)) -> Color:
    red, green, blue = colorsys.hls_to_rgb(rng.random(), rng.uniform(*lightness_range), rng.uniform(0.2, 0.9))
    return int(red * 255), int(green * 255), int(blue * 255)


def sample_words(rng: Generator, count: int) -> str:
    return " ".join(rng.choice(_WORDS.split(), count, replace=False))


def create_artwork(rng: Generator, fonts: Fonts) -> Artwork:
    """Return a random container with an emblem and four lines of text, of which the first is the brand."""
    is_dark_on_light = rng.random() < 0.6
    light, dark = sample_color(rng, (0.72, 0.95)), sample_color(rng, (0.08, 0.28))
    background_color, foreground_color = (light, dark) if is_dark_on_light else (dark, light)
    convert_case = str.upper if rng.random() < 0.6 else str.title
    lines: list[tuple[str, SupportsInt]] = [
        (convert_case(str(rng.choice(_BRANDS.split()))), rng.integers(105, 135)),
        (convert_case(sample_words(rng, 2)), rng.integers(58, 74)),
        (convert_case(sample_words(rng, 2)), rng.integers(48, 60)),
        (f"{rng.integers(10, 99) * 10} ml", rng.integers(48, 60)),
    ]
    font_paths = [str(rng.choice(fonts.latin)) if fonts.latin else None for _ in lines]
    if fonts.cjk and rng.random() < 0.4:
        lines[2] = "".join(rng.choice(_CJK_WORDS.split(), 3, replace=False)), 64
        font_paths[2] = str(rng.choice(fonts.cjk))
    elements = [ArtworkElement(_draw_emblem(rng, foreground_color), (400 + int(rng.integers(-60, 60)), 400))]
    for (text, font_size), font_path, y in zip(lines, font_paths, (590, 730, 835, 1090), strict=True):
        font = _fit_font(text, font_path, int(font_size))
        elements.append(ArtworkElement(_draw_text(text, font, foreground_color), (400, y), text, font))
    return Artwork(_draw_body(rng, background_color), foreground_color, tuple(elements), (400, 965))


def inject_defects(
    artwork: Artwork, kinds: Sequence[DefectType], rng: Generator
) -> tuple[Artwork, list[InjectedDefect]]:
    """Apply each of `kinds` to a different element. One that has no suitable element left is skipped."""
    elements: list[ArtworkElement | None] = list(artwork.elements)
    unused_indices = [int(index) for index in rng.permutation(len(elements))]
    defects = []
    for kind in kinds:
        if kind == "invented":
            if len(elements) == len(artwork.elements):
                text = "".join(rng.choice(list(string.ascii_uppercase), 8))
                sprite = _draw_text(text, _fit_font(text, None, 60), artwork.foreground_color)
                elements.append(invented := ArtworkElement(sprite, artwork.empty_position))
                defects.append(InjectedDefect(kind, invented.box, None, None))
            continue
        needs_text = {"misspelt": True, "garbled": True, "wrong_emblem": False}.get(kind)
        index = next((i for i in unused_indices if needs_text in (None, artwork.elements[i].text is not None)), None)
        if index is None:
            continue
        unused_indices.remove(index)
        original = artwork.elements[index]
        elements[index] = defective = _degrade_element(original, kind, artwork.foreground_color, rng)
        box = Box.union([original.box, defective.box]) if defective else original.box
        defects.append(InjectedDefect(kind, box, original.box, original.text))
    return replace(artwork, elements=tuple(filter(None, elements))), defects


def _degrade_element(element: ArtworkElement, kind: DefectType, color: Color, rng: Generator) -> ArtworkElement | None:
    if kind == "missing":
        return None
    if kind == "wrong_emblem":
        return replace(element, sprite=_draw_emblem(rng, color))
    if kind == "smeared":
        sprite = _distort_sprite(element.sprite, rng, 0.2)
        return replace(element, sprite=sprite.filter(ImageFilter.GaussianBlur(sprite.height / 12)))
    assert element.text and element.font
    characters = list(element.text)
    indices = [index for index, character in enumerate(characters) if character.isalnum()]
    for index in rng.choice(indices, 1 if kind == "misspelt" else len(indices) // 2, replace=False):
        characters[index] = _sample_other_character(characters[index], rng)
    sprite = _draw_text("".join(characters), element.font, color)
    return replace(element, sprite=_distort_sprite(sprite, rng, 0.06) if kind == "garbled" else sprite)


def _sample_other_character(character: str, rng: Generator) -> str:
    alphabets = (string.ascii_uppercase, string.ascii_lowercase, string.digits, _CJK_WORDS.replace(" ", ""))
    alphabet = next(alphabet for alphabet in alphabets if character in alphabet)
    return str(rng.choice(list(alphabet.replace(character, ""))))


def _distort_sprite(sprite: Image.Image, rng: Generator, relative_amplitude: float) -> Image.Image:
    amplitude = relative_amplitude * sprite.height
    return to_pil(apply_elastic_transform(from_pil(sprite), Box(0, 0, *sprite.size), rng, sprite.height / 8, amplitude))


def _fit_font(text: str, font_path: str | None, max_size: int) -> Font:
    """Return the font at `max_size`, or smaller if `text` would exceed `_MAX_LINE_WIDTH`."""
    font = ImageFont.truetype(font_path, max_size) if font_path else ImageFont.load_default(max_size)
    return font if font.getlength(text) <= _MAX_LINE_WIDTH else _fit_font(text, font_path, max_size - 4)


def _draw_text(text: str, font: Font, color: Color) -> Image.Image:
    x0, y0, x1, y1 = (int(edge) for edge in font.getbbox(text, stroke_width=1))
    sprite = Image.new("RGBA", (x1 - x0, y1 - y0), (*color, 0))
    ImageDraw.Draw(sprite).text((-x0, -y0), text, color, font, stroke_width=1)
    return sprite


def _draw_emblem(rng: Generator, color: Color, side: int = 190) -> Image.Image:
    sprite = Image.new("RGBA", (side, side), (*color, 0))
    draw = ImageDraw.Draw(sprite)
    draw.rounded_rectangle((0, 0, side - 1, side - 1), int(rng.choice([20, side // 2])), outline=color, width=9)
    for fill_color in (sample_color(rng, (0.35, 0.6)), color):
        angles = np.sort(rng.uniform(0, 2 * np.pi, rng.integers(7, 14)))
        radii = rng.uniform(0.12, 0.42, len(angles)) * side
        points = side / 2 + radii[:, None] * np.stack([np.cos(angles), np.sin(angles)], 1)
        draw.polygon(points.ravel().tolist(), fill_color)
    return sprite


def _draw_body(rng: Generator, label_color: Color) -> Image.Image:
    body_color, cap_color, border_color = (sample_color(rng) for _ in range(3))
    body = Image.new("RGBA", SIZE, (*body_color, 0))
    draw = ImageDraw.Draw(body)
    cap_radius = int(rng.integers(110, 380))
    draw.rounded_rectangle((400 - cap_radius, 0, 400 + cap_radius, 190), 24, cap_color)
    for x in range(420 - cap_radius, 400 + cap_radius, int(rng.integers(24, 60))):
        draw.line((x, 20, x, 120), tuple(channel * 3 // 4 for channel in cap_color), 5)
    draw.rounded_rectangle((0, 140, 799, 1299), int(rng.integers(30, 130)), body_color)
    draw.rectangle((0, 270, 799, 1170), label_color)
    for y in (270, 1170):
        draw.line((0, y, 799, y), border_color, int(rng.integers(8, 30)))
    return body
