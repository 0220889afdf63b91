"""Glyphs, icons, emoji and photographs from the directory that `download_assets` fills."""

import functools
import string
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

FONT_SIZE = 64
ICON_SIZE = 128


def make_alphabet(first: int, last: int, step: int = 1) -> str:
    return "".join(map(chr, range(first, last + 1, step)))


def get_common_hanzi() -> str:
    """Return every fourth level-1 character of GB 2312."""
    codes = [bytes([row, cell]) for row in range(0xB0, 0xD7) for cell in range(0xA1, 0xFF, 4)]
    return b"".join(codes).decode("gb2312")


# Fontsource subset name: alphabet, and sampling weight.
SCRIPTS = {
    "latin": (string.ascii_letters, 0.78),
    "chinese-simplified": (get_common_hanzi(), 0.11),
    "japanese": (make_alphabet(0x3042, 0x3093) + make_alphabet(0x30A2, 0x30F3), 0.02),
    "korean": ("가나다라마바사아자차카타파하고노도로모보소오조한국어크림수분샴푸피부용량정품신선맛밥김치", 0.02),
    "cyrillic": (make_alphabet(0x410, 0x44F), 0.03),
    "greek": (make_alphabet(0x3B1, 0x3C9), 0.008),
    "arabic": (make_alphabet(0x627, 0x63A), 0.008),
    "thai": (make_alphabet(0xE01, 0xE2E), 0.008),
    "devanagari": (make_alphabet(0x915, 0x939), 0.008),
    "hebrew": (make_alphabet(0x5D0, 0x5EA), 0.008),
}


class Glyph(NamedTuple):
    """Coverage in [0, 1], its top-left offset from the pen position, and the pen advance, at FONT_SIZE."""

    coverage: NDArray[np.float32]
    left: float
    top: float
    advance: float


@functools.cache
def load_font(path: Path, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path, size, layout_engine=ImageFont.Layout.BASIC)


@functools.lru_cache(60_000)
def render_glyph(path: Path, character: str, size: int = FONT_SIZE) -> Glyph:
    font = load_font(path, size)
    x0, y0, x1, y1 = map(int, font.getbbox(character, anchor="ls"))
    image = Image.new("L", (x1 - x0 + 8, y1 - y0 + 8))
    ImageDraw.Draw(image).text((4 - x0, 4 - y0), character, 255, font, anchor="ls")
    return Glyph(np.asarray(image, np.float32) / 255, x0 - 4, y0 - 4, font.getlength(character))


def premultiply_alpha(image: Image.Image) -> NDArray[np.float32]:
    return np.asarray(image.convert("RGBa"), np.float32) / 255


@dataclass(frozen=True)
class Assets:
    directory: Path

    @functools.cache  # noqa: B019 (one instance for each process)
    def list_files(self, pattern: str) -> list[Path]:
        return sorted(self.directory.glob(pattern))

    def sample_file(self, rng: Generator, pattern: str) -> Path:
        paths = self.list_files(pattern)
        return paths[rng.integers(len(paths))]

    def sample_font(self, rng: Generator, script: str) -> Path:
        return self.sample_file(rng, f"fonts/*-{script}-[0-9]*")

    def sample_icon(self, rng: Generator) -> NDArray[np.float32]:
        """Return the coverage of a monochrome brand mark or pictogram."""
        is_brand = rng.random() < 0.7
        pattern, first, count = ("icons/Simple*", 0xEA01, 3000) if is_brand else ("icons/material*", 0xF0001, 7000)
        return render_glyph(self.sample_file(rng, pattern), chr(first + rng.integers(count)), ICON_SIZE).coverage

    def sample_emoji(self, rng: Generator) -> NDArray[np.float32]:
        """Return flat multicolor artwork as premultiplied RGBA."""
        font = load_font(self.sample_file(rng, "emoji/*"), 109)
        while True:
            first, last = ((0x1F300, 0x1F64F), (0x1F680, 0x1F6C5), (0x1F90D, 0x1F9FF))[
                rng.choice(3, p=[0.7, 0.08, 0.22])
            ]
            image = Image.new("RGBA", (136, 128))
            ImageDraw.Draw(image).text((0, 0), chr(rng.integers(first, last)), font=font, embedded_color=True)
            if image.getbbox():
                return premultiply_alpha(image)
