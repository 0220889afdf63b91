"""Masks, boxes, views and transparency as node inputs. Regions are given, so no detector runs."""

import json

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from support.comfyui.graph import NodeError
from support.comfyui.pipeline import (
    DEFECTIVE_IMAGE,
    REFERENCE_IMAGE,
    add_agent,
    add_detect,
    add_find,
    assert_repaired,
    format_boxes,
)
from support.images import BOTTOM, SIZE, TOP, draw_label, get_max_abs_error, make_box_mask, make_texture

from critic_core.imaging.conversion import to_pil
from critic_core.imaging.geometry import Box, Size
from critic_core.imaging.opencv import cv2

pytestmark = pytest.mark.comfy

# A cut-out: the image is transparent outside this box.
BACKGROUND_MASK = 1 - make_box_mask(SIZE, Box(10, 10, 410, 290))
FILE_WRITERS = {
    "my 照片 [1], é.PNG": lambda image, path: image.save(path),
    "rotated.jpg": lambda image, path: image.rotate(90, expand=True).save(path, quality=98, exif=create_exif(6)),
    "cmyk.jpg": lambda image, path: image.convert("CMYK").save(path, quality=98),
    "palette.png": lambda image, path: image.quantize(256).save(path),
    "16-bit.png": lambda image, path: cv2.imwrite(str(path), np.asarray(image, np.uint16)[..., ::-1] * 257),
    "lossless.webp": lambda image, path: image.save(path, lossless=True),
}


def create_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def get_region_boxes(graph, detect):
    return [tuple(region["box"]) for region in json.loads(graph.run(report=detect["report"]).report)["regions"]]


@pytest.mark.parametrize("form", ["one", "batch", "list"])
def test_mask_in_any_form_gives_one_output_with_every_repair(comfy, form):
    graph = comfy.graph()
    masks = [make_box_mask(SIZE, box) for box in (TOP._replace(x1=120), BOTTOM, TOP._replace(x0=100))]
    add_mask = {
        "one": lambda: graph.mask(np.maximum.reduce(masks)),
        "batch": lambda: graph.mask(*masks),
        "list": lambda: graph.values(map(torch.from_numpy, masks)),
    }[form]
    find = add_find(graph, TOP, BOTTOM, boxes="", mask=add_mask())
    composite = graph.node("PatchComposite", crops=find, edited_crops=find["reference_crops"])
    result = graph.run(image=composite[0], mask=composite[1], crops=find[0])
    assert len(result.lists["image"]) == 1
    assert len(result.crops[0].pairs) == 2
    assert get_max_abs_error(result.image[0], REFERENCE_IMAGE) < 0.05
    is_outside = result.mask[0].numpy() == 0
    assert np.array_equal(result.image[0].numpy()[is_outside], DEFECTIVE_IMAGE[is_outside])


@pytest.mark.parametrize("shape", [(64, 64), (1, 64, 64)])
def test_blank_mask_of_load_image_is_ignored(comfy, shape):
    graph = comfy.graph()
    masks = dict.fromkeys(("mask", "reference_mask", "image_mask", "add_mask"), graph.value(torch.zeros(shape)))
    detect = add_detect(graph, boxes=format_boxes(TOP), **masks)
    result = graph.run(findings=detect[0], mask=detect[1], preview=detect[2])
    assert result.findings[0].references[0].shape == REFERENCE_IMAGE.shape
    assert result.findings[0].generated.shape == DEFECTIVE_IMAGE.shape
    assert np.array_equal(result.mask[0], make_box_mask(SIZE, TOP))
    assert get_max_abs_error(result.preview[0], DEFECTIVE_IMAGE) > 0.5


def test_mask_is_rescaled_unless_its_aspect_ratio_differs(comfy):
    graph = comfy.graph()
    noisy_mask = 1 / 255 + 0.976 * make_box_mask(SIZE, TOP).repeat(2, 0).repeat(2, 1)
    assert get_region_boxes(graph, add_detect(graph, mask=graph.mask(noisy_mask))) == [TOP]
    graph = comfy.graph()
    with pytest.raises(NodeError, match=r"300x420.*420x300"):
        get_region_boxes(graph, add_detect(graph, mask=graph.mask(make_box_mask(SIZE, TOP).T)))


def test_boxes_are_ordered_and_clipped_and_must_not_be_empty(comfy):
    graph = comfy.graph()
    linked_boxes = graph.value([[{"x": 400, "y": 280, "width": 90, "height": 90}]])
    detect = add_detect(graph, boxes="170, 78, 36, 46", bounding_boxes=linked_boxes)
    assert get_region_boxes(graph, detect) == [TOP, (400, 280, 420, 300)]
    graph = comfy.graph()
    with pytest.raises(NodeError, match="is empty"):
        get_region_boxes(graph, add_detect(graph, boxes="10, 10, 10, 50"))


@pytest.mark.parametrize("input_names", [["image_mask"], ["mask"], ["image_mask", "mask"]], ids="+".join)
def test_load_image_mask_is_split_into_alpha_and_painted_region(comfy, input_names):
    graph = comfy.graph()
    mask = graph.mask(BACKGROUND_MASK + make_box_mask(SIZE, TOP.pad(6)))
    detect = add_detect(graph, boxes=format_boxes(BOTTOM), **dict.fromkeys(input_names, mask))
    result = graph.run(findings=detect[0], report=detect["report"])
    regions = [(tuple(region["box"]), region["decision"]) for region in json.loads(result.report)["regions"]]
    assert regions == [(BOTTOM, None), (TOP.pad(6), None if "mask" in input_names else "added")]
    assert np.array_equal(result.findings[0].generated[..., 3], 1 - BACKGROUND_MASK)


def test_batch_with_one_transparent_frame_keeps_one_channel_count(comfy):
    graph = comfy.graph()
    images, masks = graph.image(DEFECTIVE_IMAGE, DEFECTIVE_IMAGE), graph.mask(0 * BACKGROUND_MASK, BACKGROUND_MASK)
    result = graph.run(image=add_agent(graph, TOP, image=images, image_mask=masks))
    assert np.array_equal(result.image[..., 3], 1 - np.stack([0 * BACKGROUND_MASK, BACKGROUND_MASK]))


def test_reference_mask_makes_reference_transparent(comfy):
    graph, mask = comfy.graph(), (draw_label(plain=True).mean(2) > 0.5).astype(np.float32)
    find = add_find(graph, TOP, reference=np.zeros_like(REFERENCE_IMAGE), reference_mask=graph.mask(mask))
    crop = graph.run(crop=find["reference_crops"]).crop
    assert crop.shape[-1] == 3
    assert crop.median() > 0.99
    assert crop.min() < 0.01


def test_views_can_differ_in_size(comfy):
    graph, sizes = comfy.graph(), [Size(64, 80), Size(90, 40), Size(50, 50)]
    references = graph.values(torch.from_numpy(make_texture(size))[None] for size in sizes[:2])
    more_views = {"more_views.view0": graph.image(make_texture(sizes[2]))}
    detect = add_detect(graph, reference=references, boxes=format_boxes(TOP), **more_views)
    (findings,) = graph.run(findings=detect[0]).lists["findings"]
    assert [Size.from_image(view) for view in findings[0].references] == sizes


@pytest.mark.parametrize("name", FILE_WRITERS)
def test_file_in_any_encoding_is_repaired_after_load_image(comfy, name):
    FILE_WRITERS[name](to_pil(DEFECTIVE_IMAGE), comfy.base / "input" / name)
    graph = comfy.graph()
    loader = graph.node("LoadImage", image=name)
    image = graph.run(image=add_agent(graph, TOP, image=loader[0], image_mask=loader[1], mask=loader[1])).image[0]
    assert image.shape == DEFECTIVE_IMAGE.shape
    assert_repaired(image, TOP)
