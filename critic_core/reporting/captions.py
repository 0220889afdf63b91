"""The caption font, which covers Latin, Greek, Cyrillic, Chinese, Japanese and Korean."""

import functools
import itertools

from PIL import ImageFont

# A private-use code point, which the font draws as its missing-glyph box.
_UNMAPPED_CHARACTER = "\U0010fffd"


@functools.cache
def load_font(size: int) -> ImageFont.FreeTypeFont:
    from noto_cjk_sans_jp_regular import FONT_PATH

    return ImageFont.truetype(str(FONT_PATH), size)


def escape_missing_glyphs(text: str) -> str:
    """Collapse whitespace, and replace each character that the font lacks with its code point."""
    missing_glyph = _render_glyph(_UNMAPPED_CHARACTER)
    return "".join(
        f"<U+{ord(character):04X}>" if _render_glyph(character) == missing_glyph else character
        for character in " ".join(text.split())
    )


def _render_glyph(character: str) -> bytes:
    return bytes(load_font(16).getmask(character))  # ty: ignore[invalid-argument-type]


def wrap_text(text: str, font: ImageFont.FreeTypeFont, max_width: int) -> list[str]:
    """Split `text` into lines of at most `max_width` pixels, at a space where the line has one."""
    lines = []
    while text:
        widths = itertools.accumulate(map(font.getlength, text))
        length = max(sum(1 for _ in itertools.takewhile(lambda width: width <= max_width, widths)), 1)
        if length < len(text) and " " in text[1:length]:
            length = text.rindex(" ", 1, length)
        lines.append(text[:length])
        text = text[length:].lstrip()
    return lines
