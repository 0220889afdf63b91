"""Faults that are common in similar tools, through the command."""

import json
from pathlib import Path

import numpy as np
import pytest
from support.comfyui.pipeline import assert_repaired, format_boxes
from support.comfyui.workflows import GENERATED_PATH, REFERENCE_PATH
from support.images import SIZE, TOP, add_alpha, draw_label, make_box_mask, make_texture, read_text
from support.models import files

from critic_core import defaults, images
from critic_core.cli import main
from critic_core.datasets.synthetic.pairs import make_pair
from critic_core.imaging.conversion import to_gray
from critic_core.imaging.geometry import Box, Size
from critic_core.ocr.recognition import normalize_text

DEFECTIVE_IMAGE = draw_label("LEWQN")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images.write("reference.png", draw_label())
    images.write("defective.png", DEFECTIVE_IMAGE)


def run_command(*arguments):
    """Return the lines of the report."""
    main([*map(str, arguments), "--report", "report.jsonl", "--restart"])
    return [json.loads(line) for line in Path("report.jsonl").read_text().splitlines()]


def test_fix_repairs_text_without_box():
    pair = make_pair(3, ["garbled"], height=0.8)
    images.write("product.png", pair.reference)
    images.write("scene.png", pair.generated)
    assert main(["fix", "product.png", "scene.png"]) == 0
    (defect,) = pair.defects
    assert normalize_text(defect.text) not in read_text(pair.generated, defect.box)
    assert normalize_text(defect.text) in read_text(images.read("scene.fixed.png").pixels, defect.box)


def test_fix_changes_nothing_far_from_finding_in_large_image():
    image, box = make_texture(Size(101, 67)).repeat(41, 0).repeat(41, 1), TOP.translate(3001, 1777)
    image[Box.from_image(DEFECTIVE_IMAGE).translate(3001, 1777).slices] = DEFECTIVE_IMAGE
    images.write("large.png", image)
    regions = "--box", format_boxes(box), "--reference-box", format_boxes(TOP)
    run_command("fix", "reference.png", "large.png", *regions)
    before, after = images.read("large.png").pixels, images.read("large.fixed.png").pixels
    assert_repaired(after, box)
    after[box.pad(defaults.MAX_REACH).slices] = before[box.pad(defaults.MAX_REACH).slices]
    assert np.array_equal(after, before)


def test_check_rescales_mask_ignores_blank_mask_and_names_mismatched_sizes():
    def check_with_mask(mask, *options):
        images.write("mask.png", mask)
        return run_command("check", "reference.png", "defective.png", "--mask", "mask.png", *options)[0]

    mask, source = make_box_mask(SIZE, TOP), ("--reference-box", format_boxes(TOP))
    rescaled = check_with_mask(mask.repeat(2, 0).repeat(2, 1), *source)
    blank = check_with_mask(np.zeros((64, 64)), "--box", format_boxes(TOP), *source)
    for line in rescaled, blank:
        assert [region["box"] for region in line["regions"]] == [list(TOP)]
    error = check_with_mask(mask.T.copy())["error"]
    assert "300x420" in error
    assert "420x300" in error


def test_check_locates_black_artwork_regardless_of_hidden_colors():
    alpha = np.clip((0.8 - to_gray(draw_label(text_color=(0, 0, 0)))) * 2.5, 0, 1).round()
    boxes = []
    for hidden_value in (0, 1):
        images.write(f"art{hidden_value}.png", add_alpha(np.dstack([hidden_value * (1 - alpha)] * 3), alpha))
        (line,) = run_command("check", f"art{hidden_value}.png", "defective.png", "--box", format_boxes(TOP))
        boxes.append(line["regions"][0]["reference_box"])
    assert boxes[0] == boxes[1]
    assert Box(*boxes[0]).iou(TOP) > 0.5


def test_fix_leaves_correct_image_and_other_product_unchanged():
    pair = make_pair(3, 0, height=0.8)
    images.write("product.png", pair.reference)
    images.write("scenes/correct.png", pair.generated)
    images.write("scenes/tin.png", images.read(GENERATED_PATH).pixels)
    lines = run_command("fix", "product.png", "scenes", "-o", "out")
    assert [(line["status"], line["rounds"]) for line in lines] == [("clean", 0), ("no_match", 0)]
    for line in lines:
        assert np.array_equal(images.read(line["output"]).pixels, images.read(line["generated"]).pixels)


def test_fix_names_swapped_and_truncated_weights(capsys):
    lora, encoder = files.get_lora_path("narrow"), files.get_small_detail_encoder_path()
    Path("cut.safetensors").write_bytes(lora.read_bytes()[:-999])
    for first, second in (encoder, lora), (Path("cut.safetensors"), encoder):
        weights = "--base", files.get_kontext_directory("narrow"), "--lora", first, "--detail-encoder", second
        assert main(["fix", "reference.png", "defective.png", *map(str, weights)]) == 2
        assert first.name in capsys.readouterr().err
        assert not Path("defective.fixed.png").exists()


def test_rejected_automatic_finding_stays_unchanged_and_needs_no_review():
    emblem, text = Box(385, 305, 535, 450), Box(339, 537, 587, 583)
    options = "-o", "out.png", "--reject-boxes", format_boxes(emblem)
    (line,) = run_command("fix", REFERENCE_PATH, GENERATED_PATH, *options)
    assert line["status"] == "fixed"
    assert [Box(*region["box"]).iou(text) > 0.7 for region in line["regions"]] == [True]
    assert np.array_equal(*(images.read(path).samples[emblem.slices] for path in ("out.png", GENERATED_PATH)))
