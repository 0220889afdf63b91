import tracemalloc

import numpy as np
import pytest
from support.images import (
    BOTTOM,
    TOP,
    add_alpha,
    draw_label,
    get_max_abs_error,
    make_box_mask,
    make_inspection,
    make_texture,
)

from critic_core import defaults
from critic_core.compositing.blending import blend_patches
from critic_core.compositing.patch_alignment import align_patch
from critic_core.crops import crop_opaque, crop_padded, cut, plan_crops
from critic_core.imaging.geometry import Box, Size
from critic_core.imaging.morphology import compute_distance_transform
from critic_core.imaging.resampling import make_pixel_grid, remap_image, resize_image
from critic_core.regions import AlignedPatch, Patch

LEVEL = 1 / 255


def composite_patches(image, patches, feather=defaults.FEATHER):
    return blend_patches(image, [align_patch(image, patch, feather) for patch in patches])


def make_patches(image, edited, *boxes, edit=lambda crop: crop):
    pairs = plan_crops(make_inspection(image, image, *boxes))
    return [Patch(pair.findings, pair.box, edit(crop_padded(edited, pair.box))) for pair in pairs]


def drifted(crop, dx=3, dy=-2, zoom=1.015):
    center = np.array(Box.from_image(crop).center)
    return remap_image(crop, (make_pixel_grid(Box.from_image(crop)) - center - (dx, dy)) / zoom + center, "bicubic")


@pytest.mark.parametrize("textured", [False, True])
def test_align_patch_removes_tint_and_keeps_recolored_logo(textured):
    size, logo = Size(300, 240), Box(120, 90, 180, 150)
    image = make_texture(size) if textured else np.full((240, 300, 3), 0.6, np.float32)
    expected = image.copy()
    image[logo.slices], expected[logo.slices] = (0.1, 0.2, 0.8), (0.8, 0.1, 0.1)

    def add_tint(crop):
        slope = np.linspace(-0.01, 0.01, crop.shape[1], dtype=np.float32)[:, None]
        return crop * np.float32([1.06, 0.97, 0.9]) + np.float32([0.02, 0, 0.03]) + slope

    result, _ = composite_patches(image, make_patches(image, expected, logo, edit=add_tint))
    assert np.abs(result - expected)[make_box_mask(size, logo) == 0].max() <= LEVEL
    assert get_max_abs_error(result, expected, logo) < (0.02 if textured else 0.06)


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("scale", [1, 3.3])
def test_align_patch_undoes_shift_and_zoom(plain, scale):
    image, expected = draw_label("LEMQN", plain=plain), draw_label(plain=plain)

    def edit_crop(crop):
        return resize_image(drifted(crop), Size(*(round(side * scale) for side in Size.from_image(crop))))

    result, _ = composite_patches(image, make_patches(image, expected, TOP, edit=edit_crop))

    def get_stroke_centroid(pixels):
        strokes = np.clip(0.7 - pixels[TOP.slices].mean(2), 0, 1)
        return (make_pixel_grid(TOP) * strokes[..., None]).sum((0, 1)) / strokes.sum()

    assert np.abs(get_stroke_centroid(result) - get_stroke_centroid(expected)).max() < 0.25
    assert np.abs(result - expected)[TOP.slices].mean() < 0.012


@pytest.mark.parametrize("side", [1, 7, 33, 150, 601])
def test_align_patch_adds_no_offset_to_unchanged_patch(side):
    image = make_texture(Size(901, 803))
    patches = make_patches(image, image, Box(101, 77, 101 + side, 77 + side * 2 // 3 + 1))
    assert get_max_abs_error(composite_patches(image, patches)[0], image) < 1e-5
    enlarged = [
        Patch(p.findings, p.box, resize_image(p.pixels, Size(p.box.width * 3 // 2, p.box.height * 3 // 2)))
        for p in patches
    ]
    assert get_max_abs_error(composite_patches(image, enlarged)[0], image) < 2 * LEVEL


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda crop: make_texture(Size.from_image(crop), seed=9), "does not line up"),
        (lambda crop: crop[: len(crop) // 2], "not the shape"),
        (lambda crop: crop * np.nan, "not numbers"),
    ],
)
def test_align_patch_rejects_invalid_patch_with_reason(edit, reason):
    image = make_texture(Size(300, 240))
    (patch,) = make_patches(image, image, Box(100, 100, 160, 130), edit=edit)
    assert reason in align_patch(image, patch).reason
    result, mask = composite_patches(image, [patch])
    assert np.array_equal(result, image)
    assert not mask.any()


@pytest.mark.parametrize("feather", [0, 12, 48])
def test_align_patch_includes_all_of_wider_word(feather):
    size, word = Size(200, 120), Box(80, 50, 120, 62)
    image, expected = (np.full((120, 200, 3), 0.9, np.float32) for _ in range(2))
    for x in range(80, 120, 6):
        image[50:62, x : x + 3] = 0.1
    for x in range(81, 130, 9):
        expected[50:62, x : x + 4] = 0.1
    expected[55:57, 81:103] = 0.1
    result, _ = composite_patches(image, make_patches(image, expected, word), feather)
    assert get_max_abs_error(result, expected) <= LEVEL
    assert Size.from_image(result) == size


def test_align_patch_excludes_redrawn_neighbor():
    image, word, neighbor = np.full((140, 200, 3), 0.9, np.float32), Box(60, 50, 140, 70), Box(80, 78, 120, 86)
    edited = image.copy()
    edited[word.slices] = edited[neighbor.slices] = 0.1
    result, _ = composite_patches(image, make_patches(image, edited, word), 48)
    assert get_max_abs_error(result, edited, word) <= LEVEL
    assert get_max_abs_error(result, image, neighbor) == 0


@pytest.mark.parametrize("image_alpha", [False, True])
@pytest.mark.parametrize("patch_alpha", [False, True])
def test_blend_patches_preserves_channels_and_alpha(image_alpha, patch_alpha):
    image, expected = draw_label("LEMQN"), draw_label()
    if image_alpha:
        alpha = np.linspace(0.6, 1, image.shape[1], dtype=np.float32)
        image, expected = add_alpha(image, alpha), add_alpha(expected, alpha)
    (pair,) = plan_crops(make_inspection(image, image, TOP))
    crop = crop_opaque(expected, pair.box)
    result, _ = composite_patches(image, [Patch(pair.findings, pair.box, add_alpha(crop, 1) if patch_alpha else crop)])
    assert result.shape == image.shape
    assert np.array_equal(result[..., 3:], image[..., 3:])
    assert get_max_abs_error(result, expected) < 2 * LEVEL


def test_align_patch_composites_transparent_patch_over_image():
    image = draw_label("LEMQN")
    patches = make_patches(image, image, TOP, edit=lambda crop: add_alpha(1 - crop, 0))
    assert get_max_abs_error(composite_patches(image, patches)[0], image) < 1e-5


def test_blend_patches_preserves_float_precision():
    ramp = np.broadcast_to(np.linspace(0, 1, 4096, dtype=np.float32)[None, :, None], (64, 4096, 3)).copy()
    inspection = make_inspection(ramp, ramp, Box(2000, 20, 2040, 40))
    (pair,) = plan_crops(inspection, 256)
    result, mask = composite_patches(ramp, [Patch(pair.findings, pair.box, cut(inspection, pair)[1])])
    assert mask.any()
    assert get_max_abs_error(result, ramp) < 0.25 / 4095


def test_blend_patches_prefers_opaque_patch_to_feather():
    image, first, second = np.zeros((40, 60, 3), np.float32), Box(0, 0, 40, 40), Box(20, 0, 60, 40)
    fixed = AlignedPatch((), first, np.ones((40, 40, 3), np.float32), np.ones((40, 40), np.float32))
    feathered = AlignedPatch((), second, image[second.slices], np.full((40, 40), 0.6, np.float32))
    for order in ([fixed, feathered], [feathered, fixed]):
        assert blend_patches(image, order)[0][first.slices].min() > 0.999


@pytest.mark.parametrize("seed", range(25))
def test_blend_patches_changes_only_masked_pixels_near_findings(seed):
    rng = np.random.default_rng(seed)
    size = Size(*rng.integers(20, 520, 2))
    image = make_texture(size, seed)
    if seed % 3 == 0:
        image = add_alpha(image, rng.random(size[::-1]).round(1))
    corners = [rng.integers(0, size) for _ in range(rng.integers(1, 5))]
    boxes = [Box(*c, *(c + rng.integers(1, 90, 2))).intersect(Box.from_image(image)) for c in corners]
    edited = crop_opaque(image, Box.from_image(image)) * 0.9 + 0.07
    for box in boxes:
        edited[box.pad(6).intersect(Box.from_image(image)).slices] = rng.random(3)
    original = image.copy()
    result, mask = composite_patches(image, make_patches(image, edited, *boxes), int(rng.integers(0, 49)))
    assert np.array_equal(image, original)
    assert np.array_equal(result[mask == 0], image[mask == 0])
    assert np.array_equal(result[..., 3:], image[..., 3:])
    assert not mask[compute_distance_transform(make_box_mask(size, *boxes) > 0) > defaults.MAX_REACH].any()
    assert mask.any()
    assert 0 <= result.min() <= result.max() <= 1


def test_blend_patches_allocates_one_image_copy():
    image = np.full((3001, 4003, 3), 0.5, np.float32)
    image[:300, :420] = draw_label("LEMQN", "T0NIG")
    patches = make_patches(image, draw_label(), TOP, BOTTOM)
    tracemalloc.start()
    _, mask = composite_patches(image, patches)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert mask.any()
    assert peak < 1.05 * (image.nbytes + mask.nbytes)
