"""Decisions through the API. Regions are given, so no detector runs."""

import io
import json

import numpy as np
import pytest
from PIL import Image
from support.comfyui.graph import NodeError
from support.comfyui.pipeline import (
    DEFECTIVE_IMAGE,
    REFERENCE_IMAGE,
    add_agent,
    add_detect,
    add_repair,
    assert_repaired,
    format_boxes,
)
from support.images import BOTTOM, TOP, draw_label

from critic_core.imaging.conversion import from_pil

pytestmark = pytest.mark.comfy

# The same four points in both images, around BOTTOM.
CORNERS = [[226, 196], [410, 196], [410, 268], [226, 268]]
DECISIONS = {
    "add_boxes": [list(BOTTOM)],
    "reject_boxes": [list(TOP)],
    "accept_boxes": [],
    "corner_pins": [{"generated": CORNERS, "reference": CORNERS, "view": 0}],
}


def add_reviewed_repair(graph, node_type, images, decisions_by_image_id):
    """Return a node that repairs TOP, with a CriticReview before it."""
    decisions = json.dumps(decisions_by_image_id)
    if node_type == "CriticAgent":
        return add_agent(graph, TOP, image=images, decisions=graph.node("CriticReview", decisions=decisions)[1])
    review = graph.node(
        "CriticReview", findings=add_detect(graph, images, boxes=format_boxes(TOP)), decisions=decisions
    )
    return add_repair(graph, graph.node("ReferenceFind", findings=review, resolution=64))


def get_review_items(result, node):
    return list(map(json.loads, result.ui[node.id]["critic_review"]))


@pytest.mark.parametrize("node_type", ["CriticAgent", "CriticVerify"])
def test_review_applies_decisions_only_to_their_image(comfy, node_type):
    graph = comfy.graph()
    node = add_reviewed_repair(graph, node_type, graph.image(DEFECTIVE_IMAGE), {})
    (item,) = get_review_items(graph.run(image=node), node)

    graph, other_image = comfy.graph(), draw_label("LEWQN", "TQNIC")
    images = graph.image(other_image, DEFECTIVE_IMAGE)
    node = add_reviewed_repair(graph, node_type, images, {item["image_id"]: DECISIONS})
    result = graph.run(image=node)
    assert_repaired(result.image[0], TOP)
    assert np.array_equal(result.image[0][BOTTOM.slices], other_image[BOTTOM.slices])
    assert np.array_equal(result.image[1][TOP.slices], DEFECTIVE_IMAGE[TOP.slices])
    assert_repaired(result.image[1], BOTTOM, "TONIC")

    item = get_review_items(result, node)[1]
    assert item["report"]["decisions"] == DECISIONS
    previews = (
        (item["before"], DEFECTIVE_IMAGE),
        (item["after"], result.image[1]),
        (item["references"][0], REFERENCE_IMAGE),
    )
    for file, expected in previews:
        preview = from_pil(Image.open(io.BytesIO(comfy.http.get(f"{comfy.url}/view", params=file).content)))
        assert np.abs(preview - np.asarray(expected)).max() < 0.1


def test_decision_inputs_are_reported_together_with_review_decisions(comfy):
    graph = comfy.graph()
    inputs = {"add_boxes": format_boxes(BOTTOM), "corner_pins": json.dumps(DECISIONS["corner_pins"])}
    detect = add_detect(graph, boxes=format_boxes(TOP), **inputs)
    review = graph.node("CriticReview", findings=detect)
    (item,) = get_review_items(graph.run(findings=review), review)
    assert item["after"] is None
    assert [region["box"] for region in item["report"]["regions"]] == [list(TOP), list(BOTTOM)]

    graph.prompt[review.id]["inputs"]["decisions"] = json.dumps({item["image_id"]: {"reject_boxes": [list(TOP)]}})
    (item,) = get_review_items(graph.run(findings=review), review)
    assert [region["box"] for region in item["report"]["regions"]] == [list(BOTTOM)]
    assert item["report"]["decisions"] == DECISIONS


@pytest.mark.parametrize("text", ["{", "[]", '{"reject_boxes": [[0, 0, 9, 9]]}', '{"id": {"boxes": []}}'])
def test_review_rejects_malformed_decisions(comfy, text):
    graph = comfy.graph()
    with pytest.raises(NodeError, match=r"decisions: .*Expected \{\"IMAGE_ID\""):
        graph.run(decisions=graph.node("CriticReview", decisions=text)[1])
