"""ReferenceFind, PatchComposite and CriticVerify, in a real ComfyUI."""

import json

import numpy as np
import pytest
import torch
from support.comfyui.graph import NodeError
from support.comfyui.pipeline import (
    DEFECTIVE_IMAGE,
    REFERENCE_IMAGE,
    add_agent,
    add_detect,
    add_find,
    add_repair,
    assert_repaired,
    format_boxes,
)
from support.images import (
    BOTTOM,
    SIZE,
    TOP,
    add_alpha,
    draw_label,
    get_max_abs_error,
    make_box_mask,
    make_texture,
)

from critic_core import defaults
from critic_core.crops import crop_padded
from critic_core.imaging.geometry import Box, Size
from critic_core.imaging.resampling import make_pixel_grid, remap_image, resize_image

pytestmark = pytest.mark.comfy

LEVEL = 1 / 255


def composite_edit(comfy, image, edited, box, transform=lambda crop: crop, **options):
    """Return PatchComposite's image when an editor returns its crop of `edited` after `transform`."""
    graph = comfy.graph()
    find = add_find(graph, box, image=image, reference=image)
    (pair,) = graph.run(crops=find).crops[0].pairs
    crop = graph.image(transform(crop_padded(edited, Box(**vars(pair.box)))))
    return graph.run(image=graph.node("PatchComposite", crops=find, edited_crops=crop, **options)).image[0].numpy()


def shift_and_zoom(image, shift=(3, -2), zoom=1.015):
    bounds = Box.from_image(image)
    return remap_image(image, (make_pixel_grid(bounds) - bounds.center - shift) / zoom + bounds.center, "bicubic")


def test_composite_of_list_equals_single_runs(comfy):
    images = [add_alpha(draw_label("LEWQN", size=Size(420 + 31 * index, 300 + 7 * index)), 1) for index in range(3)]

    def composite_list(items):
        graph = comfy.graph()
        find = add_find(graph, TOP, image=graph.values(torch.from_numpy(image)[None] for image in items))
        composite = graph.node("PatchComposite", crops=find, edited_crops=find["reference_crops"])
        return graph.run(image=composite).lists["image"]

    for result, image in zip(composite_list(images), images, strict=True):
        assert torch.equal(result, composite_list([image])[0])
        assert result.shape[1:] == image.shape
        assert get_max_abs_error(result[0, ..., :3], REFERENCE_IMAGE, TOP) < 0.05


def test_composite_does_not_quantize_to_8_bits(comfy):
    graph, ramp = comfy.graph(), np.tile(np.linspace(0, 1, 4096, dtype=np.float32)[None, :, None], (64, 1, 3))
    find = add_find(graph, Box(2000, 20, 2040, 40), image=ramp, reference=ramp)
    composite = graph.node("PatchComposite", crops=find, edited_crops=find["image_crops"])
    assert get_max_abs_error(graph.run(image=composite).image[0], ramp) < 0.25 / 4095


def test_composite_removes_tint_and_keeps_recolored_logo(comfy):
    image, logo = make_texture(Size(300, 240)), Box(120, 90, 180, 150)
    expected = image.copy()
    image[logo.slices], expected[logo.slices] = (0.1, 0.2, 0.8), (0.8, 0.1, 0.1)
    result = composite_edit(comfy, image, expected, logo, lambda crop: crop * np.float32([1.06, 0.97, 0.9]) + 0.02)
    assert np.abs(result - expected)[make_box_mask(Size.from_image(image), logo) == 0].max() <= LEVEL
    assert get_max_abs_error(result, expected, logo) < 0.02


def test_composite_realigns_patch_within_half_pixel(comfy):
    def get_mean_error(image):
        return np.abs(image - REFERENCE_IMAGE)[TOP.slices].mean()

    result = composite_edit(comfy, draw_label("LEWQN"), REFERENCE_IMAGE, TOP, shift_and_zoom)
    assert get_mean_error(result) < get_mean_error(shift_and_zoom(REFERENCE_IMAGE, (0.5, 0), 1))


def test_composite_keeps_wider_word_whole_under_wide_feather(comfy):
    image, edited = (np.full((120, 200, 3), 0.9, np.float32) for _ in range(2))
    image[50:62, 80:120:3], edited[50:62, 81:130:4] = 0.1, 0.1
    result = composite_edit(comfy, image, edited, Box(80, 50, 120, 62), feather=48)
    assert get_max_abs_error(result, edited) <= 2 * LEVEL


@pytest.mark.parametrize("image_has_alpha", [False, True])
@pytest.mark.parametrize("patch_has_alpha", [False, True])
def test_composite_keeps_channels_and_alpha(comfy, image_has_alpha, patch_has_alpha):
    image = add_alpha(DEFECTIVE_IMAGE, np.linspace(1, 0.9, SIZE.width)) if image_has_alpha else DEFECTIVE_IMAGE
    result = composite_edit(comfy, image, add_alpha(REFERENCE_IMAGE, 1) if patch_has_alpha else REFERENCE_IMAGE, TOP)
    assert np.array_equal(result[..., 3:], image[..., 3:])
    assert get_max_abs_error(result[..., :3], REFERENCE_IMAGE, TOP) < 0.08


def test_composite_rejects_wrong_crop_count(comfy):
    graph = comfy.graph()
    find = add_find(graph, TOP, BOTTOM)
    with pytest.raises(NodeError, match="edited_crops=1, crops=2"):
        graph.run(image=graph.node("PatchComposite", crops=find, edited_crops=graph.image(REFERENCE_IMAGE)))


def test_reason_for_skipped_patch_reaches_notes_and_report(comfy):
    graph = comfy.graph()
    find = add_find(graph, TOP)
    composite = graph.node("PatchComposite", crops=find, edited_crops=graph.image(make_texture(Size(64, 200))))
    verify = graph.node("CriticVerify", crops=find, edited=composite)
    result = graph.run(image=composite, notes=composite[2], report=verify["report"])
    report = json.loads(result.report)
    assert np.array_equal(result.image[0], DEFECTIVE_IMAGE)
    assert "not the shape of its crop" in result.notes
    assert "not the shape of its crop" in report["reason"]
    assert (report["status"], report["engine"]) == ("needs_review", "external")


def test_verify_reports_same_result_as_agent(comfy):
    """The second box has nothing to transfer, so both must give the transfer's own reason."""
    graph, blank_box = comfy.graph(), Box(30, 200, 120, 260)
    verify = add_repair(graph, add_find(graph, TOP, blank_box))
    result = graph.run(verify=verify["report"], agent=add_agent(graph, TOP, blank_box, rounds=1)["report"])
    summaries = [
        (
            report["status"],
            report["engine"],
            [(each["verdict"], each["attempts"][0]["reason"]) for each in report["regions"]],
        )
        for report in map(json.loads, (result.verify, result.agent))
    ]
    assert summaries[0] == summaries[1]
    assert summaries[0][:2] == ("needs_review", "transfer")
    assert [verdict for verdict, _ in summaries[0][2]] == ["fixed", "rolled_back"]


def test_verify_reports_external_engine_after_another_node(comfy):
    graph = comfy.graph()
    find = add_find(graph, TOP)
    composite = graph.node("PatchComposite", crops=find, patches=graph.node("DetailTransfer", crops=find))
    copy = graph.node("ImageInvert", image=graph.node("ImageInvert", image=composite))
    report = json.loads(graph.run(report=graph.node("CriticVerify", crops=find, edited=copy)["report"]).report)
    assert (report["status"], report["engine"]) == ("fixed", "external")


@pytest.mark.parametrize("is_redrawn", [False, True])
def test_verify_keeps_good_edit_and_reverts_the_rest(comfy, is_redrawn):
    edited = draw_label("LEMON", "XKZHW")
    edited[270:290, 20:60] = 0
    if is_redrawn:
        edited = (crop_padded(edited, Box.from_image(edited).translate(2, -1)) * 0.95 + 0.02).repeat(2, 0).repeat(2, 1)
    graph = comfy.graph()
    verify = graph.node("CriticVerify", crops=add_find(graph, TOP, BOTTOM), edited=graph.image(edited))
    result = graph.run(image=verify["image"], layer=verify["layer"], sheet=verify["sheet"])
    image, layer = result.image[0].numpy(), result.layer[0].numpy()
    assert np.abs(image - REFERENCE_IMAGE)[TOP.slices].mean() <= 0.02 * is_redrawn
    assert np.array_equal(image[150:], DEFECTIVE_IMAGE[150:])
    assert get_max_abs_error(DEFECTIVE_IMAGE + (layer[..., :3] - DEFECTIVE_IMAGE) * layer[..., 3:], image) < 1e-5
    assert len(result.sheet) == 1
    (report,) = comfy.get_outputs(result.events[-1]["data"]["prompt_id"])[verify.id]["critic_report"]
    assert (report["format"], report["status"]) == (1, "needs_review")
    assert [region["verdict"] for region in report["regions"]] == ["fixed", "rolled_back"]


def test_agent_changes_nothing_far_from_finding_in_large_image(comfy):
    image, box = make_texture(Size(101, 67)).repeat(21, 0).repeat(21, 1), TOP.translate(1501, 877)
    image[Box.from_image(DEFECTIVE_IMAGE).translate(1501, 877).slices] = DEFECTIVE_IMAGE
    graph = comfy.graph()
    result = graph.run(image=add_agent(graph, box, image=image, reference_boxes=format_boxes(TOP), feather=48))
    assert_repaired(result.image[0], box)
    is_far = make_box_mask(Size.from_image(image), box.pad(defaults.MAX_REACH)) == 0
    assert np.array_equal(result.image[0].numpy()[is_far], image[is_far])


@pytest.mark.parametrize("input_name", ["scale", "upscaled"])
def test_scale_renders_text_at_new_size(comfy, input_name):
    small_image, small_box = resize_image(DEFECTIVE_IMAGE, SIZE.scale(0.5)), Box(*(edge // 2 for edge in TOP))
    graph = comfy.graph()
    inputs = {input_name: 2.0 if input_name == "scale" else graph.image(resize_image(small_image, SIZE))}
    inputs["reference_boxes"] = format_boxes(TOP)
    detect = add_detect(graph, small_image, boxes=format_boxes(small_box))
    verify = add_repair(graph, graph.node("ReferenceFind", findings=detect, resolution=64, **inputs))
    for node in verify, add_agent(graph, small_box, image=small_image, **inputs):
        result = graph.run(image=node["image"], report=node["report"])
        assert result.image[0].shape == REFERENCE_IMAGE.shape
        assert json.loads(result.report)["scale"] == 2
        assert_repaired(result.image[0], TOP)
