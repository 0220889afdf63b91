"""OCR agreement: the fraction of the reference's text that is read without error in an image."""

from collections.abc import Sequence

from ..imaging.types import ImageArray
from ..model_store import ModelStore
from ..ocr.reader import read_lines
from ..ocr.recognition import normalize_text
from ..registration.elements import is_legible


def read_legible_lines(models: ModelStore, image: ImageArray) -> list[str]:
    return [normalize_text(line.text) for line in read_lines(models, image) if is_legible(line)]


def compute_ocr_agreement(models: ModelStore, expected_lines: Sequence[str], image: ImageArray) -> float | None:
    """Return the percentage of the characters of `expected_lines` whose whole line is read in `image`."""
    if not (character_count := sum(map(len, expected_lines))):
        return None
    text = "".join(normalize_text(line.text) for line in read_lines(models, image))
    matched_count = 0
    # Each occurrence matches one line. Long lines go first, so that a short line cannot consume a part of one.
    for line in sorted(expected_lines, key=len, reverse=True):
        matched_count += len(line) * (line in text)
        text = text.replace(line, "\n", 1)
    return 100 * matched_count / character_count
