"""Logos, badges and artwork, with changed, missing, invented and recolored parts."""

import cv2
import numpy as np
from numpy.random import Generator

from .assets import Assets
from .layers import (
    AMBIGUOUS,
    HEIGHT,
    WIDTH,
    Array,
    PrintPair,
    apply_elastic_transform,
    colorize_coverage,
    composite_layer,
    make_layer,
    measure_visible_difference,
    sample_color,
    sample_noise,
    sample_print_color,
)
from .text import draw_line, sample_key

EDIT_WEIGHTS = {
    "none": 0.4,
    "redraw": 0.16,
    "replace": 0.07,
    "graft": 0.12,
    "distort": 0.11,
    "erase": 0.08,
    "simplify": 0.08,
    "add": 0.03,
    "color": 0.02,
    "missing": 0.015,
    "invented": 0.015,
}


def place_sprite(sprite: Array, center: tuple[float, float], size: float, angle: float) -> Array:
    scale = size / max(sprite.shape[:2])
    sprite = cv2.resize(
        sprite, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR
    )
    middle = sprite.shape[1] / 2, sprite.shape[0] / 2
    matrix = cv2.getRotationMatrix2D(middle, angle, 1)
    matrix[:, 2] += np.subtract(center, middle)
    return cv2.warpAffine(sprite, matrix, (WIDTH, HEIGHT))


def draw_emblem(
    assets: Assets, rng: Generator, center: tuple[float, float], size: float, colors: tuple[Array, Array], style: str
) -> Array:
    """Return a layer with an "icon", "emoji", "line art" or "badge" emblem in `colors`."""
    angle = rng.uniform(-40, 40) * (rng.random() < 0.3)
    if style == "emoji":
        return place_sprite(assets.sample_emoji(rng), center, size, angle)
    if style == "line art":
        edges = cv2.morphologyEx(assets.sample_emoji(rng), cv2.MORPH_GRADIENT, np.ones((4, 4), np.uint8)).max(2)
        return colorize_coverage(place_sprite(np.clip(edges * 5 - 0.6, 0, 1), center, size, angle), colors[0])
    icon = place_sprite(assets.sample_icon(rng), center, size * (0.7 if style == "badge" else 1), angle)
    if style == "icon":
        return colorize_coverage(icon, colors[0])
    plate = np.zeros((HEIGHT, WIDTH), np.uint8)
    cv2.circle(plate, (round(center[0]), round(center[1])), round(size / 2), 255, -1, cv2.LINE_AA)
    layer = colorize_coverage(plate.astype(np.float32) / 255, colors[0])
    composite_layer(layer, colorize_coverage(icon, colors[1]))
    return layer


def edit_emblem(rng: Generator, emblem: Array, other: Array, edit: str, size: float) -> Array:
    """Return `emblem` with the `edit` applied around a random point of it. `other` supplies foreign parts."""
    if edit in ("none", "invented"):
        return emblem
    if edit in ("replace", "missing"):
        return other * (edit == "replace")
    rows, columns = np.nonzero(emblem[..., 3] > 0.3 * emblem[..., 3].max())
    if not len(rows):
        return emblem
    index, radius = rng.integers(len(rows)), min(size, 110) * rng.uniform(0.15, 0.55)
    y, x = np.ogrid[:HEIGHT, :WIDTH]
    distance = np.hypot(x - columns[index], y - rows[index]).astype(np.float32) / np.float32(radius)
    weight = np.clip((1 + 0.2 * sample_noise(rng, emblem.shape, radius) - distance) * 4, 0, 1)
    if edit == "redraw":
        # An image model keeps the outline and the colors of a small emblem, and loses its inner shapes.
        distorted = apply_elastic_transform(emblem, rng, min(size, 70) * 0.12, min(size, 70) * rng.uniform(0.045, 0.08))
        return cv2.medianBlur((distorted.clip(0, 1) * 255).astype(np.uint8), 5) / np.float32(255)
    if edit == "distort":
        return apply_elastic_transform(
            emblem, rng, min(size, 70) * rng.uniform(0.1, 0.22), min(size, 70) * rng.uniform(0.05, 0.12), weight
        )
    if edit == "graft":
        replacement = other
    elif edit == "add":
        replacement = emblem.copy()
        composite_layer(replacement, other)
    elif edit == "color":
        replacement = emblem.copy()
        replacement[..., :3] = emblem[..., [1, 2, 0] if rng.random() < 0.5 else [2, 0, 1]]
    else:
        # A median filter removes small parts and keeps the edges of large ones sharp.
        window = round(min(size, 80) * (rng.uniform(0.25, 0.5) if edit == "erase" else rng.uniform(0.1, 0.2))) | 1
        source = apply_elastic_transform(emblem, rng, size * 0.1, size * 0.03 * (edit == "simplify"))
        replacement = cv2.medianBlur((source.clip(0, 1) * 255).astype(np.uint8), max(window, 3)) / np.float32(255)
    return emblem + (replacement - emblem) * weight[..., None]


def draw_graphics(pair: PrintPair, assets: Assets, rng: Generator, edit: str | None = None) -> None:
    """Draw one emblem, a row of them, or overlapping artwork, sometimes with small text."""
    layout = sample_key(rng, {"single": 0.4, "row": 0.25, "collage": 0.35})
    color = sample_print_color(rng, pair.background)
    colors = color, sample_print_color(rng, color)
    edit = edit or sample_key(rng, EDIT_WEIGHTS)
    count = 1 if layout == "single" else int(rng.integers(2, 5))
    correct, edited, original = make_layer(), make_layer(), make_layer()
    edited_index = rng.integers(count) if layout == "row" else count - 1
    for index in range(count):
        size = rng.uniform(28, 95) if layout != "collage" else rng.uniform(40, 170)
        center = WIDTH / 2 + rng.uniform(-20, 20), HEIGHT / 2 + rng.uniform(-8, 8)
        if layout == "row":
            size, center = min(size, WIDTH / count), ((index + 0.5) * WIDTH / count, center[1])
        elif layout == "collage":
            center, colors = (rng.uniform(20, WIDTH - 20), rng.uniform(15, HEIGHT - 15)), (sample_color(rng), colors[0])
        style = sample_key(rng, {"icon": 0.35, "emoji": 0.38, "line art": 0.12, "badge": 0.15})
        emblem = edited_emblem = draw_emblem(assets, rng, center, size, colors, style)
        composite_layer(original, emblem * (edit != "invented" or index != edited_index))
        if index == edited_index and edit != "none":
            edited_emblem = edit_emblem(rng, emblem, draw_emblem(assets, rng, center, size, colors, style), edit, size)
        composite_layer(edited, edited_emblem)
    if edit != "none":
        correct = original
        flattened = [layer[..., :3] + (1 - layer[..., 3:]) * pair.background for layer in (correct, edited)]
        contrast = np.clip(np.abs(flattened[0][::3, ::3] - pair.background).max(), 0.25, 1)
        difference = measure_visible_difference(*flattened, pair.pixel_size) / contrast
        is_defect = (difference > 0.17).astype(np.float32)
        is_defect *= is_defect.sum() > 14
        margin = cv2.dilate((difference > 0.06).astype(np.float32), np.ones((15, 15), np.uint8)) * AMBIGUOUS
        np.maximum(pair.label, np.maximum(cv2.dilate(is_defect, np.ones((11, 11), np.uint8)), margin), out=pair.label)
    composite_layer(pair.reference, original)
    # A redrawn emblem is never an exact copy.
    composite_layer(pair.generated, apply_elastic_transform(edited, rng, rng.uniform(8, 24), rng.uniform(0, 1.0)))
    if rng.random() < 0.25:
        draw_line(
            pair, assets, rng, rng.uniform(15, HEIGHT - 15), rng.uniform(9, 22), edit="none" if edit == "none" else None
        )
