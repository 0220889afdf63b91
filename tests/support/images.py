"""Small drawn images with known pixels, for tests that need no detector."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from critic_core.crops import crop_padded
from critic_core.detection.annotations import apply_reference_boxes, create_box_findings
from critic_core.imaging.conversion import from_pil
from critic_core.imaging.filters import apply_gaussian_blur
from critic_core.imaging.geometry import Box, Size
from critic_core.model_store import get_default_store
from critic_core.ocr.reader import read_box
from critic_core.ocr.recognition import normalize_text
from critic_core.regions import Inspection, Patch

BACKGROUND_COLOR = (222, 214, 190)
SIZE = Size(420, 300)
TOP = Box(36, 46, 170, 78)
BOTTOM = Box(246, 216, 390, 248)


def draw_label(top="LEMON", bottom="TONIC", size=SIZE, text_color=(30, 40, 70), plain=False):
    """Return an 8-bit label with a word in each of TOP and BOTTOM. Unless `plain`, it has frames and a disc."""
    image = Image.new("RGB", size, BACKGROUND_COLOR)
    draw = ImageDraw.Draw(image)
    if not plain:
        for box in (TOP, BOTTOM):
            draw.rectangle(box.pad(14), outline=(150, 60, 50), width=3)
        draw.ellipse((170, 110, 250, 190), (60, 120, 90))
    for word, box in ((top, TOP), (bottom, BOTTOM)):
        draw.text((box.x0 + 4, box.y0 - 5), word, text_color, ImageFont.load_default(34), stroke_width=1)
    return np.round(apply_gaussian_blur(from_pil(image), 0.6) * 255).astype(np.float32) / np.float32(255)


def make_texture(size, seed=0, sigma=3):
    values = apply_gaussian_blur(np.random.default_rng(seed).normal(size=(size.height, size.width, 3)), sigma)
    return np.clip(0.5 + 0.12 * values / values.std(), 0.1, 0.85).astype(np.float32)


def add_alpha(image, alpha):
    return np.dstack([image, np.broadcast_to(alpha, image.shape[:2])]).astype(np.float32)


def make_box_mask(size, *boxes):
    mask = np.zeros(size[::-1], np.float32)
    for box in boxes:
        mask[box.intersect(Box.from_image(mask)).slices] = 1
    return mask


def make_inspection(generated, reference, *boxes):
    """Return an inspection with one finding for each of `boxes`, which has the same box in `reference`."""
    inspection = Inspection(generated, (reference,), "defects", create_box_findings(boxes, Size.from_image(generated)))
    return apply_reference_boxes(inspection, boxes)


class FakeEditor:
    """A `paint` callback that returns crops of `images`, one image for each call, and records its arguments."""

    def __init__(self, *images):
        self.images = images
        self.calls = []

    def __call__(self, inspection, pairs, *, tag, seed):
        self.calls.append({"image": inspection.generated, "pairs": pairs, "tag": tag, "seed": seed})
        image = self.images[min(len(self.calls), len(self.images)) - 1]
        return [Patch(pair.findings, pair.box, crop_padded(image, pair.box)) for pair in pairs]


def read_text(image, box):
    return normalize_text(read_box(get_default_store(), np.asarray(image), box)[0])


def get_max_abs_error(first, second, box=None):
    slices = box.slices if box else ...
    return float(np.abs(np.asarray(first)[slices] - np.asarray(second)[slices]).max())
