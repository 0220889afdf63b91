"""Drawn products and scenes, as PIL images. They need no system font."""

import numpy as np
from PIL import Image, ImageDraw, ImageFilter
from scipy import ndimage

from critic_core.reporting.captions import load_font

DEFAULT_LINES = ("SOLARA", "Daily Sun Lotion", "SPF 30", "Water resistant", "500 ml")


def draw_text(image, center, text, font_size, color):
    """Draw bold text in the caption font. Pillow's bundled font lacks accents and most symbols."""
    font = load_font(font_size)
    ImageDraw.Draw(image).text(center, text, color, font, anchor="mm", stroke_width=font_size / 40)


def draw_bottle(lines=DEFAULT_LINES):
    """Return a 520x900 RGBA bottle with an emblem and five text lines."""
    image = Image.new("RGBA", (520, 900))
    draw = ImageDraw.Draw(image)
    draw.rounded_rectangle((170, 0, 350, 130), 18, fill=(30, 60, 120))
    draw.rounded_rectangle((0, 110, 519, 899), 70, fill=(240, 170, 50))
    draw.rounded_rectangle((30, 200, 490, 840), 20, fill=(250, 246, 235))
    draw.ellipse((210, 225, 310, 325), fill=(210, 70, 40))
    draw.polygon([(260, 240), (295, 300), (225, 300)], fill=(250, 246, 235))
    for text, center_y, font_size in zip(lines, (400, 495, 590, 680, 775), (76, 42, 58, 36, 48), strict=True):
        draw_text(image, (260, center_y), text, font_size, (25, 45, 100))
    return image


def draw_shirt(word="COAST"):
    """Return a 640x680 RGBA T-shirt with three text lines."""
    shirt = Image.new("RGBA", (640, 680), (150, 40, 52, 0))
    draw = ImageDraw.Draw(shirt)
    outline = ((230, 10), (410, 10), (630, 130), (570, 260), (500, 225), (505, 670), (135, 670), (140, 225), (70, 260))
    draw.polygon((*outline, (10, 130)), (150, 40, 52, 255))
    draw.ellipse((250, -50, 390, 70), (150, 40, 52, 0))
    for text, center_y, font_size in (("NORTH", 220, 70), (word, 305, 70), ("rowing club", 385, 40)):
        draw_text(shirt, (320, center_y), text, font_size, (245, 240, 228))
    return shirt


def apply_folds(product, period=24):
    """Displace `product` by up to 5 px and shade it by up to 30%."""
    rows, columns = np.mgrid[: product.height, : product.width].astype(float)
    phase = (columns + 0.5 * rows) / period
    coordinates = (rows + 5 * np.sin(phase), columns + 4 * np.sin(rows / 37 + 1))
    pixels = np.asarray(product, float)
    channels = [ndimage.map_coordinates(pixels[..., index], coordinates, order=1) for index in range(4)]
    channels[:3] = [channel * (0.85 + 0.15 * np.cos(phase)) for channel in channels[:3]]
    return Image.fromarray(np.dstack(channels).round().astype(np.uint8))


def replace_line(index, text, lines=DEFAULT_LINES):
    return (*lines[:index], text, *lines[index + 1 :])


def render_reference(product):
    image = Image.new("RGB", (product.width + 280, product.height + 200), "white")
    image.paste(product, (140, 100), product)
    return image


def draw_background(width, height):
    ramp = np.linspace(0, 1, height)[:, None, None]
    pixels = np.array([150, 190, 205]) * (1 - ramp) + np.array([120, 100, 80]) * ramp + np.zeros((1, width, 1))
    return Image.fromarray(pixels.astype(np.uint8))


def render_scene(product, scale=0.85, angle=3):
    """Return a 1024x1024 RGB scene with `product` at its center."""
    image = draw_background(1024, 1024)
    size = round(product.width * scale), round(product.height * scale)
    product = product.resize(size, Image.Resampling.LANCZOS).rotate(angle, Image.Resampling.BICUBIC, expand=True)
    image.paste(product, (512 - product.width // 2, 512 - product.height // 2), product)
    return image.filter(ImageFilter.GaussianBlur(0.5))


def render_shelf(products, column_count):
    """Return a scene with `products` in a grid of 300x500 cells."""
    scene = draw_background(40 + 300 * column_count, 40 + 500 * -(-len(products) // column_count))
    for index, product in enumerate(products):
        product = product.resize((260, 450), Image.Resampling.LANCZOS)
        scene.paste(product, (40 + index % column_count * 300, 45 + index // column_count * 500), product)
    return scene


def compute_error_ratio(generated, expected, result):
    """Return the squared error of `result.image` against `expected`, relative to that of `generated`."""
    target = np.asarray(expected, float) / 255
    before, after = (
        np.square(ndimage.gaussian_filter(image - target, (1.5, 1.5, 0))).sum()
        for image in (np.asarray(generated, float) / 255, result.image[..., :3])
    )
    return after / before
