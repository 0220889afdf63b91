"""Reads a repaired text line again, and compares it with the reference's text."""

from __future__ import annotations

import math
import threading
from dataclasses import dataclass
from difflib import SequenceMatcher

import numpy as np

from ..imaging.curved_box import CurvedBox
from ..imaging.opencv import cv2
from ..imaging.resampling import remap_image, resize_image
from ..imaging.types import ImageArray
from ..ocr.recognition import LINE_HEIGHT, Recognition, normalize_text, recognize_line
from ..transfer.reference_warp import count_lines
from .comparison import RegionComparison, RegisteredImage

MIN_LINE_ASPECT = 2
# A generator writes shorter texts, such as numerals, in the wrong place by chance.
MIN_DISTINCTIVE_LENGTH = 4
# The confidence at which the reference's reading counts as its text, where the finding has none.
MIN_REFERENCE_CONFIDENCE = 0.9
# The enlargement of the working frame from which the image's resolution limits what can be read.
MIN_ALIASING_SCALE = 2.5
# Regions are verified on several threads, and a `ModelStore` is not thread-safe.
_RECOGNIZER_LOCK = threading.Lock()


@dataclass(frozen=True)
class Legibility:
    """The similarity in [0, 1] of each reading to the expected text."""

    before: float
    after: float
    # The reference at the resolution of the image, which bounds what a repair can reach.
    reference: float
    # Whether the old text is exactly that of another element, upright or upside down.
    is_other_element: bool


def measure_legibility(comparison: RegionComparison, after: RegisteredImage) -> Legibility | None:
    """Return None unless the finding is one text line whose text is known."""
    finding = comparison.finding
    if count_lines(finding) > 1 or (curved_box := _find_line_box(comparison, after)) is None:
        return None
    grid = curved_box.make_grid(LINE_HEIGHT)

    def read_line(image: ImageArray, step: int = 1) -> Recognition:
        strip = remap_image(image, grid[::step, ::step], "bicubic")
        with _RECOGNIZER_LOCK:
            return recognize_line(comparison.inspection.models, strip)

    expected = normalize_text(finding.expected or "")
    new_text = reference_text = read_line(after.image).letters
    # The common case needs one reading: the line is now right, and the detector has read the old one.
    if new_text == expected and finding.read is not None:
        old_text = normalize_text(finding.read)
    else:
        old_text, reading = read_line(comparison.before.image).letters, read_line(after.reference)
        reference_text = reading.letters
        expected = reference_text if reading.confidence > MIN_REFERENCE_CONFIDENCE else expected
        if comparison.frame.scale > MIN_ALIASING_SCALE and new_text != expected:
            # The frame is enlarged, so the reference is first reduced to the pixels that a repair has.
            reduced = cv2.resize(after.reference, comparison.frame.box.size, interpolation=cv2.INTER_AREA)
            reference_text = read_line(resize_image(reduced, comparison.frame.size)).letters
    if len(expected) < 3:
        return None
    old_score, new_score, reference_score = (
        SequenceMatcher(None, text, expected, autojunk=False).ratio() for text in (old_text, new_text, reference_text)
    )
    texts = {normalize_text(element.expected or "") for element in comparison.inspection.elements}
    other_texts = {text for text in texts if len(text) >= MIN_DISTINCTIVE_LENGTH and text not in expected}
    is_other_element = (
        bool(other_texts)
        and old_score < 0.5
        and (old_text in other_texts or read_line(comparison.before.image, -1).letters in other_texts | {expected})
    )
    return Legibility(old_score, new_score, reference_score, is_other_element)


def _find_line_box(comparison: RegionComparison, after: RegisteredImage) -> CurvedBox | None:
    """Fit a box to the reference's strokes, with the reading direction of the reference."""
    mask = after.content_mask & (comparison.finding_distance < 0.3 * comparison.line_height)
    magnitude = np.linalg.norm(after.reference_strokes, axis=2) * mask
    points = np.argwhere(magnitude > 0.4 * magnitude.max())[:, ::-1] + 0.5
    if len(points) < 20:
        return None
    x, y = np.linalg.eigh(np.cov(points.T))[1][:, 1]
    if comparison.source.to_reference[0, :2] @ (x, y) < 0:
        x, y = -x, -y
    # The local coordinates of this box are in pixels.
    center_x, center_y = points.mean(0).tolist()
    axes = CurvedBox((center_x, center_y), math.atan2(y, x), 2, 2)
    along, across = axes.to_local_coordinates(points).T
    bend = float(np.polyfit(along, across, 2)[0]) if np.ptp(along) > 6 * comparison.line_height else 0.0
    top, bottom = np.percentile(across - bend * along**2, [1, 99]).tolist()
    length, height = float(np.ptp(along)), bottom - top + 1
    if length < MIN_LINE_ASPECT * height:
        return None
    center = axes.to_image_coordinates(np.array([along.min() + along.max(), top + bottom]) / 2)
    return CurvedBox(tuple(center.tolist()), axes.angle, length + 0.6 * height, 1.3 * height, bend)
