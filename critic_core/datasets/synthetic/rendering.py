"""Renders flat artwork as a lit cylinder in a scene."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from ...imaging.conversion import from_pil
from ...imaging.filters import apply_gaussian_blur
from ...imaging.geometry import Box, Size
from ...imaging.morphology import get_bounding_box
from ...imaging.resampling import make_pixel_grid, remap_image, resize_image
from ...imaging.types import ImageArray, Mask
from .artwork import SIZE, sample_color, sample_words


@dataclass(frozen=True, eq=False)
class Projection:
    """For each pixel of `box`: the artwork point that it shows, and its lighting."""

    box: Box
    scale: float
    artwork_points: NDArray[np.float32]
    coverage: Mask
    diffuse: ImageArray
    specular: Mask

    def render_artwork(self, background: ImageArray, artwork: ImageArray) -> tuple[ImageArray, Mask]:
        """Return `background` with the product in it, and the product's mask."""
        resized = resize_image(artwork, SIZE.scale(min(1.0, self.scale * 1.3)))
        projected = remap_image(resized, self.artwork_points * np.array(Size.from_image(resized)) / SIZE)
        alpha = projected[..., 3] * self.coverage
        shaded = np.clip(projected[..., :3] * self.diffuse + self.specular[..., None], 0, 1)
        image = background.copy()
        image[self.box.slices] += (shaded - background[self.box.slices]) * alpha[..., None]
        subject = np.zeros(background.shape[:2], np.float32)
        subject[self.box.slices] = alpha
        return image, subject

    def project_box(self, artwork_box: Box) -> Box:
        x, y = np.moveaxis(self.artwork_points, -1, 0)
        is_inside = (x >= artwork_box.x0) & (x < artwork_box.x1) & (y >= artwork_box.y0) & (y < artwork_box.y1)
        return get_bounding_box(is_inside & (self.coverage > 0.5)).translate(self.box.x0, self.box.y0)


def sample_projection(
    rng: Generator, size: Size, center: tuple[float, float], height: float, half_arc: float, variation: float
) -> Projection:
    """Return a random pose and lighting for a product that is `height` pixels high.

    `half_arc` is the angle that half of the artwork spans. `variation` is near 0 for a studio photo and 1 for a scene.
    """
    scale = height / SIZE.height
    x, y = round(center[0]), round(center[1])
    box = Box(x, y, x, y).pad(round(height * 0.7)).intersect(Box(0, 0, *size))
    roll, yaw, arch, keystone = rng.uniform(-1, 1, 4) * (0.35, 0.22, 70, 1.5e-4) * variation
    dx, dy = np.moveaxis((make_pixel_grid(box) - center) / scale, -1, 0)
    across, down = dx * np.cos(roll) + dy * np.sin(roll), dy * np.cos(roll) - dx * np.sin(roll)
    across, down = across / (1 + keystone * down), down / (1 + keystone * down)
    radius = SIZE.width / 2 / half_arc
    angle = np.arcsin(np.clip(across / radius, -1, 1))
    points = np.stack([(angle + yaw * half_arc) * radius, down - arch * (np.cos(angle) - 1)], -1) + np.array(SIZE) / 2
    # An image model also deforms the product.
    points += (resize_image(rng.random((4, 4, 2), np.float32), box.size) - 0.5) * 26 * variation
    edge_distance = np.minimum(np.minimum(points, SIZE - points).min(-1), radius - np.abs(across))
    light_angle = rng.uniform(-0.9, 0.9) * variation
    shading = 1 - (0.15 + 0.3 * variation) * (1 - np.cos(angle - light_angle))
    shading += rng.uniform(-1, 1) * variation * down / 5000
    tint = 1 - rng.uniform(0, 0.18, 3) * variation - rng.uniform(0, 0.2) * variation
    specular = np.exp(-(((angle - light_angle / 2) / 0.09) ** 2)) * rng.uniform(0, 0.22) * variation
    maps = points, np.clip(edge_distance * scale, 0, 1), shading[..., None] * tint, specular
    return Projection(box, scale, *(np.asarray(values, np.float32) for values in maps))


def draw_background(rng: Generator, size: Size) -> ImageArray:
    """Draw random shapes, and a line of text that is unrelated to the product."""
    canvas = Image.new("RGB", size, sample_color(rng))
    draw = ImageDraw.Draw(canvas)
    for _ in range(24):
        corner = rng.uniform(-0.1, 1, 2) * size
        draw_shape = draw.ellipse if rng.random() < 0.4 else draw.rectangle
        draw_shape((*corner, *(corner + rng.uniform(0.04, 0.4, 2) * size)), sample_color(rng, (0.25, 0.85)))
    font = ImageFont.load_default(size.height // 20)
    draw.text((size.width * 0.03, size.height * 0.02), sample_words(rng, 2).upper(), (20, 20, 20), font)
    return apply_gaussian_blur(from_pil(canvas), rng.uniform(0.5, 3))


def draw_finger(rng: Generator, size: Size, box: Box) -> tuple[ImageArray, Mask]:
    """Return the color and opacity of a finger that occludes the left or right end of `box`."""
    direction = rng.choice([-1, 1])
    tip = np.array([box.center[0] + direction * box.width * 0.4, box.center[1]])
    radius = max(box.height * 0.8, box.width * 0.13)
    offset = make_pixel_grid(Box(0, 0, *size)) - tip
    along = np.clip(offset[..., 0] * direction, 0, radius * 9)
    distance = np.hypot(offset[..., 0] - along * direction, offset[..., 1] - along * rng.uniform(-0.2, 0.2))
    shading = 0.65 + 0.35 * np.sqrt(np.clip(1 - (distance / radius) ** 2, 0, 1))
    skin_color = np.array([0.9, 0.68, 0.56]) * rng.uniform(0.5, 1)
    return (shading[..., None] * skin_color).astype(np.float32), np.clip(radius - distance, 0, 1).astype(np.float32)
