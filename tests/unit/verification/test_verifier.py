from dataclasses import replace

import numpy as np
import pytest
from support.images import (
    BACKGROUND_COLOR,
    BOTTOM,
    SIZE,
    TOP,
    draw_label,
    get_max_abs_error,
    make_box_mask,
    make_inspection,
    make_texture,
)

from critic_core.agent.outcome import apply_verified_patches
from critic_core.compositing.edited_image import extract_edit_patches
from critic_core.crops import crop_padded
from critic_core.datasets.synthetic.pairs import make_pair
from critic_core.detection.annotations import apply_reference_boxes, create_box_findings
from critic_core.errors import CriticError
from critic_core.imaging.filters import apply_gaussian_blur
from critic_core.imaging.geometry import Box, Size
from critic_core.imaging.resampling import resize_image
from critic_core.regions import AlignedPatch, Element, Inspection
from critic_core.transfer.corrector import propose_transfers
from critic_core.verification.verifier import verify_patches

DEFECTIVE, CORRECT = draw_label("LEWQN"), draw_label()
# A studio shot: brighter than the scene.
REFERENCE = np.clip(CORRECT * 1.12, 0, 1)


def verify_edit(edited, box=TOP, margin=3, image=DEFECTIVE):
    inspection = make_inspection(image, REFERENCE, box)
    patch = AlignedPatch(inspection.findings, Box.from_image(image), edited, make_box_mask(SIZE, box.pad(margin)))
    return apply_verified_patches(inspection, [patch])


def add_dot(pixels):
    pixels = pixels.copy()
    pixels[100:125, 40:70] = 0
    return pixels


def test_verify_keeps_exact_repair():
    outcome = verify_edit(CORRECT)
    assert outcome.status == "fixed"
    assert get_max_abs_error(outcome.image, CORRECT) == 0


@pytest.mark.parametrize(
    ("edited", "margin", "reason"),
    [
        (draw_label("LXHQK"), 3, "farther"),
        (draw_label("KEMON"), 3, "specks"),
        (draw_label("LEM"), 3, "missing"),
        (draw_label(""), 3, "farther"),
        (apply_gaussian_blur(CORRECT, 2), 3, "blurred"),
        (crop_padded(CORRECT, Box.from_image(CORRECT).translate(-9, 0)), 3, "out of place"),
        (draw_label(text_color=(170, 20, 20)), 3, "colors"),
        (REFERENCE, 3, "seam"),
        (add_dot(CORRECT), 60, "surroundings"),
        (DEFECTIVE, 3, "changes nothing"),
    ],
    ids=["garble", "new-typo", "cut", "erased", "blur", "shift", "color", "raw-paste", "surroundings", "unchanged"],
)
def test_verify_rolls_back_harm_with_reason(edited, margin, reason):
    outcome = verify_edit(edited, margin=margin)
    (attempt,) = outcome.regions[0].attempts
    assert reason in attempt.reason
    assert outcome.status == "needs_review"
    assert np.array_equal(outcome.image, DEFECTIVE)
    assert not outcome.mask.any()


@pytest.mark.parametrize(("old_word", "new_word", "kept"), [("TQNIG", "TONIC", True), ("TONIC", "XKZHW", False)])
def test_verify_allows_only_improving_change_of_neighbor(old_word, new_word, kept):
    def draw_two_lines(top, bottom):
        pixels = draw_label(top, "", plain=True)
        pixels[TOP.translate(0, 44).slices] = draw_label(bottom, plain=True)[TOP.slices]
        return pixels

    inspection = make_inspection(draw_two_lines("LEWQN", old_word), draw_two_lines("LEMON", "TONIC"), TOP)
    patch = AlignedPatch(
        inspection.findings,
        Box.from_image(CORRECT),
        draw_two_lines("LEMON", new_word),
        make_box_mask(SIZE, TOP.pad(50)),
    )
    assert apply_verified_patches(inspection, [patch]).regions[0].changed == kept


def test_verify_keeps_word_stretched_to_old_width():
    edited = draw_label("WXQ")
    edited[TOP.slices] = resize_image(draw_label("ICE", plain=True)[TOP._replace(x1=TOP.x0 + 92).slices], TOP.size)
    inspection = make_inspection(draw_label("WXQ"), draw_label("ICE"), TOP)
    assert apply_verified_patches(inspection, extract_edit_patches(inspection, edited)).status == "fixed"


def test_verify_rejects_tinted_print_on_colored_background():
    coverage = np.clip((0.8 - draw_label(plain=True).mean(2, keepdims=True)) / 0.6, 0, 1)

    def draw_print(background, color):
        return (background + (np.array(color) - background) * coverage).astype(np.float32)

    navy, blue = np.array([0.1, 0.22, 0.38]), np.array([0.05, 0.4, 0.7])
    inspection = make_inspection(draw_print(navy, navy), draw_print(blue, (0.9, 0.9, 0.9)), TOP)
    for color, kept in (((0.6, 0.6, 0.6), True), ((0.95, 0.55, 0.52), False)):
        patch = AlignedPatch(
            inspection.findings, Box.from_image(coverage), draw_print(navy, color), make_box_mask(SIZE, TOP)
        )
        assert apply_verified_patches(inspection, [patch]).regions[0].changed == kept


def test_verify_keeps_erasure_of_invented_word():
    inspection = make_inspection(CORRECT, draw_label(bottom=""), BOTTOM)
    edited = CORRECT.copy()
    edited[BOTTOM.slices] = np.float32(BACKGROUND_COLOR) / 255
    assert apply_verified_patches(inspection, extract_edit_patches(inspection, edited)).status == "fixed"


def test_verify_splits_patch_with_two_findings():
    before = draw_label("LEWQN", "TQNIG")
    inspection = make_inspection(before, REFERENCE, TOP, BOTTOM)
    patch = AlignedPatch(
        inspection.findings, Box.from_image(before), draw_label("LEMON", "XKZHW"), make_box_mask(SIZE, TOP, BOTTOM)
    )
    outcome = apply_verified_patches(inspection, [patch])
    assert [region.verdict for region in outcome.regions] == ["fixed", "rolled_back"]
    assert np.array_equal(outcome.image, draw_label("LEMON", "TQNIG"))


@pytest.mark.parametrize("seed", [1, 3, 13])
def test_verify_keeps_repair_on_curved_label_given_only_boxes(seed):
    pair = make_pair(seed, ["garbled"])
    (defect,) = pair.defects
    marked = create_box_findings([defect.box], Size.from_image(pair.generated))
    inspection = Inspection(pair.generated, (pair.reference,), "defects", marked)
    inspection = apply_reference_boxes(inspection, [defect.reference_box])
    assert apply_verified_patches(inspection, extract_edit_patches(inspection, pair.truth)).status == "fixed"


def test_extract_edit_patches_rejects_other_aspect_ratio():
    with pytest.raises(CriticError, match=r"420x100.*420x300"):
        extract_edit_patches(make_inspection(DEFECTIVE, CORRECT, TOP), CORRECT[:100])


def fill_box(image, box, color):
    image = image.copy()
    image[box.slices] = color
    return image


def make_registered_inspection(generated, reference=REFERENCE, box=TOP):
    """Return an inspection whose finding has control points, as one from the detector does."""
    inspection = make_inspection(generated, reference, box)
    (finding,) = inspection.findings
    points = np.stack(np.meshgrid(*np.linspace(box[:2], box[2:], 5).T), -1).reshape(-1, 2)
    source = replace(finding.source, control_points=np.hstack([points, points]).astype(np.float32))
    return replace(inspection, findings=(replace(finding, kind="text", source=source),))


def get_result(inspection, *edits):
    (finding,) = inspection.findings
    opacity = make_box_mask(SIZE, finding.box.pad(15))
    patches = [AlignedPatch((finding,), Box(0, 0, *SIZE), edit, opacity) for edit in edits]
    verified_patches, results = verify_patches(inspection, patches)
    return [patches.index(patch) for patch in verified_patches], results[finding]


@pytest.mark.parametrize(
    ("edit", "metric"),
    [
        (fill_box(CORRECT, Box(80, 88, 110, 93), np.float32(BACKGROUND_COLOR) / 255), "broken"),
        (fill_box(CORRECT, Box(160, 56, 168, 66), (0.12, 0.16, 0.27)), "spurious"),
        (fill_box(CORRECT, Box(138, 44, 168, 80), np.float32(BACKGROUND_COLOR) / 255), "missing"),
        (np.minimum(CORRECT, DEFECTIVE), "remnant"),
    ],
    ids=["broken-rule", "speck", "clipped-glyph", "doubled-glyphs"],
)
def test_verify_measures_each_edge_error(edit, metric):
    inspection = make_registered_inspection(DEFECTIVE)
    _, exact = get_result(inspection, CORRECT)
    _, result = get_result(inspection, edit)
    assert not result.kept
    assert exact.metrics[metric] < 0.1
    assert result.metrics[metric] > 0.5


def test_verify_rejects_print_drawn_over_finger():
    finger_box = Box(130, 30, 300, 100)
    generated = fill_box(draw_label("LEWQN", plain=True), finger_box, (0.75, 0.5, 0.4))
    reference = draw_label(plain=True)
    edit = np.minimum(reference, fill_box(reference, finger_box, (0.75, 0.5, 0.4)))
    _, result = get_result(make_registered_inspection(generated, reference), edit)
    assert "in front of the product" in result.reason


@pytest.mark.parametrize(("offset", "kept"), [(0, True), (12, False)])
def test_verify_rejects_patch_that_follows_shifted_registration(offset, kept):
    inspection = make_inspection(draw_label("LEWQN", plain=True), draw_label(plain=True), TOP.pad(2))
    (finding,) = inspection.findings
    points = finding.box.corners
    source = replace(
        finding.source, control_points=np.hstack([points + np.array([0, offset]), points]).astype(np.float32)
    )
    inspection = replace(inspection, findings=(replace(finding, source=source),))
    edited = crop_padded(draw_label(plain=True), Box.from_image(CORRECT).translate(0, -offset))
    patch = AlignedPatch(inspection.findings, Box.from_image(edited), edited, make_box_mask(SIZE, TOP.pad(14)))
    (result,) = verify_patches(inspection, [patch])[1].values()
    assert result.kept == kept
    assert ("baseline" in result.reason) != kept


def test_verify_selects_best_alternative():
    indices, result = get_result(make_registered_inspection(DEFECTIVE), draw_label("LXHQK"), CORRECT)
    assert indices == [1]
    assert result.metrics["text_after"] == 1


def test_verify_rejects_print_located_on_wrong_surface():
    generated = make_texture(SIZE, sigma=12)
    coverage = np.clip((0.8 - draw_label(plain=True).mean(2, keepdims=True)) / 0.6, 0, 1)
    _, result = get_result(make_registered_inspection(generated), generated * (1 - coverage))
    assert "located wrongly" in result.reason


def test_verify_rejects_overwriting_another_element():
    inspection = make_registered_inspection(draw_label("TONIC"))
    inspection = replace(inspection, elements=(Element(BOTTOM, 0, BOTTOM, "text", "matches", expected="Tonic"),))
    _, result = get_result(inspection, CORRECT)
    assert "another line" in result.reason


def test_verify_rejects_repainting_of_correct_print():
    generated = CORRECT * np.linspace(0.8, 1, SIZE.width, dtype=np.float32)[:, None]
    inspection = make_registered_inspection(generated)
    _, results = verify_patches(inspection, propose_transfers(inspection))
    assert [result.kept for result in results.values()] == [False]
