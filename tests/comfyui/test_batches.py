"""Batches of candidates, with the real detector."""

import json

import numpy as np
import pytest
import torch
from support.comfyui.graph import NodeError
from support.comfyui.pipeline import add_detect, add_repair
from support.images import draw_label, read_text
from support.models import graphs

from critic_core.datasets.synthetic.pairs import make_pair
from critic_core.imaging.geometry import Size
from critic_core.imaging.resampling import resize_image
from critic_core.ocr.recognition import normalize_text

pytestmark = pytest.mark.comfy


@pytest.fixture(scope="module")
def pairs():
    """One scene with 2, 0 and 1 defects."""
    return [make_pair(3, ["garbled"] * count, height=0.8) for count in (2, 0, 1)]


def test_batch_equals_single_runs_and_best_candidate_is_selected(comfy, pairs):
    def repair_batch(batch):
        graph = comfy.graph()
        images = graph.image(*(pair.generated for pair in batch))
        detect = add_detect(graph, images, pairs[0].reference)
        verify = add_repair(graph, graph.node("ReferenceFind", findings=detect, resolution=64))
        best = graph.node("CriticSelectBest", image=images, report=detect["report"])
        return graph.run(
            image=verify,
            report=verify["report"],
            findings=detect,
            best_image=best[0],
            best_report=best[1],
            best_index=best[2],
        )

    result = repair_batch(pairs)
    assert [len(inspection.findings) for inspection in result.findings] == [2, 0, 1]
    reports = list(map(json.loads, result.report.splitlines()))
    assert [(each["status"], each["engine"]) for each in reports] == [
        (status, "transfer") for status in ("fixed", "clean", "fixed")
    ]
    assert np.array_equal(result.image[1], pairs[1].generated)
    for image, pair in zip(result.image, pairs, strict=True):
        for defect in pair.defects:
            assert normalize_text(defect.text) not in read_text(pair.generated, defect.box)
            assert normalize_text(defect.text) in read_text(image, defect.box)
    assert np.array_equal(repair_batch(pairs[2:]).image[0], result.image[2])
    assert (result.best_index, json.loads(result.best_report)["status"]) == (1, "clean")
    assert np.array_equal(result.best_image, pairs[1].generated[None])


def test_agent_loads_no_model_for_correct_image_or_other_product(comfy, pairs):
    correct = pairs[1]
    images = np.stack([correct.generated, resize_image(draw_label(), Size.from_image(correct.generated))])
    graph = comfy.graph()
    models = {name: link for name, link in vars(graphs.add_loaders(graph)).items() if name != "base"}
    agent = graph.node("CriticAgent", image=graph.image(*images), reference=graph.image(correct.reference), **models)
    result = graph.run(image=agent["image"])
    assert [report["status"] for report in result.ui[agent.id]["critic_report"]] == ["clean", "no_match"]
    assert np.array_equal(result.image, images)
    assert {"UNETLoader", "LoadCriticLoRA"}.isdisjoint(result.ran)


def test_select_best_ranks_list_by_fidelity(comfy):
    graph = comfy.graph()
    images = graph.values(torch.full((1, 16, 16 + index, 3), index / 4) for index in range(3))
    scores = ("needs_review", 0.2), ("needs_review", 0.7), ("no_match", None)
    reports = graph.values(json.dumps({"status": status, "fidelity": fidelity}) for status, fidelity in scores)
    best = graph.node("CriticSelectBest", image=images, report=reports)
    result = graph.run(image=best[0], index=best[2])
    assert result.index == 1
    assert torch.equal(result.image, torch.full((1, 16, 17, 3), 0.25))


@pytest.mark.parametrize(("report", "message"), [("", "image=1, report=0"), ("fixed", "got 'fixed'"), ("[]", "got")])
def test_select_best_rejects_other_text(comfy, report, message):
    graph = comfy.graph()
    with pytest.raises(NodeError, match=message):
        graph.run(best=graph.node("CriticSelectBest", image=graph.image(draw_label()), report=graph.value(report)))
