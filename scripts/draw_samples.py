"""Render the images in samples/: a fictional tin of tea in a studio, and in a scene with a defective label.

    python scripts/draw_samples.py

It needs the Lato fonts (Debian's fonts-lato).
"""

from __future__ import annotations

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from critic_core.imaging.conversion import from_pil, to_pil
from critic_core.imaging.filters import apply_gaussian_blur
from critic_core.imaging.geometry import Box, Size
from critic_core.imaging.resampling import make_pixel_grid, remap_image, resize_image
from critic_core.imaging.types import ImageArray, Mask

OUTPUT_DIRECTORY = Path(__file__).resolve().parents[1] / "samples"
# The label spans the tin's circumference, and its center faces the camera.
LABEL_SIZE = Size(3200, 1400)
LABEL_RADIUS = LABEL_SIZE.width / (2 * np.pi)
GREEN, CREAM, GOLD, RUST = "#15463f", "#f6edd8", "#dcae58", "#c2542f"


def draw_label(is_defective: bool) -> ImageArray:
    canvas = Image.new("RGB", LABEL_SIZE, GREEN)
    draw, center_x = ImageDraw.Draw(canvas), LABEL_SIZE.width // 2

    def draw_text(text: str, y: int, size: int, color: str, weight: str, x: int = center_x) -> None:
        draw.text((x, y), text, color, ImageFont.truetype(f"Lato-{weight}.ttf", size), anchor="mm")

    draw.rectangle((0, 1090, LABEL_SIZE.width, 1290), CREAM)
    for y in (60, 1060, 1312):
        draw.rectangle((0, y, LABEL_SIZE.width, y + 8), GOLD)
    draw_emblem(draw, center_x, 320, is_defective)
    draw_text("FERNHOLT", 620, 132, CREAM, "Black")
    draw_text("Mountian Taa" if is_defective else "Mountain Tea", 790, 108, GOLD, "Bold")
    draw_text("whole leaf, first flush", 945, 62, CREAM, "Regular")
    draw_text("NET 125 g", 1190, 80, RUST, "Black")
    for row, text in enumerate(("TO BREW", "One spoon a cup", "Water at 85 °C", "Three minutes")):
        draw_text(text, 430 + row * 130, 72, CREAM if row else GOLD, "Regular" if row else "Black", center_x + 900)
    return from_pil(canvas)


def draw_emblem(draw: ImageDraw.ImageDraw, x: int, y: int, is_defective: bool) -> None:
    def draw_disc(dx: int, dy: int, radius: int, color: str) -> None:
        draw.circle((x + dx, y + dy), radius, color)

    def draw_polygon(color: str, *corners: tuple[int, int]) -> None:
        draw.polygon([(x + dx, y + dy) for dx, dy in corners], color)

    for radius, color in ((176, GOLD), (166, GREEN), (154, CREAM)):
        draw_disc(0, 0, radius, color)
    if is_defective:
        draw_disc(-62, -48, 40, GREEN)
        draw_disc(-44, -60, 34, CREAM)
        draw_polygon(RUST, (-92, 92), (-40, 40), (-8, 62), (38, -84), (66, 30), (100, 6), (84, 98), (6, 82))
        return
    draw_disc(52, -62, 40, RUST)
    draw_polygon(GREEN, (-122, 76), (-34, -78), (22, 20), (54, -12), (122, 76))
    draw_polygon(CREAM, (-34, -56), (-12, -16), (-26, -24), (-36, -8), (-46, -24), (-58, -14))
    draw_polygon(GOLD, (-84, 92), (84, 92), (70, 108), (-70, 108))


def render_tin(
    scene: ImageArray, artwork: ImageArray, base: tuple[float, float], radius: float, yaw: float, sunlight: float
) -> ImageArray:
    """Render the tin with its bottom center at `base`. `sunlight` is 0 for even light and 1 for a low sun at left."""
    x, y = np.moveaxis((make_pixel_grid(Box.from_image(scene)) - np.array(base, np.float32)) / radius, -1, 0)
    tilt, body_height, lid_height = 0.1 + 0.08 * sunlight, LABEL_SIZE.height / LABEL_RADIUS, 0.3
    tint = np.array([1, 1 - 0.05 * sunlight, 1 - 0.14 * sunlight], np.float32)

    cast_shadow = (np.abs(y + 0.1 * x) < tilt) & (x > 0) & (x < 3.2)
    contact_shadow = np.hypot(x / 1.04, (y - 0.02) / tilt) < 1
    shadow = 0.42 * sunlight * apply_gaussian_blur(
        cast_shadow * (1 - x / 3.6), radius * 0.05
    ) + 0.5 * apply_gaussian_blur(contact_shadow, radius * 0.035)
    image = scene * (1 - shadow[..., None] * np.array([0.95, 1, 1], np.float32))

    metal = np.array([0.86, 0.7, 0.42], np.float32)
    for width, bottom, top, has_label in (
        (1.012, 0, 0.05, False),
        (1, 0.05, body_height, True),
        (1.025, body_height, body_height + lid_height, False),
    ):
        angle = np.arcsin(np.clip(x / width, -1, 1))
        height = tilt * np.cos(angle) - y
        diffuse = 1 - 0.1 * sunlight + (0.3 + 0.14 * sunlight) * (np.cos(angle + 0.55 * sunlight) - 1)
        specular = np.exp(-(((angle + 0.8) / 0.2) ** 2)) + 0.3 * np.exp(-(((angle - 1.2) / 0.14) ** 2))
        if has_label:
            points = np.stack(
                [(angle + yaw) * LABEL_RADIUS + LABEL_SIZE.width / 2, (body_height - height) * LABEL_RADIUS], -1
            )
            lid_shadow = 1 - 0.5 * np.exp(np.minimum(height - body_height, 0) / 0.03)
            color = remap_image(artwork, points) * (diffuse * lid_shadow)[..., None] + 0.1 * specular[..., None]
        else:
            bead = 0.22 * np.sin(np.clip((height - bottom) / 0.06, 0, 1) * 2 * np.pi)
            color = metal * (diffuse**2 - bead)[..., None] + 0.34 * specular[..., None]
        image = _composite_masked(image, color * tint, (np.abs(x) < width) & (height >= bottom) & (height < top))
    ring = np.hypot(x / 1.025, (y + body_height + lid_height) / tilt)
    lid_color = metal * (1.04 - 0.14 * x - 0.3 * np.exp(-(((ring - 0.88) / 0.035) ** 2)))[..., None]
    return _composite_masked(image, lid_color * tint, ring < 1)


def render_studio(side: int) -> ImageArray:
    y = make_pixel_grid(Box(0, 0, side * 4 // 5, side))[..., 1:] / side
    return np.repeat(0.985 - 0.05 * y, 3, -1).astype(np.float32)


def render_shelf(side: int, rng: np.random.Generator) -> ImageArray:
    """Render a wooden shelf in front of a wall with window light and a plant's shadow."""
    size = Size(side, side)
    x, y = np.moveaxis(make_pixel_grid(Box(0, 0, *size)) / side, -1, 0)
    window_x, window_y = x - 0.12 * y, y - 0.3 * x
    panes = (np.abs(np.abs(window_x - 0.42) - 0.21) < 0.195) & (np.abs(np.abs(window_y - 0.2) - 0.19) < 0.178)
    light = apply_gaussian_blur(panes * (1 - _draw_plant_mask(size)), side * 0.006)[..., None]
    wall = np.array([0.76, 0.56, 0.44]) + light * np.array([0.21, 0.26, 0.21]) - 0.08 * x[..., None]
    grain = sum(resize_image(rng.random((rows, 5), np.float32), size) - 0.5 for rows in (70, 190, 420))
    wood = np.array([0.6, 0.41, 0.27]) * (1.12 + 0.09 * grain - 0.3 * x + 0.5 * (y - 0.75))[..., None]
    return apply_gaussian_blur(_composite_masked(wall.astype(np.float32), wood, y > 0.74), side * 0.0022)


def _draw_plant_mask(size: Size) -> Mask:
    canvas = Image.new("L", size)
    draw = ImageDraw.Draw(canvas)
    for root, heading, bend in ((-0.02 + 0.62j, -1.15, 0.5), (-0.04 + 0.3j, -0.8, 0.6), (0.98 + 0.72j, -2.0, -0.3)):
        for along in np.linspace(0, 1, 13):
            direction = np.exp(1j * (heading + bend * along))
            root += 0.036 * direction
            for spread in (-0.9, 0.9):
                t = np.linspace(0, 2 * np.pi, 24)
                leaf = (1 - np.cos(t) + 0.2j * np.sin(t) * np.abs(np.sin(t)) ** 0.4) * 0.06 * (1.1 - 0.7 * along)
                outline = (root + leaf * direction * np.exp(1j * spread)) * size.width
                draw.polygon([(point.real, point.imag) for point in outline], 255)
    return from_pil(canvas)


def _composite_masked(background: np.ndarray, foreground: np.ndarray, mask: np.ndarray) -> ImageArray:
    return np.where(mask[..., None], foreground, background).astype(np.float32)


def save_sample(name: str, image: ImageArray) -> None:
    """Save `image` at a third of its size. Rendering is supersampled for antialiasing."""
    to_pil(image).reduce(3).save(OUTPUT_DIRECTORY / name, optimize=True, quality=92, subsampling=0)


if __name__ == "__main__":
    for name, yaw in (("reference.jpg", 0), ("reference_side.jpg", 1.1)):
        save_sample(
            name, render_tin(render_studio(3600), draw_label(is_defective=False), (1440, 3250), 930, yaw, sunlight=0)
        )
    scene = render_shelf(2688, np.random.default_rng(0))
    save_sample("generated.png", render_tin(scene, draw_label(is_defective=True), (1344, 2330), 620, -0.09, sunlight=1))
