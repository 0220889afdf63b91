"""The small model's task: restore the corrupted glyphs of a label that has one glyph per token.

The reference shows the correct label at the same position, with other intensities and a plain background. A model must
therefore take shapes from the reference and intensities from the degraded image.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ... import defaults
from ...imaging.buckets import TOKEN_PIXELS
from ...imaging.conversion import to_gray
from ...imaging.geometry import Box
from ...imaging.types import ImageArray
from ...kontext.prompt import PromptTemplate
from ...regions import Correspondence, CropPair, Finding, Inspection
from ..triplets import Triplet

GRID_SIZE = 8
# Training uses only smaller seeds.
FIRST_TEST_SEED = 10**9

_CELL_SIZE = TOKEN_PIXELS // 2
# 5x7 bitmaps, with one base-32 digit per row.
_FONT = {
    "A": "ehhvhhh", "B": "uhhuhhu", "C": "ehggghe", "D": "sihhhis", "E": "vgguggv", "F": "vgguggg", "G": "ehgnhhf",
    "H": "hhhvhhh", "J": "72222ic", "K": "hikokih", "L": "ggggggv", "M": "hrllhhh", "N": "hhpljhh", "O": "ehhhhhe",
    "P": "uhhuggg", "R": "uhhukih", "S": "fgge11u", "T": "v444444", "U": "hhhhhhe", "V": "hhhhha4", "W": "hhhllla",
    "X": "hha4ahh", "Y": "hhha444", "Z": "v1248gv", "1": "4c4444e", "2": "eh1248v", "3": "v2421he", "4": "26aiv22",
    "5": "vgu11he", "6": "68guhhe", "7": "v124888", "9": "ehhf12c",
}  # fmt: skip


@dataclass(frozen=True, eq=False)
class GlyphLabel:
    triplet: Triplet
    # The index of each cell's correct glyph, or -1 outside the label.
    glyphs: NDArray[np.int64]
    corrupted: NDArray[np.bool_]
    # One box per horizontal run of corrupted glyphs.
    corrupted_boxes: tuple[Box, ...]
    # The reference with a different glyph in every cell.
    wrong_reference: ImageArray

    def make_crop(self) -> tuple[Inspection, CropPair]:
        """Return the arguments of `correct_crops`: the whole image as one crop, with a finding per corrupted box."""
        image_box = Box.from_image(self.triplet.degraded)
        findings = tuple(
            Finding(box, "given", 1, "corrupted", source=Correspondence.from_boxes(box, 0, box))
            for box in self.corrupted_boxes
        )
        inspection = Inspection(self.triplet.degraded, (self.triplet.reference,), "defects", findings)
        return inspection, CropPair(findings, image_box, 0, image_box, image_box.size)

    def get_correct_glyphs(self, image: ImageArray) -> NDArray[np.bool_]:
        """Return a grid that is True in label cells whose error is below half the contrast at every pixel."""
        actual, expected = _split_cells(image), _split_cells(self.triplet.target)
        return (np.abs(actual - expected).max(-1) < np.ptp(expected, axis=-1) / 2) & (self.glyphs >= 0)

    def get_restored_glyphs(self, image: ImageArray) -> NDArray[np.bool_]:
        """Return whether each corrupted glyph is correct in `image`."""
        return self.get_correct_glyphs(image)[self.corrupted]


class GlyphDataset(Sequence[Triplet]):
    def __init__(self, sample_count: int) -> None:
        self._seeds = range(min(sample_count, FIRST_TEST_SEED))

    def __len__(self) -> int:
        return len(self._seeds)

    def __getitem__(self, index: int) -> Triplet:
        seed = self._seeds[index]
        return draw_label(seed, corrupted_fraction=0.05 + 0.05 * (seed % 7)).triplet


def draw_test_label(index: int, corrupted_fraction: float = 0.1) -> GlyphLabel:
    return draw_label(FIRST_TEST_SEED + index, corrupted_fraction)


def draw_label(seed: int, corrupted_fraction: float) -> GlyphLabel:
    """Draw a label, and replace `corrupted_fraction` of the grid's cells by other glyphs, noise or blanks."""
    rng = np.random.default_rng(seed)
    font = _get_font_bitmaps()
    column_count, row_count = rng.integers(GRID_SIZE - 3, GRID_SIZE, 2)
    left = rng.integers(GRID_SIZE - column_count + 1)
    top = rng.integers(GRID_SIZE - row_count + 1)
    glyphs = np.full((GRID_SIZE, GRID_SIZE), -1)
    glyphs[top : top + row_count, left : left + column_count] = rng.integers(len(font), size=(row_count, column_count))
    is_label = glyphs >= 0

    def sample_other_bitmaps(indices: NDArray[np.int64]) -> NDArray[np.bool_]:
        return font[(indices + rng.integers(1, len(font), size=indices.shape)) % len(font)]

    bitmaps = font[glyphs]
    degraded_bitmaps = bitmaps.copy()
    corrupted = np.zeros_like(is_label)
    boxes = []
    remaining_count = max(round(corrupted_fraction * GRID_SIZE**2), 1)
    for row in top + rng.permutation(row_count):
        if not (length := min(remaining_count, column_count)):
            break
        remaining_count -= length
        start = left + rng.integers(column_count - length + 1)
        cells = row, slice(start, start + length)
        others = sample_other_bitmaps(glyphs[cells])
        noise = (rng.random(others.shape) < 0.4) & font.any(0)
        corruption_types = rng.choice(3, (length, 1, 1), p=[0.6, 0.3, 0.1])
        degraded_bitmaps[cells] = np.choose(corruption_types, [others, noise, 0 * others])
        corrupted[cells] = True
        boxes.append(Box(*(int(edge) * TOKEN_PIXELS for edge in (start, row, start + length, row + 1))))

    polarity = rng.permutation(2)

    def create_renderer(background: NDArray[np.float64]) -> Callable[[NDArray[np.bool_]], ImageArray]:
        intensities = rng.uniform([0, 0.7], [0.3, 1])[polarity]
        return functools.partial(_render_cells, is_label, background, intensities)

    render_reference = create_renderer(np.full((GRID_SIZE, GRID_SIZE), rng.uniform(0.85, 1)))
    render_scene = create_renderer(rng.uniform(0.2, 0.8, (GRID_SIZE, GRID_SIZE)))
    triplet = Triplet(
        reference=render_reference(bitmaps),
        degraded=render_scene(degraded_bitmaps),
        target=render_scene(bitmaps),
        subject=np.kron(is_label, np.ones((TOKEN_PIXELS, TOKEN_PIXELS))).astype(np.float32),
        prompt=PromptTemplate.from_tag(defaults.TAG),
    )
    return GlyphLabel(triplet, glyphs, corrupted, tuple(boxes), render_reference(sample_other_bitmaps(glyphs)))


@functools.cache
def _get_font_bitmaps() -> NDArray[np.bool_]:
    rows = np.array([[int(digit, 32) for digit in code] for code in _FONT.values()])
    return np.pad(rows[..., None] >> np.arange(4, -1, -1) & 1, ((0, 0), (0, 1), (1, 2))).astype(bool)


def _render_cells(
    is_label: NDArray[np.bool_],
    background: NDArray[np.float64],
    intensities: NDArray[np.float64],
    bitmaps: NDArray[np.bool_],
) -> ImageArray:
    cells = np.where(is_label[..., None, None], np.where(bitmaps, *intensities), background[..., None, None])
    half_size_image = cells.astype(np.float32).swapaxes(1, 2).reshape(GRID_SIZE * _CELL_SIZE, -1, 1)
    return half_size_image.repeat(3, 2).repeat(2, 1).repeat(2, 0)


def _split_cells(image: ImageArray) -> NDArray[np.float32]:
    """Return the half-size grayscale pixels of each cell, with shape (rows, columns, pixels)."""
    pixels = to_gray(image).reshape(GRID_SIZE, _CELL_SIZE, 2, GRID_SIZE, _CELL_SIZE, 2).mean((2, 5))
    return pixels.swapaxes(1, 2).reshape(GRID_SIZE, GRID_SIZE, -1)
