"""The detector on whole images, with the real small models."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter, ImageFont, ImageOps
from support.comfyui.install import REPO
from support.drawing import (
    DEFAULT_LINES,
    apply_folds,
    draw_bottle,
    draw_shirt,
    render_reference,
    render_scene,
    render_shelf,
    replace_line,
)

from critic_core.datasets.synthetic.pairs import make_pair
from critic_core.detection import detector
from critic_core.detection.detector import inspect_image, reinspect_image
from critic_core.detection.localization import locate_findings
from critic_core.errors import CriticError
from critic_core.imaging.conversion import from_pil
from critic_core.imaging.filters import apply_gaussian_blur
from critic_core.imaging.geometry import Box, Size
from critic_core.regions import Finding, Inspection

SEED = 5000
VIEW_NAMES = "reference.jpg", "reference_side.jpg"
PRICE_LINES = ("CAFÉ", "Jalapeño Sauce", "1.5 L", "0.5 mg per dose", "$9.99")
LOTION_LINES = ("SOLARA", "Daily Sun Lotion", "SPF 50+", "Store at -18 °C", "100 ml")
BOTTLE_REFERENCE = render_reference(draw_bottle())
MISSPELLED_BOTTLE = draw_bottle(replace_line(0, "SOLBRK"))


def inspect_drawing(generated, reference=BOTTLE_REFERENCE):
    return inspect_image(from_pil(generated), [from_pil(reference)])


def get_finding(inspection, defect):
    (finding,) = [finding for finding in inspection.findings if finding.box.iou(defect.box) > 0.4]
    return finding


def get_expected_texts(inspection):
    return [finding.expected for finding in inspection.findings if not finding.doubtful]


def get_states(inspection):
    return {element.expected: element.state for element in inspection.elements if element.expected}


def read_sample(name):
    return from_pil(Image.open(REPO / "samples" / name))


def test_misspelled_line_is_quoted_and_located():
    pair = make_pair(SEED, ["misspelt"])
    (defect,) = pair.defects
    inspection = inspect_image(pair.generated, [pair.reference])
    (finding,) = inspection.findings
    assert (inspection.status, finding.kind, finding.expected) == ("defects", "text", defect.text)
    assert finding.read != defect.text and finding.read in finding.reason and defect.text in finding.reason
    assert finding.box.iou(defect.box) > 0.6
    assert finding.source.box.iou(defect.reference_box) > 0.75
    assert sorted(element.state for element in inspection.elements) == ["defective", *["matches"] * 4]
    assert inspection.coverage == 1


def test_reinspection_measures_only_changed_elements(monkeypatch):
    pair = make_pair(SEED, ["misspelt", "wrong_emblem"])
    inspection = inspect_image(pair.generated, [pair.reference])
    monkeypatch.delattr(detector, "register_instances")
    text_box, emblem_box = (defect.box.pad(3) for defect in pair.defects)
    half_repaired = pair.generated.copy()
    half_repaired[text_box.slices] = pair.truth[text_box.slices]
    partial = reinspect_image(inspection, half_repaired, [text_box], sensitivity=0.5)
    complete = reinspect_image(inspection, pair.truth, [text_box, emblem_box], sensitivity=0.5)
    assert [finding.kind for finding in partial.findings] == ["appearance"]
    assert complete.status == "clean"
    assert inspection.fidelity < partial.fidelity < 0.5 < complete.fidelity


def test_wrong_missing_and_invented_elements_get_their_kind():
    pair = make_pair(SEED, ["wrong_emblem", "missing", "invented"])
    inspection = inspect_image(pair.generated, [pair.reference])
    assert [get_finding(inspection, defect).kind for defect in pair.defects] == ["appearance", "missing", "invented"]
    assert len(inspection.findings) == 3


def test_accuracy_on_synthetic_pairs():
    """The calibration uses seeds below 1000."""
    hits, false_alarm_count = [], 0
    for seed in range(7000, 7006):
        pair = make_pair(seed, 2, finger=seed % 3 == 0)
        boxes = [finding.box for finding in inspect_image(pair.generated, [pair.reference]).findings]
        hits += [any(defect.box.intersection_over_area(box) > 0.5 for box in boxes) for defect in pair.defects]
        false_alarm_count += sum(all(box.iou(defect.box) < 0.2 for defect in pair.defects) for box in boxes)
    assert np.mean(hits) >= 0.8
    assert false_alarm_count <= 1


@pytest.mark.parametrize(
    ("lines", "edits"),
    [
        (PRICE_LINES, {4: "$999"}),
        (PRICE_LINES, {0: "CAFE", 4: "€9.99"}),
        (LOTION_LINES, {2: "SPF 50"}),
        (LOTION_LINES, {1: "Daiiy Sun Lotlon", 3: "Store at 18 °C"}),
        (DEFAULT_LINES, {1: "daily sun lotion"}),
        (DEFAULT_LINES, {0: "SQKAWB", 2: "XRT 87"}),
    ],
)
def test_character_edits_are_defects(lines, edits):
    generated = render_scene(draw_bottle([edits.get(index, line) for index, line in enumerate(lines)]))
    inspection = inspect_drawing(generated, render_reference(draw_bottle(lines)))
    assert inspection.status == "defects"
    found_texts = [text.replace(" ", "") for text in get_expected_texts(inspection)]
    assert found_texts == [lines[index].replace(" ", "") for index in edits]


def test_missing_and_invented_emblems_are_defects():
    without_emblem = draw_bottle()
    ImageDraw.Draw(without_emblem).rectangle((200, 215, 320, 335), (250, 246, 235))
    missing = inspect_drawing(render_scene(without_emblem))
    invented = inspect_drawing(render_scene(draw_bottle()), render_reference(without_emblem))
    assert [(finding.kind, finding.doubtful) for finding in missing.findings] == [("missing", False)]
    assert [finding.kind for finding in invented.findings] == ["invented"]


def test_text_on_a_blank_label_is_invented():
    inspection = inspect_drawing(render_scene(draw_bottle()), render_reference(draw_bottle([""] * 5)))
    assert {finding.kind for finding in inspection.findings} == {"invented"}


def test_finger_dim_light_blur_and_scene_text_are_not_defects():
    pair = make_pair(SEED, 0, finger=True)
    generated = apply_gaussian_blur(pair.generated, 0.9) * np.float32([0.6, 0.55, 0.45])
    inspection = inspect_image(generated, [pair.reference])
    assert (inspection.status, inspection.findings) == ("clean", ())
    surface = inspection.get_surface_mask(Box.from_image(generated))
    assert surface[pair.subject > 0.5].mean() > 0.9
    assert surface[pair.occluder > 0.99].mean() < 0.3


@pytest.mark.parametrize("angle", [135, 180])
def test_rotated_product_is_checked(angle):
    assert get_expected_texts(inspect_drawing(render_scene(MISSPELLED_BOTTLE, 0.7, angle))) == ["SOLARA"]


def test_folded_garment_is_clean():
    generated = render_scene(apply_folds(draw_shirt()), 0.8)
    assert inspect_drawing(generated, render_reference(draw_shirt())).status == "clean"


def test_product_cut_by_the_frame_is_clean():
    inspection = inspect_drawing(render_scene(draw_bottle()).crop((0, 0, 590, 690)))
    assert inspection.status == "clean"
    assert (get_states(inspection)["SOLARA"], get_states(inspection)["500 ml"]) == ("matches", "not_visible")


@pytest.mark.parametrize("width", [545, 575])
def test_glyph_cut_by_the_border_is_not_a_defect(width):
    assert inspect_drawing(render_scene(draw_bottle()).crop((0, 0, width, 1024))).status == "clean"


def test_mirrored_product_needs_review():
    inspection = inspect_drawing(ImageOps.mirror(render_scene(draw_bottle())))
    assert inspection.status == "needs_review"
    assert "mirrored" in inspection.reason


def test_thumbnail_is_checked():
    correct, faulty = (render_scene(p).resize((200, 200), Image.LANCZOS) for p in (draw_bottle(), MISSPELLED_BOTTLE))
    assert inspect_drawing(correct).status == "clean"
    assert get_expected_texts(inspect_drawing(faulty)) == ["SOLARA"]


def test_every_instance_on_a_shelf_is_checked():
    inspection = inspect_drawing(render_shelf([draw_bottle()] * 6 + [MISSPELLED_BOTTLE, draw_bottle()], 4))
    (finding,) = inspection.findings
    assert finding.box.intersection_over_area(Box(640, 545, 900, 995)) == 1
    assert len(inspection.surfaces) == 8


def test_small_product_on_its_side_is_checked():
    pair = make_pair(SEED, ["garbled"], Size(1600, 1600), height=0.25)
    x0, y0, x1, y1 = pair.defects[0].box
    (finding,) = inspect_image(np.rot90(pair.generated).copy(), [pair.reference]).findings
    assert finding.box.iou(Box(y0, 1600 - x1, y1, 1600 - x0)) > 0.5


@pytest.mark.parametrize("seed", [1063, 2007])
def test_other_product_with_similar_volume_text_is_never_painted(seed):
    inspection = inspect_image(make_pair(seed, []).generated, [make_pair(seed + 10**6, 0).reference])
    assert inspection.status in ("no_match", "needs_review")
    assert all(finding.doubtful for finding in inspection.findings)


@pytest.mark.parametrize("content", ["product", "blank"])
def test_other_content_is_no_match(content):
    generated = make_pair(SEED + 1, 0).generated if content == "product" else np.full((300, 400, 3), 0.5, np.float32)
    inspection = inspect_image(generated, [make_pair(SEED, 0).reference])
    assert (inspection.status, inspection.findings) == ("no_match", ())
    assert inspection.reason


def test_recolored_label_needs_review():
    pair = make_pair(SEED, ["misspelt"])
    inspection = inspect_image(1 - pair.generated, [pair.reference])
    assert inspection.status == "needs_review"
    assert all(finding.doubtful for finding in inspection.findings)


def test_each_finding_uses_the_view_that_shows_it():
    pair = make_pair(SEED, ["misspelt", "garbled"])
    views = [make_pair(SEED + 1, 0).reference]
    for defect in pair.defects:
        views.append(pair.reference.copy())
        views[-1][defect.reference_box.pad(12).slices] = (0.8, 0.55, 0.45)
    inspection = inspect_image(pair.generated, views)
    assert [get_finding(inspection, defect).source.view for defect in pair.defects] == [2, 1]
    assert len(inspection.findings) == 2


@pytest.mark.parametrize("names", [VIEW_NAMES, VIEW_NAMES[::-1]])
def test_product_with_sixty_degrees_of_yaw_is_clean(names):
    generated, reference = map(read_sample, names)
    assert inspect_image(generated, [reference]).status == "clean"


def test_side_view_adds_no_finding_to_a_frontal_view():
    inspection = inspect_image(read_sample("generated.png"), list(map(read_sample, VIEW_NAMES[::-1])))
    summaries = [(finding.kind, finding.source.view, finding.doubtful) for finding in inspection.findings]
    assert summaries == [("appearance", 1, False), ("text", 1, False)]


def test_colors_under_transparent_pixels_are_ignored():
    def draw_logo(word):
        coverage = Image.new("L", (520, 360))
        draw = ImageDraw.Draw(coverage)
        draw.regular_polygon((260, 110, 80), 6, outline=255, width=14)
        draw.text((260, 270), word, 255, ImageFont.load_default(96), anchor="mm", stroke_width=2)
        return from_pil(coverage)[..., None]

    generated = np.full((700, 900, 3), (0.8, 0.75, 0.6), np.float32)
    generated[200:560, 150:670] *= 1 - 0.9 * draw_logo("HARBQUR")
    alpha = draw_logo("HARBOUR")
    noise = np.random.default_rng(0).random((360, 520, 3), np.float32) * (alpha == 0)
    plain, noisy = (inspect_image(generated, [np.dstack([colors, alpha])]) for colors in (noise * 0, noise))
    assert get_expected_texts(plain) == ["HARBOUR"]
    assert [(f.box, f.score) for f in noisy.findings] == [(f.box, f.score) for f in plain.findings]


def test_small_text_is_checked_at_high_resolution():
    def draw_carton(word, background):
        image = Image.new("RGB", (3000, 3600), background)
        draw = ImageDraw.Draw(image)
        draw.rounded_rectangle((400, 300, 2600, 3300), 120, (30, 90, 80))
        draw.regular_polygon((1500, 1000, 330), 5, fill=(230, 190, 90))
        draw.text((1500, 1800), "HARBOUR", "white", ImageFont.load_default(380), anchor="mm")
        draw.text((1500, 2800), f"Keep in a {word} dry place", "white", ImageFont.load_default(20), anchor="mm")
        return image

    inspection = inspect_drawing(draw_carton("cowl", (170, 150, 140)), draw_carton("cool", "white"))
    assert [finding.expected for finding in inspection.findings] == ["Keep in a cool dry place"]


def draw_poster(background, has_crossed_eye=False, draw_footer=None):
    """Return artwork that is far larger than an emblem, and whose parts all touch."""
    image = Image.new("RGB", (900, 1000), background)
    draw = ImageDraw.Draw(image)
    draw.rounded_rectangle((130, 80, 770, 920), 40, (235, 225, 195))
    draw.regular_polygon((450, 400, 270), 7, fill=(40, 110, 150), outline=(20, 30, 60), width=12)
    for x in range(300, 620, 50):
        draw.line((450, 640, x, 470), (240, 170, 60), 10)
    draw.line((200, 330, 700, 330), "white", 10)
    draw.ellipse((330, 290, 410, 370), "white")
    if has_crossed_eye:
        draw.line((495, 280, 565, 380), "white", 14)
        draw.line((565, 280, 495, 380), "white", 14)
    else:
        draw.ellipse((490, 290, 570, 370), "white")
    draw.text((450, 740), "HARBOUR", (20, 30, 60), ImageFont.load_default(90), anchor="mm")
    if draw_footer:
        draw_footer(draw)
    return from_pil(image)


def test_wrong_part_of_large_artwork_is_found():
    reference = draw_poster("white")
    assert inspect_image(draw_poster((150, 140, 130)) * 0.8, [reference]).status == "clean"
    (finding,) = inspect_image(draw_poster((150, 140, 130), has_crossed_eye=True) * 0.8, [reference]).findings
    assert finding.kind == "appearance"
    assert Box(495, 280, 565, 380).intersection_over_area(finding.box) > 0.9
    assert finding.box.area < 0.2 * 540**2


def test_gibberish_in_place_of_other_artwork_is_reported():
    def draw_rule(draw):
        draw.line((300, 850, 600, 850), (20, 30, 60), 14)

    def draw_gibberish(draw):
        letters = Image.new("L", (320, 60))
        for word in ("RGKEWFBS", "OZNATDUX"):
            ImageDraw.Draw(letters).text((160, 30), word, 255, ImageFont.load_default(46), anchor="mm")
        draw.bitmap((290, 820), letters, (20, 30, 60))

    generated = draw_poster((150, 140, 130), draw_footer=draw_gibberish)
    (finding,) = inspect_image(generated, [draw_poster("white", draw_footer=draw_rule)]).findings
    assert finding.box.iou(Box(310, 825, 590, 875)) > 0.5


def test_given_boxes_are_located_in_order_and_background_has_no_source():
    pair = make_pair(SEED, ["smeared", "misspelt"])
    corner_boxes = Box(2, 700, 60, 760), Box(700, 2, 760, 60)
    background_box = next(box for box in corner_boxes if not pair.subject[box.slices].any())
    findings = tuple(Finding(box, "given", 1, "") for box in [*(defect.box for defect in pair.defects), background_box])
    *located, unlocated = locate_findings(Inspection(pair.generated, (pair.reference,), "defects", findings)).findings
    assert all(f.source.box.iou(defect.reference_box) > 0.7 for f, defect in zip(located, pair.defects, strict=True))
    assert unlocated.source is None


@pytest.mark.parametrize("shape", [(16, 16, 3), (16, 4000, 3), (64, 64, 4)])
def test_empty_reference_gives_no_findings(shape):
    inspection = inspect_image(make_pair(SEED, 0, Size(256, 256)).generated, [np.zeros(shape, np.float32)])
    assert inspection.status in ("no_match", "needs_review")
    assert not inspection.findings


def test_blurred_reference_asks_for_a_sharper_photo():
    inspection = inspect_drawing(render_scene(MISSPELLED_BOTTLE), BOTTLE_REFERENCE.filter(ImageFilter.GaussianBlur(14)))
    assert inspection.status == "needs_review"
    assert "sharper photo" in inspection.reason
    assert all(finding.doubtful for finding in inspection.findings)


def test_sensitivity_out_of_range_is_rejected():
    image = np.zeros((32, 32, 3), np.float32)
    with pytest.raises(CriticError, match="sensitivity"):
        inspect_image(image, [image], sensitivity=2)
