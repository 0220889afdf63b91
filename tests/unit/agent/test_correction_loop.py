import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from support.images import BOTTOM, TOP, FakeEditor, draw_label, get_max_abs_error, make_inspection

from critic_core import agent
from critic_core.agent.correction_loop import CorrectionLoop
from critic_core.agent.correctors import TRANSFER, transfer_all
from critic_core.agent.outcome import apply_verified_patches
from critic_core.api import Critic
from critic_core.detection import detector
from critic_core.errors import CriticError
from critic_core.imaging.conversion import to_pil
from critic_core.imaging.geometry import Box
from critic_core.regions import Correspondence, Element, RejectedPatch, Surface
from critic_core.utils.progress import observe_progress

REFERENCE = draw_label()
DEFECTIVE = draw_label("LEWQN", "TQNIG")
TOP_REPAIRED = draw_label("LEMON", "XKZHW")
GARBLED = draw_label("HXKZV", "XKZHW")
BOXES = {"boxes": [TOP, BOTTOM], "reference_boxes": [TOP, BOTTOM]}


def list_attempts(region):
    return [(attempt.engine, attempt.way, attempt.kept) for attempt in region.attempts]


def make_registered_inspection(generated, *boxes, kind="appearance"):
    inspection = make_inspection(generated, REFERENCE, *boxes)
    findings = tuple(replace(finding, kind=kind) for finding in inspection.findings)
    return replace(inspection, findings=findings, status="defects" if boxes else "clean", subject=Box(0, 0, 420, 300))


@pytest.fixture
def reinspection_boxes(monkeypatch):
    """The boxes that each successive inspection of a repaired image reports. Later inspections are clean."""
    queue = []

    def reinspect_image(inspection, generated, changed_boxes, *, sensitivity):
        return make_registered_inspection(generated, *(queue.pop(0) if queue else ()))

    monkeypatch.setattr(detector, "reinspect_image", reinspect_image)
    return queue


def test_fix_retries_only_failed_regions_with_next_strategy():
    editor = FakeEditor(TOP_REPAIRED, GARBLED, draw_label("HXKZV", "TONIC"))
    result = Critic(corrector=agent.critic(editor), seed=40).fix(REFERENCE, DEFECTIVE, tag="T-shirt (red)", **BOXES)
    first, second, third = editor.calls
    assert [(call["seed"], call["tag"]) for call in editor.calls] == [(seed, "T-shirt (red)") for seed in (40, 41, 42)]
    assert [each.box for call in (second, third) for pair in call["pairs"] for each in pair.findings] == [BOTTOM] * 2
    assert second["pairs"][0].box.area > first["pairs"][1].box.area
    assert second["image"][BOTTOM.slices].any()
    assert not third["image"][BOTTOM.slices].any()
    assert result.status == "fixed"
    assert get_max_abs_error(result.image, REFERENCE) < 0.01
    assert np.array_equal(result.image[result.mask == 0], DEFECTIVE[result.mask == 0])
    assert json.loads(json.dumps(result.report()))["rounds"] == 3


def test_fix_returns_input_when_all_rounds_fail():
    editor = FakeEditor(GARBLED)
    result = Critic(corrector=agent.critic(editor), rounds=4).fix(REFERENCE, DEFECTIVE, **BOXES)
    assert len(editor.calls) == 4
    assert {attempt.engine for attempt in result.regions[0].attempts} == {"kontext"}
    assert result.status == "needs_review"
    assert np.array_equal(result.image, DEFECTIVE)
    assert not result.mask.any()


def make_inspection_with_suspect(bottom_word, probability):
    """Return an inspection with a defect in TOP, and an element in BOTTOM that passed the detector."""
    source = Correspondence.from_boxes(BOTTOM, 0, BOTTOM)
    element = Element(BOTTOM, 0, BOTTOM, "text", "matches", defect_probability=probability, source=source)
    return replace(make_registered_inspection(draw_label("LEWQN", bottom_word), TOP), elements=(element,))


@pytest.mark.usefixtures("reinspection_boxes")
@pytest.mark.parametrize(
    ("bottom_word", "probability", "expected_boxes"),
    [("TXNKG", 0.3, [TOP, BOTTOM]), ("TXNKG", 0.02, [TOP]), ("TONIC", 0.3, [TOP])],
)
def test_fix_redraws_only_suspects_that_differ(bottom_word, probability, expected_boxes):
    inspection = make_inspection_with_suspect(bottom_word, probability)
    outcome = CorrectionLoop(TRANSFER).run(inspection, "can")
    assert [region.finding.box for region in outcome.regions] == expected_boxes
    assert outcome.mask[BOTTOM.slices].any() == (BOTTOM in expected_boxes)
    assert outcome.status == "fixed"


@pytest.mark.usefixtures("reinspection_boxes")
def test_generative_corrector_leaves_suspects_unchanged():
    outcome = CorrectionLoop(agent.critic(FakeEditor(REFERENCE))).run(make_inspection_with_suspect("TXNKG", 0.3), "can")
    assert [region.verdict for region in outcome.regions] == ["fixed"]
    assert not outcome.mask[BOTTOM.slices].any()


def test_fix_reports_fallback_engine():
    critic = Critic(corrector=agent.critic(FakeEditor(TOP_REPAIRED)), rounds=1, fallback=TRANSFER)
    result = critic.fix(REFERENCE, DEFECTIVE, **BOXES)
    assert list_attempts(result.regions[0]) == [("kontext", "as found", True)]
    assert list_attempts(result.regions[1]) == [("kontext", "as found", False), ("transfer", "as found", True)]


def test_cascade_skips_editor_when_transfer_succeeds():
    editor = FakeEditor(REFERENCE)
    result = Critic(corrector=agent.create_cascade(agent.critic(editor))).fix(REFERENCE, DEFECTIVE, **BOXES)
    assert (result.status, result.engine, editor.calls) == ("fixed", "cascade", [])


def test_cascade_packs_failed_regions_into_one_crop(monkeypatch):
    def reject_all(inspection, is_wider):
        return [RejectedPatch((finding,), finding.box, "declined", "transfer") for finding in inspection.findings]

    monkeypatch.setattr("critic_core.transfer.corrector.propose_transfers", reject_all)
    editor = FakeEditor(REFERENCE)
    result = Critic(corrector=agent.create_cascade(agent.critic(editor)), rounds=1).fix(REFERENCE, DEFECTIVE, **BOXES)
    assert [len(call["pairs"]) for call in editor.calls] == [1]
    assert [attempt.engine for attempt in result.regions[0].attempts] == ["transfer", "transfer", "kontext"]
    assert result.status == "fixed"


@pytest.mark.parametrize(
    ("boxes", "kind", "expected_status", "expected_verdicts"),
    [
        ([], "appearance", "fixed", ["fixed"]),
        ([BOTTOM], "appearance", "fixed", ["fixed", "fixed"]),
        ([TOP], "appearance", "needs_review", ["improved"]),
        ([BOTTOM], "given", "needs_review", ["fixed"]),
    ],
)
def test_loop_status_follows_reinspection(reinspection_boxes, boxes, kind, expected_status, expected_verdicts):
    reinspection_boxes.append(boxes)
    inspection = make_registered_inspection(DEFECTIVE, TOP, kind=kind)
    outcome = CorrectionLoop(agent.critic(FakeEditor(REFERENCE))).run(inspection, "can")
    assert outcome.status == expected_status
    assert [region.verdict for region in outcome.regions] == expected_verdicts


def test_loop_reinspects_after_last_round(reinspection_boxes):
    reinspection_boxes.append([BOTTOM])
    outcome = CorrectionLoop(TRANSFER, 1).run(make_registered_inspection(DEFECTIVE, TOP), "can")
    assert outcome.status == "needs_review"


@pytest.mark.parametrize(("boxes", "expected_status"), [([], "fixed"), ([BOTTOM], "needs_review")])
def test_apply_verified_patches_status_follows_reinspection(reinspection_boxes, boxes, expected_status):
    reinspection_boxes.append(boxes)
    inspection = make_registered_inspection(DEFECTIVE, TOP)
    outcome = apply_verified_patches(inspection, transfer_all(inspection))
    assert (outcome.status, outcome.engine) == (expected_status, "transfer")


def test_apply_verified_patches_reports_rejection_reason():
    inspection = make_inspection(DEFECTIVE, REFERENCE, TOP)
    outcome = apply_verified_patches(inspection, [RejectedPatch(inspection.findings, TOP, "too small", "transfer")])
    assert [(attempt.engine, attempt.reason) for attempt in outcome.regions[0].attempts] == [("transfer", "too small")]


def test_loop_paints_only_product_surface():
    surface_box = Box(0, 0, 166, 300)
    inspection = make_inspection(DEFECTIVE, REFERENCE, TOP)
    inspection = replace(inspection, surfaces=(Surface(surface_box, np.ones((300, 166), np.float32)),))
    outcome = CorrectionLoop(agent.critic(FakeEditor(REFERENCE))).run(inspection, "can")
    assert outcome.mask[surface_box.slices].any()
    assert not outcome.mask[:, surface_box.x1 :].any()


def test_loop_skips_doubtful_finding():
    inspection = make_inspection(DEFECTIVE, REFERENCE, TOP)
    inspection = replace(inspection, findings=(replace(inspection.findings[0], doubtful=True),))
    editor = FakeEditor(REFERENCE)
    outcome = CorrectionLoop(agent.critic(editor)).run(inspection, "can")
    assert not editor.calls
    assert outcome.status == "needs_review"
    assert outcome.regions[0].verdict == "doubtful"


def test_loop_stops_when_progress_callback_raises():
    def cancel_verification(stage, fraction):
        if stage == "verify":
            raise InterruptedError

    with pytest.raises(InterruptedError), observe_progress(cancel_verification):
        CorrectionLoop(TRANSFER).run(make_inspection(DEFECTIVE, REFERENCE, TOP), "can")


def test_result_layer_over_input_equals_image():
    result = Critic(corrector=agent.critic(FakeEditor(REFERENCE))).fix(REFERENCE, DEFECTIVE, **BOXES)
    merged = Image.alpha_composite(to_pil(DEFECTIVE).convert("RGBA"), to_pil(result.layer()))
    assert get_max_abs_error(np.asarray(merged)[..., :3] / 255, result.image) <= 1.5 / 255


def test_result_sheet_grows_with_region_count():
    critic = Critic(corrector=agent.critic(FakeEditor(REFERENCE)))
    one_region = critic.fix(REFERENCE, DEFECTIVE, boxes=[TOP], reference_boxes=[TOP])
    assert len(critic.fix(REFERENCE, DEFECTIVE, **BOXES).sheet()) > len(one_region.sheet())


def test_fix_accepts_files_pil_images_and_arrays(tmp_path):
    to_pil(DEFECTIVE).save(tmp_path / "input.png")
    inputs = (tmp_path / "input.png", to_pil(DEFECTIVE), np.asarray(to_pil(DEFECTIVE)), DEFECTIVE.astype(np.float64))
    results = [Critic(corrector=agent.critic(FakeEditor(REFERENCE))).fix([REFERENCE], each, **BOXES) for each in inputs]
    assert all(np.array_equal(result.image, results[0].image) for result in results)
    results[1].save(tmp_path / "output.png")
    assert np.array_equal(Image.open(tmp_path / "output.png"), to_pil(results[0].image))
    with pytest.raises(CriticError, match="input"):
        results[0].save(tmp_path / "." / "input.png")


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (DEFECTIVE * 255, "222"),
        (DEFECTIVE * np.nan, "nan"),
        (DEFECTIVE.transpose(2, 0, 1), "shape"),
        (DEFECTIVE[:4], "420x4"),
    ],
)
def test_check_rejects_invalid_array(array, message):
    with pytest.raises(CriticError, match=message):
        Critic().check(REFERENCE, array)
