"""The user's decisions, on drawn labels with a fake detector."""

import json
from dataclasses import replace

import numpy as np
import pytest
from support.images import BOTTOM, SIZE, TOP, FakeEditor, draw_label, get_max_abs_error, make_box_mask, make_inspection

from critic_core import agent
from critic_core.agent.decisions import apply_decisions, match_findings, parse_decisions
from critic_core.api import Critic, CriticError
from critic_core.imaging.geometry import Box
from critic_core.imaging.opencv import cv2
from critic_core.regions import Finding

REFERENCE, DEFECTIVE = draw_label(), draw_label("LEWQN", "TQNIG")
BOTH_BOXES = {"boxes": [TOP, BOTTOM], "reference_boxes": [TOP, BOTTOM]}


def create_detection(*boxes, status="defects", reason="", doubtful=False):
    inspection = make_inspection(DEFECTIVE, REFERENCE, *boxes)
    findings = tuple(replace(finding, kind="text", doubtful=doubtful) for finding in inspection.findings)
    return replace(inspection, findings=findings, status=status, reason=reason)


def decide(inspection, **decisions):
    return apply_decisions(inspection, parse_decisions(DEFECTIVE, [REFERENCE], **decisions))


def get_boxes(inspection):
    return [finding.box for finding in inspection.findings]


@pytest.mark.parametrize("decision", [{"add_boxes": [BOTTOM]}, {"add_mask": make_box_mask(SIZE, BOTTOM)}])
def test_added_region_joins_automatic_findings(decision):
    inspection = decide(create_detection(TOP), **decision)
    assert [(each.box, each.decision) for each in inspection.findings] == [(TOP, None), (BOTTOM, "added")]


def test_added_region_replaces_only_findings_under_its_outline():
    assert get_boxes(decide(create_detection(TOP), add_boxes=[TOP.pad(5)])) == [TOP.pad(5)]
    ring = make_box_mask(SIZE, TOP.pad(20)) - make_box_mask(SIZE, TOP.pad(5))
    assert get_boxes(decide(create_detection(TOP), add_mask=ring)) == [TOP, TOP.pad(20)]


@pytest.mark.parametrize(
    ("box", "expected_indices"),
    [
        (Box(100, 100, 200, 120), [0]),
        (Box(108, 96, 210, 118), [0]),
        (Box(100, 100, 130, 120), [0]),
        (Box(90, 90, 210, 150), [0, 1]),
        (Box(190, 100, 290, 120), []),
    ],
    ids=["equal", "shifted", "one word", "both lines", "slight overlap"],
)
def test_findings_are_matched_by_overlap(box, expected_indices):
    findings = [Finding(Box(100, top, 200, top + 20), "text", 1, "") for top in (100, 122)]
    assert match_findings(findings, [box]) == {findings[index] for index in expected_indices}


@pytest.mark.parametrize(
    ("detection", "decisions", "expected_status"),
    [
        (create_detection(TOP), {"reject_boxes": [TOP]}, "clean"),
        (create_detection(TOP, BOTTOM), {"reject_boxes": [TOP]}, "defects"),
        (create_detection(TOP, reason="an element is unverified"), {"reject_boxes": [TOP]}, "needs_review"),
        (create_detection(TOP, status="needs_review", doubtful=True), {"accept_boxes": [TOP]}, "defects"),
        (create_detection(TOP, status="needs_review", doubtful=True), {"reject_boxes": [TOP]}, "clean"),
        (make_inspection(DEFECTIVE, REFERENCE, TOP), {"reject_boxes": [TOP]}, "needs_review"),
        (create_detection(status="clean"), {"add_boxes": [TOP]}, "defects"),
        (create_detection(status="no_match"), {"reject_boxes": [TOP]}, "no_match"),
    ],
)
def test_decisions_update_status(detection, decisions, expected_status):
    assert decide(detection, **decisions).status == expected_status


def test_rejection_keeps_order_of_reference_boxes():
    result = Critic().fix(REFERENCE, DEFECTIVE, reject_boxes=[TOP], **BOTH_BOXES)
    assert [(each["reference_box"], each["verdict"]) for each in result.report()["regions"]] == [([*BOTTOM], "fixed")]
    assert get_max_abs_error(result.image, DEFECTIVE, TOP) == 0


def test_neighboring_repair_leaves_rejected_pixels():
    corrector = agent.critic(FakeEditor(REFERENCE), 128)
    word, rejected = Box(TOP.x0, TOP.y0, 112, TOP.y1), Box(113, TOP.y0, TOP.x1, TOP.y1)
    hints = {"boxes": [word], "reference_boxes": [word], "accept_boxes": [word]}
    assert get_max_abs_error(Critic(corrector=corrector).fix(REFERENCE, DEFECTIVE, **hints).image, DEFECTIVE, rejected)
    result = Critic(corrector=corrector).fix(REFERENCE, DEFECTIVE, reject_boxes=[rejected], **hints)
    assert get_max_abs_error(result.image, DEFECTIVE, word) > 0.2
    assert get_max_abs_error(result.image, DEFECTIVE, rejected) == 0


def test_accept_applies_rolled_back_repair():
    critic = Critic(corrector=agent.critic(FakeEditor(draw_label("LXXXN", "TXXXC")), 128), rounds=1)
    result = critic.fix(REFERENCE, DEFECTIVE, accept_boxes=[TOP], **BOTH_BOXES)
    report = json.loads(json.dumps(result.report()))
    assert [(each["verdict"], each["decision"]) for each in report["regions"]] == [
        ("accepted", "accepted"),
        ("rolled_back", None),
    ]
    assert report["decisions"] == {"add_boxes": [], "reject_boxes": [], "accept_boxes": [[*TOP]], "corner_pins": []}
    assert get_max_abs_error(result.image, DEFECTIVE, TOP) > 0.2
    assert get_max_abs_error(result.image, DEFECTIVE, BOTTOM) == 0


def test_corner_pins_locate_region_in_perspective():
    label_corners = Box(0, 0, *SIZE).corners.astype(np.float32)
    reference_corners = np.float32([[60, 20], [800, 90], [780, 560], [30, 620]])
    homography = cv2.getPerspectiveTransform(label_corners, reference_corners)
    reference = cv2.warpPerspective(REFERENCE, homography, (840, 640))
    pin = {"generated": label_corners.tolist(), "reference": reference_corners.tolist()}
    result = Critic().fix(reference, DEFECTIVE, boxes=[TOP], corner_pins=[pin])
    (region,) = result.report()["regions"]
    expected_box = Box.from_points(cv2.perspectiveTransform(TOP.corners[None], homography))
    assert (region["reference_box"], region["decision"], region["verdict"]) == ([*expected_box], "pinned", "fixed")
    assert np.abs(result.image - REFERENCE)[TOP.slices].mean() < np.abs(DEFECTIVE - REFERENCE)[TOP.slices].mean() / 2


@pytest.mark.parametrize(
    ("decision", "message"),
    [
        ({"reject_boxes": [[1, 2, 3]]}, "reject_boxes: .* not four numbers"),
        ({"add_boxes": "900,900,950,950"}, "add_boxes: .* 420x300"),
        ({"corner_pins": "{"}, "corner_pins: invalid JSON"),
        ({"corner_pins": [{"generated": TOP.corners}]}, "corner_pins: expected"),
        ({"corner_pins": [{"generated": TOP.corners[[0, 2, 1, 3]], "reference": TOP.corners}]}, "not a convex"),
        ({"corner_pins": [{"generated": TOP.corners, "reference": TOP.corners, "view": 1}]}, "view=1"),
    ],
)
def test_invalid_decision_names_parameter(decision, message):
    with pytest.raises(CriticError, match=message):
        parse_decisions(DEFECTIVE, [REFERENCE], **decision)
