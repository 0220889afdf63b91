"""The transfer against a known rendering, with the correspondence given."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from critic_core.agent.correctors import transfer_all
from critic_core.compositing.blending import blend_patches
from critic_core.imaging.conversion import from_pil
from critic_core.imaging.filters import apply_gaussian_blur
from critic_core.imaging.geometry import Box, Size
from critic_core.imaging.morphology import dilate_mask, erode_mask
from critic_core.imaging.resampling import make_pixel_grid, resize_image
from critic_core.regions import Correspondence, Finding, Inspection, Surface
from critic_core.transfer.corrector import propose_transfers
from critic_core.transfer.panel_warp import fit_panel_maps
from critic_core.transfer.reference_warp import fit_cylinder

IMAGE_BOX = Box(0, 0, 400, 200)
LINE_BOX = Box(70, 78, 330, 122)
X, Y = np.moveaxis(make_pixel_grid(IMAGE_BOX), -1, 0)
BACKGROUND_COLOR = np.float32([0.9, 0.86, 0.75])
BLUE = np.float32([0.15, 0.2, 0.4])


def draw_coverage(word, neighbors=("small batch", "750 ml")):
    image = Image.new("L", IMAGE_BOX.size)
    for y, text in ((50, neighbors[0]), (100, word), (150, neighbors[1])):
        ImageDraw.Draw(image).text((200, y), text, 255, ImageFont.load_default(42), anchor="mm", stroke_width=1)
    return from_pil(image)[..., None]


def draw_label(word, color=BLUE):
    neighbors = draw_coverage("") * (BLUE - BACKGROUND_COLOR)
    return BACKGROUND_COLOR + neighbors + draw_coverage(word, ("", "")) * (np.float32(color) - BACKGROUND_COLOR)


def render_photo(label):
    """Return `label` shaded from left to right, tinted, blurred and noisy."""
    noise = np.random.default_rng(0).normal(0, 0.012, (*X.shape, 1))
    shaded = label * (0.55 + X / 900)[..., None] * (1, 0.92, 0.85)
    return (apply_gaussian_blur(shaded, 1.1) + noise).astype(np.float32)


def make_inspection(generated, reference=None, box=LINE_BOX, reference_box=None):
    finding = Finding(box, "given", 1, "", source=Correspondence.from_boxes(box, 0, reference_box or box))
    return Inspection(generated, (draw_label("HARBOUR") if reference is None else reference,), "defects", (finding,))


def transfer_strokes(inspection):
    return blend_patches(inspection.generated, propose_transfers(inspection)[:1])


def compute_errors(image, expected, sigma=1):
    return np.abs(apply_gaussian_blur(image - expected, sigma))


@pytest.mark.parametrize("word", ["HARBQUR", "HAREBOUR", ""])
def test_stroke_transfer_matches_photo_of_correct_label(word):
    generated, expected = (render_photo(draw_label(each)) for each in (word, "HARBOUR"))
    image, mask = transfer_strokes(make_inspection(generated))
    assert compute_errors(generated, expected)[LINE_BOX.slices].max() > 0.25
    assert compute_errors(image, expected)[LINE_BOX.slices].mean() < 0.025
    old_glyph_mask = (draw_coverage(word)[..., 0] > 0.9) & ~dilate_mask(draw_coverage("HARBOUR")[..., 0] > 0, 9)
    assert compute_errors(image, expected)[old_glyph_mask].max(initial=0) < 0.04
    assert not mask[:66].any()
    assert not mask[134:].any()
    assert np.array_equal(image[mask == 0], generated[mask == 0])


def test_stroke_transfer_erases_invented_print_and_keeps_noise():
    image, mask = transfer_strokes(make_inspection(render_photo(draw_label("HARBOUR")), draw_label("")))
    expected = render_photo(draw_label(""))
    assert compute_errors(image, expected, 2)[LINE_BOX.slices].max() < 0.03
    noise, expected_noise = ((each - apply_gaussian_blur(each, 2))[mask == 1].std() for each in (image, expected))
    assert noise == pytest.approx(expected_noise, rel=0.3)


@pytest.mark.parametrize(("wrong_color", "color"), [((0.7, 0.1, 0.1), BLUE), ((0.1, 0.1, 0.1), (0.75, 0.1, 0.1))])
def test_transfer_restores_wrong_color(wrong_color, color):
    generated, expected = (render_photo(draw_label("HARBOUR", each)) for each in (wrong_color, color))
    inspection = make_inspection(generated, draw_label("HARBOUR", color))
    image, _ = blend_patches(generated, transfer_all(inspection))
    stroke_mask = erode_mask(draw_coverage("HARBOUR", ("", ""))[..., 0] > 0.9, 3)
    assert compute_errors(generated, expected)[stroke_mask].max(1).mean() > 0.25
    assert compute_errors(image, expected)[stroke_mask].max(1).mean() < 0.08


def test_transfer_repairs_multicolor_emblem():
    def draw_emblem(colors):
        image = Image.new("RGB", IMAGE_BOX.size, (110, 25, 60))
        for index, color in enumerate(colors):
            ImageDraw.Draw(image).pieslice((160, 60, 240, 140), 360 * index // len(colors), 360, color)
        return from_pil(image)

    reference = draw_emblem(["gold", "teal", "white", "orangered", "royalblue"])
    generated, expected = render_photo(draw_emblem(["teal", "gold", "gray"])), render_photo(reference)
    box = Box(156, 56, 244, 144)
    image, _ = blend_patches(generated, transfer_all(make_inspection(generated, reference, box)))
    before, after = (compute_errors(each, expected)[box.slices].mean() for each in (generated, image))
    assert after < 0.3 * before


@pytest.mark.parametrize("background_color", [(0.08, 0.12, 0.26), (0.95, 0.95, 0.9), (0.2, 0.6, 0.3)])
@pytest.mark.parametrize("word", ["HAKBQUR", ""])
def test_transparent_logo_keeps_its_color(background_color, word):
    red = np.float32([0.84, 0.16, 0.18])
    alpha = draw_coverage("HARBOUR", ("", ""))
    logo = np.dstack([red * (alpha > 0), alpha])
    generated = background_color + draw_coverage(word, ("", "")) * (red - background_color)
    image, _ = transfer_strokes(make_inspection(generated.astype(np.float32), logo))
    assert np.median(image[alpha[..., 0] == 1], 0) == pytest.approx(red, abs=0.06)


def test_transfer_leaves_finger_unchanged():
    generated = render_photo(draw_label("HERBOUR"))
    finger_mask = np.hypot(np.minimum(X - 290, 0), Y - 100) < 34
    generated[finger_mask] = (0.62, 0.38, 0.3)
    for patch in propose_transfers(make_inspection(generated)):
        _, mask = blend_patches(generated, [patch])
        assert mask[LINE_BOX.slices].any()
        assert not mask[erode_mask(finger_mask, 3)].any()


def test_transfer_paints_only_visible_surface():
    inspection = make_inspection(render_photo(draw_label("HERBOUR")))
    inspection = replace(inspection, surfaces=(Surface(Box(0, 0, 250, 200), np.ones((200, 250), np.float32)),))
    _, mask = blend_patches(inspection.generated, propose_transfers(inspection))
    assert mask[:, :250].any()
    assert not mask[:, 250:].any()


def test_transfer_rejects_small_reference():
    reference = resize_image(draw_label("HARBOUR"), Size(80, 40))
    generated = render_photo(draw_label("HARBQUR"))
    (patch,) = propose_transfers(make_inspection(generated, reference, reference_box=Box(14, 16, 66, 24)))
    assert "larger photo" in patch.reason


def test_transfer_rejects_region_without_print():
    (patch,) = propose_transfers(make_inspection(draw_label(""), draw_label("")))
    assert "no print" in patch.reason


def test_transfer_rejects_detected_watermark():
    inspection = make_inspection(draw_label(""), draw_label("HARBOUR", BACKGROUND_COLOR - 0.05))
    (patch,) = propose_transfers(replace(inspection, findings=(replace(inspection.findings[0], kind="missing"),)))
    assert "too faint" in patch.reason


def test_erasure_does_not_copy_texture_of_reference():
    hatching = (X + Y) % 7 < 1.5
    inspection = make_inspection(draw_label("HARBOUR"), draw_label("") - np.float32(0.1) * hatching[..., None])
    patch = propose_transfers(replace(inspection, findings=(replace(inspection.findings[0], kind="invented"),)))[0]
    repaired, _ = blend_patches(inspection.generated, [patch])
    assert np.abs(repaired - draw_label("")).max() < 0.03


def test_region_transfer_shades_print():
    shading = (0.8 + 0.2 * np.cos(X / 40))[..., None]
    inspection = make_inspection(
        draw_label("HAR8OUR", (0.7, 0.3, 0.2)) * shading, draw_label("HARBOUR", (0.7, 0.3, 0.2))
    )
    repaired, _ = blend_patches(inspection.generated, propose_transfers(inspection)[1:])
    strokes = erode_mask(draw_coverage("HARBOUR", ("", ""))[..., 0] > 0.9, 3)
    lit, shaded = (repaired[strokes & mask, 0].mean() for mask in (shading[..., 0] > 0.95, shading[..., 0] < 0.65))
    assert shaded / lit == pytest.approx(0.62 / 0.98, abs=0.08)


def test_fit_cylinder_follows_curvature_and_ignores_outlier():
    points = np.stack(np.meshgrid(np.linspace(0, 300, 13), np.linspace(0, 30, 3)), -1).reshape(-1, 2)
    expected = 2 * points + np.square(points[:, :1] - 150) * (0, 0.001)
    measured = expected.copy()
    measured[20] += 25
    assert np.abs(fit_cylinder(np.hstack([points, measured]))(points) - expected).max() < 1.5


def test_fit_panel_maps_aligns_adjacent_lines_only():
    def make_finding(y, slope):
        box = Box(50, y, 350, y + 30)
        points = np.stack(np.meshgrid(np.linspace(50, 350, 9), np.linspace(y, y + 30, 3)), -1).reshape(-1, 2)
        control_points = np.hstack([points, points + (points[:, :1] - 200) * (0, slope)]).astype(np.float32)
        return Finding(box, "text", 1, "", source=Correspondence(0, box, np.eye(2, 3), control_points))

    findings = [make_finding(0, 0), make_finding(40, 0.04), make_finding(80, 0), make_finding(500, 0.04)]
    maps = fit_panel_maps(make_inspection(draw_label("")), findings)
    assert list(maps) == findings[:3]
    left, right = maps[findings[1]](np.array([[50, 55], [350, 55]]))
    # On its own, the middle line would rise by 12 pixels.
    assert abs(right[1] - left[1]) < 6
