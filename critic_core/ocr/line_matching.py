"""Matches the text lines of the reference with those of the generated image, letter by letter."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher

import numpy as np
from numpy.typing import NDArray

from ..imaging.types import BinaryMask
from .recognition import TextLine

# The recognizer distinguishes these glyphs only by their context.
_HOMOGLYPHS = str.maketrans("0l1", "oii")


@dataclass(frozen=True, eq=False)
class LineMatch:
    """Either line may be a part of the other, because product edges cut lines and the detector splits them at gaps."""

    reference: TextLine
    generated: TextLine
    # The indices of the matching letters in each line.
    reference_indices: NDArray[np.intp]
    generated_indices: NDArray[np.intp]

    @property
    def agreement(self) -> float:
        """The fraction of the shorter line's letters that match."""
        return len(self.reference_indices) / min(len(self.reference.letters), len(self.generated.letters))

    @property
    def is_reliable(self) -> bool:
        """Whether the positions of the matching letters can be used for registration."""
        # A short box of low confidence may lie diagonally over two lines, which makes its positions wrong.
        curved_box = self.generated.curved_box
        is_single_line = self.generated.confidence > 0.9 or curved_box.length > 2.5 * curved_box.height
        return self.agreement >= 0.6 and len(self.reference_indices) >= 3 and is_single_line

    def is_near(self, points: NDArray, distance: float) -> BinaryMask:
        """Return which reference `points` lie within `distance` of the span of the matching letters."""
        positions = self.reference.positions[self.reference_indices]
        span = self.reference.curved_box.crop(np.array([[positions[0], 0], [positions[-1], 0]]))
        return span.pad(distance).contains_points(points)

    def map_points(self, points: NDArray) -> NDArray[np.float32]:
        """Map `points` near the reference line to the corresponding points near the generated line."""
        along, across = np.moveaxis(self.reference.curved_box.to_local_coordinates(points), -1, 0)
        if self.is_reliable:
            sources = self.reference.positions[self.reference_indices]
            targets = self.generated.positions[self.generated_indices]
            curve = np.polynomial.Polynomial.fit(sources, targets, 2 if len(sources) > 5 else 1)
            # Beyond the matching letters, the curve is extrapolated linearly.
            clamped = np.clip(along, sources[0], sources[-1])
            slope = np.maximum(curve.deriv()(clamped), 0.3 * np.ptp(targets) / (np.ptp(sources) + 1e-6))
            along = curve(clamped) + slope * (along - clamped)
        return self.generated.curved_box.to_image_coordinates(np.stack([along, across], -1))


def create_matcher(first: str, second: str) -> SequenceMatcher:
    """Return a matcher of two normalized strings that treats homoglyphs as equal."""
    return SequenceMatcher(None, first.translate(_HOMOGLYPHS), second.translate(_HOMOGLYPHS), autojunk=False)


def match_lines(
    reference_lines: Sequence[TextLine], generated_lines: Sequence[TextLine], *warps: Callable[[NDArray], NDArray]
) -> dict[TextLine, LineMatch]:
    """Return the best match of each reference line that has one, assigned greedily by score.

    Each of `warps` is a hypothesis that maps reference points to the generated image; the closest one counts.
    """
    candidates: list[tuple[float, LineMatch]] = []
    for reference in reference_lines:
        expected_points = np.stack([warp(reference.letter_points) for warp in warps])
        scored = (_score_match(reference, generated, expected_points) for generated in generated_lines)
        candidates += filter(None, scored)
    matches: dict[TextLine, LineMatch] = {}
    assigned_letters: set[tuple[TextLine, int]] = set()
    for _, match in sorted(candidates, key=lambda candidate: -candidate[0]):
        letters = {(match.generated, int(index)) for index in match.generated_indices}
        if match.reference not in matches and len(letters & assigned_letters) <= len(letters) / 3:
            matches[match.reference] = match
            assigned_letters |= letters
    return matches


def _score_match(reference: TextLine, generated: TextLine, expected_points: NDArray) -> tuple[float, LineMatch] | None:
    """Return a score and the match, or None if the lines differ too much in text, size or position."""
    if not 0.5 < generated.curved_box.height / reference.curved_box.height < 2:
        return None
    blocks = create_matcher(reference.letters, generated.letters).get_matching_blocks()
    indices = np.array([(a + i, b + i) for a, b, size in blocks for i in range(size)], np.intp).reshape(-1, 2)
    match = LineMatch(reference, generated, *indices.T)
    has_similar_length = 0.65 < generated.curved_box.length / reference.curved_box.length < 1.55
    if match.agreement < 0.5 or not (match.is_reliable or has_similar_length):
        return None
    # A short run of letters can match by chance, so it must lie closer to its expected position.
    search_radius = reference.curved_box.height * (0.3 + 0.5 * max(block.size for block in blocks))
    offsets = expected_points[:, match.reference_indices] - generated.letter_points[match.generated_indices]
    distance = float(np.median(np.linalg.norm(offsets, axis=2), axis=1).min()) / search_radius
    return (len(indices) * (match.agreement - 0.3 * distance), match) if distance < 1 else None
