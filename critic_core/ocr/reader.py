"""Text detection followed by recognition."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..imaging.alpha import flatten_alpha
from ..imaging.curved_box import CurvedBox
from ..imaging.geometry import Box, Size
from ..imaging.resampling import remap_antialiased, resize_image
from ..imaging.types import ImageArray
from ..model_store import ModelStore
from .recognition import LINE_HEIGHT, TextLine, recognize_line, recognize_lines
from .text_detection import ImageSampler, detect_text_boxes

_MIN_SPLIT_HEIGHT = 48
_SPLIT_CANVAS_HEIGHT = 192
# The line height on the canvas, and the fraction of the line's angle, for each attempt to split it.
_SPLIT_ATTEMPTS = ((80, 1.0), (110, 0.5), (130, 1.0), (110, 0.0))


def read_box(models: ModelStore, image: ImageArray, box: Box) -> tuple[str, float]:
    """Return the text in `box`, top to bottom, and its mean confidence."""
    crop = flatten_alpha(image[box.pad(max(2, min(box.size) // 8)).intersect(Box.from_image(image)).slices])
    lines = read_lines(models, _pad_with_border_color(crop, min(crop.shape[:2]) // 2), side=480)
    if not lines:
        grid = CurvedBox.from_box(Box.from_image(crop)).make_grid(LINE_HEIGHT)
        recognition = recognize_line(models, remap_antialiased(crop, grid))
        return recognition.text, recognition.confidence
    return " ".join(line.text for line in lines), float(np.mean([line.confidence for line in lines]))


def read_lines(models: ModelStore, image: ImageArray, side: int = 960) -> list[TextLine]:
    """Return every text line, top to bottom. Detection runs with the longer side of `image` at `side` pixels."""
    image = flatten_alpha(image)
    size = Size.from_image(image)
    detection_size = Size(*(32 * max(1, round(length * side / max(size) / 32)) for length in size))
    curved_boxes = detect_text_boxes(models, resize_image(image, detection_size), size.xy / detection_size.xy)
    return recognize_boxes(models, curved_boxes, lambda points: remap_antialiased(image, points))


def recognize_boxes(
    models: ModelStore, curved_boxes: Sequence[CurvedBox], sample_image: ImageSampler
) -> list[TextLine]:
    """Return the lines in `curved_boxes`. A box without letters gives none, and one over merged lines gives several."""
    lines = _recognize_oriented(models, curved_boxes, sample_image)
    return [part for line in lines for part in _split_merged_lines(models, line, sample_image)]


def _pad_with_border_color(image: ImageArray, margin: int) -> ImageArray:
    """Pad with the median color of the border. Per-row medians would extend bold strokes into stripes."""
    color = np.median(np.concatenate([image[0], image[-1], image[:, 0], image[:, -1]]), axis=0)
    padded = np.full((image.shape[0] + 2 * margin, image.shape[1] + 2 * margin, 3), color, np.float32)
    padded[Box.from_image(image).translate(margin, margin).slices] = image
    return padded


def _recognize_oriented(
    models: ModelStore, curved_boxes: Sequence[CurvedBox], sample_image: ImageSampler
) -> list[TextLine]:
    """Recognize each box. A steep one is read in both directions, and the one with more probable letters is kept."""
    orientations = [[box, box.rotate_180()] if abs(np.sin(box.angle)) > 0.75 else [box] for box in curved_boxes]
    strips = [sample_image(box.make_grid(LINE_HEIGHT)) for boxes in orientations for box in boxes]
    recognitions = iter(recognize_lines(models, strips))
    candidates = [[TextLine(**vars(next(recognitions)), curved_box=box) for box in boxes] for boxes in orientations]
    best_lines = [max(lines, key=lambda line: line.probabilities.sum()) for lines in candidates]
    return [line for line in best_lines if line.letters]


def _split_merged_lines(models: ModelStore, line: TextLine, sample_image: ImageSampler) -> list[TextLine]:
    """Detect a tall line of low confidence again at other scales and angles, and return the most confident lines.

    The detector can merge large or tilted lines into one box, which is then misread.
    """
    best_lines = [line]
    if len(line.letters) < 2 or line.curved_box.height < _MIN_SPLIT_HEIGHT:
        return best_lines
    for line_height, angle_fraction in _SPLIT_ATTEMPTS:
        best_confidence = _compute_mean_confidence(best_lines)
        if best_confidence > 0.9:
            break
        angle = line.curved_box.angle * angle_fraction
        parts = _detect_within(models, line.curved_box, line_height, angle, sample_image)
        lines = _recognize_oriented(models, parts, sample_image)
        has_all_letters = sum(len(part.letters) for part in lines) >= len(line.letters)
        if has_all_letters and _compute_mean_confidence(lines) > best_confidence + 0.05:
            best_lines = lines
    return best_lines


def _detect_within(
    models: ModelStore, curved_box: CurvedBox, line_height: int, angle: float, sample_image: ImageSampler
) -> list[CurvedBox]:
    """Detect the lines centered in `curved_box`, on a canvas rotated by `angle` where it is `line_height` high."""
    scale = curved_box.height / line_height
    canvas_size = Size(32 * (round(curved_box.length / scale / 32) + 2), _SPLIT_CANVAS_HEIGHT)
    canvas_box = CurvedBox(curved_box.center, angle, canvas_size.width * scale, canvas_size.height * scale)
    parts = []
    for part in detect_text_boxes(models, sample_image(canvas_box.make_grid(canvas_size.height))):
        x, y = canvas_box.to_image_coordinates(np.array(part.center) / canvas_size * 2 - 1).tolist()
        if curved_box.contains_points(np.array([x, y])):
            length, height = part.length * scale, part.height * scale
            parts.append(CurvedBox((x, y), angle + part.angle, length, height, part.bend / scale))
    return parts


def _compute_mean_confidence(lines: Sequence[TextLine]) -> float:
    return float(np.concatenate([line.probabilities for line in lines]).mean())
