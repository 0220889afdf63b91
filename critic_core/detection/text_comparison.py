"""Compares the text of an aligned line by CTC likelihood, including punctuation, accents and symbols."""

from __future__ import annotations

from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..imaging.filters import apply_gaussian_blur
from ..imaging.geometry import Box, Size
from ..imaging.morphology import dilate_mask, find_components
from ..imaging.resampling import resize_image
from ..model_store import ModelStore
from ..ocr.line_matching import create_matcher
from ..ocr.recognition import LINE_HEIGHT, STEP, Recognition, compute_log_likelihood, normalize_text, recognize_lines
from ..registration.aligned_pair import AlignedPair

# The recognizer tells these apart only by their context: digits from letters, and letters whose cases differ in size.
_HOMOGLYPHS = str.maketrans("0I1|COSVWXZPUKYJ’‘`“”–—一•，。：；（）！？％", "olllcosvwxzpukyj'''\"\"---·,.:;()!?%")
_MAX_EDITS = 5
_MAX_LOG_RATIO = 20
# The context that the recognizer sees around a line, in crop pixels.
_HORIZONTAL_MARGIN, _VERTICAL_MARGIN = 14, 7


@dataclass(frozen=True)
class TextComparison:
    # The generated line, as it was read.
    text: str
    # For the most certain edit: the log-likelihood ratio by which both images prefer their own reading.
    log_ratio: float = 0.0
    # The fraction of letters on which the readings agree.
    similarity: float = 1.0
    # The crop column of that edit.
    edit_column: float | None = None


class Edit(NamedTuple):
    removed: str
    added: str
    is_at_end: bool
    log_ratio: float
    # From -1 to 1 along the strip.
    position: float


def compare_text(pair: AlignedPair, is_hidden_column: NDArray[np.bool_]) -> TextComparison:
    """Compare the aligned crops, and the two detected lines if they were matched, and return the closer result.

    A recognition error, a misalignment or an occlusion rarely affects both comparisons.
    """
    line, models = pair.element.line, pair.instance.models
    assert line
    match = pair.instance.line_matches.get(line)
    if match and _fold_text(match.generated.text) == _fold_text(line.text):
        return TextComparison(match.generated.text)
    aligned = _compare_crops(pair, is_hidden_column)
    if not match:
        return aligned
    edits = [edit for edit in score_edits(models, line, match.generated) if not _is_segmentation_edit(pair, edit)]
    log_ratio = min(max((edit.log_ratio for edit in edits), default=0), aligned.log_ratio)
    similarity = max(aligned.similarity, create_matcher(line.letters, match.generated.letters).ratio())
    # An appended word lies outside the crop, so only the detected line shows it.
    for edit in edits:
        if edit.is_at_end and not edit.removed and len(normalize_text(edit.added)) > 2 and edit.log_ratio > log_ratio:
            return TextComparison(match.generated.text, edit.log_ratio, similarity)
    return TextComparison(aligned.text, log_ratio, similarity, aligned.edit_column)


def _is_segmentation_edit(pair: AlignedPair, edit: Edit) -> bool:
    """Return whether `edit` only moves the end of the line: around a rotated product, or over a neighboring line."""
    if not edit.is_at_end or (edit.removed and edit.added):
        return False
    letters, instance = normalize_text(edit.added), pair.instance
    other_lines = [line for line in instance.product.lines if line is not pair.element.line]
    is_other_line = len(letters) > 1 and any(
        create_matcher(letters, line.letters).find_longest_match().size
        >= 0.6 * min(len(letters), max(len(line.letters), 3))
        for line in other_lines
    )
    return instance.has_yaw or is_other_line


def _compare_crops(pair: AlignedPair, is_hidden_column: NDArray[np.bool_]) -> TextComparison:
    """Read the longest visible span of both crops. Edits beside a hidden column are ignored: the glyph may be cut."""
    x0, y0, x1, y1 = pair.inner_box
    strip_box = Box(x0 - _HORIZONTAL_MARGIN, y0 - _VERTICAL_MARGIN, x1 + _HORIZONTAL_MARGIN, y1 + _VERTICAL_MARGIN)
    spans = [
        box.intersect(Box(strip_box.x0, 0, strip_box.x1, 1)) for box, _ in find_components(~is_hidden_column[None])
    ]
    span = max(spans, key=lambda box: box.width, default=Box(0, 0, 0, 0))
    if span.width < pair.inner_box.height:
        return TextComparison("")
    strip_box = strip_box._replace(x0=span.x0, x1=span.x1)
    size = Size(STEP * max(1, round(strip_box.width / strip_box.height * LINE_HEIGHT / STEP)), LINE_HEIGHT)
    # Text that would be illegible at the generated image's resolution even if it were correct proves no edit.
    crops = apply_gaussian_blur(pair.reference, 0.01 + pair.resolution_sigma), pair.generated
    strips = [resize_image(crop[strip_box.slices], size) for crop in crops]
    reference, generated = recognize_lines(pair.instance.models, strips)
    is_near_hidden = dilate_mask(is_hidden_column[None], 2 * pair.inner_box.height * 3 // 4 + 1)[0]
    edits = [
        (edit.log_ratio, span.x0 + (edit.position + 1) / 2 * (span.width - 1))
        for edit in score_edits(pair.instance.models, reference, generated)
        if not _is_segmentation_edit(pair, edit)
    ]
    log_ratio, column = max((edit for edit in edits if not is_near_hidden[int(edit[1])]), default=(0.0, None))
    return TextComparison(
        generated.text, log_ratio, create_matcher(reference.letters, generated.letters).ratio(), column
    )


def score_edits(models: ModelStore, reference: Recognition, generated: Recognition) -> list[Edit]:
    """Return the edits from the reference's reading to the generated one, each with its log-likelihood ratio.

    The ratio is the smaller of two: how strongly the reference strip rejects the edit, and how strongly the generated
    strip requires it. A blurred or ambiguous glyph on either side therefore scores low.
    """
    (first, first_positions), (second, second_positions) = map(_remove_spaces, (reference, generated))
    opcodes = SequenceMatcher(None, _fold_text(first), _fold_text(second), autojunk=False).get_opcodes()
    edits = [opcode[1:] for opcode in opcodes if opcode[0] != "equal"][:_MAX_EDITS]

    def compute_log_ratio(recognition: Recognition, text: str, alternative: str) -> float:
        likelihoods = [compute_log_likelihood(models, recognition, t) for t in (text, alternative)]
        return float(np.clip(np.nan_to_num(likelihoods[0] - likelihoods[1]), 0, _MAX_LOG_RATIO))

    return [
        Edit(
            first[a0:a1],
            second[b0:b1],
            a0 == 0 or a1 == len(first),
            min(
                compute_log_ratio(reference, first, first[:a0] + second[b0:b1] + first[a1:]),
                compute_log_ratio(generated, second, second[:b0] + first[a0:a1] + second[b1:]),
            ),
            float(np.concatenate([first_positions[a0:a1], second_positions[b0:b1]]).mean().clip(-1, 1)),
        )
        for a0, a1, b0, b1 in edits
    ]


def _remove_spaces(recognition: Recognition) -> tuple[str, NDArray[np.float32]]:
    indices = [index for index, character in enumerate(recognition.characters) if not character.isspace()]
    return "".join(recognition.characters[index] for index in indices), recognition.character_positions[indices]


def _fold_text(text: str) -> str:
    """Return one character for each that is not a space, with the glyphs that look alike unified."""
    return "".join(character for character in text.translate(_HOMOGLYPHS) if not character.isspace())
