"""Seeded image pairs of a synthetic product with known defects, for tests, benchmarks and training data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...imaging.filters import apply_gaussian_blur
from ...imaging.geometry import Box, Size
from ...imaging.types import ImageArray, Mask
from .artwork import DEFECT_TYPES, DefectType, Fonts, InjectedDefect, create_artwork, inject_defects
from .rendering import draw_background, draw_finger, sample_projection

_SCENE_SIZE = Size(768, 768)
_PILLOW_FONT = Fonts()
# For each of DEFECT_TYPES.
_PROBABILITIES = np.array([4, 4, 1.5, 1, 1, 1]) / 12.5


@dataclass(frozen=True)
class Defect:
    box: Box
    # None for an invented element.
    reference_box: Box | None
    kind: DefectType
    # The reference's text, or None for an emblem.
    text: str | None


@dataclass(frozen=True, eq=False)
class Pair:
    reference: ImageArray
    generated: ImageArray
    # The same scene without defects.
    truth: ImageArray
    subject: Mask
    defects: tuple[Defect, ...]
    # The opacity of the finger.
    occluder: Mask


def make_pair(
    seed: int,
    defects: int | Sequence[DefectType] = 1,
    size: Size = _SCENE_SIZE,
    *,
    fonts: Fonts = _PILLOW_FONT,
    finger: bool = False,
    twice: bool = False,
    height: float | None = None,
) -> Pair:
    """Return a studio photo and a scene. The product, its poses and the lighting depend only on `seed`.

    `defects` is a list of types, or a number of random ones. `finger` occludes one end of the brand name. `twice` adds
    a second product without defects. `height` is the product's height as a fraction of the scene's shorter side.
    """
    rng, defect_rng, finger_rng = (np.random.default_rng([seed, stream]) for stream in range(3))
    artwork = create_artwork(rng, fonts)
    if isinstance(defects, int):
        defects = [DEFECT_TYPES[index] for index in defect_rng.choice(len(DEFECT_TYPES), defects, p=_PROBABILITIES)]
    defective_artwork, injected_defects = inject_defects(artwork, defects, defect_rng)
    artwork_image = artwork.render_image()

    half_arc = rng.uniform(0.3, 1.15)
    studio_size = Size(size.height, size.height * 5 // 4)
    studio_center = studio_size.width / 2, studio_size.height / 2
    studio = sample_projection(rng, studio_size, studio_center, studio_size.height * 0.88, half_arc, 0.15)
    studio_background = np.full((*studio_size[::-1], 3), rng.uniform(0.9, 1), np.float32)
    reference, _ = studio.render_artwork(studio_background, artwork_image)

    random_height = rng.uniform(0.42, 0.8)
    product_height = min(size) * (height or (0.55 if twice else random_height))
    x, y = np.array(size) / 2 + rng.uniform(-0.5, 0.5, 2) * np.maximum(np.array(size) - product_height * 1.25, 0)
    background = draw_background(rng, size)
    scene = sample_projection(rng, size, (size.width * 0.27 if twice else x, y), product_height, half_arc, 1)
    blur_sigma = rng.uniform(0.3, 0.8)
    noise = rng.standard_normal(background.shape, np.float32) * rng.uniform(0.002, 0.012)
    if twice:
        second = sample_projection(rng, size, (size.width * 0.75, y), product_height * 0.9, half_arc, 1)
        background, _ = second.render_artwork(background, artwork_image)
    if finger:
        occluder_color, occluder = draw_finger(finger_rng, size, scene.project_box(artwork.elements[1].box))
    else:
        occluder_color, occluder = background, np.zeros(background.shape[:2], np.float32)

    def render_scene(texture: ImageArray) -> tuple[ImageArray, Mask]:
        image, subject = scene.render_artwork(background, texture)
        image += (occluder_color - image) * occluder[..., None]
        return _quantize_image(apply_gaussian_blur(image, blur_sigma) + noise), subject * (1 - occluder)

    def project_defect(defect: InjectedDefect) -> Defect:
        reference_box = defect.original_box and studio.project_box(defect.original_box)
        return Defect(scene.project_box(defect.box), reference_box, defect.kind, defect.text)

    truth, subject = render_scene(artwork_image)
    generated = render_scene(defective_artwork.render_image())[0] if injected_defects else truth
    labels = tuple(map(project_defect, injected_defects))
    return Pair(_quantize_image(reference), generated, truth, subject, labels, occluder)


def _quantize_image(image: np.ndarray) -> ImageArray:
    """Round to 8 bits, so that saving the image does not change it."""
    return (np.round(np.clip(image, 0, 1) * 255) / np.float32(255)).astype(np.float32)
