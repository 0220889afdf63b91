"""The print of a reference and of its generated copy, with the label of where they differ."""

from dataclasses import dataclass, field

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

HEIGHT, WIDTH = 96, 192
# Label values. The loss ignores AMBIGUOUS pixels.
AMBIGUOUS, DEFECT = 0.5, 1.0

Array = NDArray[np.float32]


def make_layer() -> Array:
    return np.zeros((HEIGHT, WIDTH, 4), np.float32)


@dataclass(frozen=True)
class PrintPair:
    """Premultiplied RGBA layers. `pixel_size` is the size of a generated image's pixel in layer pixels."""

    pixel_size: float
    background: Array
    reference: Array = field(default_factory=make_layer)
    generated: Array = field(default_factory=make_layer)
    label: Array = field(default_factory=lambda: np.zeros((HEIGHT, WIDTH), np.float32))


def sample_color(rng: Generator) -> Array:
    saturation = rng.random() ** 2 * 1.5
    return np.clip(rng.uniform(-0.15, 1.15) + (rng.random(3) - 0.5) * saturation, 0.02, 0.98).astype(np.float32)


def sample_print_color(rng: Generator, background: Array) -> Array:
    """Return a color that is visible on `background`. One in five has low contrast."""
    while np.abs((color := sample_color(rng)) - background).mean() < 0.25:
        pass
    contrast = rng.uniform(0.08, 0.22) / np.abs(color - background).mean() if rng.random() < 0.2 else 1
    return (background + (color - background) * contrast).astype(np.float32)


def colorize_coverage(coverage: Array, color: Array) -> Array:
    return cv2.merge([coverage * channel for channel in (*color, np.float32(1))])


def composite_layer(target: Array, source: Array) -> None:
    """Composite premultiplied `source` over `target` in place."""
    target *= cv2.merge([1 - source[..., 3]] * 4)
    target += source


def sample_noise(rng: Generator, shape: tuple[int, ...], cell_size: float, channel_count: int = 1) -> Array:
    """Return smooth noise of about unit variance, with features of `cell_size` pixels."""
    rows, columns = (max(2, round(side / cell_size) + 1) for side in shape[:2])
    noise = rng.standard_normal((rows, columns, channel_count), np.float32)
    return cv2.resize(noise, (shape[1], shape[0]), interpolation=cv2.INTER_CUBIC)


def apply_elastic_transform(
    image: Array, rng: Generator, cell_size: float, amplitude: float, weight: Array | float = 1
) -> Array:
    offsets = sample_noise(rng, image.shape, cell_size, 2) * amplitude
    x, y = np.meshgrid(np.arange(image.shape[1], dtype=np.float32), np.arange(image.shape[0], dtype=np.float32))
    return cv2.remap(image, x + offsets[..., 0] * weight, y + offsets[..., 1] * weight, cv2.INTER_LINEAR)


def measure_visible_difference(first: Array, second: Array, pixel_size: float) -> Array:
    """Return the difference that survives the generated image's resolution and a shift of one pixel."""
    first, second = (cv2.GaussianBlur(image, (0, 0), 0.5 + 0.45 * pixel_size) for image in (first, second))
    kernel = np.ones((3, 3), np.uint8)
    excess = np.maximum(first - cv2.dilate(second, kernel), cv2.erode(second, kernel) - first)
    excess = np.maximum(excess, np.maximum(second - cv2.dilate(first, kernel), cv2.erode(first, kernel) - second))
    return np.maximum.reduce(cv2.split(excess))
