"""Decides whether a registered instance is the reference's product. Patch features cannot tell two bottles apart."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ..imaging.geometry import Box
from ..imaging.resampling import make_pixel_grid
from ..ocr.line_matching import create_matcher
from ..ocr.recognition import normalize_text
from ..registration.instance import RegisteredInstance
from ..registration.pose_estimation import CONFIDENT_INLIERS, CONFIDENT_SIMILARITY
from .evidence import Evidence

Identity = Literal["same", "doubtful", "other"]

# The feature similarity from which an object in the same colors is taken for the product, even if no print matches.
_HIGH_SIMILARITY = 0.72


@dataclass(frozen=True)
class IdentityEvidence:
    similarity: float = 0.8
    inlier_count: int = 0
    is_mirrored: bool = False
    # Letters that agree with the reference's, and letters of confidently read lines that resemble none of its lines.
    matching_letter_count: int = 0
    foreign_letter_count: int = 0
    has_matching_graphic: bool = False
    # Whether much of the product has another hue, or most lines have the opposite polarity.
    is_recolored: bool = False
    # Whether most lines have a background of another tint, which colored light can also cause.
    is_tinted: bool = False


def classify_identity(evidence: IdentityEvidence) -> tuple[Identity, str]:
    """Return the identity, and the reason if it is not "same"."""
    # Many products share a unit or a common word, so a few letters prove nothing against as many foreign ones.
    has_text_support = evidence.matching_letter_count > max(evidence.foreign_letter_count, 2)
    has_support = has_text_support or evidence.has_matching_graphic or evidence.inlier_count >= 2 * CONFIDENT_INLIERS
    is_similar = evidence.similarity >= CONFIDENT_SIMILARITY
    has_foreign_text = evidence.foreign_letter_count >= (6 if is_similar else 3) and not has_text_support
    looks_different = evidence.is_recolored or evidence.is_tinted or evidence.similarity < _HIGH_SIMILARITY - 0.1
    if not has_support and has_foreign_text and looks_different:
        return "other", "the product in the image carries other words than the reference"
    if not has_support and evidence.is_recolored:
        return "other", "something like the product is in the image, but in other colors and with none of its details"
    if evidence.is_mirrored:
        return "doubtful", "the product is mirrored, so its print reads backwards; flip the image and check it again"
    if evidence.is_recolored:
        return "doubtful", "the product's colors differ from the reference's; check that it is the same variant"
    if has_foreign_text and not (has_support and evidence.similarity >= _HIGH_SIMILARITY):
        return "doubtful", "most of the text is not in the reference; supply a sharper photo of this product and side"
    if not (has_support or is_similar):
        return "doubtful", "the product is only loosely like the reference; check that it is the same product and side"
    return "same", ""


def measure_identity(instance: RegisteredInstance, elements: Sequence[Evidence]) -> IdentityEvidence:
    visible = [element for element in elements if element.visible_fraction > 0.3 and not element.is_extra]
    lines = [element for element in visible if element.is_line]
    inverted_count = sum(line.is_inverted for line in lines)
    return IdentityEvidence(
        similarity=instance.pose.similarity,
        inlier_count=instance.pose.inlier_count,
        is_mirrored=instance.pose.is_mirrored,
        matching_letter_count=sum(
            round(line.text_similarity * line.visible_fraction * len(normalize_text(line.expected or "")))
            for line in lines
            if line.read and line.text_similarity >= 0.5
        ),
        foreign_letter_count=0 if instance.has_yaw else _count_foreign_letters(instance, elements),
        has_matching_graphic=any(
            not e.is_line and e.correlation > 0.75 and e.print_logit > 1 and e.peak_logit < -1 for e in visible
        ),
        is_tinted=sum(line.background_distance > 0.15 for line in lines) > len(lines) / 2,
        is_recolored=_compute_recolored_fraction(instance) > 0.35 or inverted_count > max(1, len(lines) / 2),
    )


def _count_foreign_letters(instance: RegisteredInstance, elements: Sequence[Evidence]) -> int:
    known_texts = [line.letters for line in instance.product.lines]
    known_texts += [normalize_text(element.expected) for element in elements if element.expected and element.is_extra]
    return sum(
        len(line.letters)
        for line in instance.lines
        if len(line.letters) > 2
        and line.probabilities.min() > 0.9
        and instance.product.contains_points(line.letter_points)
        and all(line.letters not in text and create_matcher(text, line.letters).ratio() < 0.5 for text in known_texts)
    )


def _compute_recolored_fraction(instance: RegisteredInstance) -> float:
    """Return the fraction of the product that is saturated in both images, with hues over 70 degrees apart."""
    product, patch_grid = instance.product, Box.from_image(instance.match_similarity)
    points = make_pixel_grid(patch_grid) * product.frame.size.xy / patch_grid.size.xy
    is_visible = (product.sample_map(product.mask, points) > 0.9) & (instance.match_similarity > 0.3)
    colors = (
        product.sample_map(product.pixels, points),
        product.sample_map(instance.pixels, instance.field.forward(points)),
    )
    first, second = (((c - c.mean(2, keepdims=True)) / (c.mean(2, keepdims=True) + 0.15))[is_visible] for c in colors)
    first_norm, second_norm = np.linalg.norm(first, axis=1), np.linalg.norm(second, axis=1)
    is_different = (first * second).sum(1) < 0.3 * first_norm * second_norm
    return float((is_different & (np.minimum(first_norm, second_norm) > 0.17)).sum() / max(is_visible.sum(), 1))
